"""The demo's code edit: plain, with speculation, and with the old code as the prediction.

python benches/edit.py [MODEL]
"""

import statistics
import sys

import tokendraw as td
from corpus import MODEL
from prompts import CODE_EDIT

model, greedy = td.load(sys.argv[1] if sys.argv[1:] else MODEL), td.Settings(temperature=0)
code = "```" + CODE_EDIT[-1]["content"].split("```")[1] + "```"
methods = {"off": {"speculate": "off"}, "auto": {}, "prediction": {"prediction": code}}
rounds = [
    [td.generate(model, CODE_EDIT, greedy, **options).stats for options in methods.values()]
    for _ in range(3)
]
for name, runs in zip(methods, zip(*rounds, strict=True), strict=True):
    seconds = statistics.median(stats.seconds for stats in runs)
    print(f"{name:12}{runs[0].tokens} tokens, {runs[0].steps} passes, {seconds:.2f} s")
