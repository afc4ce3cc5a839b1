"""Times each feature over HTTP on a small input and a tenfold one, to show what grows faster than its job."""

import argparse
import random
import string
import time
from collections.abc import Callable
from typing import Any

from servers import print_table, serving, weft_serve

Body = dict[str, Any]
RANDOM = random.Random(1)
CONTEXT = [RANDOM.randrange(300, 20_000) for _ in range(8000)]


def tokens(count: int) -> list[int]:
    return [RANDOM.randrange(300, 20_000) for _ in range(count)]


def word() -> str:
    return "".join(RANDOM.choices(string.ascii_lowercase, k=RANDOM.randint(3, 9)))


def text(words: int) -> str:
    return " ".join(word() for _ in range(words))


def completion(prompt: object = None, new: int = 32, **fields: object) -> tuple[str, Body]:
    return "/v1/completions", {
        "prompt": prompt or tokens(8),
        "max_tokens": new,
        "ignore_eos": True,
        "seed": 1,
        **fields,
    }


def schema(fields: int) -> tuple[str, Body]:
    properties = {word(): {"type": "string", "maxLength": 40} for _ in range(fields)}
    described = {"type": "object", "properties": properties, "required": list(properties)}
    return completion(structured_outputs={"json": described}, ignore_eos=False)


def questions(count: int) -> tuple[str, Body]:
    question = {"type": "string", "enum": ["red", "green", "blue"], "return_probabilities": True}
    return "/v1/ask", {"context": text(40), "questions": {word(): question for _ in range(count)}}


def conversation(turns: int) -> tuple[str, Body]:
    messages = [{"role": ["user", "assistant"][turn % 2], "content": text(10)} for turn in range(turns)]
    return "/tokenize", {"messages": messages}


# Each has its small size, and makes a request of any size. Replies have 32 tokens unless the name says otherwise.
CASES: dict[str, tuple[int, Callable[[int], tuple[str, Body]]]] = {
    "Tokens of one reply": (32, lambda size: completion(new=size)),
    "Tokens of a prompt, one out": (795, lambda size: completion(CONTEXT[:size], new=1)),
    "Tokens of a cached context": (795, lambda size: completion(CONTEXT[:size])),
    "The same, with DRY and penalties": (
        795,
        lambda size: completion(CONTEXT[:size], dry_multiplier=1, repetition_penalty=1.1),
    ),
    "The same, with `n` = 16": (795, lambda size: completion(CONTEXT[:size], n=16)),
    "Streams": (25, lambda size: completion([tokens(2) for _ in range(size)])),
    "Beams": (3, lambda size: completion(use_beam_search=True, n=size)),
    "Top logprobs": (2, lambda size: completion(logprobs=size)),
    "Tokens of a scored prompt, none out": (200, lambda size: completion(tokens(size), new=0, echo=True, logprobs=5)),
    "Stop strings": (6, lambda size: completion(stop=[text(3) for _ in range(size)])),
    "Biased tokens": (100, lambda size: completion(logit_bias=dict.fromkeys(map(str, tokens(size)), 0.5))),
    "Fields of a new schema": (40, schema),
    "Typed questions": (3, questions),
    "Messages to tokenize": (15, conversation),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `weft serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, flags = parser.parse_known_args()

    rows = []
    with serving(weft_serve(options.model, "--no-speculation", *flags)) as server:

        def milliseconds(request: tuple[str, Body]) -> str:
            path, body = request
            began = time.monotonic()
            server.post(path, body)
            return f"{(time.monotonic() - began) * 1000:,.0f}"

        milliseconds(schema(1))
        for name, (size, make) in CASES.items():
            rows.append([name, f"{size:,}", milliseconds(make(size)), f"{10 * size:,}", milliseconds(make(10 * size))])
    print_table(["What grows", "Small", "ms", "Large", "ms"], rows)


if __name__ == "__main__":
    main()
