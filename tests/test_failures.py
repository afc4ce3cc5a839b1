"""Each part of a real cluster fails under load, and no client can tell."""

import contextlib
import itertools
import json
import signal
import threading
import time

import pytest
from cluster import Cluster, Etcd, Wire, eventually, free_port
from harness import SMOL, pb

pytestmark = pytest.mark.cluster

STORY = {"messages": [{"role": "user", "content": "Tell me a long story."}], "max_tokens": 48, "temperature": 0.9}
SCHEMA = {"type": "array", "items": {"enum": ["apple pie", "plum", "pear", 7, None]}, "minItems": 12}
REQUESTS = [
    {**STORY, "seed": 1, "structured_outputs": {"json": SCHEMA}, "logprobs": True},
    {**STORY, "seed": 2, "repetition_penalty": 1.2, "frequency_penalty": 0.5, "dry_multiplier": 0.8},
    {**STORY, "seed": 3, "mirostat_mode": 2, "mirostat_eta": 0.5},
    {**STORY, "seed": 4, "n": 2, "top_p": 0.9},
]


def stream(router, request):
    """Each choice's text and logprobs, and the longest wait for a piece."""
    last, pause, choices = time.monotonic(), 0, {}
    response = router.request("/v1/chat/completions", {**request, "stream": True})
    assert response.status == 200, response.read()
    for line in filter(bytes.strip, response):
        pause, last = max(pause, time.monotonic() - last), time.monotonic()
        if line.strip() == b"data: [DONE]":
            return choices, pause
        chunk = json.loads(line.removeprefix(b"data: "))
        assert "error" not in chunk, chunk
        for choice in chunk["choices"]:
            text, logprobs = choices.get(choice["index"], ("", []))
            more = choice["logprobs"]["content"] if choice["logprobs"] else []
            choices[choice["index"]] = (text + choice["delta"]["content"], logprobs + more)
    raise AssertionError("the stream was cut off")


class Rig:
    def __init__(self, cluster, etcd):
        self.cluster, self.etcd, self.workers, self.wires = cluster, etcd, {}, {}
        cluster.controller()
        cluster.controller()
        self.router = cluster.router()
        assert cluster.admin("model", "add", SMOL, "--name=smol", "--replicas=3").returncode == 0
        for name in "abc":
            self.start_worker(name)
        self.wait_until_whole()
        self.undisturbed = [stream(self.router, request)[0] for request in REQUESTS]

    def start_worker(self, name):
        """A worker that can be cut off from the routers and from etcd."""
        port = free_port()
        self.wires[name] = [Wire(port), *(Wire(int(url.rsplit(":")[2])) for url in self.etcd.urls)]
        inward, *outward = self.wires[name]
        for wire in self.wires[name]:
            self.cluster.callback(wire.close)
        etcd = ",".join(f"http://{wire.address}" for wire in outward)
        self.workers[name] = self.cluster.worker(
            name, f"--grpc-port={port}", f"--advertise={inward.address}", f"--etcd={etcd}"
        )

    def routed_to(self):
        return sum(model.workers for model in self.router.grpc.ListModels(pb.ListModelsRequest()).models)

    def wait_until_whole(self):
        eventually(lambda: self.cluster.ready() == set("abc") and self.routed_to() == 3)

    @contextlib.contextmanager
    def under_load(self, fault):
        """Streams all requests over and over, from before the block until after it."""
        stop, results, errors = threading.Event(), [], []

        def client(index):
            try:
                while not stop.is_set():
                    results.append((index, *stream(self.router, REQUESTS[index])))
            except Exception as error:
                errors.append(error)

        clients = [threading.Thread(target=client, args=[index]) for index in range(len(REQUESTS))]
        for one in clients:
            one.start()
        try:
            time.sleep(0.5)
            yield
        finally:
            stop.set()
            for one in clients:
                one.join()
        assert not errors
        assert all(choices == self.undisturbed[index] for index, choices, _ in results)
        print(f"{fault}: {len(results)} replies, longest pause {max(pause for *_, pause in results):.2f} s")
        self.wait_until_whole()

    @contextlib.contextmanager
    def losing_streams(self):
        """Makes sure that the fault did strike a stream."""
        before = self.router.log.count("lost a stream")
        yield
        eventually(lambda: self.router.log.count("lost a stream") > before)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd, Cluster(etcd) as cluster:
        yield Rig(cluster, etcd)


def test_no_fault(rig):
    with rig.under_load("no fault"):
        time.sleep(2)
    assert "lost a stream" not in rig.router.log


def test_a_worker_is_killed_and_restarted(rig):
    with rig.under_load("kill -9"):
        with rig.losing_streams():
            rig.workers["a"].process.kill()
        rig.start_worker("a")


def test_a_worker_freezes(rig):
    with rig.under_load("freeze"):
        with rig.losing_streams():
            rig.workers["b"].process.send_signal(signal.SIGSTOP)
        eventually(lambda: "b" not in rig.cluster.ready())
        rig.workers["b"].process.send_signal(signal.SIGCONT)


def test_a_worker_is_cut_off(rig):
    with rig.under_load("partition"):
        with rig.losing_streams():
            for wire in rig.wires["c"]:
                wire.whole.clear()
        eventually(lambda: "c" not in rig.cluster.ready())
        for wire in rig.wires["c"]:
            wire.whole.set()
    assert rig.workers["c"].log.count("loading smol") == 1


def test_a_worker_is_terminated(rig):
    before = rig.router.log.count("lost a stream")
    with rig.under_load("SIGTERM"):
        rig.workers["a"].process.terminate()
        assert rig.workers["a"].process.wait(timeout=20) == 0
        assert "a" not in rig.cluster.ready() and rig.router.log.count("lost a stream") == before
        rig.start_worker("a")


def test_a_worker_is_drained(rig):
    with rig.under_load("drain"):
        assert rig.cluster.admin("drain", "b").stdout == "b is drained\n"
        assert rig.routed_to() == 2 and rig.cluster.status()["models"][0]["problems"] == ["b: drained"]
        rig.cluster.admin("drain", "b", "--undo")


def test_the_leading_controller_is_killed(rig):
    leader = rig.cluster.status()["leader"]
    with rig.under_load("controller"):
        (process,) = [one.process for one in rig.cluster.controllers if one.grpc_address == leader]
        process.kill()
        process.wait()
        rig.cluster.admin("model", "scale", "smol", 2)
        eventually(lambda: len(rig.cluster.ready()) == 2)
        rig.cluster.admin("model", "scale", "smol", 3)
    assert rig.cluster.status()["leader"] not in ("", leader)


def test_the_leader_of_etcd_is_killed(rig):
    leader = rig.etcd.leader()
    with rig.under_load("etcd's leader"):
        rig.etcd.members[leader].kill()
        rig.etcd.members[leader].wait()
        assert rig.etcd.leader() != leader and rig.cluster.ready() == set("abc")
        rig.etcd.members[leader] = rig.etcd.launch(leader)


def test_all_of_etcd_stops_for_30_seconds(rig):
    loads = [worker.log.count("loading smol") for worker in rig.workers.values()]
    with rig.under_load("all of etcd"):
        for pause, sign in zip([30, 0], [signal.SIGSTOP, signal.SIGCONT], strict=True):
            for member in rig.etcd.members:
                member.send_signal(sign)
            time.sleep(pause)
        rig.wait_until_whole()
    assert [worker.log.count("loading smol") for worker in rig.workers.values()] == loads


def test_a_second_router_restarts(rig):
    with rig.under_load("second router"):
        for request, expected in itertools.islice(zip(REQUESTS, rig.undisturbed, strict=True), 2):
            second = rig.cluster.router()
            eventually(lambda second=second: second.request("/health").status == 200)
            assert stream(second, request)[0] == expected
            second.process.kill()
