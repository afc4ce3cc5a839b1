"""Checks and times Weft on this machine's GPU, beside transformers. docs/gpu.md explains the table."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from correctness import Correctness
from report import Report
from serving import Weft
from shapes import FULL, TINY
from speed import Speed

# What is left of 8 minutes goes to starting and printing.
SECONDS = 450
STAGE_SECONDS = 120


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu also makes the shapes tiny")
    parser.add_argument("--weft", type=Path, default=Path(__file__).with_name("weft"), help="the binary")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the time for all stages together")
    arguments = parser.parse_args()

    report = Report(arguments.seconds)
    weft, workload = Weft(arguments.weft, arguments.device), FULL if arguments.device == "cuda" else TINY
    with tempfile.TemporaryDirectory() as folder:
        for name, stage in Correctness(weft, Path(folder) / "generated").stages().items():
            report.check(name, stage, STAGE_SECONDS)
        speeds = [Speed(weft, workload, shape, Path(folder) / shape) for shape in workload.shapes]
        for speed in speeds:
            report.check(f"{speed.shape}: Weft's speed", speed.time_weft, STAGE_SECONDS)
        # Compiling takes transformers minutes, so it goes last, and the shapes share the time that is left.
        for index, speed in enumerate(speeds):
            share = report.seconds_left() / (len(speeds) - index)
            report.check(f"{speed.shape}: transformers' speed", functools.partial(speed.time_peer, share - 5), share)
    report.show([row for speed in speeds for row in speed.rows()])
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
