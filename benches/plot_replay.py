"""Draws the lines that the replay benchmark prints: plot_replay.py < replay.jsonl"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"hit_rate": "Prompt tokens from the cache", "first_token_p90_s": "p90 time to first token, s"}
COLOURS = {"prefix": "#1f6feb", "round-robin": "#8c959f"}

runs = [json.loads(line) for line in sys.stdin]
figure = Figure(figsize=(9, 3.2), layout="constrained")
for axes, (key, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
    for trace, style in zip(sorted({run["trace"] for run in runs}), ["-", "--", ":"], strict=False):
        for policy, colour in COLOURS.items():
            points = [(run["workers"], run[key]) for run in runs if (run["trace"], run["policy"]) == (trace, policy)]
            axes.plot(*zip(*points, strict=True), style, marker="o", color=colour, label=f"{trace}, {policy}")
    sizes = sorted({run["workers"] for run in runs})
    axes.set(title=title, xlabel="Workers", xscale="log", xticks=sizes, xticklabels=sizes, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig(Path(__file__).parent.parent / "docs/replay.png", dpi=110)
