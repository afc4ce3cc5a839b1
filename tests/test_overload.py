"""A full server refuses quickly, and a caller's deadline frees its place."""

import grpc
import pytest
from harness import Server, pb

ENDLESS = {"prompt": "Count:", "max_tokens": 8000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "Hi", "max_tokens": 1}


def test_a_full_router_says_when_to_come_back():
    with Server("--max-streams=2") as server:
        with server.request("/v1/completions", {**ENDLESS, "n": 2}):
            refused = server.request("/v1/completions", SHORT)
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            with pytest.raises(grpc.RpcError) as error:
                server.grpc.Generate(pb.GenerateRequest(prompt="Hi"))
            assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert any(server.request("/v1/completions", SHORT).status == 200 for _ in range(1000))


def test_a_queue_has_a_time_limit_that_priority_gets_round_and_a_deadline_cancels():
    with Server("--max-sequences=1", "--queue-timeout=2") as server:
        with server.request("/v1/completions", ENDLESS):
            assert "waited too long" in server.json("/v1/completions", SHORT, 429)["error"]["message"]
            assert server.complete(**SHORT, priority="high")["finish_reason"] == "length"
            urgent = pb.GenerateRequest(prompt="Hi", ending={"max_tokens": 1}, priority="PRIORITY_HIGH")
            assert server.grpc.Generate(urgent).usage.completion_tokens == 1

        with pytest.raises(grpc.RpcError):
            server.grpc.Generate(pb.GenerateRequest(prompt="Hi", ending={"max_tokens": 8000, "ignore_eos": True}), 0.5)
        assert server.complete(**SHORT)["finish_reason"] == "length"
