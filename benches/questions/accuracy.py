"""Measures how often a running Weft finds a message's intent, on the test part of BANKING77."""

import argparse
from pathlib import Path

from banking import FIRST_TEST_ROW, INSTRUCTIONS, Case, cases
from outside import post


def is_right(url: str, case: Case, permutations: int) -> bool:
    question = {"type": "string", "enum": case.options, "instructions": INSTRUCTIONS, "permutations": permutations}
    reply = post(f"{url}/v1/ask", {"context": case.text, "questions": {"intent": question}, "seed": 0})
    return bool(reply["answers"]["intent"] == case.intent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("trials", nargs="+", metavar="OPTIONS,ORDERS,MESSAGES")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    for trial in arguments.trials:
        options, orders, messages = map(int, trial.split(","))
        sample = cases(arguments.csv, options)[FIRST_TEST_ROW:][:messages]
        right = sum(is_right(arguments.url, case, orders) for case in sample)
        print(f"{options} options, {orders} orders: {right} of {len(sample)}", flush=True)


if __name__ == "__main__":
    main()
