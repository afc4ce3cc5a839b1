"""Draws docs/truncations.png from what the sampler really keeps. Run `make test` first, which builds its helper."""

import json
import math
import subprocess
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
SETTINGS = {"top_k": 8, "top_p": 0.8, "min_p": 0.1, "tfs": 0.9, "typical_p": 0.6}
# Zipf distributions, with a gap after the best few.
SHAPES = {"A sure model": (2.0, 2), "An unsure model": (0.7, 5)}
TOKENS = 30

figure = Figure(figsize=(11.5, 3.6), layout="constrained")
for row, (shape, (exponent, leaders)) in zip(
    figure.subplots(2, len(SETTINGS), sharey="row"), SHAPES.items(), strict=True
):
    logits = [-exponent * math.log(rank) - 0.5 * (rank > leaders) for rank in range(1, TOKENS + 1)]
    weights = [math.exp(logit) for logit in logits]
    case = json.dumps({"logits": logits, "settings": [{name: value} for name, value in SETTINGS.items()]})
    answers = subprocess.check_output(ROOT / "target/release/examples/survivors", input=case, text=True)
    for axes, (name, value), answer in zip(row, SETTINGS.items(), answers.splitlines(), strict=True):
        kept = json.loads(answer)[-1]
        colours = ["#1f6feb" if token in kept else "#c8d1da" for token in range(TOKENS)]
        axes.bar(range(TOKENS), [weight / sum(weights) for weight in weights], color=colours)
        axes.set(title=f"{name} {value} keeps {len(kept)}", xticks=[], yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel(shape)
figure.supxlabel("Tokens, most probable first", fontsize="medium")
figure.savefig(ROOT / "docs/truncations.png", dpi=100)
