"""Metrics, traces and logs, as a scraper, a collector and a log shipper get them."""

import contextlib
import json
import socket
import subprocess
import threading
import urllib.error
import urllib.request

import grpc
import pytest
from cluster import Cluster, Etcd, eventually
from harness import Server, pb, refusal, weft
from telemetry import Collector, Scrape, tiny_model
from test_cluster import certify

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"
REQUESTS = "gen_ai_server_request_duration_seconds_count"
SHORT = {"prompt": "abc", "max_tokens": 4, "ignore_eos": True}
ENDLESS = {"prompt": "abc", "max_tokens": 150_000, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def tiny(tmp_path):
    return tiny_model(tmp_path / "tiny")


def serve(model, *flags, env=None):
    return Server(
        "--random-weights", "--threads=1", "--kv-cache=64MiB", "--metrics-port=0", *flags, model=model, env=env
    )


def post(server, body, **headers):
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request)


def scrape_after(server, requests):
    """A call is counted when the router has let go of it, which may be after its caller has the reply."""
    return eventually(lambda: (scrape := Scrape(server)).total(REQUESTS) == requests and scrape)


def test_metrics_count_what_callers_were_told_and_otlp_has_the_same(tiny):
    with Collector() as collector, serve(tiny, "--workers=2", "--no-speculation", env=collector.env) as server:
        body = {"prompt": "x" * 70, "max_tokens": 9, "ignore_eos": True}
        usages = [server.json("/v1/completions", {**body, "n": n})["usage"] for n in (1, 2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]
        server.score([1, 2, 3])
        scrape = scrape_after(server, 3)

        assert scrape.by(REQUESTS, "gen_ai_operation_name") == {"text_completion": 2, "score": 1}
        tokens = [
            scrape.total(f"weft_router_{kind}_tokens_total") for kind in ("input", "output", "cached", "predicted")
        ]
        assert tokens == [70 + 70 + 3, 9 + 2 * 9, 64, 64]
        for timing, count in [("time_to_first_token", 2), ("time_per_output_token", 3)]:
            assert scrape.by(f"gen_ai_server_{timing}_seconds_count", "gen_ai_request_model") == {"smol": count}
        assert scrape.total("weft_worker_queue_duration_seconds_count") == 4
        computed = {"cached": 2 * 64, "prefill": 70 + 2 * 6 + 3, "decode": 3 * 8}
        eventually(lambda: Scrape(server).by("weft_worker_tokens_total", "weft_phase") == computed)
        assert scrape.by("weft_worker_steps_total", "weft_worker_id").keys() == {"worker-0", "worker-1"}

        seen = len(collector.exports["/v1/metrics"])
        eventually(lambda: len(collector.exports["/v1/metrics"]) > seen + 1)
        exported = collector.metrics()
        names = {name.replace(".", "_") + ("_seconds" if one.unit == "s" else "") for name, one in exported.items()}
        assert names == {family.name for family in scrape.families} - {"target_info"}
        assert [point.as_double for point in exported["weft.router.output_tokens"].sum.data_points] == [27]


def test_accepted_drafts_make_up_the_tokens_that_were_not_decoded(tiny):
    with serve(tiny) as server:
        server.complete("a" * 20, max_tokens=40, temperature=0, logit_bias={str(ord("a")): 100})

        def counts():
            scrape = Scrape(server)
            drafts = [scrape.total(f"weft_worker_{kind}_tokens_total") for kind in ("accepted", "drafted")]
            return scrape.total("weft_worker_tokens_total", weft_phase="decode"), *drafts

        eventually(lambda: sum(counts()[:2]) == 40 - 1, seconds=10)
        assert 0 < counts()[1] <= counts()[2]


def test_each_way_of_failing_is_counted_alike_by_both_apis(tiny):
    with serve(tiny, "--max-streams=2") as server:
        for status, model, sampling in [(400, "", {"top_p": 2}), (404, "made-up", {}), (429, "", {"n": 3})]:
            server.json("/v1/completions", {**SHORT, "model": model, **sampling}, status)
            with pytest.raises(grpc.RpcError):
                server.grpc.Generate(pb.GenerateRequest(prompt="abc", model=model, sampling=sampling))
        server.request("/v1/completions", {**ENDLESS, "stream": True}).close()
        with pytest.raises(grpc.RpcError):
            server.grpc.Generate(
                pb.GenerateRequest(prompt="a", ending={"max_tokens": 150_000, "ignore_eos": True}), 0.5
            )

        scrape = scrape_after(server, 8)
        kinds = ["invalid_argument", "not_found", "resource_exhausted", "cancelled"]
        assert scrape.by(REQUESTS, "error_type") == dict.fromkeys(kinds, 2)
        assert scrape.by(REQUESTS, "gen_ai_request_model") == {"smol": 6, None: 2}
        assert not scrape.samples("gen_ai_server_time_per_output_token_seconds_count")
        eventually(lambda: Scrape(server).total("weft_worker_cache_blocks", weft_state="used") == 0)


def test_nothing_that_a_caller_wrote_is_exported_or_logged(tiny):
    flags = ["--api-keys=private-key", "--log=weft=debug", "--log-format=json"]
    with Collector() as collector, serve(tiny, *flags, env=collector.env) as server:
        assert server.request("/metrics").status == 401
        headers = {"Authorization": "Bearer private-key", "traceparent": TRACEPARENT}
        body = {"prompt": "private prompt", "user": "private user"}
        post(server, {**body, "structured_outputs": {"choice": ["private yes", "private no"]}}, **headers).read()
        for wrong in [{"model": "private"}, {"structured_outputs": {"regex": "private("}}]:
            with pytest.raises(urllib.error.HTTPError):
                post(server, {**body, **wrong}, **headers)
        scrape_after(server, 3)
        scraped = urllib.request.urlopen(urllib.request.Request(f"{server.url}/metrics", None, headers)).read().decode()
        server.process.terminate()
        assert server.process.wait(timeout=60) == 0

        assert {"compile", "decode"} < {span.name for span in collector.spans(TRACE)} and REQUESTS in scraped
        assert "private" not in str(collector.exports) + scraped + server.log
        lines = [json.loads(line) for line in server.log.splitlines()]
        traced = {line["message"] for line in lines if line.get("trace_id") == TRACE}
        assert traced == {"dispatched", "stream ended", "request ended"}


def test_the_callers_choice_not_to_sample_holds_and_a_broken_header_begins_a_new_trace(tiny):
    with Collector() as collector, serve(tiny, env=collector.env) as server:
        post(server, SHORT, traceparent=f"00-{TRACE}-{CALLER}-00").read()
        request_id = post(server, SHORT, traceparent=f"00-{TRACE}-short-01").headers["x-request-id"]
        eventually(lambda: len(collector.spans()) >= 6)
        root, *rest = collector.spans()
        assert (root.parent, root.attributes["weft.request.id"]) == ("", request_id) and root.trace != TRACE
        assert [span.name for span in rest if span.trace == root.trace] == [
            "route",
            "attempt",
            "queue",
            "prefill",
            "decode",
        ]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(tiny, protocol):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            # Longer than the test may take, so that whatever waits for an export fails it.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_METRIC_EXPORT_INTERVAL": "10",
        }
        with serve(tiny, env=env) as server:
            for _ in range(50):
                server.complete(**SHORT)
            assert scrape_after(server, 50).by(REQUESTS, "error_type") == {None: 50}
            assert "SpanDroppingStarted" in server.log
            server.process.terminate()
            assert server.process.wait(timeout=60) == 0


@pytest.mark.parametrize(
    "name, value",
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4317"),
        ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/json"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such.pem"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
    ],
)
def test_a_wrong_variable_is_named(tiny, name, value):
    with Collector() as collector:
        assert name in refusal(tiny, "--random-weights", env={**collector.env, name: value})


def test_the_last_words_are_json_too():
    result = weft("serve", "no/such/folder", "--log-format=json", "--http-port=0", "--grpc-port=0")
    last = json.loads(result.stderr.splitlines()[-1])
    assert (result.returncode, last["level"]) == (1, "ERROR") and "no/such/folder" in last["message"]


def test_bash_completes_a_roles_flag():
    script = weft("completions", "bash").stdout
    ask = "COMP_WORDS=(weft worker --metr); COMP_CWORD=2; _weft weft --metr worker; echo ${COMPREPLY[@]}"
    assert subprocess.run("bash", input=f"{script}\n{ask}", capture_output=True, text=True).stdout == "--metrics-port\n"


@pytest.mark.cluster
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_exports_take_certificates_headers_compression_and_names(tiny, tmp_path, protocol):
    tls = certify(tmp_path)
    settings = dict(zip(["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"], map(str, tls), strict=True))
    settings |= {"HEADERS": "x-tenant=blue", "COMPRESSION": "gzip"}
    env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
    env |= {"OTEL_SERVICE_NAME": "mine", "OTEL_RESOURCE_ATTRIBUTES": "team=red", "OTEL_METRICS_EXPORTER": "none"}
    with Collector(protocol, tls) as collector, serve(tiny, env=collector.env | env) as server:
        server.complete(**SHORT)
        server.process.terminate()
        server.process.wait(timeout=60)
        resource = collector.spans()[0].resource
        assert (resource["service.name"], resource["team"], collector.headers[0]["x-tenant"]) == ("mine", "red", "blue")
        assert not collector.exports["/v1/metrics"]


@contextlib.contextmanager
def endless_stream(router, api):
    """Reads a traced stream in the background, and cancels it at the end."""
    if api == "grpc":
        request = pb.GenerateRequest(prompt="abc", ending={"max_tokens": ENDLESS["max_tokens"], "ignore_eos": True})
        stream = router.grpc.GenerateStream(request, metadata=[("traceparent", TRACEPARENT)])
        cancel = stream.cancel
    else:
        stream = post(router, {**ENDLESS, "stream": True}, traceparent=TRACEPARENT)
        cancel = stream.close
    done = threading.Event()

    def read():
        for _ in stream:
            if done.wait(0.001):
                return cancel()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    yield
    done.set()
    reader.join()


@pytest.mark.cluster
@pytest.mark.parametrize("api, protocol", [("http", "grpc"), ("grpc", "http/protobuf")])
def test_one_trace_follows_a_request_over_a_crash_and_a_drain(tiny, tmp_path, api, protocol):
    with (
        Collector(protocol) as collector,
        Etcd(tmp_path, members=1) as etcd,
        Cluster(etcd, {**collector.env, "WEFT_LOG_FORMAT": "json", "WEFT_METRICS_PORT": "0"}) as cluster,
    ):
        cluster.controller()
        router, workers = cluster.router(), {name: cluster.worker(name) for name in "abc"}
        cluster.admin("model", "add", tiny, "--name=tiny", "--random-weights", "--replicas=3")
        eventually(lambda: Scrape(router).total("weft_router_workers") == 3)

        def decoding(count):
            """The process of that many-th worker, once it has made a token."""
            prefill = eventually(lambda: collector.spans(TRACE, "prefill")[count - 1 :])[0]
            return next(one.process for one in workers.values() if is_from(prefill, one))

        def is_from(span, role):
            return span.resource["service.instance.id"].endswith(f"/{role.process.pid}")

        with endless_stream(router, api):
            decoding(1).kill()
            decoding(2).terminate()
            decoding(3)
        eventually(
            lambda: collector.spans(TRACE, "text_completion tiny") and len(collector.spans(TRACE, "decode")) == 2
        )

        root = collector.spans(TRACE)[0]
        assert (root.name, root.parent, root.resource["service.name"]) == (
            "text_completion tiny",
            CALLER,
            "weft-router",
        )
        steps = [span for span in collector.spans(TRACE) if span.parent == root.id]
        assert [span.name for span in steps] == ["route", "attempt", "failover", "attempt", "failover", "attempt"]
        attempts, failovers = steps[1::2], steps[2::2]
        assert [span.failed for span in attempts] == [True, False, False]
        assert [span.attributes["weft.failover.reason"] for span in failovers] == ["lost", "drained"]
        assert 0 < failovers[0].attributes["weft.resumed_tokens"] <= root.attributes["gen_ai.usage.output_tokens"]
        for attempt in attempts:
            stages = [span for span in collector.spans(TRACE) if span.parent == attempt.id]
            assert [span.name for span in stages] == ["queue", "prefill", "decode"][: 2 if attempt.failed else 3]
            assert all(is_from(span, workers[attempt.attributes["weft.worker.id"]]) for span in stages)
            assert attempt.began <= stages[0].began <= stages[0].ended == stages[1].began < stages[1].ended

        assert Scrape(router).by("weft_router_failovers_total", "weft_failover_reason") == {"lost": 1, "drained": 1}
        lines = map(json.loads, router.log.splitlines())
        assert [line["trace_id"] for line in lines if line.get("message", "").startswith("lost a stream")] == [TRACE]


@pytest.mark.cluster
def test_a_worker_whose_model_cannot_load_stays_alive_says_why_and_takes_another(tiny, tmp_path):
    with Etcd(tmp_path, members=1) as etcd, Cluster(etcd, {"WEFT_METRICS_PORT": "0"}) as cluster:
        controller, worker = cluster.controller(), cluster.worker("w")
        broken = tiny_model(tmp_path / "broken", num_hidden_layers=1000, head_dim=512)
        cluster.admin("model", "add", broken, "--name=broken", "--random-weights")
        eventually(lambda: "--kv-cache" in cluster.admin("status").stdout and "--kv-cache" in worker.log)
        assert Scrape(controller).total("weft_controller_workers", weft_state="failed") == 1
        assert urllib.request.urlopen(worker.addresses["Metrics"].replace("/metrics", "/live")).status == 200

        for gone, model in [("broken", "first"), ("first", "second")]:
            cluster.admin("model", "remove", gone)
            cluster.admin("model", "add", tiny, f"--name={model}", "--random-weights")
            for role, name in [(worker, "weft_worker_steps_total"), (controller, "weft_controller_replicas")]:
                eventually(lambda r=role, n=name, m=model: list(Scrape(r).by(n, "gen_ai_request_model")) == [m])
