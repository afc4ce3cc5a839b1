"""No secret shows in a log, an error or the help, however wrongly it is given."""

import base64
import socket

import pytest
from checkpoints import SMALL, write
from cluster import eventually
from harness import Server, weft
from hub import Answer, Loopback

SECRET = "hunter2"
KEY = f"-----BEGIN PRIVATE KEY----- {SECRET} -----END PRIVATE KEY-----"
SERVE = ["serve", "owner/tiny"]


@pytest.fixture
def closed():
    """The address of a port that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (SERVE, {"WEFT_API_KEYS": f"fine\n{SECRET} and more"}, "--api-keys: key 2"),
        ([*SERVE, "--api-keys", "fine", SECRET], {}, "unexpected argument"),
        (["status"], {"WEFT_CLUSTER_TOKEN": f"{SECRET}\nagain"}, "--cluster-token"),
        (["generate", "Hi"], {"WEFT_API_KEY": f"Bearer {SECRET}"}, "--api-key"),
        (SERVE, {"HF_TOKEN": f"{SECRET} é"}, "HF_TOKEN"),
        (SERVE, {"HF_ENDPOINT": f"http://me:{SECRET}@CLOSED"}, "cannot be reached"),
        (SERVE, {"HF_ENDPOINT": f"http://me:12/{SECRET}@CLOSED"}, "percent-encoded"),
        (SERVE, {"HF_ENDPOINT": f"me:{SECRET}@CLOSED"}, "HF_ENDPOINT"),
        (["router"], {"WEFT_ETCD": f"http://me:{SECRET}@CLOSED"}, "--etcd"),
        (["status"], {"WEFT_CONTROLLER": f"http://me:{SECRET}@CLOSED"}, "--controller"),
        (["generate", "Hi"], {"WEFT_URL": f"http://me:{SECRET}@CLOSED"}, "--url"),
        (["ask", "questions.yaml"], {"WEFT_URL": f"me:{SECRET}@CLOSED"}, "--url"),
        (["bench"], {"WEFT_URL": f"http://me:{SECRET}@CLOSED/v1"}, "cannot list the models"),
        (["router"], {"WEFT_ETCD": "CLOSED", "WEFT_ETCD_CERT": "c.pem", "WEFT_ETCD_KEY": KEY}, "--etcd-key"),
        (SERVE, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://CLOSED", "OTEL_EXPORTER_OTLP_HEADERS": SECRET}, "HEADERS"),
    ],
)
def test_an_error_names_the_setting_and_not_the_secret(tmp_path, closed, arguments, env, cause):
    defaults = {"HF_ENDPOINT": "http://CLOSED", "WEFT_URL": "CLOSED", "WEFT_CONTROLLER": "CLOSED"}
    env = {name: value.replace("CLOSED", closed) for name, value in (defaults | env).items()}
    env |= {"HF_HOME": str(tmp_path), "WEFT_HTTP_PORT": "0", "WEFT_GRPC_PORT": "0", "WEFT_LOG": "trace"}
    result = weft(*arguments, env=env)
    assert result.returncode != 0 and cause in result.stderr
    assert SECRET not in result.stdout + result.stderr


def test_a_malformed_key_file_is_not_quoted(tmp_path):
    (tmp_path / "key.pem").write_text(KEY + " \n")
    result = weft("serve", tmp_path, f"--tls-cert={tmp_path}/key.pem", f"--tls-key={tmp_path}/key.pem")
    as_numbers = str(list(SECRET.encode()))[1:-1]
    assert "PEM" in result.stderr and SECRET not in result.stderr and as_numbers not in result.stderr


@pytest.mark.parametrize("command", ["serve", "router", "worker", "controller", "status", "chat", "ask", "bench"])
def test_the_help_shows_no_secret(command):
    flags = [
        "API_KEYS",
        "API_KEY",
        "CLUSTER_TOKEN",
        "ETCD",
        "ETCD_PASSWORD",
        "ETCD_KEY",
        "TLS_KEY",
        "URL",
        "CONTROLLER",
    ]
    result = weft(command, "--help", env={f"WEFT_{flag}": SECRET for flag in flags})
    assert "WEFT_" in result.stdout and SECRET not in result.stdout


def test_keys_on_separate_lines_each_work(tmp_path):
    env = {"WEFT_API_KEYS": f"\ufeff{SECRET}-a\r\n{SECRET}-b, {SECRET}-c\r\n\r\n", "WEFT_LOG": "trace"}
    with Server(SMALL, model=write(tmp_path), env=env) as server:
        for suffix in "abc":
            assert server.openai.with_options(api_key=f"{SECRET}-{suffix}").models.list().data
        assert server.request("/v1/models").status == 401
        assert SECRET not in server.log


def test_a_collectors_password_is_sent_and_not_logged(tmp_path):
    with Loopback(lambda _: Answer(400)) as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:{SECRET}@{collector.address}/base",
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={SECRET}",
            "OTEL_METRIC_EXPORT_INTERVAL": "50",
            "WEFT_LOG": "trace",
        }
        with Server(SMALL, model=write(tmp_path), env=env) as server:
            eventually(lambda: "StatusError" in server.log)
            assert SECRET not in server.log
    _, path, _, headers = collector.requests[0]
    assert (path, headers["x-key"]) == ("/base/v1/metrics", SECRET)
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode() == f"me:{SECRET}"
