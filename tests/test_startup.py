"""Getting a model, and each way in which that can fail."""

import hashlib
import http.server
import json
import socket
import threading

import pytest
from harness import Server, refusal

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def folder(tmp_path, smol_folder):
    for file in smol_folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


def replace(path, content):
    path.unlink()
    path.write_bytes(content)


@pytest.fixture
def hub(smol_folder, tmp_path):
    """A Hub on loopback with one gated model. It yields the environment that points Weft at it."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = smol_folder / self.path.rsplit("/", 1)[1]
            if not self.path.startswith("/owner/gated/") or not file.exists():
                return self.send_error(404)
            if self.headers["Authorization"] != "Bearer secret":
                return self.send_error(401)
            start = int((self.headers["Range"] or "bytes=0-").removeprefix("bytes=").removesuffix("-"))
            self.send_response(206 if start else 200)
            self.send_header("ETag", f'"{hashlib.sha1(file.name.encode()).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", file.stat().st_size - start)
            self.end_headers()
            return file, start

        def do_GET(self):
            file, start = self.do_HEAD()
            # The weights' first download breaks off.
            is_cut = file.suffix == ".safetensors" and not start
            self.wfile.write(file.read_bytes()[start : 10**6 if is_cut else None])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": "", "HF_TOKEN": ""}
        server.shutdown()


def test_a_missing_model(hub):
    assert "has no such model" in refusal("owner/absent", env=hub)
    assert 'no folder "./absent"' in refusal("./absent", env=hub)


def test_a_gated_model_needs_a_token_resumes_its_download_and_then_needs_no_hub(hub):
    assert "set HF_TOKEN" in refusal("owner/gated", env=hub)
    signed_in = {**hub, "HF_TOKEN": "secret"}
    assert "cannot download model.safetensors" in refusal("owner/gated", env=signed_in)
    for env in [signed_in, hub]:
        with Server(model="owner/gated", env=env) as server:
            assert server.complete("1, 2, 3, 4,", temperature=0)["text"].startswith(" 5")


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
