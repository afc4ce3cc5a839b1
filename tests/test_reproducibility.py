"""A stream is a function of its request."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import eventually
from harness import Server
from telemetry import Scrape

STORY = "The lighthouse keeper counted the ships every night, and wrote their names in a small grey book. " * 2
SEEDED = {"prompt": STORY, "seed": 11, "temperature": 0.9, "top_p": 0.95, "max_tokens": 40, "logprobs": 3}

SETTINGS = [
    {"temperature": 0},
    {"top_k": 7},
    {"top_p": 0.8, "temperature": 1.3},
    {"min_p": 0.05},
    {"tfs": 0.9},
    {"typical_p": 0.7},
    {"mirostat_mode": 1, "mirostat_tau": 3},
    {"mirostat_mode": 2, "mirostat_eta": 0.3},
]
EXTRAS = [
    {},
    {"frequency_penalty": 1.5, "logprobs": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.7, "logit_bias": {"260": -100}},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "allowed_token_ids": list(range(250, 900))},
]
MIXED = [
    {"prompt": f"{index}. {STORY[: 10 + 2 * index]}", "seed": index, "max_tokens": 16, "ignore_eos": True, **settings}
    for index, settings in enumerate({**one, **other} for one in SETTINGS for other in EXTRAS)
]


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: server.complete(**request), requests))


def others(count):
    return [{"prompt": f"Fact number {index} is", "max_tokens": 24, "ignore_eos": True} for index in range(count)]


@pytest.fixture(scope="module")
def cramped():
    """A cache of 10 blocks, in which requests must preempt each other."""
    with Server("--kv-cache=3600KiB", "--log=weft=debug") as server:
        yield server


@pytest.fixture(scope="module")
def alone():
    with Server() as server:
        return server.complete(**SEEDED)


def test_among_others_and_then_warm(server, alone):
    assert together(server, [*others(15), SEEDED])[-1] == alone
    warm = server.json("/v1/completions", {**SEEDED, "return_token_ids": True})
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32
    assert warm["choices"][0] == alone


@pytest.mark.parametrize("flags", [("--prefill-chunk=7", "--threads=1"), ("--prefill-chunk=33", "--threads=3")])
def test_with_other_chunks_and_threads(alone, flags):
    with Server(*flags) as server:
        assert server.complete(**SEEDED) == alone


def test_under_preemption(cramped, alone):
    before = cramped.log.count("preempted")
    assert together(cramped, [SEEDED] * 4) == [alone] * 4
    assert cramped.log.count("preempted") > before


def test_a_batch_of_different_settings_gives_each_its_solo_run(server, cramped):
    solo = [server.complete(**request) for request in MIXED]
    assert len(solo) == 32 and together(server, MIXED) == solo
    before = cramped.log.count("preempted")
    assert together(cramped, MIXED) == solo
    assert cramped.log.count("preempted") > before


def test_the_reported_seed_repeats_every_choice(server):
    request = {"prompt": ["Once upon a time", "In the year"], "n": 2, "max_tokens": 12}
    first = server.json("/v1/completions", request)
    assert len({choice["text"] for choice in first["choices"]}) == 4
    assert server.json("/v1/completions", {**request, "seed": first["seed"]})["choices"] == first["choices"]


def test_the_reported_seed_repeats_a_default_chat_too(server):
    request = {"messages": [{"role": "user", "content": "Write a poem"}], "max_tokens": 16}
    first = server.json("/v1/chat/completions", request)
    assert server.json("/v1/chat/completions", {**request, "seed": first["seed"]})["choices"] == first["choices"]


def test_prompt_logprobs_are_the_same_warm_and_cold(server):
    request = {"prompt": "Nobody has sent this prompt before. " * 6, "echo": True, "logprobs": 2, "max_tokens": 0}
    assert server.complete(**request) == server.complete(**request)


def test_speculation_changes_no_reply():
    """The story is told twice and begun again, so that drafts are made, and some are right."""
    pattern = {"regex": r"( [a-z]+){3,9}, and wrote (their|his) names( [a-z]+){1,20}\."}
    variants = [{}, {"stop": ["names in"]}, {"stop_token_ids": [30]}, {"structured_outputs": pattern}, *EXTRAS[1:]]
    settings = [{"temperature": 0}, {"temperature": 0.6}]
    requests = [
        {**SEEDED, "prompt": STORY + "The lighthouse", **one, **other} for one in settings for other in variants
    ]
    requests.append({**requests[0], **SETTINGS[-1], "top_p": None, "temperature": 0.6})

    def replies(running):
        answers = [running.json("/v1/completions", request) for request in requests]
        return [(answer["choices"], answer["usage"]["completion_tokens"]) for answer in answers]

    def drafts(running):
        return [Scrape(running).total(f"weft_worker_{kind}_tokens_total") for kind in ("accepted", "drafted")]

    with Server("--metrics-port=0") as drafting, Server("--metrics-port=0", "--no-speculation") as plain:
        assert replies(drafting) == replies(plain)
        eventually(lambda: 0 < drafts(drafting)[0] < drafts(drafting)[1])
        assert drafts(plain) == [0, 0]
