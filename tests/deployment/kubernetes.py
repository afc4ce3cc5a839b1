"""The chart on a real cluster, in a namespace of its own. `make test-kubernetes` builds the images and runs these.

They run in order, on one release. Replies are compared bit for bit, so the nodes need one instruction set.
"""

import contextlib
import json
import os
import secrets
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import eventually
from harness import ROOT, SMOL

NAMESPACE = f"weft-test-{secrets.token_hex(3)}"
API = f"/api/v1/namespaces/{NAMESPACE}"
WORKERS = "app.kubernetes.io/component=worker"
GRPC, HTTP = "--url=http://weft:50051", "--url=http://weft:8000/v1"
TOKENS = 32
SMALL = {"model": SMOL, "name": "smol"}


def run(*command, input=None, check=True):
    result = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def kubectl(*arguments, **options):
    return run("kubectl", f"--namespace={NAMESPACE}", *arguments, **options).stdout


def helm(*arguments, **options):
    return run("helm", f"--namespace={NAMESPACE}", *arguments, **options)


def deploy(*flags, wait=True, check=True, **values):
    """Installs or upgrades. Values stay until they are given again."""
    files = [ROOT / "tests/deployment/small.yaml", *filter(None, [os.environ.get("VALUES")])]
    image = {"repository": os.environ["REPOSITORY"], "tag": os.environ["TAG"]}
    if "--install" in flags:
        flags = [*flags, *(f"--values={file}" for file in files)]
    flags = [*flags, "--reuse-values", "--values=-", *(["--wait", "--wait-for-jobs", "--timeout=15m"] if wait else [])]
    return helm("upgrade", "weft", ROOT / "helm", *flags, input=json.dumps({"image": image, **values}), check=check)


def pods(selector="app.kubernetes.io/instance=weft"):
    listed = json.loads(kubectl("get", "pods", f"--selector={selector}", "--output=json"))["items"]
    return {pod["metadata"]["name"]: pod for pod in listed}


def is_ready(pod):
    return any(one["type"] == "Ready" and one["status"] == "True" for one in pod["status"].get("conditions", []))


def restarts():
    counts = {name: pod["status"].get("containerStatuses", []) for name, pod in pods().items()}
    return {name for name, containers in counts.items() if any(one["restartCount"] for one in containers)}


def weft(*arguments):
    """Runs a command in a pod, and so through the Services, which a forwarded port would go round."""
    return kubectl("exec", "client", "--", "weft", *arguments)


def start_client():
    """A pod with the helm test's settings, in which `weft generate` waits for a prompt for ever."""
    test = helm("get", "hooks", "weft").stdout
    spec = json.loads(kubectl("create", "--dry-run=client", "--output=json", "--filename=-", input=test))["spec"]
    container = {**spec.pop("initContainers")[0], "name": "client", "args": ["generate", GRPC], "stdin": True}
    labels = {"app.kubernetes.io/name": "weft", "app.kubernetes.io/instance": "weft"}
    client = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client", "labels": labels}}
    kubectl("create", "--filename=-", input=json.dumps({**client, "spec": {**spec, "containers": [container]}}))
    kubectl("wait", "--for=condition=Ready", "pod/client", "--timeout=5m")


def status():
    return json.loads(weft("status", "--json", "--patience=30"))


def settle(workers):
    """Waits until there are so many worker pods, each of which serves the model, and no pod is on its way out."""

    def has_settled():
        serving = {one["id"] for one in status()["workers"] if (one["state"], one["draining"]) == ("ready", False)}
        is_leaving = any("deletionTimestamp" in pod["metadata"] for pod in pods().values())
        return len(serving) == workers and serving == set(pods(WORKERS)) and not is_leaving

    eventually(has_settled, seconds=600)


def story():
    return weft("generate", GRPC, "--model=smol", "--seed=1", "--ignore-eos", f"--max-tokens={TOKENS}", "Tell a story.")


def bench(url):
    """Streams twice two replies, on one connection if by gRPC, and gives their number if all were whole."""
    shape = ["--workload=single", "--streams=2", "--runs=2", "--input-tokens=16", f"--output-tokens={TOKENS}"]
    (summary,) = json.loads(weft("bench", url, "--model=smol", "--json", *shape))["workloads"]
    assert summary["mean_output_tokens"] == TOKENS
    return 4


@contextlib.contextmanager
def no_request_lost():
    """Keeps clients streaming that never try again. One requires each reply to be the undisturbed one."""
    undisturbed, stop = story(), threading.Event()

    def compare():
        assert story() == undisturbed
        return 1

    def repeat(send):
        count = send()
        while not stop.is_set():
            count += send()
        return count

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(repeat, send) for send in (compare, lambda: bench(GRPC), lambda: bench(HTTP))]
        try:
            yield
        finally:
            stop.set()
        print(f"{sum(client.result() for client in clients)} streams, none lost")


@pytest.fixture(scope="module", autouse=True)
def release(request):
    run("kubectl", "create", "namespace", NAMESPACE)
    try:
        kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        deploy("--install")
        start_client()
        yield
    finally:
        print(kubectl("get", "pods", check=False), kubectl("events", "--types=Warning", check=False))
        if request.session.testsfailed:
            print(kubectl("logs", "--selector=app.kubernetes.io/instance=weft", "--prefix", "--tail=10", check=False))
        helm("uninstall", "weft", check=False)
        run("kubectl", "delete", "namespace", NAMESPACE, "--wait=false")


def test_it_installs_passes_its_test_and_streams_by_both_apis():
    assert "Succeeded" in helm("test", "weft").stdout
    assert "Paris" in weft("generate", GRPC, "--temperature=0", "--max-tokens=16", "What is the capital of France?")
    assert bench(HTTP)
    with pytest.raises(AssertionError, match="API key"):
        weft("generate", GRPC, "--api-key=wrong", "Hello")
    settle(2)
    assert not restarts()


def test_the_metrics_service_leads_to_every_role():
    selected = ["--selector=kubernetes.io/service-name=weft-metrics", "--output=jsonpath={..targetRef.name}"]
    targets = kubectl("get", "endpointslices", *selected).split()
    assert sorted(name.split("-")[1] for name in targets) == sorted(["router", "controller", "worker"] * 2)
    for name in targets:
        assert "weft_store_connected 1" in kubectl("get", "--raw", f"{API}/pods/{name}:9464/proxy/metrics")


def test_deleting_a_worker_loses_no_request():
    with no_request_lost():
        for haste in ([], ["--force", "--grace-period=0"]):
            kubectl("delete", "pod", min(pods(WORKERS)), *haste)
            settle(2)


def test_a_rolling_upgrade_of_every_pod_loses_no_request_and_no_credential():
    def credentials():
        return kubectl("get", "secret", "weft-credentials", "weft-etcd", "--output=jsonpath={.items[*].data}")

    def processes():
        return {
            pod["metadata"]["uid"] for pod in pods().values() if is_ready(pod) and "ownerReferences" in pod["metadata"]
        }

    kept, old = credentials(), processes()
    with no_request_lost():
        deploy(**{part: {"podAnnotations": {"upgraded": "1"}} for part in ("router", "controller", "worker", "etcd")})
        settle(2)
    assert credentials() == kept and not old & processes()


def test_scaling_the_pool_loses_no_request():
    with no_request_lost():
        for workers in (3, 1):
            deploy(worker={"replicas": workers})
            settle(workers)


def test_even_the_only_worker_is_replaced_without_a_gap():
    with no_request_lost():
        kubectl("delete", "pod", min(pods(WORKERS)))
        settle(1)


def test_a_model_that_cannot_load_shows_why_and_goes_with_the_next_upgrade():
    deploy(wait=False, worker={"replicas": 2}, models=[SMALL, {"model": "distilbert/distilgpt2", "name": "odd"}])
    eventually(lambda: "loading failed" in weft("status"), seconds=600)
    print(shown := weft("status"))
    assert "gpt2" in shown.split("loading failed")[1].lower()
    eventually(lambda: sorted(map(is_ready, pods(WORKERS).values())) == [False, True])
    assert story()

    deploy(models=[SMALL])
    settle(2)
    assert [model["name"] for model in status()["models"]] == ["smol"]
    assert not restarts()


def test_etcds_members_cannot_be_changed():
    members = json.loads(kubectl("get", "statefulsets", "--output=json"))["items"] or pytest.skip("etcd is external")
    refused = deploy(check=False, etcd={"replicas": 7})
    assert f"etcd.replicas: must stay {members[0]['spec']['replicas']}" in refused.stderr


def test_the_api_server_accepts_every_optional_part():
    # Without the Prometheus Operator's two kinds, which a cluster need not know.
    flags = ["--set=telemetry.serviceMonitor.enabled=false,telemetry.alerts.enabled=false"]
    rendered = helm("template", "all", ROOT / "helm", f"--values={ROOT}/tests/deployment/everything.yaml", *flags)
    accepted = kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", input=rendered.stdout)
    assert all(kind in accepted for kind in ("ingress", "horizontalpodautoscaler", "all-weft-collector"))
