"""Checkpoints in each layout that people save, against what `transformers` makes of the same files."""

import json

import pytest
import torch
from checkpoints import (
    CHATML,
    CONFIG,
    SMALL,
    TRAINING_TEXT,
    byte_level_tokenizer,
    prompt,
    safetensors_file,
    sharded,
    weights,
    write,
)
from harness import Server, refusal
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS = "model.safetensors"
RIGHT, STALE = weights(0), weights(1)


def renamed(rename):
    return {WEIGHTS: safetensors_file({rename(name): tensor for name, tensor in RIGHT.items()})}


WEIGHT_LAYOUTS = {
    "one file beats an index": sharded(STALE, ["a.safetensors", "b.safetensors"]),
    "shards in a subfolder": {WEIGHTS: None} | sharded(RIGHT, ["parts/a.safetensors", "parts/b.safetensors"]),
    "transformers_weights": {
        "config.json": CONFIG | {"transformers_weights": "own.safetensors.index.json"},
        WEIGHTS: safetensors_file(STALE),
    }
    | sharded(RIGHT, ["a.safetensors"], "own.safetensors.index.json"),
    "no model prefix": renamed(lambda name: name.removeprefix("model.")),
    "tied, and stored as the head": renamed(lambda name: name.replace("model.embed_tokens", "lm_head")),
}


@pytest.mark.parametrize("layout", WEIGHT_LAYOUTS)
def test_weights(tmp_path, layout):
    tokens = torch.tensor([5, 80, 200, 17, 33])
    model = AutoModelForCausalLM.from_pretrained(write(tmp_path, WEIGHT_LAYOUTS[layout]), dtype=torch.float32)
    theirs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    with Server(SMALL, "--dtype=f32", model=tmp_path) as server:
        assert server.score(tokens.tolist()) == pytest.approx(theirs.flatten().tolist(), abs=1e-3)


def sentencepiece_tokenizer():
    """As Llama 2's was converted: the normalizer puts a space before each stretch of text."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    first = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    described = json.loads(tokenizer.to_str())
    return described | {"added_tokens": described["added_tokens"][:3]}


def vocab_and_merges(**config):
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    size = len(model["vocab"])
    return {
        "tokenizer.json": None,
        "vocab.json": model["vocab"] | {"<|endoftext|>": size},
        "merges.txt": merges,
        "added_tokens.json": {"<|im_end|>": size + 2, "<|im_start|>": size + 1},
        "tokenizer_config.json": {"chat_template": NAMES, **config},
    }


def configured(**config):
    return {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": NAMES, **config}}


def llama(**config):
    return {"tokenizer.json": sentencepiece_tokenizer()} | configured(tokenizer_class="LlamaTokenizer", **config)


def listed(**templates):
    return configured(chat_template=[{"name": name, "template": text} for name, text in templates.items()])


NAMES = "{{ bos_token }}Hello{{ eos_token }}there{{ pad_token }}{{ image_token }}{{ audio_token }}" + CHATML
FOR_TOOLS = "Call {{ tools[0].function.name }}. " + CHATML
NEXT_ID = byte_level_tokenizer().get_vocab_size()
TOKENIZER_LAYOUTS = {
    "a list of templates": listed(default=CHATML, tool_use=FOR_TOOLS, rag="unused"),
    "template files beat the list": listed(default="old", tool_use="old") | {"chat_template.jinja": CHATML},
    "additional_chat_templates": configured()
    | {"chat_template.jinja": CHATML.replace("\n", "\r\n"), "additional_chat_templates/tool_use.jinja": FOR_TOOLS},
    "special_tokens_map.json": configured(bos_token="<|im_end|>")
    | {"special_tokens_map.json": {"bos_token": {"content": "<|endoftext|>"}, "eos_token": "<|im_end|>"}},
    "added_tokens_decoder beats special_tokens_map.json": configured(
        bos_token="<|im_end|>", added_tokens_decoder={NEXT_ID: {"content": "<new>", "special": False, "lstrip": True}}
    )
    | {"special_tokens_map.json": {"bos_token": "<|endoftext|>"}},
    "added_tokens.json": configured() | {"added_tokens.json": {"<new>": NEXT_ID}},
    "extra special tokens": configured(image_token="<img>", extra_special_tokens={"audio_token": "<|endoftext|>"}),
    "additional_special_tokens": configured(additional_special_tokens=["<new>"]),
    "add_bos_token beside tokenizer.json": configured(bos_token="<|endoftext|>", add_bos_token=True),
    "fast_tokenizer_files": configured(fast_tokenizer_files=["tokenizer.4.0.0.json"])
    | {"tokenizer.4.0.0.json": byte_level_tokenizer(ordinary=["<new>"]).to_str()},
    "GPT-2's vocab and merges": vocab_and_merges(tokenizer_class="GPT2Tokenizer", add_bos_token=True),
    "Qwen2's vocab and merges": vocab_and_merges(tokenizer_class="Qwen2Tokenizer"),
    "Llama's class": llama(legacy=False),
    "Llama's legacy class": llama(legacy=True),
    "Llama's class with no prefix space": llama(add_prefix_space=False),
}


@pytest.mark.parametrize("layout", TOKENIZER_LAYOUTS)
def test_tokenizers_and_templates(tmp_path, layout):
    theirs = AutoTokenizer.from_pretrained(write(tmp_path, TOKENIZER_LAYOUTS[layout]))
    text = "Hello the\u0301re <new> 12<|im_end|>things<img></s>the thinker"
    messages = [{"role": "user", "content": "Hello there"}]
    with Server(SMALL, model=tmp_path) as server:
        assert server.json("/tokenize", {"prompt": text})["tokens"] == theirs.encode(text)
        for tools in [None, [{"type": "function", "function": {"name": "find"}}]]:
            if not tools or "tools" in theirs.get_chat_template(tools=tools):
                expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
                assert prompt(server, messages, tools=tools) == expected
        assert "old" not in server.json("/detokenize", {"tokens": prompt(server, messages, tools=tools)})["prompt"]


def test_generation_settings_in_the_models_config_count_if_there_is_no_other_file(tmp_path):
    write(tmp_path, {"config.json": CONFIG | {"do_sample": True, "top_k": 1, "eos_token_id": -1}})
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.top_k == 1
    with Server(SMALL, model=tmp_path) as server:
        replies = {tuple(server.complete("Hello", max_tokens=8, seed=seed)["token_ids"]) for seed in range(3)}
    assert len(replies) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({WEIGHTS: None, "pytorch_model.bin": b"pickle"}, "call save_pretrained"),
        ({"tokenizer.json": None, "tokenizer.model": b"proto"}, "load it with AutoTokenizer"),
        (vocab_and_merges(tokenizer_class="RobertaTokenizer"), "only for a tokenizer_class of GPT2Tokenizer"),
        ({"config.json": None, "adapter_config.json": {}}, "is a PEFT adapter"),
        ({"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"}, "run git lfs pull"),
        ({WEIGHTS: "version https://git-lfs.github.com/spec/v1\n"}, "run git lfs pull"),
        ({WEIGHTS: None, "model.safetensors.index.json": {"weight_map": {"a": "../a"}}}, "outside its folder"),
        ({"chat_template.jinja": "{% if %}"}, "chat_template.jinja: cannot understand the chat template"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, changes, cause):
    assert cause in refusal(write(tmp_path, changes), SMALL)
