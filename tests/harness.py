"""Runs the real binary, and talks to it as clients do."""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import openai
from grpc_tools import protoc

ROOT = Path(__file__).parent.parent
WEFT = ROOT / "target/release/weft"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT = 300

STUBS = tempfile.TemporaryDirectory()
assert protoc.main(
    ["", f"-I{ROOT}/proto", f"--python_out={STUBS.name}", f"--grpc_python_out={STUBS.name}"]
    + [str(path) for path in ROOT.glob("proto/weft/v1/*.proto")]
) in (0, None)
sys.path.append(STUBS.name)
pb = importlib.import_module("weft.v1.inference_pb2")
decoding = importlib.import_module("weft.v1.decoding_pb2")
services = importlib.import_module("weft.v1.inference_pb2_grpc")


def weft(*arguments, input=None, env=None):
    """Runs a command to its end."""
    command, env = [WEFT, *map(str, arguments)], {**os.environ, **(env or {})}
    return subprocess.run(command, input=input, env=env, capture_output=True, text=True, timeout=TIMEOUT)


def refusal(model, *flags, env=None):
    """The one message with which `weft serve` refuses to start."""
    result = weft("serve", model, *flags, env={"WEFT_HTTP_PORT": "0", "WEFT_GRPC_PORT": "0", **(env or {})})
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert (result.returncode, len(errors)) == (1, 1) and "panicked" not in result.stderr, result.stderr
    return errors[0]


class Server:
    """`weft serve` on free ports, with the model named "smol". Use it in a `with`."""

    def __init__(self, *flags, model=SMOL, env=None):
        self._log = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        command = [WEFT, "serve", model, "--name=smol", "--http-port=0", "--grpc-port=0", *map(str, flags)]
        env = {**os.environ, **(env or {})}
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=self._log, text=True)
        banner = [self.process.stdout.readline().split() for _ in range(3)]
        assert all(banner), self.log
        self.url, self.grpc_address = banner[1][1].removesuffix("/v1"), banner[2][1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @functools.cached_property
    def grpc(self):
        options = [("grpc.max_receive_message_length", -1)]
        return services.InferenceStub(grpc.insecure_channel(self.grpc_address, options))

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT)

    def request(self, path, body=None):
        """Returns the response, whatever its status. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(self.url + path, data, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            return error

    def json(self, path, body=None, status=200):
        response = self.request(path, body)
        text = response.read()
        assert response.status == status, text
        return json.loads(text)

    def events(self, path, body):
        """The chunks of a streamed reply."""
        response = self.request(path, {**body, "stream": True})
        lines = response.read().decode().split("\n\n")
        assert (response.status, lines[-2:]) == (200, ["data: [DONE]", ""]), lines
        return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]

    def complete(self, prompt, **fields):
        """The first choice of a completion, with its token ids."""
        return self.json("/v1/completions", {"prompt": prompt, "return_token_ids": True, **fields})["choices"][0]

    def score(self, token_ids):
        """The logprob of each token after the first."""
        return [token.logprob for token in self.grpc.Score(pb.ScoreRequest(token_ids=token_ids)).logprobs]
