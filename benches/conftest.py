"""Times a call after an untimed set-up, and prints each case beside its peers."""

import itertools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import tokendraw as td

TIMES = defaultdict(lambda: defaultdict(list))
NOTES = []
PEERS = ("llama.cpp", "transformers", "plain NumPy", "numpy max")


def pytest_addoption(parser):
    parser.addoption(
        "--data", type=Path, help="a folder with prompts/ and replay/; see docs/performance.md"
    )
    parser.addoption(
        "--figures", type=Path, help="write each median, 99th percentile and mean here as JSON"
    )


@pytest.fixture(scope="session")
def data(request):
    return request.config.getoption("--data")


@pytest.fixture
def note():
    """Prints a line after the times."""
    return NOTES.append


@pytest.fixture
def measure(benchmark):
    """`prepare(round)` gives the arguments of `run`. Returns the last result."""

    def measure(case, who, run, prepare, rounds=2600):
        count = itertools.count()
        result = benchmark.pedantic(
            run, setup=lambda: (prepare(next(count)), {}), rounds=rounds, warmup_rounds=rounds // 20
        )
        if benchmark.stats:
            TIMES[case][who] += benchmark.stats.stats.data
        return result

    return measure


def pytest_terminal_summary(terminalreporter, config):
    figures = {
        case: {
            who: (1e6 * np.array([*np.percentile(data, [50, 99]), np.mean(data)])).tolist()
            for who, data in times.items()
        }
        for case, times in TIMES.items()
    }
    if not figures:
        return
    write = terminalreporter.write_line
    write(f"\nMicroseconds on {td.simd_level()}: median (99th percentile), and its ratio to ours")
    write(f"{'':44}{'tokendraw':>20}" + "".join(f"{peer:>28}" for peer in PEERS))
    for case, times in figures.items():
        ours = times.get("tokendraw", [np.nan] * 2)
        cells = [
            f"{times[peer][0]:.1f} ({times[peer][1]:.0f}) {times[peer][0] / ours[0]:6.2f}x"
            if peer in times
            else ""
            for peer in PEERS
        ]
        write(
            f"{case:44}{f'{ours[0]:.1f} ({ours[1]:.1f})':>20}"
            + "".join(f"{cell:>28}" for cell in cells)
        )
    for line in NOTES:
        write(line)
    if path := config.getoption("--figures"):
        path.write_text(json.dumps(figures, indent=1))
