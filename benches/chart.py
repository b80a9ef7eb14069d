"""Draws the performance page's chart: python benches/chart.py FIGURES.json docs/sampling.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLD = "cold: "
COLOURS = {"tokendraw": "#0072b2", "llama.cpp": "#e69f00", "transformers": "#999999"}

figures = json.loads(Path(sys.argv[1]).read_text())
chains = [case.removeprefix(COLD) for case in figures if case.startswith(COLD)]
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tokendraw", "font.size": 9}
figure, panels = plt.subplots(1, 2, figsize=(9, 4.6), sharey=True, layout="constrained")
for axes, prefix, title in zip(panels, ("", COLD), ("in", "out of"), strict=True):
    cases = [figures[prefix + chain] for chain in chains]
    for offset, (who, colour) in enumerate(COLOURS.items()):
        found = {
            place + 0.27 * (offset - 1): times[who][0]
            for place, times in enumerate(cases)
            if who in times
        }
        bars = axes.barh(list(found), list(found.values()), 0.25, color=colour, label=who)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    reading = figures[prefix + "greedy"]["numpy max"][0]
    axes.axvline(reading, color="black", linewidth=0.8, linestyle=":", label="NumPy's max")
    axes.set(xscale="log", xlim=(1, 2e5), title=f"The row is {title} the CPU's cache")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set_yticks(range(len(chains)), chains)
panels[0].invert_yaxis()
figure.supxlabel("median microseconds for one token, vocabulary 151,936 (log scale)", fontsize=9)
figure.legend(
    *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
)
plt.savefig(sys.argv[2], metadata={"Date": None})
