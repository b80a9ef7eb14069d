"""The time to draw one token from one row, in the CPU's cache and out of it."""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import Sampler, Settings, simd_level

Rows = NDArray[np.float32]
_HISTORY = 4096
_TURN = 50
_MAX = "NumPy's max of the row"
_USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_CHAINS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "T 0.8, top-k 40, top-p 0.95, min-p 0.05": _USUAL,
    f"  with repeat penalty and DRY over {_HISTORY}": _USUAL
    | {"repeat_penalty": 1.1, "dry_multiplier": 0.8, "dry_breakers": []},
    "T 1, no truncation": {},
    "min-p 0.05": {"min_p": 0.05},
    "top-p 0.95": {"top_p": 0.95},
    "typical 0.9": {"typical_p": 0.9},
    "mirostat 2": {"mirostat": 2},
}


def made_up_rows(vocab_size: int) -> Rows:
    """From flat to peaked, as a language model's are."""
    dice = np.random.default_rng(0)
    log_ranks = np.log(np.arange(1, vocab_size + 1))
    slopes = np.linspace(1.2, 2.5, min(32, max(2**23 // vocab_size, 2)))
    rows = [
        dice.permutation(dice.normal(20 - slope * log_ranks, 0.3)).astype(np.float32)
        for slope in slopes
    ]
    return np.stack(rows)


def _subjects(vocab_size: int) -> dict[str, Callable[[Rows], object]]:
    history = (np.random.default_rng(0).zipf(1.2, _HISTORY) % vocab_size).tolist()
    samplers = {name: Sampler(Settings(**fields), 1, history) for name, fields in _CHAINS.items()}
    return {_MAX: np.ndarray.max, **{name: each.sample for name, each in samplers.items()}}


def measure(rows: Rows, calls: int, cold_mib: int) -> dict[tuple[str, bool], float]:
    """Median microseconds, by subject and by whether the row is in the cache."""
    count = max(cold_mib * 2**20 // rows[0].nbytes, 2)
    far = rows[np.arange(count) % len(rows)]
    # In a shuffled order, so that the prefetcher cannot run on into the next row.
    order = itertools.cycle(np.random.default_rng(0).permutation(count))
    buffer, subjects = np.empty_like(rows[0]), _subjects(rows.shape[1])
    times: dict[tuple[str, bool], list[int]] = defaultdict(list)
    # A machine's speed drifts, so the subjects take short turns. The first turn is a warm-up.
    for done in range(-_TURN, calls, _TURN):
        for (name, subject), is_cached in itertools.product(subjects.items(), (True, False)):
            for _ in range(min(_TURN, calls - done)):
                row = far[next(order)]
                if is_cached:
                    buffer[:] = row
                    row = buffer
                start = time.perf_counter_ns()
                subject(row)
                taken = time.perf_counter_ns() - start
                if done >= 0:
                    times[name, is_cached].append(taken)
    return {key: float(np.median(each)) / 1000 for key, each in times.items()}


def report(rows: Rows, origin: str, arguments: argparse.Namespace) -> None:
    print(f"Sampler: microseconds a token, the median of {arguments.calls} calls on one thread")
    print(f"Instruction set: {simd_level()}")
    print(f"Rows: {len(rows)} of {rows.shape[1]} float32 logits, {origin}\n", flush=True)
    times = measure(rows, arguments.calls, arguments.cold_mib)
    print(f"{'':42}{'in cache':>10}{'x max':>7}{'out of cache':>14}{'x max':>7}")
    for name in (_MAX, *_CHAINS):
        near, far = times[name, True], times[name, False]
        print(
            f"{name:42}{near:10.1f}{near / times[_MAX, True]:7.1f}"
            f"{far:14.1f}{far / times[_MAX, False]:7.1f}"
        )
