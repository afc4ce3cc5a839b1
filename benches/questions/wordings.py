"""Compares wordings of a six-way question on the tuning part of BANKING77, against a running Weft."""

import argparse
import functools
import json
from pathlib import Path

from banking import FIRST_TEST_ROW, INSTRUCTIONS, Case, cases
from outside import Tokens, distribution, post

# The message, with places for the parts of a case, and the reply that stands for an option.
WORDINGS = {
    "bare": ("{text}\n\nQuestion: {question}\nAnswer with one of these:{listed}", "{option}<|im_end|>"),
    "sentence": ("{text}\n\nQuestion: {question}\nChoose one of: {quoted}", 'The intent is "{option}".'),
    "json": (
        '{text}\n\nQuestion: {question}\nAnswer in JSON, with "intent" set to one of: {quoted}',
        '{{"intent": "{option}"}}',
    ),
    "framed json": (
        'Text: """{text}"""\n\n{question}\nOptions: {quoted}\nAnswer in JSON with the option that fits the text best.',
        '{{"intent": "{option}"}}',
    ),
    "neutral key": (
        'Text: """{text}"""\n\n{question}\nOptions: {quoted}\n'
        'Answer in JSON, with "answer" set to the option that fits the text best.',
        '{{"answer": "{option}"}}',
    ),
}


def score(url: str, prompt: Tokens, tokens: list[int]) -> dict[int, float]:
    """A beam search of one step returns each allowed token with its logprob."""
    search = {"use_beam_search": True, "n": len(tokens), "allowed_token_ids": tokens, "max_tokens": 1}
    reply = post(f"{url}/v1/completions", {"prompt": prompt, "logprobs": 0, "return_token_ids": True, **search})
    return {beam["token_ids"][0]: beam["logprobs"]["token_logprobs"][0] for beam in reply["choices"]}


def is_right(url: str, wording: str, case: Case) -> bool:
    request, reply = WORDINGS[wording]
    quoted, listed = ", ".join(map(json.dumps, case.options)), "".join(f"\n- {option}" for option in case.options)
    content = request.format(text=case.text, question=INSTRUCTIONS, quoted=quoted, listed=listed)
    prompt = post(f"{url}/tokenize", {"messages": [{"role": "user", "content": content}]})["tokens"]
    replies = [
        tuple(post(f"{url}/tokenize", {"prompt": reply.format(option=option)})["tokens"]) for option in case.options
    ]
    probabilities = distribution(tuple(prompt), replies, functools.partial(score, url))
    return case.options[probabilities.index(max(probabilities))] == case.intent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--messages", type=int, default=FIRST_TEST_ROW)
    parser.add_argument("--wordings", nargs="+", choices=WORDINGS, default=WORDINGS)
    options = parser.parse_args()
    sample = cases(options.csv, 6)[:FIRST_TEST_ROW][: options.messages]
    for wording in options.wordings:
        print(f"{wording}: {sum(is_right(options.url, wording, case) for case in sample)} of {len(sample)}", flush=True)


if __name__ == "__main__":
    main()
