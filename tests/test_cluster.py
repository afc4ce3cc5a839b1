"""Operating a cluster on real etcd: models, placement, a broken watch, and credentials."""

import json
import ssl
import subprocess
import urllib.request

import grpc
import pytest
from cluster import Cluster, Etcd, Wire, eventually
from harness import pb, services, weft

pytestmark = pytest.mark.cluster

ASK = {"prompt": "abc", "max_tokens": 4, "seed": 1}


@pytest.fixture
def tiny(tmp_path):
    """Makes the arguments of `weft model add` for a model with random weights."""

    def make(name, layers=1, **changes):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": layers, "num_attention_heads": 2}
        folder = tmp_path / f"{name}-{layers}"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 256, **sizes, **changes}))
        return ["model", "add", folder, f"--name={name}", "--random-weights"]

    return make


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, members=1) as running:
        yield running


def served(router):
    return [model["id"] for model in router.json("/v1/models")["data"]]


def problems(cluster, name):
    return next(model["problems"] for model in cluster.status()["models"] if model["name"] == name)


def test_models_are_placed_explained_replaced_and_removed(etcd, tiny):
    with Cluster(etcd) as cluster:
        cluster.controller()
        router = cluster.router()
        assert router.request("/health").status == 503
        cluster.worker("plain")
        cluster.worker("fast", "--labels=pool=fast")
        eventually(lambda: len(cluster.status()["workers"]) == 2)

        cluster.admin(*tiny("one"), "--selector=pool=fast", "--replicas=2", "--tp=2")
        eventually(lambda: problems(cluster, "one") == ["plain: not labelled pool=fast"])
        assert "hidden_act is gelu" in cluster.admin(*tiny("odd", hidden_act="gelu")).stderr
        # One block of its cache is larger than a worker's whole cache.
        cluster.admin(*tiny("odd", layers=1000, head_dim=512))
        eventually(lambda: any("--kv-cache" in problem for problem in problems(cluster, "odd")))
        assert "odd: plain: loading failed" in cluster.admin("status").stdout
        assert router.json("/v1/completions", {**ASK, "model": "odd"}, 503)["error"]["message"].startswith("no worker")
        assert "no model" in cluster.admin("model", "scale", "absent", 1).stderr
        assert "not a Hugging Face id" in cluster.admin("model", "add", "no/such/folder").stderr
        cluster.admin("model", "remove", "odd")

        def reply():
            return router.json("/v1/completions", {**ASK, "model": "one", "logprobs": 0})["choices"]

        old = reply()
        cluster.admin(*tiny("one", layers=2))
        # Every request succeeds while the new version loads on the spare worker.
        eventually(lambda: reply() != old and cluster.ready() == {"plain"})

        cluster.admin("model", "remove", "one")
        eventually(lambda: cluster.ready() == set() and served(router) == [])
        assert json.loads(cluster.admin("model", "list", "--json").stdout) == []


def test_a_watch_that_was_cut_catches_up_after_a_compaction(etcd, tiny):
    wire = Wire(int(etcd.urls[0].rsplit(":")[2]))
    with Cluster(etcd) as cluster:
        cluster.callback(wire.close)
        cluster.controller()
        router, first = cluster.router(f"--etcd=http://{wire.address}"), cluster.worker("first")
        cluster.admin(*tiny("old"))
        eventually(lambda: served(router) == ["old"])

        wire.whole.clear()
        eventually(lambda: "lost the store" in router.log)
        assert router.request("/v1/completions", ASK).headers["x-weft-worker"] == "first"
        first.process.terminate()
        cluster.worker("second")
        cluster.admin("model", "remove", "old")
        cluster.admin(*tiny("new"))
        eventually(lambda: cluster.ready() == {"second"})
        revision = json.loads(etcd.control("get", "anything").stdout)["header"]["revision"]
        assert etcd.control("compact", revision).returncode == 0

        wire.whole.set()
        eventually(lambda: served(router) == ["new"])
        assert router.request("/v1/completions", ASK).headers["x-weft-worker"] == "second"


def test_a_worker_that_loses_its_id_to_another_exits(etcd):
    with Cluster(etcd) as cluster:
        cluster.controller()
        first = cluster.worker("same")
        eventually(lambda: cluster.status()["workers"])
        cluster.worker("same")
        assert first.process.wait(timeout=60) == 1 and "another worker has registered" in first.log


@pytest.mark.parametrize("role", ["worker", "controller"])
def test_internal_services_do_not_open_beyond_loopback_without_a_token(role):
    refused = weft(role, "--host=0.0.0.0", "--grpc-port=0", "--etcd=http://127.0.0.1:1")
    assert refused.returncode == 1 and "needs --cluster-token" in refused.stderr


def certify(folder):
    """An authority, and a certificate from it for 127.0.0.1."""
    ca, ca_key, cert, key = (folder / name for name in ("ca.pem", "ca.key", "cert.pem", "cert.key"))
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    leaf = [
        "-CA",
        ca,
        "-CAkey",
        ca_key,
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    subprocess.run([*make, "-subj", "/CN=authority", "-keyout", ca_key, "-out", ca], check=True, capture_output=True)
    subprocess.run([*make, "-subj", "/CN=role", "-keyout", key, "-out", cert, *leaf], check=True, capture_output=True)
    return ca, cert, key


def test_a_cluster_with_every_credential(tmp_path, tiny):
    ca, cert, key = certify(tmp_path)
    etcd_tls = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}"]
    names = ["ETCD_CA", "ETCD_CERT", "ETCD_KEY", "TLS_CA", "TLS_CERT", "TLS_KEY"]
    env = {f"WEFT_{name}": str(path) for name, path in zip(names, [ca, cert, key] * 2, strict=True)}
    env |= {"WEFT_ETCD_USER": "root", "WEFT_ETCD_PASSWORD": "etcd-secret", "WEFT_CLUSTER_TOKEN": "cluster-secret\n"}
    with (
        Etcd(tmp_path, members=1, flags=etcd_tls, scheme="https") as etcd,
        Cluster(etcd, {**env, "WEFT_LOG": "weft=debug"}) as cluster,
    ):
        signed = [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]
        for step in ["user add root:etcd-secret", "role add root", "user grant-role root root", "auth enable"]:
            eventually(lambda step=step: etcd.control(*signed, *step.split()).returncode == 0)
        roles = [cluster.controller(), cluster.worker("w"), router := cluster.router("--api-keys=key-one,key-two")]
        stranger = cluster.router("--cluster-token=wrong")
        assert "token is missing or wrong" in cluster.admin("status", "--cluster-token=wrong", scheme="https").stderr
        assert cluster.admin(*tiny("one"), scheme="https").returncode == 0

        def post(api_key):
            request = urllib.request.Request(
                f"{router.url}/v1/completions", json.dumps({"prompt": "diaries " * 9}).encode()
            )
            request.add_header("Authorization", f"Bearer {api_key}")
            try:
                return json.load(urllib.request.urlopen(request, context=ssl.create_default_context(cafile=ca)))
            except urllib.error.HTTPError as error:
                return {"status": error.status}

        eventually(lambda: "usage" in post("key-one"))
        cached = [post(name)["usage"]["prompt_tokens_details"]["cached_tokens"] for name in ["key-one", "key-two"]]
        assert cached == [64, 0] and post("key-three") == {"status": 401}
        eventually(lambda: "token is missing or wrong" in stranger.log)
        cluster.worker("odd", "--cluster-token=wrong")
        mismatch = "odd: its cluster token is not the controller's"
        eventually(lambda: mismatch in cluster.admin("model", "scale", "one", 2, scheme="https").stdout)

        client = services.InferenceStub(
            grpc.secure_channel(router.grpc_address, grpc.ssl_channel_credentials(ca.read_bytes()))
        )
        with pytest.raises(grpc.RpcError, match="API key"):
            client.ListModels(pb.ListModelsRequest())
        flags = [f"--url=https://{router.grpc_address}", "--api-key=key-two", "--raw", "--json", "--max-tokens=2"]
        assert json.loads(weft("generate", "abc", *flags, env=env).stdout)["model"] == "one"
        logs = "".join(role.log for role in roles) + weft("router", "--help", env=env).stdout
        assert "dispatched" in logs and not any(word in logs for word in ["-secret", "key-one", "diaries"])
