"""Times a decode step of each config, with random weights, against the machine's limit for that step.

Each model keeps its width and is cut to a few layers. The limit is the longer of the time to read the weights that
the step uses and the time to multiply by them. `cargo run --release --example limits` measures both rates.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from servers import Server, print_table, serving, weft_serve

BATCHES = [1, 16]


def shortened(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """The head shrinks with the depth, so that it keeps its share of the step."""
    text = config.get("text_config", config)
    text["vocab_size"] = text.get("vocab_size", 262_208) * layers // text["num_hidden_layers"]
    text["num_hidden_layers"], text["pad_token_id"] = layers, None
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    return config


def step_costs(path: Path, batch: int) -> tuple[float, float]:
    """The bytes that a step reads, if tokens choose their experts evenly, and its floating-point operations."""
    config = transformers.AutoConfig.from_pretrained(path).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    expert_bytes = 17 / 32 if "mxfp4" in path.read_text() else 2
    read, multiplied = 0.0, 0.0
    for name, tensor in model.named_parameters(remove_duplicate=False):
        if tensor.dim() == 3:
            share = chosen / len(tensor)
            read += tensor.numel() * expert_bytes * (1 - (1 - share) ** batch)
            multiplied += tensor.numel() * share
        elif "embed_tokens" not in name:
            read += tensor.numel() * 2
            multiplied += tensor.numel()
    return read, 2 * multiplied * batch


def step_seconds(server: Server, batch: int) -> float:
    """Prompts of one token, so that every step is like a decode. Each stream has its own, and goes its own way."""
    body = {"prompt": [[300 + 7 * stream] for stream in range(batch)], "temperature": 2, "seed": 1, "ignore_eos": True}
    steps = 12 if batch == 1 else 4

    def run() -> float:
        began = time.monotonic()
        server.post("/v1/completions", {**body, "max_tokens": steps})
        return (time.monotonic() - began) / steps

    return statistics.median(run() for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, help="the first is the one that the others are compared with")
    parser.add_argument("--gigabytes", type=float, required=True, help="read from memory in a second")
    parser.add_argument("--gigaflops", type=float, required=True)
    parser.add_argument("--layers", type=int, default=6)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    rows, baseline = [], dict[int, float]()
    for published in options.configs:
        row = [published.stem]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "config.json"
            path.write_text(json.dumps(shortened(json.loads(published.read_text()), options.layers)))
            with serving(weft_serve(path, "--random-weights", "--dtype=bf16", "--no-speculation")) as server:
                for batch in BATCHES:
                    step = step_seconds(server, batch)
                    read, operations = step_costs(path, batch)
                    share = max(read / options.gigabytes, operations / options.gigaflops) / 1e9 / step
                    row += [f"{batch / step:.1f}", f"{share:.0%}", f"{share / baseline.setdefault(batch, share):.0%}"]
        rows.append(row)
    columns = [
        f"{column}, batch {batch}" for batch in BATCHES for column in ("Tokens/s", "Of the limit", "Of the first's")
    ]
    print_table(["Config", *columns], rows)


if __name__ == "__main__":
    main()
