"""The real engine on recorded answers and recorded cost curves, with a simulated clock.

    python benches/sizing/simulate.py [PATTERN OF ROWS' NAMES]

Each cell is the gain over plain decoding: the geometric mean over the answers, and the worst. The
engine sees noisy times, but is judged without the noise, over four runs of it.
To try a constant of `tuning.rs`, change
it, build, and compare. The traces come from `record.py`.
"""

import re
import statistics
import sys

import tokendraw as td
from tokendraw.backends import _costs
from traces import Clock, Replayed, load_traces, settings_of

NODES = (0, 1, 3, 7, 15, 31, 63)
# A pass in plain steps, as `tokendraw bench` measured it on two cores, and the backend's own table.
MACHINES = {
    "torch": ((1, 1.15, 1.20, 1.12, 1.58, 2.33, 3.76), _costs.TORCH_PACKED),
    "bfloat16": ((1, 1.48, 1.39, 1.54, 2.06, 2.05, 3.34), _costs.TORCH),
    "onnx": ((1, 1.13, 1.22, 1.59, 2.31), _costs.ONNX),
    "q8_0": ((1, 1.89, 2.79, 3.34, 4.96, 10.27, 18.67), _costs.llama_cpp(2)),
    "q8_0, Xeon": ((1, 1.37, 1.66, 2.56, 4.21, 8.07, 13.02), _costs.llama_cpp(2)),
    "q4_0": ((1, 1.64, 2.12, 3.61, 6.15), _costs.llama_cpp(2)),
    # Not measured.
    "gpu": ((1, 1.01, 1.03, 1.07, 1.15, 1.33, 1.7), _costs.ACCELERATOR),
}
TRACES = list(load_traces())


def scaled(costs, factor):
    return {nodes: factor * cost for nodes, cost in costs.items()}


def gains(machine, seed, costs=None, is_kept=True, together=1, speculate="auto", draft_share=None):
    curve, table = dict(zip(NODES, MACHINES[machine][0], strict=False)), MACHINES[machine][1]
    clock, engine, found = Clock(seed), None, []
    for start in range(0, len(TRACES), together):
        group, began = TRACES[start : start + together], clock.undisturbed
        if engine is None or not is_kept:
            model, draft = Replayed(TRACES, clock, curve, table), None
            if draft_share:
                own = scaled(curve, draft_share), scaled(table, draft_share)
                draft = Replayed(TRACES, clock, *own, is_draft=True)
            engine = td.Engine(model, together, speculate, draft, False, costs=costs)
        seeds, prompts, answers, *_ = zip(*group, strict=True)
        lengths, settings = list(map(len, answers)), list(map(settings_of, seeds))
        results = engine.generate(prompts, settings, seeds, lengths, clock=clock)
        assert [result.tokens for result in results] == list(answers)
        running = (sum(length > step for length in lengths) for step in range(max(lengths)))
        found.append(sum(map(model.seconds, running)) / (clock.undisturbed - began))
    return found


SCENARIOS = {
    "table": {},
    "table, first request": {"is_kept": False},
    "clock": {"costs": "measure"},
    "clock, first request": {"costs": "measure", "is_kept": False},
    "table, 8 at once": {"together": 8},
    "clock, 8 at once": {"costs": "measure", "together": 8},
    "table, draft 0.1, model": {"draft_share": 0.1, "speculate": "model"},
    "table, draft 0.1, auto": {"draft_share": 0.1},
    "table, draft 0.4, auto": {"draft_share": 0.4},
    "clock, draft 0.1, model": {"costs": "measure", "draft_share": 0.1, "speculate": "model"},
    "clock, draft 0.1, auto": {"costs": "measure", "draft_share": 0.1},
}

if __name__ == "__main__":
    print(f"{'':26}" + "".join(f"{machine:14}" for machine in MACHINES) + "all")
    for name, options in SCENARIOS.items():
        if re.search("".join(sys.argv[1:]), name):
            seeds = range(4 if "costs" in options else 1)
            rows = [
                [gain for seed in seeds for gain in gains(machine, seed, **options)]
                for machine in MACHINES
            ]
            means = list(map(statistics.geometric_mean, rows))
            cells = (
                f"{mean:.3f} ({min(row):.2f})  " for mean, row in zip(means, rows, strict=True)
            )
            print(f"{name:26}{''.join(cells)}{statistics.geometric_mean(means):.3f}", flush=True)
