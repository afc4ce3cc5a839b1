"""Real checkpoints split over CPU ranks, against the same checkpoint on one."""

import contextlib
import ctypes
import functools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import SMOL, Server, refusal

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = (
    "A loom holds the warp threads under tension while the weft is passed over and under them. "
    "In 1804 Jacquard controlled one with punched cards, and the idea later reached"
)
UNITS = {"MiB": 1 << 20, "GiB": 1 << 30}


@dataclass
class Run:
    tokens: list[int]
    logprobs: list[float]
    weights_by_rank: list[float]
    resident: int


@functools.cache
def run(model, ranks):
    with Server("--device=cpu", "--dtype=f32", f"--tp={ranks}", "--kv-cache=16MiB", model=model) as server:
        choice = server.complete(PROMPT, max_tokens=12, temperature=0, echo=True, logprobs=0, ignore_eos=True)
        shares = re.search(r"in f32: (.*) of weights", server.log)[1].split(" + ")
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return Run(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"][1:],
            [float(number) * UNITS[unit] for number, unit in map(str.split, shares)],
            int(re.search(r"VmRSS:\s+(\d+) kB", status)[1]) << 10,
        )


@pytest.mark.parametrize(("model", "ranks"), [(SMOL, 2), (SMOL, 3), (SMOL, 4), (LARGER, 2)])
def test_ranks_match_one_rank_and_hold_only_their_shares(model, ranks):
    whole, split = run(model, 1), run(model, ranks)
    assert split.tokens == whole.tokens and len(split.logprobs) > 40
    assert split.logprobs == pytest.approx(whole.logprobs, abs=1e-3)

    (weights,) = whole.weights_by_rank
    # Uneven head groups and copied keys put a rank a little above an equal share.
    assert len(split.weights_by_rank) == ranks and max(split.weights_by_rank) < 1.15 * weights / ranks
    # The process's memory shows that those figures are true: all ranks together hold one model.
    assert whole.resident > weights and split.resident - whole.resident < 0.15 * weights


def test_more_ranks_than_heads_are_refused():
    assert "the most is 9" in refusal(SMOL, "--device=cpu", "--tp=10")


@contextlib.contextmanager
def paused(process, thread_name):
    """Stops one thread, as a debugger would."""
    seize, interrupt, any_thread = 0x4206, 0x4207, 0x40000000
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    thread = min(int(task.name) for task in tasks if (task / "comm").read_text().strip() == thread_name)
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    if ptrace(seize, thread, None, None) or ptrace(interrupt, thread, None, None):
        pytest.skip(f"this system does not let a test pause a thread: {os.strerror(ctypes.get_errno())}")
    os.waitpid(thread, any_thread)
    try:
        yield lambda: os.waitpid(thread, any_thread | os.WNOHANG)[0] == thread
    finally:
        process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(thread, any_thread)


def test_a_stalled_rank_fails_its_requests_and_ends_the_worker():
    with Server("--device=cpu", "--tp=2", "--step-timeout=2") as server, paused(server.process, "rank 1") as has_ended:
        assert server.request("/v1/completions", {"prompt": PROMPT}).status in (500, 503)
        deadline = time.monotonic() + 30
        while not has_ended():
            assert time.monotonic() < deadline, "the worker lives on"
            time.sleep(0.05)
        assert server.process.wait(30) == 1
        assert "a step took longer than --step-timeout" in server.log
