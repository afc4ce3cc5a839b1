"""Asks which face a fair die shows, in 1, 8 and all 720 orders, and draws the result: pip install matplotlib

No face is likelier than another, so whatever is uneven is the model's bias. Averaging over orders removes the
part that comes from an option's place in the list. The part that comes from the word itself stays.
"""

import argparse
import json
import urllib.request

FACES = ["one", "two", "three", "four", "five", "six"]
LISTS = {"listed one to six": FACES, "listed six to one": FACES[::-1]}
TRIALS: dict[str, int | str] = {"1 order": 1, "8 orders": 8, "all 720 orders": "all"}


def ask(url: str, faces: list[str], permutations: int | str) -> list[float]:
    question = {"type": "string", "enum": faces, "instructions": "Which face came up?"}
    request = {
        "context": "A fair six-sided die was rolled.",
        "questions": {"face": {**question, "permutations": permutations, "return_probabilities": True}},
        "seed": 1,
    }
    with urllib.request.urlopen(f"{url}/v1/ask", json.dumps(request).encode()) as response:
        probabilities = json.load(response)["answers"]["face"]["probabilities"]
    return [probabilities[face] for face in FACES]


def draw(results: dict[str, dict[str, list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (trial, lists) in zip(panels, results.items(), strict=True):
        for shift, (name, probabilities) in zip((-0.2, 0.2), lists.items(), strict=True):
            panel.bar([place + shift for place in range(len(FACES))], probabilities, width=0.4, label=name)
        panel.axhline(1 / len(FACES), color="grey", linestyle="--", linewidth=1, label="fair")
        panel.set_xticks(range(len(FACES)), FACES)
        panel.set_title(trial)
    panels[0].set_ylabel("probability")
    panels[-1].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--picture", metavar="FILE")
    options = parser.parse_args()
    results: dict[str, dict[str, list[float]]] = {trial: {} for trial in TRIALS}
    print(" " * 35 + "".join(f"{face:>7}" for face in FACES))
    for trial, permutations in TRIALS.items():
        for name, faces in LISTS.items():
            results[trial][name] = ask(options.url, faces, permutations)
            print(f"{trial:16}{name:19}" + "".join(f"{share:7.3f}" for share in results[trial][name]), flush=True)
    if options.picture:
        draw(results, options.picture)


if __name__ == "__main__":
    main()
