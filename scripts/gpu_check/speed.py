"""The stages that time one shape, and the table of their figures."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from report import require
from serving import Weft
from shapes import Workload, layer_weights, write_tokenizer

# `weft bench` counts a prompt in words, and this tokenizer gives a token for each byte.
BYTES_PER_WORD = 5.8
BF16_BYTES = 2


class Speed:
    def __init__(self, weft: Weft, workload: Workload, shape: str, folder: Path) -> None:
        self.weft, self.cases, self.shape, self.folder = weft, workload.cases(), shape, folder
        self.config = workload.shapes[shape]
        self.own: dict[str, float] = {}
        self.peer: dict[str, float] = {}

    def time_weft(self) -> str:
        self.folder.mkdir()
        (self.folder / "config.json").write_text(json.dumps(self.config))
        write_tokenizer(self.folder, self.config["vocab_size"])
        with self.weft.serve(self.folder, "--random-weights") as server:
            for phase, batch, prompt, reply in self.cases:
                result = self.weft.run(
                    *("bench", "--json", f"--url=http://{server.grpc_address}", "--runs=3", f"--streams={batch}"),
                    f"--workload={'prefill' if phase == 'prefill' else 'single'}",
                    f"--input-tokens={round(prompt / BYTES_PER_WORD)}",
                    f"--output-tokens={reply}",
                )
                result.check_returncode()
                self.own[f"{phase} {batch}"] = json.loads(result.stdout)["workloads"][0]["tokens_per_second"]
        return f"{len(self.own)} cases timed"

    def time_peer(self, seconds: float) -> str:
        """Keeps the figures that were ready in time. A process of its own can be stopped, and frees the card."""
        order = json.dumps({"device": self.weft.device, "config": self.config, "cases": self.cases})
        command = [sys.executable, str(Path(__file__).with_name("peer.py")), order]
        with tempfile.TemporaryFile("w+") as output:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    subprocess.run(command, stdout=output, timeout=seconds, check=True)
            finally:
                output.seek(0)
                self.peer = dict(json.loads(line) for line in output if line.startswith('["'))
        timed = sum(f"{phase} {batch}" in self.peer for phase, batch, _, _ in self.cases)
        require("flops" in self.peer, "the time ran out before the ceilings were measured")
        ceilings = f"{self.peer['bytes'] / 1e9:,.0f} GB/s and {self.peer['flops'] / 1e12:,.2f} TFLOP/s"
        return f"{timed} of {len(self.cases)} cases timed; the ceilings are {ceilings}"

    def ceiling(self, phase: str, batch: int) -> float | None:
        """Tokens a second if only the weights had to be read and multiplied."""
        if "flops" not in self.peer:
            return None
        weights = layer_weights(self.config)
        if phase == "prefill":
            return self.peer["flops"] / (2 * weights)
        weights += int(self.config["vocab_size"] * self.config["hidden_size"])
        return min(batch * self.peer["bytes"] / BF16_BYTES, self.peer["flops"] / 2) / weights

    def rows(self) -> list[tuple[str, ...]]:
        rows = []
        for phase, batch, _, _ in self.cases:
            case, ceiling = f"{phase} {batch}", self.ceiling(phase, batch)
            own = self.own.get(case)
            rates = [f"{rate:,.0f}" if rate else "-" for rate in (own, self.peer.get(case), ceiling)]
            rows.append((self.shape, phase, str(batch), *rates, f"{own / ceiling:.0%}" if own and ceiling else "-"))
        return rows
