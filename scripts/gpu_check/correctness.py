"""The stages that ask whether the answers are right, on a checkpoint that transformers generates."""

import functools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import families
import torch
import transformers
from report import Skipped, require
from serving import Server, Weft
from shapes import llama, write_tokenizer

CONFIG = llama(9000, 384, 704, layers=3, heads=6, groups=3, tied=False)
# In logprob. A wrong index or mask moves these by whole units.
TOLERANCE = {"f32": 1e-3, "f16": 0.03, "bf16": 0.2}
# Five prompts, which a graph pads to eight rows. The longest takes several chunks and several splits.
PROMPTS = [random.Random(length).choices(range(CONFIG["vocab_size"]), k=length) for length in (300, 2, 15, 33, 70)]
PREFILL_CHUNK = 128
REPLY_TOKENS = 24


class Correctness:
    def __init__(self, weft: Weft, folder: Path) -> None:
        self.weft, self.folder = weft, folder
        self.doctor_rows: list[str] = []

    def stages(self) -> dict[str, Callable[[], str]]:
        return {
            "doctor": self.doctor,
            **{f"logits, {dtype}": functools.partial(self.logits, dtype) for dtype in TOLERANCE},
            "logits, reference kernels": lambda: self.logits("f32", "--kernels=reference"),
            "logits, every family": self.every_family,
            "graph against eager": self.graph_against_eager,
            "NCCL group": self.nccl_group,
            "two ranks through memory": lambda: self.logits("f32", "--tp=2", "--share-gpu"),
            "two ranks over NCCL": self.two_cards,
            "seeded output in a batch": self.seeded_output,
        }

    @functools.cached_property
    def oracle(self) -> Any:
        """The model in f32 on the CPU, with weights that every dtype holds almost exactly."""
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG, initializer_range=0.06))
        model.to(torch.bfloat16).save_pretrained(self.folder)
        write_tokenizer(self.folder, CONFIG["vocab_size"])
        return transformers.LlamaForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def serve(self, *flags: str) -> Any:
        assert self.oracle, "making it writes the checkpoint"
        return self.weft.serve(self.folder, "--kv-cache=256MiB", f"--prefill-chunk={PREFILL_CHUNK}", *flags)

    def doctor(self) -> str:
        result = self.weft.run("doctor", f"--device={self.weft.device}")
        print(result.stdout, file=sys.stderr)
        self.doctor_rows = [" ".join(row.split()) for row in result.stdout.splitlines()[1:]]
        failed = [row for row in self.doctor_rows if " FAILED " in row]
        return require(result.returncode == 0, f"{len(failed)} of {len(self.doctor_rows)} rows failed")

    def nccl_group(self) -> str:
        if self.weft.device == "cpu":
            raise Skipped("it needs a GPU")
        row = next((row for row in self.doctor_rows if row.startswith("NCCL group")), "doctor did not get so far")
        return require(row.startswith("NCCL group ok"), row)

    def two_cards(self) -> str:
        if sum(row.startswith("device ok GPU") for row in self.doctor_rows) < 2:
            raise Skipped("it needs two GPUs")
        return self.logits("f32", "--tp=2")

    def logits(self, dtype: str, *flags: str) -> str:
        with self.serve(f"--dtype={dtype}", *flags) as server:
            error = self.largest_error(server, self.oracle, PROMPTS)
        return require(error <= TOLERANCE[dtype], f"off by {error:.1e}, of {TOLERANCE[dtype]} allowed")

    def every_family(self) -> str:
        """In f32, where rounding changes no choice of experts. The longest prompt goes in one step."""
        prompts, errors = [[token % families.SHARED["vocab_size"] for token in prompt] for prompt in PROMPTS], {}
        for name in families.FAMILIES:
            folder = families.write(name, self.folder.with_name(name))
            with self.weft.serve(folder, "--dtype=f32", "--kv-cache=64MiB") as server:
                errors[name] = self.largest_error(server, families.oracle(folder), prompts)
        wrong = {name: f"{error:.1e}" for name, error in errors.items() if not error <= TOLERANCE["f32"]}
        return require(not wrong, f"off by {wrong or f'{max(errors.values()):.1e}'}")

    def largest_error(self, server: Server, oracle: Any, prompts: list[list[int]]) -> float:
        """Over the logprobs of prompts and of sampled replies, so over prefill and decode."""
        choices = server.complete(prompts, max_tokens=REPLY_TOKENS, echo=True, logprobs=0, temperature=1, seed=1)
        errors = []
        for prompt, choice in zip(prompts, choices, strict=True):
            tokens = torch.tensor(prompt + choice["token_ids"][-REPLY_TOKENS:])
            with torch.no_grad():
                logprobs = oracle(tokens[None]).logits[0, :-1].log_softmax(-1)
            expected = logprobs.gather(1, tokens[1:, None])[:, 0]
            errors.append(torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected)
        return float(torch.cat(errors).abs().max())

    def graph_against_eager(self) -> str:
        """One row needs no padding, so both make the same launches and must give the same bits."""
        replies = []
        for flags in [(), ("--no-graphs",)]:
            with self.serve("--no-speculation", *flags) as server:
                (choice,) = server.complete(PROMPTS[:1], max_tokens=100, logprobs=0, temperature=1, seed=1)
            replies.append(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
        same = sum(graph == eager for graph, eager in zip(*replies, strict=True))
        return require(same == 100, f"{same} of 100 tokens and logprobs are identical")

    def seeded_output(self) -> str:
        """Only a CPU promises that nothing changes. On a GPU this is a measurement."""
        with self.serve() as server:
            complete = functools.partial(server.complete, max_tokens=64, temperature=0.8, top_p=0.95, seed=7)
            alone, together = [complete([prompt])[0] for prompt in PROMPTS], complete(PROMPTS)
        changed = sum(one["token_ids"] != other["token_ids"] for one, other in zip(alone, together, strict=True))
        return require(changed == 0 or self.weft.device == "cuda", f"{changed} of {len(PROMPTS)} replies change")
