"""Measures the device's ceilings, and transformers on one shape. Prints each figure as soon as it has it."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers


def seconds(work: Callable[[], object], device: str, runs: int) -> float:
    """The median, after a run that warms up and compiles."""
    times = []
    for _ in range(1 + runs):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def emit(name: str, figure: float) -> None:
    print(json.dumps([name, figure]), flush=True)


def measure_ceilings(device: str) -> None:
    values, side = (1 << 31, 8192) if device == "cuda" else (1 << 24, 256)
    memory = torch.ones(values, device=device)
    emit("bytes", memory.nbytes / seconds(memory.sum, device, runs=9))
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    emit("flops", 2 * side**3 / seconds(lambda: matrix @ matrix.T, device, runs=9))


def main() -> None:
    order = json.loads(sys.argv[1])
    device, config = order["device"], transformers.LlamaConfig(**order["config"], eos_token_id=None)
    measure_ceilings(device)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for phase, batch, prompt, reply in order["cases"]:
        tokens = torch.randint(config.vocab_size, (batch, prompt), device=device)
        # With a static cache, transformers compiles its decode step on a GPU.
        cache = {"cache_implementation": "static"} if phase == "decode" else {}
        generate = functools.partial(
            model.generate,
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=reply,
            do_sample=False,
            **cache,
        )
        emit(f"{phase} {batch}", batch * (reply if phase == "decode" else prompt) / seconds(generate, device, runs=2))


if __name__ == "__main__":
    main()
