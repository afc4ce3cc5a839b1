"""Every model family, on tiny checkpoints that `transformers` writes and on published configs."""

import functools
import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import families
import jsonschema
import pytest
import torch
import transformers
from harness import Server, refusal
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-3


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: families.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


def tokens(count, seed):
    return random.Random(seed).choices(range(len(families.SPECIAL), 300), k=count)


def generate(server, prompt, seed=0, count=40):
    """The new tokens, their logprobs, and how many prompt tokens the cache supplied."""
    fields = {"seed": seed, "max_tokens": count, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    reply = server.json("/v1/completions", {"prompt": prompt, **fields})
    choice, cached = reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], cached


@pytest.mark.parametrize("flags", ["--threads=2", "--tp=2 --prefill-chunk=37", "--kernels=reference"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_logprobs_are_those_of_transformers(checkpoint, name, flags):
    model, prompt = families.oracle(checkpoint(name)), tokens(4 * families.WINDOW + 5, seed=1)

    def expected(sequence):
        return model(torch.tensor([sequence])).logits[0].log_softmax(1)[range(len(sequence) - 1), sequence[1:]].tolist()

    with Server("--dtype=f32", *flags.split(), model=checkpoint(name)) as server:
        for own, cached_before in [(prompt, 0), (prompt[:70] + tokens(9, seed=2), 64), (prompt[:5], 0)]:
            new, logprobs, cached = generate(server, own)
            assert cached == cached_before
            assert logprobs == pytest.approx(expected(own + new)[-len(new) :], abs=TOLERANCE)
        assert server.score(prompt) == pytest.approx(expected(prompt), abs=TOLERANCE)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_seeded_reply_is_the_same_in_any_batch(checkpoint, name):
    prompts = [tokens(80, seed=0)[: 80 * (seed % 2)] + tokens(3 + 7 * seed, seed) for seed in range(12)]
    with Server("--dtype=bf16", "--threads=1", "--no-speculation", model=checkpoint(name)) as server:
        alone = [generate(server, prompt, seed)[:2] for seed, prompt in enumerate(prompts)]
    with Server("--dtype=bf16", "--prefill-chunk=21", model=checkpoint(name)) as server, ThreadPoolExecutor(12) as pool:
        assert [reply[:2] for reply in pool.map(functools.partial(generate, server), prompts, range(12))] == alone


@pytest.mark.parametrize(("name", "cache"), [("mistral", "600KiB"), ("gemma3", "1MiB")])
def test_a_context_outgrows_what_the_cache_could_hold_without_windows(copy_of, name, cache):
    folder, prompt = copy_of(name), tokens(1800, seed=3)
    with Server("--dtype=bf16", model=folder) as roomy:
        expected = generate(roomy, prompt)
    # Without freeing, these hold 1,600 and 1,360 tokens.
    with Server("--dtype=bf16", f"--kv-cache={cache}", model=folder) as tight:
        assert generate(tight, prompt) == expected


def test_characters_of_several_byte_tokens_pass_through_a_grammar(checkpoint):
    with Server(model=checkpoint("gemma3")) as server:
        body = {"prompt": "the", "max_tokens": 60, "seed": 1, "structured_outputs": {"regex": "[é🦀語]{4} an [α-ω]{2}"}}
        text = server.json("/v1/completions", body)["choices"][0]["text"]
        assert re.fullmatch("[é🦀語]{4} an [α-ω]{2}", text)
        assert "".join(chunk["choices"][0]["text"] for chunk in server.events("/v1/completions", body)) == text


def test_an_added_run_of_spaces_is_spaces_and_offsets_leave_out_the_start_token(checkpoint):
    with Server(model=checkpoint("gemma3")) as server:
        choice = server.complete(" the a", echo=True, logprobs=0, max_tokens=2, logit_bias={"303": 100})
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (" the a" + " " * 8, [0, 0, 4, 6, 10])


def test_the_embedding_scale_is_rounded_to_the_dtype(tmp_path):
    """The root of 56 is 7.483, and 7.469 in bf16. The layers add nothing, and a large epsilon keeps the
    last norm from cancelling the scale."""
    model = families.text_model("gemma3_text", {**families.GEMMA3, "hidden_size": 56, "rms_norm_eps": 1000.0})
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.zeros_like(tensor) if ".layers." in name else torch.randn(tensor.shape).bfloat16())
    model.save_pretrained(tmp_path)
    families.write_tokenizer(tmp_path)
    prompt = tokens(40, seed=1)

    def error(scores, scale):
        model.model.embed_tokens.embed_scale.fill_(scale)
        logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(1)[range(39), prompt[1:]]
        return (torch.tensor(scores) - logprobs).mean().abs()

    for dtype, right, wrong in [("bf16", 7.46875, 56**0.5), ("f32", 56**0.5, 7.46875)]:
        with Server(f"--dtype={dtype}", "--kernels=avx2", model=tmp_path) as server:
            scores = server.score(prompt)
        assert error(scores, right) < error(scores, wrong) / 10


def test_a_stored_head_outranks_a_config_that_ties_it(checkpoint, copy_of):
    folder, prompt = copy_of("llama"), tokens(9, seed=1)
    families.respell(folder, lambda config: config.update(tie_word_embeddings=True))
    with Server(model=folder) as tied, Server(model=checkpoint("llama")) as untied:
        assert tied.score(prompt) == untied.score(prompt)


def test_a_multimodal_checkpoint_has_its_processors_template_and_refuses_images(copy_of):
    folder = copy_of("gemma3-multimodal")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "{{ bos_token }}{{ messages[0].content }}"})
    )
    with Server(model=folder) as server:
        assert server.json("/tokenize", {"messages": [{"role": "user", "content": " the"}]})["tokens"] == [2, 302]
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        assert "serves only text" in server.json("/v1/chat/completions", {"messages": [image]}, 400)["error"]["message"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu, and Weft supports silu"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer_types has linear_attention"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, 'quantised ("mxfp4")'),
        ("qwen3-moe", {"num_experts_per_tok": 8}, "num_experts_per_tok is 8, and must be 1 to 7"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma3-multimodal", {"text_config": {"model_type": "gemma2"}}, "its text model is gemma2"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config has sliding_window"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers leaves no layer"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, "gpt-oss's mxfp4"),
        ("gpt-oss", {"quantization_config": {"quant_method": "mxfp4"}}, "no tensor model.layers.0.mlp.experts.gate_up"),
        ("gpt-oss-mxfp4", {"intermediate_size": 64}, "gate_up_proj_blocks has shape [5, 192, 2, 16]"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy_of, name, change, cause):
    folder = copy_of(name)
    families.respell(folder, lambda config: config.update(change))
    assert cause in refusal(folder)


def test_a_missing_sink_is_named(copy_of):
    path = copy_of("gpt-oss") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "1.self_attn.sinks" not in name}, path)
    assert "no tensor model.layers.1.self_attn.sinks" in refusal(path.parent)


@pytest.mark.corpus
@pytest.mark.parametrize(
    ("name", "template", "ending"),
    [("gpt-oss-mxfp4", "openai-gpt-oss-120b", "<|return|>"), ("gemma4-moe", "google-gemma-4-31B-it", "<eos>")],
)
def test_reasoning_and_then_a_schema_with_the_published_template(corpus, copy_of, name, template, ending):
    folder = copy_of(name)
    shutil.copy(corpus / f"templates/{template}.jinja", folder / "chat_template.jinja")
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    body = {
        "messages": [{"role": "user", "content": "Pick one."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "pick", "schema": schema}},
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 12,
        "max_tokens": 200,
        "return_token_ids": True,
    }
    with Server(model=folder) as server:
        choices = server.json("/v1/chat/completions", {**body, "n": 12, "seed": 1})["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", families.SPECIAL.index(ending))
    assert any(choice["message"].get("reasoning") for choice in choices)


def published_bytes(path):
    """What `transformers` would hold of the text model."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(path).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(config)
    is_packed = "mxfp4" in path.read_text()
    return sum(
        tensor.numel() * (17 / 32 if is_packed and ".experts." in name and tensor.dim() == 3 else 2)
        for name, tensor in model.named_parameters()
    )


@pytest.mark.corpus
def test_every_published_config_is_sized_and_the_small_ones_run(corpus):
    for path in sorted(corpus.glob("configs/*.json")):
        message = refusal(path, "--random-weights", "--kv-cache=1000TiB")
        found = re.search(r"(?:weights take|beside) ([\d.]+) GiB", message)
        assert found and float(found[1]) * 2**30 == pytest.approx(published_bytes(path), rel=0.005), (path, message)
        if float(found[1]) < 3:
            with Server("--random-weights", model=path) as server:
                assert len(generate(server, tokens(20, seed=1), count=4)[0]) == 4
