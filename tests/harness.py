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


class Role:
    """A running command, from when it has said where it listens. Use it in a `with`."""

    def __init__(self, *arguments, env=None):
        self._log = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        command, env = [WEFT, *map(str, arguments)], {**os.environ, **(env or {})}
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=self._log, text=True)
        self.addresses = {}
        while "gRPC" not in self.addresses:
            words = self.process.stdout.readline().split()
            assert words, self.log
            self.addresses[words[0]] = words[-1]
        self.grpc_address = self.addresses["gRPC"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return Path(self._log.name).read_text()


class Server(Role):
    """`weft serve` on free ports, with the model named "smol"; or with no model, `weft router`."""

    def __init__(self, *flags, model=SMOL, env=None):
        command = ["serve", model, "--name=smol"] if model else ["router"]
        super().__init__(*command, "--http-port=0", "--grpc-port=0", *flags, env=env)
        self.url = self.addresses["OpenAI"].removesuffix("/v1")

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
