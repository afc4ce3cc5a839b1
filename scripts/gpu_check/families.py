"""Tiny seeded checkpoints of every family, written by `transformers`. Run it with a folder to keep them there."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

Fields = dict[str, Any]

WINDOW = 24
SPECIAL = ["<pad>", "<eos>", "<bos>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"]
SPECIAL += ["<|return|>", "<|call|>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
PIECES = [*"▁abcdefghijklmnopqrstuvwxyz", "▁a", "an", "▁t", "he", "▁the"]
MERGES = [("▁", "a"), ("a", "n"), ("▁", "t"), ("h", "e"), ("▁t", "he")]

SHARED = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 32.0, "original_max_position_embeddings": 64}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA3 = {**MIXED, "head_dim": 32, "query_pre_attn_scalar": 20}
GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
GEMMA4_EXPERTS = {**GEMMA4, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
GEMMA4_SMALL = {
    **GEMMA4,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": SHARED["vocab_size"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
QWEN3_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 28, "mlp_only_layers": [1]}
GPT_OSS: Fields = {**MIXED, "head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
GPT_OSS["rope_parameters"] = {**YARN, "truncate": False}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_model(model_type: str, fields: Fields) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **{**SHARED, **fields})
    return transformers.AutoModelForCausalLM.from_config(config)


def multimodal(model_type: str, fields: Fields, **others: Fields) -> Any:
    config = transformers.AutoConfig.for_model(model_type, text_config={**SHARED, **fields}, **others)
    return transformers.AutoModelForImageTextToText.from_config(config)


def respell(folder: Path, change: Callable[[Fields], None]) -> None:
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def as_gemma3_was_published(folder: Path) -> None:
    """The text model's own fields in their old spellings, and none that has its default."""

    def change(config: Fields) -> None:
        own = {**SHARED, **GEMMA3, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        config["text_config"] = {"model_type": "gemma3_text", **own}
        del config["text_config"]["layer_types"]

    respell(folder, change)


def as_gemma4_was_published(folder: Path) -> None:
    respell(folder, lambda config: config.update(text_config={"model_type": "gemma4_text", **SHARED, **GEMMA4_EXPERTS}))


def with_mxfp4_experts(folder: Path) -> None:
    """Random blocks in place of the experts. The oracle gets what `transformers` unpacks from them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = folder / "oracle"
    oracle.mkdir()
    (oracle / "config.json").write_bytes((folder / "config.json").read_bytes())
    plain = load_file(folder / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(plain, oracle / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    respell(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))


PIXTRAL = {**VISION, "model_type": "pixtral", "head_dim": 8}
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0}}
QWEN2 = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1, "tie_word_embeddings": True}
SMOLLM3 = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW, "pad_token_id": 0}
# For each: how to build it, how to save it, and what to do to the files then.
FAMILIES: dict[str, tuple[Callable[[], Any], Fields, Callable[[Path], None] | None]] = {
    "llama": (lambda: text_model("llama", {"attention_bias": True, "mlp_bias": True}), {}, None),
    "smollm3": (lambda: text_model("smollm3", SMOLLM3), {}, None),
    "mistral": (lambda: text_model("mistral", {"sliding_window": WINDOW}).half(), {}, None),
    "mistral-multimodal": (lambda: multimodal("mistral3", {"model_type": "mistral"}, vision_config=PIXTRAL), {}, None),
    "qwen2": (lambda: text_model("qwen2", QWEN2), {"max_shard_size": "100KB"}, None),
    "qwen3": (lambda: text_model("qwen3", {"head_dim": 24, "rope_parameters": YARN}).bfloat16(), {}, None),
    "qwen3-moe": (lambda: text_model("qwen3_moe", {**QWEN3_EXPERTS, "norm_topk_prob": True}), {}, None),
    "qwen3-moe-stacked": (lambda: text_model("qwen3_moe", QWEN3_EXPERTS), {"save_original_format": False}, None),
    "gemma3": (lambda: text_model("gemma3_text", {**GEMMA3, "final_logit_softcapping": 4.0}), {}, None),
    "gemma3-multimodal": (
        lambda: multimodal("gemma3", {**GEMMA3, "rope_parameters": LINEAR}, vision_config=VISION),
        {},
        as_gemma3_was_published,
    ),
    "gemma4": (lambda: text_model("gemma4_text", GEMMA4), {}, None),
    "gemma4-moe": (lambda: multimodal("gemma4", GEMMA4_EXPERTS), {}, as_gemma4_was_published),
    "gemma4-small": (lambda: text_model("gemma4_text", GEMMA4_SMALL), {}, None),
    "gpt-oss": (lambda: text_model("gpt_oss", GPT_OSS), {}, None),
    "gpt-oss-mxfp4": (lambda: text_model("gpt_oss", GPT_OSS), {}, with_mxfp4_experts),
}


def write_tokenizer(folder: Path) -> None:
    """In SentencePiece's style: a mark for the space, and a token for each byte of what has no piece."""
    spellings = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + PIECES
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES, byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([tokenizers.AddedToken("▁▁▁▁", normalized=False)])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))


def write(name: str, folder: Path) -> Path:
    """Every tensor is random, norms and biases too, so that none can be skipped unnoticed."""
    build, saving, finish = FAMILIES[name]
    torch.manual_seed(1)
    model = build()
    for key, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            tensor.normal_(0, 0.12)
        elif key.endswith(("bias", "sinks")):
            tensor.normal_(0, 0.5)
        else:
            tensor.uniform_(0.4, 1.2)
    model.save_pretrained(folder, **saving)
    write_tokenizer(folder)
    if finish:
        finish(folder)
    return folder


def oracle(folder: Path) -> Any:
    """The model in f32, as `transformers` reads it from the files."""
    folder = folder / "oracle" if (folder / "oracle").exists() else folder
    is_multimodal = "text_config" in (folder / "config.json").read_text()
    reader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, report = reader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.requires_grad_(False)


if __name__ == "__main__":
    for family in FAMILIES:
        print(write(family, Path(sys.argv[1]) / family))
