"""The tokens that each truncation keeps, against the processors of `transformers`."""

import json
import subprocess

import oracle
import torch
import transformers
from harness import ROOT

PROCESSORS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
SETTINGS = [
    *({"top_k": k} for k in (1, 40, 3000)),
    *({"top_p": p} for p in (1e-9, 0.5, 0.95)),
    *({"min_p": p} for p in (0.001, 0.2, 1.0)),
    *({"typical_p": p} for p in (0.1, 0.9)),
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 2.0, "top_k": 500, "typical_p": 0.6},
    {"temperature": 1.2, "top_k": 200, "top_p": 0.97, "min_p": 0.005, "typical_p": 0.8},
]


def kept_by_transformers(logits, settings):
    scores = logits[None].double()
    for name, value in settings.items():
        scores = PROCESSORS[name](value)(None, scores)
    return set(scores[0].isfinite().nonzero().flatten().tolist())


def test_the_kept_sets_agree_on_random_and_real_logits(smol_folder):
    generator = torch.Generator().manual_seed(0)
    made_up = [torch.randn(size, generator=generator) * spread for size in (17, 5000) for spread in (0.1, 1, 4)]
    real = oracle.logits(smol_folder, "float32", [504, 3575, 282, 4649, 314, 7042, 30, 657])
    rows = [*made_up, *real]
    lines = "".join(json.dumps({"logits": row.tolist(), "settings": SETTINGS}) + "\n" for row in rows)
    answers = subprocess.check_output(ROOT / "target/release/examples/survivors", input=lines, text=True)

    cases = [(row, settings) for row in rows for settings in SETTINGS]
    for (row, settings), answer in zip(cases, answers.splitlines(), strict=True):
        expected = kept_by_transformers(row, settings)
        for kept in json.loads(answer):
            # Among thousands of nearly equal tokens, f32 rounding decides the last one or two.
            assert len(expected ^ set(kept)) <= len(expected) // 1000, settings
