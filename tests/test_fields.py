"""Every accepted field has its effect, and every bad value is refused by name, over both APIs."""

import math
import statistics

import grpc
import pytest
from harness import decoding, pb

TEXT = "one two three, one two three, one two three, one"
SHORT_REPLY = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 = 4"
HOT = {"temperature": 1.5}
GREEDY = {"temperature": 0}
DRY = {**GREEDY, "dry_multiplier": 0.2}
MIROSTAT = {**HOT, "mirostat_mode": 2}
ENDS = {**GREEDY, "prompt": SHORT_REPLY}

# A field, a value for it, and the settings beside which that value makes a difference.
EFFECTS = [
    ("preset", "greedy", {"prompt": "Once"}),
    ("allowed_token_ids", [300, 301], GREEDY),
    ("logit_bias", {300: 100}, GREEDY),
    ("dry_multiplier", 5, GREEDY),
    ("dry_base", 1, DRY),
    ("dry_allowed_length", 40, DRY),
    ("dry_sequence_breakers", [","], DRY),
    ("dry_range", 3, DRY),
    ("repetition_penalty", 3, GREEDY),
    ("presence_penalty", 2, {**GREEDY, "prompt": "The cat and the", "max_tokens": 24}),
    ("frequency_penalty", 2, {**GREEDY, "max_tokens": 24}),
    ("temperature", 3, {}),
    ("top_k", 2, HOT),
    ("top_p", 0.1, HOT),
    ("min_p", 0.5, HOT),
    ("tfs", 0.3, HOT),
    ("typical_p", 0.1, HOT),
    ("mirostat_mode", 1, {"temperature": 2}),
    ("mirostat_tau", 20, MIROSTAT),
    ("mirostat_eta", 1, MIROSTAT),
    ("seed", 2, HOT),
    ("n", 2, HOT),
    ("use_beam_search", True, {"prompt": "Once"}),
    ("length_penalty", 3, {"use_beam_search": True, "n": 2}),
    ("max_tokens", 3, GREEDY),
    ("min_tokens", 10, ENDS),
    ("stop", ["three"], GREEDY),
    ("include_stop_str_in_output", True, {**GREEDY, "stop": ["three"]}),
    ("stop_token_ids", [28], GREEDY),
    ("ignore_eos", True, ENDS),
    ("logprobs", 1, GREEDY),
]

BAD_VALUES = {
    "preset": ["nonesuch"],
    "allowed_token_ids": [[49152]],
    "logit_bias": [{5: 101}, {49152: 1}, dict.fromkeys(range(1025), 1)],
    "dry_multiplier": [-1],
    "dry_base": [0.5],
    "dry_allowed_length": [0],
    "dry_sequence_breakers": [[""], ["a"] * 65],
    "repetition_penalty": [0],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "temperature": [-0.1],
    "top_k": [-2],
    "top_p": [1.1, -0.1],
    "min_p": [1.1],
    "tfs": [0, 1.1],
    "typical_p": [0, 1.1],
    "mirostat_mode": [3],
    "mirostat_tau": [0],
    "mirostat_eta": [-1],
    "n": [0, 129],
    "length_penalty": [2, 11],
    "min_tokens": [13],
    "stop": [[""], ["a"] * 65, ["a" * 257]],
    "stop_token_ids": [[49152], [1] * 65],
    "logprobs": [21],
}
CONFLICTS = [
    ("top_p", {"top_p": 0.5, "mirostat_mode": 1}),
    ("top_k", {"top_k": 5, "use_beam_search": True}),
    ("stop", {"stop": ["a"], "use_beam_search": True}),
    ("n", {"n": 33, "use_beam_search": True}),
]


def body(fields):
    return {"prompt": TEXT, "seed": 1, "max_tokens": 12, **fields}


def by_http(server, fields):
    return server.json("/v1/completions", body(fields))["choices"]


def by_grpc(server, fields):
    request = body(fields)
    for group, message in [("sampling", decoding.Sampling), ("ending", decoding.Ending)]:
        request[group] = {
            name: request.pop(name) for name in list(request) if name in message.DESCRIPTOR.fields_by_name
        }
    return list(server.grpc.Generate(pb.GenerateRequest(**request)).choices)


def test_the_table_has_every_field():
    declared = {*decoding.Sampling.DESCRIPTOR.fields_by_name, *decoding.Ending.DESCRIPTOR.fields_by_name}
    assert {field for field, _, _ in EFFECTS} == {*declared, "logprobs"}


@pytest.mark.parametrize(("field", "value", "beside"), EFFECTS, ids=[effect[0] for effect in EFFECTS])
def test_a_field_changes_the_result_alike_over_both_apis(server, field, value, beside):
    http = [by_http(server, fields) for fields in (beside, {**beside, field: value})]
    rpc = [by_grpc(server, fields) for fields in (beside, {**beside, field: value})]
    assert http[0] != http[1] and rpc[0] != rpc[1]
    assert [choice["text"] for choice in http[1]] == [choice.text for choice in rpc[1]]


def test_a_bad_value_is_refused_by_name_over_both_apis(server):
    for field, fields in [(name, {name: value}) for name, values in BAD_VALUES.items() for value in values] + CONFLICTS:
        error = server.json("/v1/completions", body(fields), status=400)["error"]
        assert error["param"] == field and error["message"].startswith(field)
        with pytest.raises(grpc.RpcError) as refused:
            by_grpc(server, fields)
        assert (refused.value.code(), refused.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, error["message"])


@pytest.mark.parametrize("fields", [{"temperature": math.inf}, {"top_p": math.nan}, {"top_p": 0}, {"top_k": 0}])
def test_grpc_refuses_what_only_http_clients_mean_as_off(server, fields):
    with pytest.raises(grpc.RpcError, match=f"{next(iter(fields))} must be"):
        by_grpc(server, fields)


def test_http_reads_the_usual_spellings_of_off(server):
    plain = by_http(server, HOT)
    for off in [{"top_k": 0}, {"top_k": -1}, {"min_p": 0}, {"mirostat_mode": 0}, {"top_p": 1}, {"stop": None}]:
        assert by_http(server, {**HOT, **off}) == plain
    assert by_http(server, {**HOT, "stop": ""}) == plain
    for least in [0, 1e-9]:
        assert by_http(server, {**HOT, "top_p": least}) == by_http(server, GREEDY)


def test_a_mistyped_value_is_named_and_harms_nothing(server):
    error = server.json("/v1/completions", body({"top_k": 0.5}), status=400)["error"]
    assert error["param"] == "top_k" and "expected an integer" in error["message"]
    assert by_http(server, GREEDY)[0]["finish_reason"] == "length"


def test_an_unknown_field_is_refused_with_the_nearest_and_bookkeeping_is_accepted(server):
    message = server.json("/v1/completions", body({"temprature": 1}), status=400)["error"]["message"]
    assert message.startswith("temprature") and message.endswith("the nearest is temperature")
    assert server.json("/v1/completions", body({"guided_json": {}}), 400)["error"]["message"].endswith(
        "structured_outputs"
    )
    assert by_http(server, {"user": "u", "metadata": {"a": "b"}, "store": True}) == by_http(server, {})


def test_presence_counts_the_output_and_repetition_the_prompt_too(server):
    prompt, seen, unseen = [300] * 5, 300, 301
    lead = server.score([*prompt, seen])[-1] - server.score([*prompt, unseen])[-1]
    close_race = {"allowed_token_ids": [seen, unseen], "logit_bias": {unseen: lead - 0.1}, **GREEDY, "max_tokens": 1}

    assert server.complete(prompt, **close_race, presence_penalty=2, frequency_penalty=2)["token_ids"] == [seen]
    assert server.complete(prompt, **close_race, repetition_penalty=2)["token_ids"] == [unseen]


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_settles_near_tau(server, mode):
    for tau in [2, 4]:
        request = {
            "mirostat_mode": mode,
            "mirostat_tau": tau,
            "mirostat_eta": 0.4,
            "logprobs": 0,
            "n": 4,
            "max_tokens": 110,
        }
        choices = by_http(server, {**request, "prompt": "My travel diary. Day one:", "min_tokens": 110})
        settled = [
            -logprob / math.log(2) for choice in choices for logprob in choice["logprobs"]["token_logprobs"][40:]
        ]
        print(f"Mirostat {mode}, tau {tau}: {statistics.fmean(settled):.2f} bits")
        assert statistics.fmean(settled) == pytest.approx(tau, abs=0.5)


def test_an_empty_candidate_set_ends_that_request_with_an_error(server):
    (choice,) = by_grpc(server, {"allowed_token_ids": [2], "min_tokens": 1})
    assert choice.finish_reason == decoding.FINISH_REASON_ERROR and "no token" in choice.error
    failed = server.json("/v1/completions", body({"allowed_token_ids": [2], "min_tokens": 1}), status=500)
    assert failed["error"]["message"] == choice.error
