"""Starting a model from a folder, and each way in which that can fail."""

import json
import socket

import pytest
from harness import refusal


@pytest.fixture
def folder(tmp_path, smol_folder):
    for file in smol_folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


def replace(path, content):
    path.unlink()
    path.write_bytes(content)


def test_truncated_weights(folder):
    with (folder / "model.safetensors").open("rb") as weights:
        replace(folder / "model.safetensors", weights.read(10**6))
    assert "model.safetensors: it is truncated" in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "its architecture is GPT2LMHeadModel, and Weft supports Llama"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope type is dynamic"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 31}, "no tensor model.layers.30"),
        ({"intermediate_size": 1024}, "has shape [1536, 576], but config.json implies [1024, 576]"),
        ({"intermediate_size": 2**20, "num_hidden_layers": 1000}, "does not fit in memory"),
    ],
)
def test_a_config_that_cannot_be_served(folder, change, cause):
    config = json.loads((folder / "config.json").read_text())
    replace(folder / "config.json", json.dumps({**config, **change}).encode())
    assert cause in refusal(folder)


def test_a_cache_that_does_not_fit(folder):
    assert "--kv-cache 100.00 TiB does not fit" in refusal(folder, env={"WEFT_KV_CACHE": "100TiB"})


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = refusal(folder, f"--http-port={taken.getsockname()[1]}")
    assert "--http-port" in message and "in use" in message
