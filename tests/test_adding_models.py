"""What `weft model add` refuses at once, and what becomes of a folder whose files change afterwards."""

import base64
import json
import shutil

import numpy
import pytest
from checkpoints import CONFIG, checkpoint, safetensors_file, sharded, weights, write
from cluster import Cluster, Etcd, eventually
from hub import MODEL, Hub

pytestmark = pytest.mark.cluster

WEIGHTS = "model.safetensors"


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, members=1) as running:
        yield running


@pytest.fixture
def hub(tmp_path):
    with Hub(checkpoint(), tmp_path / "home") as running:
        yield running


@pytest.fixture
def cluster(etcd, hub):
    with Cluster(etcd, hub.env) as running:
        running.controller()
        yield running


def test_a_checkpoint_that_no_worker_could_load_is_refused(cluster, hub, tmp_path):
    without_a_shard = {WEIGHTS: None} | sharded(weights(), ["a.safetensors", "b.safetensors"]) | {"b.safetensors": None}
    anywhere = [
        ({"config.json": CONFIG | {"architectures": ["GPT2LMHeadModel"]}}, "its architecture is GPT2LMHeadModel"),
        ({WEIGHTS: None, "pytorch_model.bin": b"pickle"}, "has no model.safetensors"),
        (without_a_shard, "has no b.safetensors"),
        ({"tokenizer.json": "{"}, "tokenizer.json"),
        ({"chat_template.jinja": "{% for %}"}, "cannot understand the chat template"),
        ({"generation_config.json": {"top_p": 7}}, "generation_config.json"),
    ]
    in_a_folder = [
        ({WEIGHTS: safetensors_file(weights())[:-1]}, "it is truncated"),
        ({"config.json": CONFIG | {"num_hidden_layers": 2}}, "no tensor model.layers.1"),
    ]
    for number, (changes, cause) in enumerate(anywhere + in_a_folder):
        assert cause in cluster.admin("model", "add", write(tmp_path / str(number), changes)).stderr
    for changes, cause in anywhere:
        hub.files = checkpoint(changes)
        assert cause in cluster.admin("model", "add", MODEL).stderr
        shutil.rmtree(hub.cache)

    hub.files = checkpoint()
    assert "--tp 3 is more than" in cluster.admin("model", "add", MODEL, "--tp=3").stderr
    assert cluster.status()["models"] == []
    assert cluster.admin("model", "add", MODEL, "--tp=2").returncode == 0 and not hub.downloads(WEIGHTS)


def weights_file(norm_seed, padding):
    """With padding, the file is too large to be hashed whole."""
    changed = {"model.norm.weight": weights(norm_seed)["model.norm.weight"]}
    return {WEIGHTS: safetensors_file(weights() | changed | {"unused": numpy.zeros(padding, "uint8")})}


@pytest.mark.parametrize(("part", "padding"), [("weights", 1), ("weights", 65 << 20), ("chat template", 1)])
def test_a_folder_whose_files_changed_is_not_loaded(cluster, tmp_path, part, padding):
    folder = write(tmp_path / "model", weights_file(0, padding))
    cluster.admin("model", "add", folder, "--name=tiny")
    write(folder, weights_file(1, padding) if part == "weights" else {"chat_template.jinja": "{{ messages }}"})
    cause = "its weights have changed" if part == "weights" else "chat template has changed"
    cluster.worker("w")
    eventually(lambda: cause in cluster.admin("status").stdout or cluster.ready())
    assert not cluster.ready()

    cluster.admin("model", "add", folder, "--name=tiny")
    eventually(cluster.ready)


def test_a_fresh_copy_with_other_files_beside_it_is_the_same_model(cluster, tmp_path):
    folder = write(tmp_path / "model")
    cluster.admin("model", "add", folder, "--name=tiny")
    revision = cluster.status()["models"][0]["revision"]
    write(folder, {"README.md": "Notes", "checkpoint-100/model.safetensors": b"other"})
    cluster.worker("w")
    eventually(cluster.ready)
    cluster.admin("model", "add", folder, "--name=tiny")
    assert cluster.status()["models"][0]["revision"] == revision


def test_a_record_with_a_revision_made_from_file_times_is_still_served(cluster, etcd, tmp_path):
    cluster.admin("model", "add", write(tmp_path / "model"), "--name=tiny")
    stored = json.loads(etcd.control("get", "weft/models/tiny").stdout)["kvs"][0]["value"]
    record = json.loads(base64.b64decode(stored))
    record["record"]["source"]["revision"] = "5e" * 20
    etcd.control("put", "weft/models/tiny", json.dumps(record, separators=(",", ":")))
    cluster.worker("w")
    router = cluster.router()
    eventually(lambda: router.request("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).status == 200)
