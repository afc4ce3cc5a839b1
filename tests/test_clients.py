"""What ordinary clients send and expect: harmless fields, replayed history, errors that programs read, and CORS."""

import gzip
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from harness import Server, pb, weft
from telemetry import tiny_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Count to ten."}
PLAIN = {
    CHAT: {"messages": [USER], "max_tokens": 4, "seed": 1},
    COMPLETIONS: {"prompt": [1, 2, 3], "max_tokens": 4, "seed": 1},
}
CALL = {"id": "call_1", "type": "function", "function": {"name": "count", "arguments": "{}"}}


def exchange(server, method, path, headers, body=None):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(method, path, body, headers)
    return connection.getresponse()


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"modalities": ["text"], "verbosity": "medium", "prompt_cache_options": {"mode": "implicit"}}),
        (CHAT, {"prediction": {"type": "content", "content": "1, 2"}, "functions": [], "function_call": "none"}),
        (CHAT, {"tools": [], "tool_choice": "none", "parallel_tool_calls": False, "reasoning_effort": "none"}),
        (CHAT, {"max_tokens": 4.0, "seed": 1.0, "n": 1.0, "top_k": -1.0, "top_logprobs": 0.0, "stop_token_ids": [0.0]}),
        (COMPLETIONS, {"suffix": "", "best_of": 1.0, "prompt": [1.0, 2.0, 3.0]}),
    ],
)
def test_a_field_that_asks_for_what_happens_anyway_is_served(server, path, fields):
    assert server.json(path, {**PLAIN[path], **fields})["choices"] == server.json(path, PLAIN[path])["choices"]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "verbosity", "low"),
        (CHAT, "functions", [{"name": "count"}]),
        (CHAT, "function_call", {"name": "count"}),
        (CHAT, "web_search_options", {}),
        (CHAT, "max_tokens", 4.5),
        (COMPLETIONS, "suffix", "end"),
    ],
)
def test_the_same_field_with_another_wish_is_refused_by_name(server, path, field, value):
    assert server.json(path, {**PLAIN[path], field: value}, 400)["error"]["param"] == field


@pytest.mark.corpus
def test_every_field_in_openais_description_is_known_and_its_default_is_served(server, corpus):
    schemas = json.loads((corpus / "openai/openapi.json").read_text())["components"]["schemas"]

    def resolved(schema):
        return schemas[schema["$ref"].rsplit("/", 1)[1]] if "$ref" in schema else schema

    def fields(schema):
        inherited = [fields(part) for part in resolved(schema).get("allOf", [])]
        return {
            name: one for part in [*inherited, resolved(schema).get("properties", {})] for name, one in part.items()
        }

    def default(schema):
        return resolved(resolved(schema).get("anyOf", [schema])[0]).get("default")

    paths = server.json("/openapi.json")["paths"]
    for path, name in [(CHAT, "CreateChatCompletionRequest"), (COMPLETIONS, "CreateCompletionRequest")]:
        theirs = fields(schemas[name])
        ours = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
        assert {*theirs} - {*ours} <= {"audio", "moderation", "web_search_options"}
        # SmolLM2 does not reason, so it can't make a medium effort.
        defaults = {field: default(schema) for field, schema in theirs.items() if field != "reasoning_effort"}
        assert server.json(path, {**defaults, **PLAIN[path]})["choices"] == server.json(path, PLAIN[path])["choices"]


def test_history_is_rendered_without_what_other_providers_add_to_it(server):
    def tokens(*messages):
        return server.json("/tokenize", {"messages": [USER, *messages]})["tokens"]

    result = {"role": "tool", "tool_call_id": "call_1", "content": "10"}
    plain = tokens({"role": "assistant", "content": "Well.", "tool_calls": [CALL]}, result)
    extras = {"provider_specific_fields": {"refusal": None}, "cache_control": {"type": "ephemeral"}, "audio": None}
    call = {**CALL, "index": None, "type": None, "extra_content": {"google": {"thought_signature": "x"}}}
    part = {"type": "text", "text": "10", "cache_control": {"type": "ephemeral"}}
    hidden = {"type": "redacted_thinking", "data": "x"}
    for said in [
        {"content": "Well.", "reasoning_details": [], "reasoning": {"id": "rs_1"}, "prefix": False},
        {"content": [hidden, {"type": "output_text", "text": "Well.", "annotations": []}]},
        {"content": None, "refusal": "Well."},
    ]:
        turn = {"role": "assistant", "tool_calls": [call], **said, **extras}
        assert tokens(turn, {**result, "content": [part], "status": "success"}) == plain

    botched = {**CALL, "function": {"name": "count", "arguments": '{"to": ten'}}
    shown = server.json("/detokenize", {"tokens": tokens({"role": "assistant", "tool_calls": [botched]}, result)})
    assert ": ten" in shown["prompt"]

    legacy = {"role": "assistant", "content": None, "function_call": CALL["function"]}
    assert server.json(CHAT, {"messages": [USER, legacy]}, 400)["error"]["param"] == "messages[1].function_call"


@pytest.mark.parametrize("words", [9000, 2_000_000])
def test_a_prompt_beyond_the_context_has_openais_code_and_wording(server, words):
    messages = [{"role": "user", "content": "word " * words}]
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.chat.completions.create(model="smol", messages=messages, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
    assert refused.value.body["message"].startswith("This model's maximum context length is 8192 tokens. However, ")

    question = {"context": "word " * words, "questions": {"ok": {"type": "boolean"}}}
    error = server.json("/v1/ask", question, 400)["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "context")
    with pytest.raises(grpc.RpcError) as refused:
        server.grpc.Generate(pb.GenerateRequest(messages=messages))
    assert ("x-weft-error-code", "context_length_exceeded") in refused.value.trailing_metadata()


def test_a_passed_deadline_is_always_deadline_exceeded(server):
    def code(milliseconds):
        request = pb.GenerateRequest(prompt="Count:", ending={"max_tokens": 8000, "ignore_eos": True})
        with pytest.raises(grpc.RpcError) as ended:
            server.grpc.Generate(request, timeout=milliseconds / 1000)
        return ended.value.code()

    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(code, range(1, 121))} == {grpc.StatusCode.DEADLINE_EXCEEDED}


def test_a_body_is_utf_8_with_or_without_a_mark_and_any_other_is_told_so(server):
    text = json.dumps({"prompt": "né"}, ensure_ascii=False)
    assert server.json("/tokenize", text.encode("utf-8-sig")) == server.json("/tokenize", text.encode())
    for body in [text.encode("utf-16"), text.encode("latin-1"), '{"prompt": "a"}'.encode("utf-16-le")]:
        assert "not UTF-8" in server.json("/tokenize", body, 400)["error"]["message"]
    packed = exchange(server, "POST", "/tokenize", {"Content-Encoding": "gzip"}, gzip.compress(text.encode()))
    assert packed.status == 415 and "uncompressed" in json.load(packed)["error"]["message"]


def test_a_stop_string_may_spell_a_special_token(server):
    forced = {"logit_bias": {"1": 100}, "temperature": 0, "max_tokens": 5}
    for stop, count in [("<|im_start|>", 1), ("start|><|im_start|>", 2)]:
        choice = server.complete("Hi", stop=[stop], **forced)
        assert (choice["text"], choice["stop_reason"], choice["token_ids"]) == ("", stop, [1] * count)
    kept = server.complete("Hi", stop=["<|im_start|>"], include_stop_str_in_output=True, **forced)
    assert (kept["text"], kept["finish_reason"]) == ("<|im_start|>", "stop")


def test_only_the_given_origins_may_call_from_a_browser(server, tmp_path):
    def preflight(running, origin):
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-stainless-os",
        }
        return exchange(running, "OPTIONS", CHAT, {"Origin": origin, **asked})

    allowed = "Access-Control-Allow-Origin"
    assert preflight(server, "https://app.example").headers[allowed] is None
    origins = "--cors-origins=https://App.example:443/,http://localhost:3000"
    with Server("--random-weights", "--api-keys=key", origins, model=tiny_model(tmp_path)) as open_to_some:
        response = preflight(open_to_some, "https://app.example")
        assert (response.status, response.headers[allowed]) == (200, "https://app.example")
        assert "x-stainless-os" in response.headers["Access-Control-Allow-Headers"]
        assert preflight(open_to_some, "https://other.example").headers[allowed] is None

        keyless = exchange(open_to_some, "GET", "/v1/models", {"Origin": "http://localhost:3000"})
        assert (keyless.status, keyless.headers[allowed]) == (401, "http://localhost:3000")
        assert json.load(keyless)["error"]["code"] == "invalid_api_key"
        assert "x-request-id" in keyless.headers["Access-Control-Expose-Headers"]
    assert "an origin is like" in weft("serve", "unused", "--cors-origins=app.example").stderr
