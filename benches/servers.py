"""Starting a server on a free port, and timing it with `weft bench`."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WEFT = Path(__file__).parent.parent / "target/release/weft"
STARTUP_SECONDS = 600


@dataclass
class Server:
    url: str
    pid: int
    began: float

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def bench(self, *flags: object) -> dict[str, Any]:
        """The summary of one workload. A failure raises CalledProcessError, with the reason in `stderr`."""
        command = [str(WEFT), "bench", "--url", f"{self.url}/v1", "--json", *map(str, flags)]
        return dict(
            json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["workloads"][0]
        )

    def peak_mebibytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


def weft_serve(model: object, *flags: str) -> str:
    return shlex.join([str(WEFT), "serve", str(model), "--grpc-port=0", *flags]) + " --http-port {port}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_healthy(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def serving(command: str) -> Iterator[Server]:
    """Runs a command in which {port} stands for the port. If it ends by itself, its last words are printed."""
    port, began = free_port(), time.monotonic()
    arguments = shlex.split(command.replace("{port}", str(port)))
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)
        try:
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() - began > STARTUP_SECONDS:
                    sys.exit(f"this did not start: {shlex.join(arguments)}")
                time.sleep(0.02)
            yield Server(f"http://127.0.0.1:{port}", process.pid, began)
        finally:
            if process.poll() is not None:
                print(Path(log.name).read_text()[-8000:], file=sys.stderr)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """In Markdown, with all columns but the first to the right."""
    print("| " + " | ".join(header) + " |\n|---|" + "---:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(row) + " |")
    print(flush=True)
