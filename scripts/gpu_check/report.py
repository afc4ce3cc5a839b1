"""Runs stages against the clock, whatever became of the ones before, and prints the tables."""

import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence

SPEED_HEADER = ("shape", "phase", "batch", "Weft tokens/s", "transformers", "ceiling", "Weft / ceiling")


class Skipped(Exception):
    """The stage does not apply to this machine."""


class OutOfTime(BaseException):
    """Not an Exception, so that no library's handler swallows it."""


def require(condition: bool, detail: str) -> str:
    if not condition:
        raise AssertionError(detail)
    return detail


def interrupt(*_: object) -> None:
    raise OutOfTime("the stage was stopped")


class Report:
    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.rows: list[tuple[str, ...]] = []
        self.failed = False
        signal.signal(signal.SIGALRM, interrupt)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self, name: str, stage: Callable[[], str], most_seconds: float) -> None:
        began = time.monotonic()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, max(min(most_seconds, self.seconds_left()), 0.001))
                result, detail = "ok", stage()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except Skipped as reason:
            result, detail = "skipped", str(reason)
        except (Exception, OutOfTime) as error:
            traceback.print_exc()
            result, detail, self.failed = "FAILED", f"{type(error).__name__}: {error}".splitlines()[0][:160], True
        self.rows.append((name, result, f"{time.monotonic() - began:.0f}", detail))
        print(f"{name}: {result}", file=sys.stderr, flush=True)

    def show(self, speeds: Sequence[Sequence[str]]) -> None:
        print(table([("stage", "result", "seconds", "detail"), *self.rows]), end="\n\n")
        print(table([SPEED_HEADER, *speeds]))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
