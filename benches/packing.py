"""One forward pass of a few tokens, with packed weights and with plain ones, in milliseconds.

python benches/packing.py [MODEL]
"""

import statistics
import sys
import time
from collections import defaultdict

import tokendraw as td
from corpus import MODEL
from passes import fill
from tokendraw.backends._protocol import Feed

name = sys.argv[1] if sys.argv[1:] else MODEL
models = {"packed": td.load(name), "plain": td.load(name, pack_weights=False)}
for model in models.values():
    fill(model, texts=1, tokens=100, shared=False)
for count in (1, 2, 4, 8, 16):
    times = defaultdict(list)
    for _ in range(21):
        for weights, model in models.items():
            start = time.perf_counter()
            model.forward_batch([Feed(0, [7] * count, range(-1, count - 1), range(count))])
            times[weights].append(1000 * (time.perf_counter() - start))
            model.keep_path(0, [])
    medians = (f"{weights} {statistics.median(each):.0f}" for weights, each in times.items())
    print(f"{count} tokens: {', '.join(medians)}", flush=True)
