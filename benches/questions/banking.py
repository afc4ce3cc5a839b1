"""Multiple-choice cases from BANKING77 (PolyAI; Casanueva et al., 2020; CC BY 4.0): a CSV of text and category."""

import csv
import random
from pathlib import Path
from typing import NamedTuple

INSTRUCTIONS = "What is the customer's intent?"
# Wordings are chosen on the rows before this one, and accuracy is reported on the others.
FIRST_TEST_ROW = 200


class Case(NamedTuple):
    text: str
    intent: str
    options: list[str]


def cases(path: Path, options: int) -> list[Case]:
    """Each message with its intent and others drawn at random, in a random order."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ").lower()) for row in csv.DictReader(file)]
    intents, draws = sorted({intent for _, intent in rows}), random.Random(0)
    draws.shuffle(rows)
    result = []
    for text, intent in rows:
        offered = [intent, *draws.sample([other for other in intents if other != intent], options - 1)]
        draws.shuffle(offered)
        result.append(Case(text, intent, offered))
    return result
