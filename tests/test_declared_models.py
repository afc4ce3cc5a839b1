"""The commands with which a deployment keeps its models: apply, wait, and a drain that leaves no gap."""

import json
import subprocess

import pytest
from cluster import Cluster, Etcd, eventually, free_port
from harness import WEFT, Role

pytestmark = pytest.mark.cluster

CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def cluster(tmp_path):
    # The Hub is a closed port, so its models are those that `publish` puts into the cache.
    hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with Etcd(tmp_path, members=1) as etcd, Cluster(etcd, hub) as running:
        yield running


@pytest.fixture
def publish(tmp_path):
    """Makes a commit the newest of the model owner/tiny."""

    def commit(name):
        repository = tmp_path / "hub/models--owner--tiny"
        absent = ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
        files = {"refs/main": name, f"snapshots/{name}/config.json": json.dumps(CONFIG)}
        for path, text in (files | {f".no_exist/{name}/{file}": "" for file in absent}).items():
            (repository / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / path).write_text(text)

    commit("a" * 40)
    return commit


@pytest.fixture
def apply(cluster, publish, tmp_path):
    def write_and_apply(text, *flags):
        (tmp_path / "models.yaml").write_text(text)
        return cluster.admin("model", "apply", tmp_path / "models.yaml", *flags)

    return write_and_apply


def tiny(name, more=""):
    return f"- {{model: owner/tiny, name: {name}, random_weights: true, {more}}}\n"


def commits(cluster):
    return {model["name"]: model["revision"][0] for model in cluster.status()["models"]}


def test_a_default_preset_is_kept_in_the_spec_and_reaches_the_routers(cluster, apply):
    cluster.controller()
    cluster.worker("one")
    router = cluster.router()
    apply(tiny("smol", "default_preset: greedy"))
    cluster.admin("model", "scale", "smol", 1)
    cluster.admin("model", "wait", "smol")
    assert cluster.status()["models"][0]["default_preset"] == "greedy"
    eventually(lambda: router.request("/health").status == 200)
    assert router.complete("a", seed=1) == router.complete("a", seed=2) != router.complete("a", seed=1, temperature=9)

    apply(tiny("smol", "default_preset: unknown"))
    eventually(lambda: b"this router lacks a preset" in router.request("/v1/completions", {"prompt": "a"}).read())


def test_applying_again_keeps_each_commit_until_another_is_named(cluster, apply, publish):
    cluster.controller()
    apply(tiny("old"))
    publish("b" * 40)
    apply(tiny("old") + tiny("new"))
    assert commits(cluster) == {"old": "a", "new": "b"}
    apply(tiny("old", f"revision: {'b' * 40}"))
    assert commits(cluster) == {"old": "b", "new": "b"}
    assert "revision cannot be used" in apply(tiny("old", "revision: main")).stderr


def test_models_are_pruned_only_after_a_file_that_was_wholly_accepted(cluster, apply):
    cluster.controller()
    apply(tiny("old"))
    for text, reason in [
        ("", "it is empty"),
        (tiny("new", "replica: 2"), "unknown field `replica`"),
        (tiny("new") * 2, 'two models named "new"'),
        ("- model: no/such/folder\n" + tiny("new"), "no/such/folder: model cannot be used"),
    ]:
        refused = apply(text, "--prune")
        assert refused.returncode == 1 and reason in refused.stderr and "old" in commits(cluster)
    assert list(commits(cluster)) == ["new", "old"]
    assert "Removed old" in apply(tiny("new"), "--prune").stdout
    assert list(commits(cluster)) == ["new"]


def test_a_patient_command_outwaits_a_controllers_start(cluster):
    port = free_port()
    command = [WEFT, "status", f"--controller=127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--patience=60"], stdout=subprocess.PIPE, text=True) as patient:
        assert "cannot reach" in subprocess.run(command, capture_output=True, text=True).stderr
        with Role("controller", f"--grpc-port={port}", env=cluster.env):
            assert "Leader" in patient.communicate()[0]


def test_the_last_replica_serves_until_a_spare_has_come_and_loaded(cluster, apply):
    controller, router = cluster.controller(), cluster.router()
    apply(tiny("tiny"))
    assert "each replica needs a worker" in cluster.admin("model", "wait", "tiny", "--timeout=0").stderr
    cluster.worker("old")
    assert cluster.admin("model", "wait", "tiny").returncode == 0
    eventually(lambda: router.request("/health").status == 200)

    command = [WEFT, "drain", "--wait-for-spare=60", f"--controller={controller.grpc_address}"]
    with subprocess.Popen(command, env={"WEFT_ID": "old"}, stdout=subprocess.PIPE, text=True) as drain:
        cluster.worker("of another pool", "--labels=pool=other")
        eventually(lambda: len(cluster.status()["workers"]) == 2)
        assert drain.poll() is None and cluster.ready() == {"old"}
        cluster.worker("new")
        while drain.poll() is None:
            router.complete("abc", max_tokens=2)
        assert drain.stdout.read() == "old is drained\n"
    assert "old" not in cluster.ready() and router.complete("abc", max_tokens=2)
