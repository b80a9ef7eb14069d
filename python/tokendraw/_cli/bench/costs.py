"""What draft nodes add to a pass of a model, as the table that `costs` takes."""

import json
import statistics
import time

from ... import Backend, Sampler, Settings
from ..._engine.model import Model

_NODES = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)
_CACHED_TOKENS, _TIMES = 128, 5


def _pass_seconds(model: Backend, nodes: int, cached: int) -> float:
    start = time.perf_counter()
    rows = model.forward([1] * (nodes + 1), range(-1, nodes), range(nodes + 1))
    # A GPU's pass is over only once a row has been read.
    Sampler(Settings(temperature=0)).sample(rows[0])
    model.keep([0])
    seconds = time.perf_counter() - start
    model.truncate(cached)
    return seconds


def measure(model: Backend) -> dict[int, float]:
    """The median seconds for each number of nodes. The widths take turns, after a warm-up."""
    room = model.context_length or 2 * _CACHED_TOKENS
    cached, widths = min(_CACHED_TOKENS, room // 2), [n for n in _NODES if n < room // 2]
    with Model(model).taken_over():
        model.truncate(0)
        model.forward([1] * cached, range(-1, cached - 1), [])
        model.keep(range(cached))
        rounds = [[_pass_seconds(model, n, cached) for n in widths] for _ in range(_TIMES + 1)]
        model.truncate(0)
    times = zip(widths, zip(*rounds[1:], strict=True), strict=True)
    return {nodes: float(f"{statistics.median(each):.3g}") for nodes, each in times}


def report(model: Backend) -> None:
    if model.supports != "append":
        print("Costs: the seconds of a pass by its draft nodes, which size drafts if you pass them")
        print(f"--costs '{json.dumps(measure(model))}'\n", flush=True)
