"""What `transformers` computes. Results are kept on disk, since its bf16 is very slow on many processors."""

import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weft/oracle"


def remembered(function):
    @functools.wraps(function)
    def lookup(*arguments):
        versions = [importlib.metadata.version(name) for name in ("torch", "transformers")]
        key = hashlib.sha256(repr([inspect.getsource(function), versions, arguments]).encode()).hexdigest()
        path = CACHE / f"{key}.json"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(function(*arguments)))
            partial.rename(path)
        return json.loads(path.read_text())

    return lookup


@functools.cache
def load(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def logits(folder, dtype, tokens):
    import torch

    return load(folder, dtype)(torch.tensor([tokens])).logits[0].float()


def logprobs(folder, dtype, tokens):
    """The logprob of each token after the first."""
    return logits(folder, dtype, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()


remembered_logprobs = remembered(logprobs)


@remembered
def beams(folder, tokens, width, settings):
    """Each beam's new tokens, without padding, and its score."""
    import torch

    model = load(folder, "float32")
    output = model.generate(
        torch.tensor([tokens]),
        attention_mask=torch.ones(1, len(tokens)),
        num_beams=width,
        num_return_sequences=width,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    sequences = [row[len(tokens) :][:length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
    return list(zip(sequences, output.sequences_scores.tolist(), strict=True))
