"""Times replies with and without speculation, one at a time over HTTP, and checks that they are the same."""

import argparse
import inspect
import statistics
import textwrap
import time
from typing import Any

from servers import Server, print_table, serving, weft_serve

STORY = (
    "The ferry left Harwick at six, an hour before the fog came in. Marta stood at the rail with the parcel under her "
    "coat and watched the harbour lights go out one after another. Nobody had asked her what was in it, and she had "
    "prepared three different answers. By noon the engines had stopped twice, and the steward was giving away the soup."
)
CHATS = [
    "Why is the sky blue?",
    "Give me some tips for a first job interview.",
    "Write a short story about a lighthouse keeper.",
    "Explain what a hash table is to a beginner.",
    "What should I cook tonight with eggs, rice and spinach?",
    "What were the main causes of the First World War?",
]
EDITS = [
    f"Repeat this text, but change the name Marta to Ines:\n\n{STORY}",
    f"Correct the spelling in this text and repeat it in full:\n\n{STORY.replace('harbour', 'harbuor')}",
    f"Rewrite this code with `text` renamed to `source`:\n\n```python\n{inspect.getsource(textwrap.indent)}```",
]


def reply(server: Server, prompt: str, sampling: dict[str, Any]) -> tuple[str, int, float]:
    """The text, its tokens and the seconds. The prompt is cached first, so that only generating is timed."""
    body = {"messages": [{"role": "user", "content": prompt}], "seed": 1, **sampling}
    server.post("/v1/chat/completions", {**body, "max_tokens": 1})
    began = time.monotonic()
    answer = server.post("/v1/chat/completions", {**body, "max_tokens": 128})
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"], time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    loads = {
        "Copy and edit, greedy": (EDITS, {"temperature": 0.0}),
        "Chat, temperature 0.8": (CHATS, {"temperature": 0.8}),
    }
    rows = []
    with serving(weft_serve(options.model, "--no-speculation")) as off, serving(weft_serve(options.model)) as on:
        for name, (prompts, sampling) in loads.items():
            tokens, seconds = 0, [0.0, 0.0]
            for prompt in prompts:
                runs = [[reply(server, prompt, sampling) for server in (off, on)] for _ in range(options.runs)]
                assert len({one[:2] for run in runs for one in run}) == 1, f"the replies differ: {runs}"
                tokens += runs[0][0][1]
                seconds = [
                    total + statistics.median(run[side][2] for run in runs) for side, total in enumerate(seconds)
                ]
            rows.append([name, *(f"{tokens / total:.0f}" for total in seconds), f"{seconds[0] / seconds[1]:.2f}x"])
    print_table(["Tokens a second", "Without", "With", "Gain"], rows)


if __name__ == "__main__":
    main()
