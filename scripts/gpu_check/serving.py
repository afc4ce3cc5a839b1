"""Runs the binary on the libtorch of this Python's PyTorch, wherever the binary was built."""

import contextlib
import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass
class Server:
    url: str
    grpc_address: str

    def complete(self, prompts: list[list[int]], **fields: object) -> list[Any]:
        """One choice for each prompt. The prompts arrive together, so they run as a batch."""
        body = {"prompt": prompts, "return_token_ids": True, "ignore_eos": True, **fields}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/completions", json.dumps(body).encode()) as response:
            return sorted(json.load(response)["choices"], key=lambda choice: choice["index"])


class Weft:
    def __init__(self, binary: Path, device: str) -> None:
        self.binary, self.device = binary, device
        folders = [str(Path(torch.__file__).with_name("lib")), os.environ.get("LD_LIBRARY_PATH")]
        self.environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (self.binary, *arguments)]
        return subprocess.run(command, env=self.environment, stdout=subprocess.PIPE, text=True)

    @contextlib.contextmanager
    def serve(self, model: Path, *flags: str) -> Iterator[Server]:
        command = [str(self.binary), "serve", str(model), f"--device={self.device}", "--http-port=0", "--grpc-port=0"]
        with subprocess.Popen([*command, *flags], env=self.environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                banner = [process.stdout.readline().split() for _ in range(3)]
                if not all(banner):
                    raise RuntimeError(f"weft serve exited with status {process.wait()}; its message is above")
                yield Server(url=banner[1][1], grpc_address=banner[2][1])
            finally:
                process.kill()
