"""Two threads with a `Batch` each, beside one. It needs only NumPy, so it runs on any Python."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tokendraw as td

SETTINGS = td.Settings.from_llamacpp({}, eos_tokens=())
# The vocabulary, the requests and the draft nodes of a step.
CASES = [(151_936, 64, 0), (151_936, 4, 0), (32_000, 16, 64)]


def steps(vocab_size, requests, nodes, count):
    """Makes the batch now, and returns the work to time."""
    rng = np.random.default_rng(0)
    rows = rng.exponential(1.5, (requests + nodes, vocab_size)).astype(np.float32)
    batch = td.Batch(vocab_size)
    for seed in range(requests):
        batch.add([1, 2, 3], SETTINGS, seed, 10**6)

    def work():
        tokens = 0
        for _ in range(count):
            step = batch.propose(nodes, tree=True)
            tokens += sum(len(output.tokens) for output in batch.verify(step, rows[: step.rows]))
        return tokens

    return work


def tokens_per_second(threads, *case):
    works = [steps(*case, 20_000 // case[1]) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        tokens = sum(pool.map(lambda work: work(), works))
        return tokens / (time.perf_counter() - began)


if __name__ == "__main__":
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"Python {sys.version.split()[0]}, {'with' if has_gil else 'without'} the GIL")
    for case in CASES:
        rounds = [[tokens_per_second(threads, *case) for threads in (1, 2)] for _ in range(5)]
        gains = sorted(two / one for one, two in rounds)
        print(
            "vocabulary {}, {} requests, {} nodes:".format(*case),
            f"{statistics.median(one for one, _ in rounds):.0f} tokens/s on one thread, and",
            f"{gains[2]:.2f} times that on two ({gains[0]:.2f} to {gains[-1]:.2f})",
        )
