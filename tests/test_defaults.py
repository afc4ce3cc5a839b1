"""Where the value of an unset sampling field comes from, and that nothing else applies."""

import json

import oracle
import pytest
from harness import Server, pb, refusal, weft

CHAT = "/v1/chat/completions"
COPY = [{"role": "user", "content": "Copy this number: 1000110001. Reply with only the number."}]
STORY = [{"role": "user", "content": "Tell me a story about a cat, a cat and a cat."}]


def reply(server, **fields):
    body = {"messages": STORY, "max_tokens": 24, "seed": 1, "return_token_ids": True, **fields}
    return server.json(CHAT, body)["choices"][0]["token_ids"]


@pytest.fixture
def recommending(smol_folder, tmp_path):
    """SmolLM2 with another generation_config.json."""

    def write(**recommended):
        for file in smol_folder.iterdir():
            if file.name != "generation_config.json":
                (tmp_path / file.name).symlink_to(file)
        (tmp_path / "generation_config.json").write_text(json.dumps(recommended))
        return tmp_path

    return write


@oracle.remembered
def greedy_reply(folder, prompt, count):
    import torch

    output = oracle.load(folder, "float32").generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("messages", [COPY, STORY], ids=["copy", "story"])
def test_temperature_0_is_the_greedy_reply_of_transformers_with_or_without_a_seed(server_f32, smol_folder, messages):
    expected = greedy_reply(str(smol_folder), server_f32.json("/tokenize", {"messages": messages})["tokens"], 24)
    for seed in [None, -1, 1]:
        assert reply(server_f32, messages=messages, temperature=0, seed=seed) == expected


def test_a_checkpoint_that_only_says_to_sample_is_sampled_at_temperature_1(server, recommending):
    with Server(model=recommending(do_sample=True)) as sampling:
        drawn = sampling.json(CHAT, {"messages": STORY, "max_tokens": 24, "return_token_ids": True})
    assert drawn["choices"][0]["token_ids"] == reply(server, temperature=1, seed=drawn["seed"])
    assert drawn["seed"] >= 0


def test_off_outranks_what_the_checkpoint_recommends(server, recommending):
    with Server(model=recommending(do_sample=True, temperature=3.0, top_k=2, min_p=0.5)) as advised:
        assert reply(advised) == reply(server, temperature=3, top_k=2, min_p=0.5)
        for top_k in [-1, 0]:
            assert reply(advised, top_k=top_k, min_p=0) == reply(server, temperature=3) != reply(advised)


def test_the_default_preset_lies_between_the_request_and_the_checkpoint(server, recommending, tmp_path_factory):
    presets = tmp_path_factory.mktemp("presets") / "presets.json"
    presets.write_text(json.dumps({"own": {"temperature": 2, "presence_penalty": 2, "logit_bias": {"32": 100}}}))
    folder = recommending(temperature=0.1, top_k=3)
    with Server("--presets", presets, "--default-preset=own", model=folder) as preset:
        own = {"top_k": 3, "presence_penalty": 2, "logit_bias": {"32": 100}}
        assert reply(preset) == reply(server, temperature=2, **own) == [32] * 24
        assert reply(preset, logit_bias={"32": 0}) == reply(server, temperature=2, top_k=3, presence_penalty=2)
        (model,) = preset.grpc.ListModels(pb.ListModelsRequest()).models
        assert (model.default_sampling.temperature, model.default_sampling.top_k) == (2, 3)

        question = {"context": "I have 7 cats.", "questions": {"cats": {"type": "integer", "maximum": 999}}, "seed": 1}
        assert preset.json("/v1/ask", question)["answers"] == server.json("/v1/ask", question)["answers"]
        assert weft("chat", "--url", preset.grpc_address, input="").stderr == ""


def test_the_chat_preset_applies_when_it_is_asked_for(server):
    with Server("--default-preset=chat") as preset:
        assert reply(preset) == reply(server, temperature=0, repetition_penalty=1.1) != reply(server, temperature=0)
    assert "default_preset must be one of chat, creative" in refusal("unused", "--default-preset=chatty")
