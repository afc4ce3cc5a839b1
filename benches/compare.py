"""Times Weft and its peers one after another over HTTP, and prints a Markdown table for each model.

A peer is NAME=COMMAND. The command serves an OpenAI-compatible API in the foreground. In it, {port} stands for the
port on 127.0.0.1, and {size} for SmolLM2's size.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass, field

from servers import Server, print_table, serving, weft_serve

WORKLOADS = ["single", "batch", "shared", "json", "prefill"]
MOST_JSON_TOKENS = 16 * 128


@dataclass
class Result:
    """A workload's rate is 0 if the server failed, and absent from `seconds` if it was cut off."""

    rates: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    first_token: float = 0
    mebibytes: float = 0

    def seconds_at_most(self, workload: str) -> float:
        """What the workload could take at this rate. Only in json does the number of tokens depend on the server."""
        return MOST_JSON_TOKENS / self.rates[workload] if workload == "json" else self.seconds[workload]

    def cell(self, workload: str) -> str:
        rate = self.rates[workload]
        return "failed" if not rate else f"{rate:.0f}" if workload in self.seconds else f"< {rate:.0f}"


def seconds_to_first_token(server: Server) -> float:
    with urllib.request.urlopen(f"{server.url}/v1/models") as models:
        name = json.load(models)["data"][0]["id"]
    server.post("/v1/completions", {"model": name, "prompt": "Hello", "max_tokens": 1})
    return time.monotonic() - server.began


def measure(command: str, options: argparse.Namespace, own: Result | None = None) -> Result:
    """A peer gets `patience` times as long as Weft took. One that fails is restarted for the next workload."""
    result = Result()
    while len(result.rates) < len(WORKLOADS):
        with serving(command) as server:
            if not result.first_token:
                result.first_token, result.mebibytes = seconds_to_first_token(server), server.peak_mebibytes()
            for workload in WORKLOADS[len(result.rates) :]:
                limit = ["--time-limit", own.seconds_at_most(workload) * options.patience] if own else []
                try:
                    summary = server.bench(
                        "--workload", workload, "--seed", options.seed, "--runs", options.runs, *limit
                    )
                except subprocess.CalledProcessError as failure:
                    print(command, failure.stderr, file=sys.stderr)
                    is_cut_off = "--time-limit" in failure.stderr
                    result.rates[workload] = own.rates[workload] / options.patience if own and is_cut_off else 0
                    if is_cut_off:
                        # A request that is answered has outwaited the abandoned ones.
                        seconds_to_first_token(server)
                        continue
                    break
                print(command, summary, file=sys.stderr)
                result.rates[workload], result.seconds[workload] = summary["tokens_per_second"], summary["seconds"]
    return result


def report(size: str, own: Result, peers: dict[str, Result]) -> None:
    rows = [
        [name, *map(one.cell, WORKLOADS), f"{one.first_token:.1f} s"] for name, one in {"Weft": own, **peers}.items()
    ]
    best = {workload: max(peers.values(), key=lambda peer: peer.rates[workload]) for workload in WORKLOADS}
    ratios = {workload: own.rates[workload] / (peer.rates[workload] or float("nan")) for workload, peer in best.items()}
    cells = [f"{'' if workload in best[workload].seconds else '> '}{ratio:.2f}x" for workload, ratio in ratios.items()]
    print_table(
        [f"{size}, tokens a second", *WORKLOADS, "Start to first token"], [*rows, ["Over the better peer", *cells, ""]]
    )
    mean = statistics.geometric_mean(ratios.values())
    print(
        f"Geometric mean: {mean:.2f}x. Weft's peak memory up to its first token: {own.mebibytes:.0f} MiB.\n", flush=True
    )


def draw(path: str, results: dict[str, dict[str, Result]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(results), 3.4), layout="constrained")
    for index, (size, servers) in enumerate(results.items()):
        axes, width = figure.add_subplot(1, len(results), index + 1), 0.84 / len(servers)
        for place, (name, result) in enumerate(servers.items()):
            centres = [at + (place - (len(servers) - 1) / 2) * width for at in range(len(WORKLOADS))]
            bars = axes.bar(centres, [result.rates[workload] for workload in WORKLOADS], width, label=name)
            axes.bar_label(bars, [result.cell(workload) for workload in WORKLOADS], fontsize=7)
        axes.set(title=f"SmolLM2-{size}", ylabel="tokens a second", xticks=range(len(WORKLOADS)), xticklabels=WORKLOADS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--sizes", default="135M,360M")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--runs", default="3")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--patience", type=float, default=4, help="a peer so many times slower is cut off")
    parser.add_argument("--chart", metavar="PNG")
    options = parser.parse_args()

    results = {}
    for size in options.sizes.split(","):
        flags = ["--dtype=bf16", f"--threads={options.threads}", "--no-speculation"]
        own = measure(weft_serve(f"HuggingFaceTB/SmolLM2-{size}-Instruct", *flags), options)
        commands = (peer.replace("{size}", size).split("=", 1) for peer in options.peers)
        peers = {name: measure(command, options, own) for name, command in commands}
        report(size, own, peers)
        results[size] = {"Weft": own, **peers}
    if options.chart:
        draw(options.chart, results)


if __name__ == "__main__":
    main()
