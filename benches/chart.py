"""Draws the performance page's chart: python benches/chart.py FIGURES.json docs/sampling.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

figures = {
    case: times
    for case, times in json.loads(Path(sys.argv[1]).read_text()).items()
    if {"llama.cpp", "numpy max"} <= times.keys()
}
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tokendraw", "font.size": 9}
_, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
for offset, (who, colour) in enumerate(
    {"tokendraw": "#0072b2", "llama.cpp": "#e69f00", "transformers": "#999999"}.items()
):
    found = {
        place + 0.27 * (offset - 1): times[who][0]
        for place, times in enumerate(figures.values())
        if who in times
    }
    bars = axes.barh(list(found), list(found.values()), 0.25, color=colour, label=who)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
axes.axvline(
    figures["greedy"]["numpy max"][0],
    color="black",
    linewidth=0.8,
    linestyle=":",
    label="NumPy's max of the row",
)
axes.set(
    xscale="log",
    xlim=(1, 6e4),
    xlabel="median microseconds for one token, vocabulary 151,936 (log scale)",
)
axes.set_yticks(range(len(figures)), list(figures))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.figure.legend(loc="outside upper center", ncols=4, frameon=False)
plt.savefig(sys.argv[2], metadata={"Date": None})
