"""Downloading from a Hub that misbehaves, and sharing the cache with `huggingface_hub`."""

import base64
import fcntl
import os
import pty
import subprocess
import sys
import threading

import pytest
from checkpoints import SMALL, checkpoint, prompt, sharded, text_of, weights
from harness import TIMEOUT, WEFT, Server, refusal
from hub import COMMIT, MODEL, Answer, Hub, Loopback, etag

WEIGHTS = "model.safetensors"
SHARDS = ["one.safetensors", "two.safetensors", "more/three.safetensors"]


@pytest.fixture
def hub(tmp_path):
    with Hub(checkpoint(), tmp_path) as running:
        yield running


def serve(hub, **env):
    """Starts the model, checks that it has its template and weights, and returns the log."""
    with Server(SMALL, model=MODEL, env=hub.env | env) as server:
        tokens = prompt(server, [{"role": "user", "content": "Hi"}])
        assert text_of(server, tokens).startswith("<|im_start|>user\nHi")
        assert len(server.complete(tokens, max_tokens=2, ignore_eos=True)["token_ids"]) == 2
        return server.log


def on_get(name, change):
    return lambda request, answer: change(answer) if (request.method, request.name) == ("GET", name) else None


def at_first(times, interfere):
    """Interferes only so many times."""
    remaining = iter(range(times))

    def for_a_while(request, answer):
        changed = interfere(request, answer)
        return changed if changed and next(remaining, None) is not None else None

    return for_a_while


def zeroed(answer):
    return answer._replace(body=answer.body[:-100] + bytes(100))


def test_a_missing_model(hub):
    assert "has no such model" in refusal("owner/absent", env=hub.env)
    assert 'no folder "./absent"' in refusal("./absent", env=hub.env)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (WEIGHTS, zeroed, "do not have the hash"),
        ("tokenizer_config.json", lambda answer: answer._replace(body=answer.body.replace(b"im", b"IM")), "the hash"),
        ("tokenizer_config.json", lambda _: Answer(200, body=b"<html>Please sign in</html>"), "sent 27 bytes"),
    ],
)
def test_damaged_bytes_never_enter_the_cache(hub, name, damage, cause):
    hub.interfere = on_get(name, damage)
    message = refusal(MODEL, env=hub.env)
    assert f"cannot download {name}" in message and cause in message
    assert not list(hub.cache.glob(f"blobs/{etag(name, hub.files[name])}*"))

    hub.interfere = at_first(1, on_get(name, damage))
    serve(hub)
    assert (hub.snapshot / name).read_bytes() == hub.files[name]


def test_a_web_page_without_a_hash_is_not_taken_for_a_file(hub):
    page = Answer(200, {"Content-Type": "text/html", "ETag": 'W/"abc-12"', "X-Repo-Commit": COMMIT}, b"<html>")
    hub.interfere = lambda request, _: request.name == "chat_template.jinja" and page
    assert "does not answer as the Hugging Face Hub does" in refusal(MODEL, env=hub.env)
    hub.interfere = lambda *_: None
    serve(hub)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("trouble", [Answer(429, {"Retry-After": "0"}), Answer(502)], ids=["429", "502"])
def test_passing_trouble_is_retried(hub, method, trouble):
    hub.interfere = at_first(2, lambda request, _: (request.method, request.name) == (method, WEIGHTS) and trouble)
    log = serve(hub)
    assert log.count(f"answered {trouble.status}") == 2
    assert ("again in 0.0ns" in log) == ("Retry-After" in trouble.headers)


def test_lasting_trouble_is_named(hub):
    hub.interfere = on_get(WEIGHTS, lambda _: Answer(503, {"Retry-After": "0"}))
    assert "answered 503 Service Unavailable" in refusal(MODEL, env=hub.env)
    assert len(hub.downloads(WEIGHTS)) > 3


def test_a_broken_download_resumes(hub):
    hub.interfere = at_first(2, on_get(WEIGHTS, lambda answer: answer._replace(body=answer.body[:1000])))
    serve(hub)
    assert [request.headers["Range"] for request in hub.downloads(WEIGHTS)] == [None, "bytes=1000-", "bytes=2000-"]


def test_a_partial_file_is_finished_under_the_lock_that_python_takes(hub, tmp_path):
    name = etag(WEIGHTS, hub.files[WEIGHTS])
    partial, lock = hub.cache / f"blobs/{name}.incomplete", tmp_path / f"hub/.locks/{hub.cache.name}/{name}.lock"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(hub.files[WEIGHTS][:500])
    was_locked = []

    def try_the_lock(_):
        with lock.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        was_locked.append(True)

    hub.interfere = on_get(WEIGHTS, try_the_lock)
    serve(hub)
    assert was_locked and [request.headers["Range"] for request in hub.downloads(WEIGHTS)] == ["bytes=500-"]


def test_shards_download_side_by_side(hub):
    hub.files = checkpoint({WEIGHTS: None} | sharded(weights(), SHARDS))
    all_are_open = threading.Barrier(len(SHARDS), timeout=30)

    def wait_for_the_others(request, _):
        if request.method == "GET" and request.name in SHARDS:
            all_are_open.wait()

    hub.interfere = wait_for_the_others
    serve(hub)
    assert not all_are_open.broken


def test_only_a_definite_absence_is_remembered(hub):
    definite = hub.cache / ".no_exist" / COMMIT / "generation_config.json"
    hub.interfere = lambda request, _: request.name == "chat_template.jinja" and Answer(404)
    serve(hub)
    assert definite.exists() and not definite.with_name("chat_template.jinja").exists()

    hub.interfere = lambda *_: None
    serve(hub)
    hub.requests.clear()
    serve(hub)
    assert hub.requests == []


def test_a_bare_404_for_a_listed_file_is_retried(hub):
    hub.interfere = at_first(2, lambda request, _: request.name == "tokenizer_config.json" and Answer(404))
    serve(hub)


def test_a_cached_model_is_served_when_its_mirror_is_gone(tmp_path):
    with Hub(checkpoint(), tmp_path) as mirror:
        mirror.interfere = lambda _, answer: answer.status == 404 and Answer(404)
        serve(mirror)
    assert "using the cached files" in serve(mirror)


def test_a_cache_that_python_filled_is_served_with_no_request(hub):
    hub.files = checkpoint({WEIGHTS: None} | sharded(weights(), SHARDS))
    assert "HF_HUB_OFFLINE" in refusal(MODEL, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert hub.requests == []

    env = {name: value for name, value in (os.environ | hub.env).items() if value}
    script = f"import huggingface_hub; huggingface_hub.snapshot_download({MODEL!r})"
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=TIMEOUT)
    hub.requests.clear()
    serve(hub)
    # Older releases of the library, and `from_pretrained`, leave no listing.
    (hub.cache / f"trees/{COMMIT}.json").unlink()
    serve(hub, HF_HUB_OFFLINE="yes")
    serve(hub, TRANSFORMERS_OFFLINE="1")
    (hub.snapshot / SHARDS[1]).unlink()
    assert "the cache lacks weights" in refusal(MODEL, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert hub.requests == []


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"HF_HOME": "~/home"}, "home/hub"),
        ({"HF_HUB_CACHE": "${PLACE}/new", "HUGGINGFACE_HUB_CACHE": "~/old"}, "new"),
        ({"HUGGINGFACE_HUB_CACHE": "$PLACE/old"}, "old"),
    ],
)
def test_the_cache_is_where_python_has_it(hub, tmp_path, monkeypatch, env, cache):
    monkeypatch.chdir(tmp_path)
    serve(hub, HOME=str(tmp_path), PLACE=str(tmp_path), **env)
    assert (tmp_path / cache / hub.cache.name / "snapshots" / COMMIT / WEIGHTS).is_symlink()


def test_a_cache_without_symbolic_links(hub):
    serve(hub, HF_HUB_DISABLE_SYMLINKS="1")
    assert (hub.snapshot / WEIGHTS).is_file() and not (hub.snapshot / WEIGHTS).is_symlink()


@pytest.mark.parametrize(
    ("env", "sent"),
    [
        ({}, "Bearer from-home"),
        ({"HF_TOKEN_PATH": "~/other"}, "Bearer from-path"),
        ({"HUGGING_FACE_HUB_TOKEN": "legacy"}, "Bearer legacy"),
        ({"HF_TOKEN": "own\r\n", "HUGGING_FACE_HUB_TOKEN": "legacy"}, "Bearer own"),
        ({"HF_TOKEN": "own", "HF_PROFILE": "work"}, "Bearer of-profile"),
        ({"HF_TOKEN": "own", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}, None),
    ],
)
def test_the_token_is_the_one_that_python_sends(hub, tmp_path, env, sent):
    (tmp_path / "token").write_text("from-home\n")
    (tmp_path / "other").write_text("\ufefffrom-path\r\n")
    (tmp_path / "stored_tokens").write_text("[mine]\nhf_token = unused\n\n[oauth-work]\nhf_token = of-profile\n")
    hub.interfere = lambda *_: Answer(401)
    assert "set HF_TOKEN" in refusal(MODEL, env=hub.env | {"HOME": str(tmp_path)} | env)
    assert [request.headers["Authorization"] for request in hub.requests] == [sent]


def test_a_stalled_request_times_out_and_is_retried(hub):
    is_over = threading.Event()
    stall = at_first(1, on_get(WEIGHTS, lambda answer: answer))
    hub.interfere = lambda request, answer: stall(request, answer) and is_over.wait(TIMEOUT) and None
    try:
        assert "HF_HUB_DOWNLOAD_TIMEOUT" in serve(hub, HF_HUB_DOWNLOAD_TIMEOUT="1", HF_HUB_ETAG_TIMEOUT="9" * 18)
    finally:
        is_over.set()
    assert "HF_HUB_ETAG_TIMEOUT" in refusal(MODEL, env=hub.env | {"HF_HUB_ETAG_TIMEOUT": "soon"})


@pytest.mark.parametrize("has_password", [False, True])
def test_only_the_hubs_origin_gets_credentials(hub, has_password):
    def redirect_to_itself(request):
        return Answer(302, {"Location": "/second"}) if request.path == "/first" else Answer(200, {}, hub.files[WEIGHTS])

    with Loopback(redirect_to_itself) as storage:
        linked = {"X-Linked-Etag": etag(WEIGHTS, hub.files[WEIGHTS]), "X-Linked-Size": len(hub.files[WEIGHTS])}
        moved = Answer(302, linked | {"Location": f"{storage.url}/first", "X-Repo-Commit": COMMIT})
        hub.interfere = lambda request, _: request.name == WEIGHTS and moved
        serve(hub, HF_TOKEN="token", HF_ENDPOINT=f"http://me:p%40ss@{hub.address}/" if has_password else hub.url)
    expected = f"Basic {base64.b64encode(b'me:p@ss').decode()}" if has_password else "Bearer token"
    assert {request.headers["Authorization"] for request in hub.requests} == {expected}
    assert [request.headers["Authorization"] for request in storage.requests] == [None, None]


@pytest.mark.parametrize("is_disabled", ["", "1"])
def test_progress_shows_on_a_terminal_unless_it_is_disabled(hub, is_disabled):
    env = os.environ | hub.env | {"TERM": "xterm", "HF_HUB_DISABLE_PROGRESS_BARS": is_disabled}
    screen, terminal = pty.openpty()
    command = [WEFT, "serve", MODEL, SMALL, "--http-port=0", "--grpc-port=0"]
    with subprocess.Popen(command, env=env, stderr=terminal) as process, open(screen, "rb", buffering=0) as output:
        os.close(terminal)
        shown = b""
        while b"of weights" not in shown:
            shown += output.read(4096)
        process.kill()
    assert (b" left" in shown) == (not is_disabled)


def test_a_model_without_safetensors_is_refused_with_the_fix(hub):
    hub.files = checkpoint({WEIGHTS: None, "pytorch_model.bin": b"pickle"})
    assert "call save_pretrained" in refusal(MODEL, env=hub.env)
