"""Time to first token on many conversations that together overflow one worker's cache.

It compares Weft's routing policies and, with --smg, that router's cache-aware policy before `weft serve`s.
"""

import argparse
import contextlib
import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from servers import WEFT, free_port, serving

WORKERS, CONVERSATIONS, SYSTEM_PROMPTS, TURNS, AT_ONCE = 2, 14, 4, 5, 3
SYSTEM_WORDS, OPENING_WORDS, TURN_WORDS, REPLY_TOKENS = 250, 300, 25, 8
# About 5,800 tokens, where the conversations come to about 7,500 without their repeats.
WORKER = "--name smol --threads 1 --kv-cache 128MiB --grpc-port 0 --http-port {port}"
WORDS = ["time", "year", "people", "way", "day", "world", "school", "family", "water", "room", "story", "city"]


def take_turn(url: str, messages: list[dict[str, str]]) -> tuple[float, int, int]:
    """Appends the reply, and returns the time to its first token, and the prompt's and the cached tokens."""
    body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": REPLY_TOKENS, "stream": True}
    data = json.dumps({**body, "stream_options": {"include_usage": True}}).encode()
    began = time.monotonic()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as stream:
        chunks = [(time.monotonic(), json.loads(line[6:])) for line in stream if line.startswith(b"data: {")]
    reply = "".join(choice["delta"]["content"] for _, chunk in chunks for choice in chunk["choices"])
    messages.append({"role": "assistant", "content": reply})
    usage = chunks[-1][1]["usage"]
    return chunks[0][0] - began, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def converse(name: str, url: str, seed: int) -> None:
    chance = random.Random(seed)

    def text(words: int) -> str:
        return " ".join(chance.choices(WORDS, k=words))

    systems = [text(SYSTEM_WORDS) for _ in range(SYSTEM_PROMPTS)]
    conversations = [[{"role": "system", "content": chance.choice(systems)}] for _ in range(CONVERSATIONS)]
    results: list[tuple[float, int, int]] = []
    began = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for turn in range(TURNS):
            chance.shuffle(conversations)
            for messages in conversations:
                messages.append({"role": "user", "content": text(TURN_WORDS if turn else OPENING_WORDS)})
            results += pool.map(lambda messages: take_turn(f"{url}/chat/completions", messages), conversations)
    waits, prompts, cached = zip(*results, strict=True)
    figures = [statistics.median(waits), statistics.fmean(waits), statistics.quantiles(waits, n=10)[-1]]
    print(f"| {name} | " + " | ".join(f"{seconds * 1e3:.0f}" for seconds in figures), end=" ")
    print(f"| {sum(cached) / sum(prompts):.0%} | {time.monotonic() - began:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--smg", metavar="PATH", help="the smg command")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    serve = f"{WEFT} serve {options.model} {WORKER}"

    print("| Router | Median ms | Mean ms | p90 ms | Cached | Total s |\n|---|---:|---:|---:|---:|---:|")
    if options.smg:
        with contextlib.ExitStack() as servers:
            urls = [servers.enter_context(serving(serve)).url for _ in range(WORKERS)]
            metrics = f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
            launch = f"{options.smg} launch --host 127.0.0.1 --port {{port}} {metrics} --disable-tokenizer-autoload"
            url = servers.enter_context(serving(f"{launch} --policy cache_aware --worker-urls {' '.join(urls)}")).url
            # It is healthy before it has found its workers.
            time.sleep(8)
            converse("smg, cache-aware", f"{url}/v1", options.seed)
    for policy in ["prefix", "round-robin"]:
        with serving(f"{serve} --workers {WORKERS} --routing {policy}") as server:
            converse(f"Weft, {policy}", f"{server.url}/v1", options.seed)


if __name__ == "__main__":
    main()
