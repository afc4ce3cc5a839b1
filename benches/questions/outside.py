"""Typed questions from outside a server, through a completions API: the token trie, walked by a client."""

import json
import math
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any

Tokens = tuple[int, ...]
# Given a prompt, the logprob of each of some tokens that might come next.
Scorer = Callable[[Tokens, list[int]], dict[int, float]]


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=900) as response:
        return json.load(response)


def branches(replies: Sequence[Tokens]) -> dict[Tokens, list[int]]:
    """Each path after which the replies differ, with the tokens that they go on by."""
    onward: dict[Tokens, set[int]] = {}
    for reply in replies:
        for depth, token in enumerate(reply):
            onward.setdefault(reply[:depth], set()).add(token)
    return {path: sorted(tokens) for path, tokens in onward.items() if len(tokens) > 1}


def distribution(prompt: Tokens, replies: Sequence[Tokens], score: Scorer) -> list[float]:
    probabilities = [1.0] * len(replies)
    for path, tokens in branches(replies).items():
        weights = {token: math.exp(logprob) for token, logprob in score(prompt + path, tokens).items()}
        for index, reply in enumerate(replies):
            if reply[: len(path)] == path:
                probabilities[index] *= weights[reply[len(path)]] / sum(weights.values())
    return probabilities
