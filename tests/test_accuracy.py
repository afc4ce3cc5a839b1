"""Weft's numbers against those of `transformers`."""

import json
import random
from statistics import fmean

import oracle
import pytest
from harness import ROOT, Server, pb

SHORT_TEXTS = [
    "Hello there",
    "The capital of France is Paris, and the capital of Japan is Tokyo.",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1) + fibonacci(n - 2)\n",
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name ORDER BY 2 DESC;",
    "Zürich liegt am nördlichen Ende des Sees, und im Winter ist es dort häufig neblig.",
    "今日は天気がいいので、公園を散歩しました。🦀🌸 Это предложение написано по-русски.",
    "12 + 35 = 47, 47 * 2 = 94, 94 - 19 = 75, and 75 / 5 = 15.",
    '{"id": 17, "tags": ["red", "round"], "price": 3.50, "stock": null}',
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nAir scatters blue light most.<|im_end|>",
    "    \t\n\n  indented,\r\n\r\nand   oddly    spaced   text \n",
    "ha " * 70,
    "| city | people |\n|---|---|\n| Lyon | 520,000 |\n| Graz | 290,000 |\n",
    "Let $f(x) = \\int_0^x e^{-t^2} dt$. Then $f'(x) = e^{-x^2}$ by the fundamental theorem of calculus.",
    "WARNING!!! DO NOT OPEN THE VALVE WHILE THE PUMP IS RUNNING... it's under pressure, isn't it?",
    "The ferry left at dawn. Gulls followed it past the breakwater, and the town sank slowly into the haze.",
    "https://example.com/a/b?c=1&d=%20e#f and someone@example.org",
]


@pytest.fixture(scope="module")
def prompts(server):
    def tokens(text):
        return list(server.grpc.Tokenize(pb.TokenizeRequest(prompt=text)).token_ids)

    licence = tokens((ROOT / "LICENSE").read_text())
    noise = random.Random(1).choices(range(49152), k=100)
    return [*map(tokens, SHORT_TEXTS), noise, licence[1200:1457], licence[700:1213], licence[:2000]]


def errors(ours, theirs):
    return [abs(a - b) for row, other in zip(ours, theirs, strict=True) for a, b in zip(row, other, strict=True)]


@pytest.fixture(scope="module")
def exact(prompts, smol_folder):
    assert (len(prompts), max(map(len, prompts))) == (20, 2000)
    return [oracle.remembered_logprobs(smol_folder, "float32", prompt) for prompt in prompts]


def test_f32_is_within_a_thousandth(server_f32, prompts, exact):
    worst = max(errors(map(server_f32.score, prompts), exact))
    print(f"f32: largest error {worst:.1e}")
    assert worst < 1e-3


def test_the_reference_kernels_are_too(prompts, exact):
    with Server("--dtype=f32", "--kernels=reference") as server:
        assert max(errors(map(server.score, prompts[::3]), exact[::3])) < 1e-3


def test_bf16_is_no_worse_than_in_transformers(server, prompts, exact, smol_folder):
    ours = errors(map(server.score, prompts), exact)
    theirs = errors([oracle.remembered_logprobs(smol_folder, "bfloat16", prompt) for prompt in prompts], exact)
    print(f"bf16: mean error {fmean(ours):.4f} to {fmean(theirs):.4f}, largest {max(ours):.3f} to {max(theirs):.3f}")
    assert fmean(ours) <= 1.5 * fmean(theirs) and max(ours) <= 1.5 * max(theirs)


def test_decoding_gives_the_logprobs_of_scoring(server, prompts):
    reply = server.complete(prompts[14], max_tokens=40, seed=3, logprobs=0, ignore_eos=True)
    scored = server.score(prompts[14] + reply["token_ids"])[-40:]
    assert reply["logprobs"]["token_logprobs"] == pytest.approx(scored, rel=1e-7)


def test_tokens_are_those_of_the_python_tokenizer(server, smol_folder):
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would rebuild the pre-tokenizer from the class's name, and lose the splitting of digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smol_folder)
    for text in [*SHORT_TEXTS, (ROOT / "LICENSE").read_text(), (ROOT / "Cargo.toml").read_text()]:
        tokens = server.json("/tokenize", {"prompt": text})["tokens"]
        assert tokens == tokenizer.encode(text)
        assert server.json("/detokenize", {"tokens": tokens})["prompt"] == text
    messages = [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "é"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.json("/tokenize", {"messages": messages})["tokens"] == expected


@pytest.mark.parametrize(
    ("text", "width", "ours", "theirs"),
    [
        ("The best way to learn a language is", 4, {}, {}),
        ("<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n", 5, {}, {}),
        ("<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n", 3, *[{"length_penalty": 0.0}] * 2),
        ("<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n", 3, *[{"length_penalty": 2.0}] * 2),
        ("<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n", 2, {"min_tokens": 14}, {"min_new_tokens": 14}),
        ("one two one two one", 3, *[{"repetition_penalty": 1.5}] * 2),
    ],
)
def test_beams_are_those_of_generate(server_f32, smol_folder, text, width, ours, theirs):
    tokens = server_f32.json("/tokenize", {"prompt": text})["tokens"]
    request = {"prompt": tokens, "use_beam_search": True, "n": width, "max_tokens": 20, "return_token_ids": True}
    beams = server_f32.json("/v1/completions", {**request, **ours})["choices"]
    expected = oracle.beams(smol_folder, tokens, width, {"max_new_tokens": 20, **theirs})
    assert [beam["token_ids"] for beam in beams] == [tokens for tokens, _ in expected]
    assert [beam["score"] for beam in beams] == pytest.approx([score for _, score in expected], abs=1e-3)


def test_a_sharded_untied_checkpoint_with_llama3_rope(tmp_path, smol_folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 64
    sizes = {"hidden_size": 72, "intermediate_size": 101, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=49152, num_hidden_layers=2, head_dim=24, rope_parameters={**scaling, "rope_theta": 500.0}, **sizes
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.25 if parameter.dim() == 2 else 1.0)
    model.save_pretrained(tmp_path, max_shard_size="10MB")
    (tmp_path / "tokenizer.json").symlink_to(smol_folder / "tokenizer.json")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    tokens = random.Random(2).choices(range(49152), k=200)
    expected = oracle.logprobs(tmp_path, "float32", tokens)
    with Server(model=tmp_path) as server:
        assert server.score(tokens) == pytest.approx(expected, abs=1e-3)

    published = json.loads((tmp_path / "config.json").read_text())
    del published["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps({**published, "rope_scaling": scaling, "rope_theta": 500}))
    with Server("--dtype=f16", model=tmp_path) as server:
        assert server.score(tokens) == pytest.approx(expected, abs=0.05)
