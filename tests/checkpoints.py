"""Tiny checkpoints, written without importing `transformers`."""

import json

import numpy
import safetensors.numpy
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
TRAINING_TEXT = ["Hello there, the thinker thinks 12 things.", "user assistant system <th ink> tool"] * 4
SMALL = "--kv-cache=1MiB"


def weights(seed=0):
    hidden, wide = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    layer = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (CONFIG["vocab_size"], hidden), "norm": (hidden,)}
    random = numpy.random.default_rng(seed)
    return {f"model.{name}.weight": random.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


def safetensors_file(tensors):
    return safetensors.numpy.save(tensors, {"format": "pt"})


def sharded(tensors, names, index="model.safetensors.index.json"):
    """The files of a checkpoint whose tensors are dealt out among these shards."""
    places = {tensor: names[number % len(names)] for number, tensor in enumerate(tensors)}
    shards = {name: {key: tensors[key] for key in tensors if places[key] == name} for name in names}
    files = {name: safetensors_file(shard) for name, shard in shards.items()}
    return files | {index: {"metadata": {}, "weight_map": places}}


def byte_level_tokenizer(special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), ordinary=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    return tokenizer


def checkpoint(changes=None):
    """The bytes of each file. A change is bytes, text, JSON, or None for no such file."""
    files = {
        "config.json": CONFIG,
        "model.safetensors": safetensors_file(weights()),
        "tokenizer.json": byte_level_tokenizer().to_str(),
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": CHATML},
    } | (changes or {})

    def to_bytes(content):
        if isinstance(content, bytes):
            return content
        return (content if isinstance(content, str) else json.dumps(content)).encode()

    return {name: to_bytes(content) for name, content in files.items() if content is not None}


def write(folder, changes=None):
    for name, content in checkpoint(changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def prompt(server, messages, **fields):
    """The tokens of a conversation."""
    return server.json("/tokenize", {"messages": messages, **fields})["tokens"]


def text_of(server, tokens):
    return server.json("/detokenize", {"tokens": tokens})["prompt"]
