"""Times Weft and its peers one after another with `weft bench`, and prints a Markdown table.

A peer is NAME=COMMAND. The command serves an OpenAI-compatible API on 127.0.0.1:{port} in the foreground.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

WEFT = Path(__file__).parent.parent / "target/release/weft"
STARTUP_SECONDS = 600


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
def serving(command: str) -> Iterator[tuple[str, float]]:
    """Runs a server, and yields its URL and the seconds it took to be healthy."""
    port, began = free_port(), time.monotonic()
    arguments = shlex.split(command.replace("{port}", str(port)))
    server = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        while not is_healthy(port):
            if server.poll() is not None or time.monotonic() - began > STARTUP_SECONDS:
                sys.exit(f"this did not start; run it by hand to see why: {shlex.join(arguments)}")
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/v1", time.monotonic() - began
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def measure(command: str, workloads: list[str], bench_flags: list[str]) -> dict[str, float]:
    """Tokens a second for each workload. One that the server fails counts as 0, and the server is restarted."""
    rates: dict[str, float] = {}
    while len(rates) < len(workloads):
        with serving(command) as (url, startup):
            print(f"ready in {startup:.1f} s: {command}", file=sys.stderr)
            for workload in workloads[len(rates) :]:
                arguments = ["bench", "--url", url, "--json", "--workload", workload, *bench_flags]
                bench = subprocess.run([str(WEFT), *arguments], stdout=subprocess.PIPE, text=True)
                print(bench.stdout, end="", file=sys.stderr)
                rates[workload] = (
                    0 if bench.returncode else json.loads(bench.stdout)["workloads"][0]["tokens_per_second"]
                )
                if bench.returncode:
                    break
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--runs", default="3")
    parser.add_argument("--workload", default="single,batch,shared,json,prefill")
    options = parser.parse_args()

    flags, workloads = ["--seed", "1", "--runs", options.runs], options.workload.split(",")
    weft = f"{WEFT} serve {options.model} --dtype bf16 --threads {options.threads} --http-port {{port}} --grpc-port 0"
    own = measure(weft, workloads, flags)
    peers = {
        name: measure(command, workloads, flags) for name, command in (peer.split("=", 1) for peer in options.peers)
    }

    print("| Tokens a second | " + " | ".join(own) + " |\n|---|" + "---:|" * len(own))
    for name, rates in {"Weft": own, **peers}.items():
        print(f"| {name} | " + " | ".join(f"{rate:.0f}" if rate else "failed" for rate in rates.values()) + " |")
    ratios = (rate / max(rates[workload] for rates in peers.values()) for workload, rate in own.items())
    print("| Weft over the better peer | " + " | ".join(f"{ratio:.2f}x" for ratio in ratios) + " |")


if __name__ == "__main__":
    main()
