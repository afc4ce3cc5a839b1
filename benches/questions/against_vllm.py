"""Times 8 fields of 8 orders each on a 1,000-token context: Weft's /v1/ask, and a client of vLLM's completions API.

Both servers must be running, with the same model. The client gets its tokens from Weft before its clock starts,
sends one request so that the context is cached, and then all the others at once.
"""

import argparse
import functools
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from outside import Tokens, distribution, post

CONTEXT_TOKENS, ORDERS = 1000, 8
FIELDS = {
    "topic": ["damage", "delay", "billing", "praise"],
    "tone": ["angry", "calm", "worried", "cheerful"],
    "urgency": ["low", "medium", "high", "critical"],
    "product": ["phone", "laptop", "camera", "printer"],
    "team": ["support", "sales", "legal", "shipping"],
    "remedy": ["refund", "repair", "exchange", "nothing"],
    "language": ["English", "German", "French", "Spanish"],
    "channel": ["email", "chat", "letter", "call"],
}
PROMPT = 'Text: """{context}"""\n\n{name}\nOptions: {options}\nAnswer in JSON with the option that fits the text best.'


def tokenize(weft: str, **text: Any) -> Tokens:
    return tuple(post(f"{weft}/tokenize", text)["tokens"])


def fresh_context(weft: str) -> str:
    """It begins with a random number, so that no earlier run has left it in a cache."""
    text = f"{random.getrandbits(32)} " + "My phone arrived late and with a cracked screen, and nobody replies. " * 100
    return str(post(f"{weft}/detokenize", {"tokens": tokenize(weft, prompt=text)[:CONTEXT_TOKENS]})["prompt"])


def time_weft(weft: str, context: str) -> float:
    field = {"type": "string", "permutations": ORDERS, "return_probabilities": True}
    questions = {name: {**field, "enum": options} for name, options in FIELDS.items()}
    began = time.monotonic()
    usage = post(f"{weft}/v1/ask", {"context": context, "questions": questions})["usage"]
    seconds = time.monotonic() - began
    total, cached = usage["prompt_tokens"], usage["cached_tokens"]
    print(f"Weft: {seconds:.2f} s, {total - cached} of {total} tokens computed")
    return seconds


def time_vllm(weft: str, vllm: str, context: str) -> float:
    work, usages = [], []
    for name, options in FIELDS.items():
        replies = [tokenize(weft, prompt=json.dumps({name: option})) for option in options]
        for order in sorted(random.sample(list(itertools.permutations(options)), ORDERS)):
            content = PROMPT.format(context=context, name=name, options=", ".join(map(json.dumps, order)))
            work.append((tokenize(weft, messages=[{"role": "user", "content": content}]), replies))

    def score(prompt: Tokens, tokens: list[int]) -> dict[int, float]:
        wanted = {"logprobs": 1, "logprob_token_ids": tokens, "return_tokens_as_token_ids": True}
        reply = post(f"{vllm}/v1/completions", {"prompt": prompt, "max_tokens": 1, "temperature": 0, **wanted})
        usages.append(reply["usage"])
        top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        return {token: top[f"token_id:{token}"] for token in tokens}

    weigh = functools.partial(distribution, score=score)
    began = time.monotonic()
    weigh(*work[0])
    with ThreadPoolExecutor(len(work)) as pool:
        list(pool.map(weigh, *zip(*work[1:], strict=True)))
    seconds = time.monotonic() - began
    total = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) for usage in usages)
    print(f"vLLM: {seconds:.2f} s, {total - cached} of {total} tokens computed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True, metavar="URL", help="started with --enable-prompt-tokens-details")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="Weft's")
    options = parser.parse_args()
    for url in (options.url, options.vllm):
        post(f"{url}/v1/completions", {"prompt": "Warming up", "max_tokens": 2})
    context = fresh_context(options.url)
    own = time_weft(options.url, context)
    print(f"Weft is {time_vllm(options.url, options.vllm, context) / own:.1f} times as fast")


if __name__ == "__main__":
    main()
