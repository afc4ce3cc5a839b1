"""The models that are timed, and a tokenizer for models that have none."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Config = dict[str, Any]


def llama(vocab: int, hidden: int, intermediate: int, layers: int, heads: int, groups: int, tied: bool) -> Config:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


def layer_weights(config: Config) -> int:
    """The matrices of all layers. Every token meets them; only a token that is sampled from meets the head."""
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return int(config["num_hidden_layers"] * hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"]))


@dataclass
class Workload:
    shapes: dict[str, Config]
    batches: tuple[int, ...]
    generated_tokens: int
    longest_prompt: int
    most_prompt_tokens: int

    def cases(self) -> list[tuple[str, int, int, int]]:
        """Phase, batch, prompt length and reply length. Decodes have short prompts, since the time includes them."""
        prefills = [("prefill", n, min(self.longest_prompt, self.most_prompt_tokens // n), 1) for n in self.batches]
        return prefills + [("decode", n, 16, self.generated_tokens) for n in self.batches]


FULL = Workload(
    {
        "Llama-3.2-1B": llama(128_256, 2048, 8192, layers=16, heads=32, groups=8, tied=True),
        "Llama-3.1-8B": llama(128_256, 4096, 14_336, layers=32, heads=32, groups=8, tied=False),
    },
    batches=(1, 32, 256),
    generated_tokens=256,
    longest_prompt=2048,
    most_prompt_tokens=65_536,
)
TINY = Workload(
    {"tiny": llama(512, 64, 128, layers=2, heads=4, groups=2, tied=True)},
    batches=(1, 4),
    generated_tokens=8,
    longest_prompt=64,
    most_prompt_tokens=128,
)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Encodes bytewise, and has some text for every other token."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"t{token}" for token in range(256, vocab_size)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
