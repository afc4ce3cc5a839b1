"""Constraints and tools on a real model, judged by independent validators."""

import datetime
import enum
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from harness import decoding, pb
from pydantic import BaseModel, Field

CHAT = "/v1/chat/completions"
# A small model seldom closes a string or a list by itself.
CLOSERS = ['"', '",', '"}', "}", "]", "],", "]}", "},", ","]


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    collar: Colour | None


class Owner(BaseModel):
    name: Annotated[str, Field(max_length=20, pattern="^[A-Z]")]
    id: uuid.UUID
    born: datetime.date
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    position: tuple[bool, Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)]]
    scores: Annotated[dict[Colour, bool], Field(description="by colour")]


class Tree(BaseModel):
    label: Colour
    children: Annotated[list["Tree"], Field(max_length=1)]


SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
# In the shapes that Zod 4's toJSONSchema and Zod 3's zod-to-json-schema give.
ZOD_SCHEMAS = [
    {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "count": SAFE_INTEGER,
            "note": {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}]},
            "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "string", "const": "x"}]},
            "flags": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        },
        "required": ["count", "note", "pair", "flags"],
        "additionalProperties": False,
    },
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "from": {"type": "string", "enum": ["north", "south"]},
            "to": {"$ref": "#/properties/from"},
            "when": {"anyOf": [{"not": {}}, {"type": "string", "format": "date-time"}]},
            "pair": {"type": "array", "minItems": 2, "maxItems": 2, "items": [{"type": "null"}, {"type": "boolean"}]},
        },
        "required": ["from", "to", "when", "pair"],
        "additionalProperties": False,
    },
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def ask(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def brief(server):
    tokens = [server.json("/tokenize", {"prompt": text})["tokens"] for text in CLOSERS]
    return {token[0]: 4 for token in tokens if len(token) == 1}


@pytest.fixture(scope="module")
def curt(server):
    """A bias that ends each value as soon as its schema allows, so that every reply finishes whatever is drawn."""
    biases = {'"': 100, "}": 75, "]": 75, "Z": 75, ",": 50}
    return {server.json("/tokenize", {"prompt": text})["tokens"][0]: bias for text, bias in biases.items()}


def fill(server, schema, **fields):
    """The choices that end in EOS, each checked against the schema. None if the schema is refused."""
    body = {"messages": ask("Give a short example in JSON."), "structured_outputs": {"json": schema}, "seed": 1}
    response = server.request(CHAT, {**body, **fields})
    if response.status == 400:
        return None
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    finished = [one["message"]["content"] for one in json.load(response)["choices"] if one["finish_reason"] == "stop"]
    for text in finished:
        validator.validate(json.loads(text))
    return finished


@pytest.mark.parametrize("model", [Owner, Tree])
def test_schemas_as_pydantic_writes_them(server, curt, model):
    finished = fill(server, model.model_json_schema(), n=4, max_tokens=300, logit_bias=curt)
    assert len([model.model_validate_json(text) for text in finished]) == 4


@pytest.mark.parametrize("schema", ZOD_SCHEMAS, ids=["zod4", "zod3"])
def test_schemas_as_zod_writes_them(server, curt, schema):
    assert len(fill(server, schema, n=4, max_tokens=150, logit_bias=curt)) == 4


@pytest.mark.corpus
def test_every_finished_reply_to_real_schemas_validates(server, brief, corpus):
    schemas = [json.loads(line)["schema"] for line in (corpus / "schemas/maskbench.jsonl").open()][::2]
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda schema: fill(server, schema, max_tokens=128, logit_bias=brief), schemas))
    finished, refused = sum(map(bool, results)), results.count(None)
    print(f"of {len(schemas)} schemas, {refused} were refused, and {finished} replies ended in EOS and validate")
    assert len(schemas) == 200 and finished >= 100


def test_the_parse_helper(server):
    class Capital(BaseModel):
        country: Literal["France", "Italy"]
        city: Annotated[str, Field(max_length=12)]

    question = ask("What is the capital of Italy? Answer in JSON.")
    reply = server.openai.chat.completions.parse(
        model="smol", messages=question, response_format=Capital, temperature=0
    )
    assert reply.choices[0].message.parsed == Capital(country="Italy", city="Rome")


def test_a_two_turn_tool_loop(server):
    messages, chat = ask("What is the weather in Paris?"), server.openai.chat.completions
    with chat.stream(
        model="smol",
        messages=messages,
        tools=[WEATHER],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    ) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})

    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."}]
    reply = chat.create(model="smol", messages=messages, tools=[WEATHER], max_tokens=30, temperature=0)
    second, second_usage = reply.choices[0], reply.usage
    assert second.message.content and not second.message.tool_calls
    assert second_usage.prompt_tokens_details.cached_tokens > 100


def test_strict_pydantic_tools(server):
    tools = [openai.pydantic_function_tool(Dog)]
    choice = {"type": "function", "function": {"name": "Dog"}}
    reply = server.openai.chat.completions.parse(model="smol", messages=ask("A dog."), tools=tools, tool_choice=choice)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Dog)


def test_options_are_entered_by_their_own_tokens_only(server):
    options = ["billing", "delay", "damage", "banana bread"]
    own = [server.json("/tokenize", {"prompt": option})["tokens"] for option in options]
    for constraint, skipped in [({"choice": options}, 0), ({"json": {"enum": options}}, 1)]:
        request = {"prompt": "Label:", "structured_outputs": constraint, "temperature": 50, "n": 48, "seed": 0}
        choices = server.json("/v1/completions", {**request, "return_token_ids": True})["choices"]
        assert sorted({tuple(one["token_ids"][skipped : -1 - skipped]) for one in choices}) == sorted(map(tuple, own))


def test_grpc_has_constraints_and_tools_too(server):
    def generate(**fields):
        request = pb.GenerateRequest(messages=ask("Weather in Oslo?"), sampling={"temperature": 0}, **fields)
        (choice,) = server.grpc.Generate(request).choices
        assert choice.finish_reason == decoding.FINISH_REASON_EOS
        return choice

    assert re.fullmatch(r"-?\d{1,2} °C", generate(structure={"regex": r"-?\d{1,2} °C"}).text)
    (call,) = generate(chat={"tools": [json.dumps(WEATHER)], "tool_name": "get_weather"}).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})


def test_a_constrained_reply_is_the_same_alone_and_among_others(server):
    body = {"messages": ask("Describe someone."), "structured_outputs": {"json": Owner.model_json_schema()}}
    requests = [{**body, "seed": seed, "max_tokens": 60, "logprobs": seed % 2 == 0} for seed in range(4)]
    alone = [server.json(CHAT, request)["choices"] for request in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: server.json(CHAT, request)["choices"], requests)) == alone


@pytest.mark.parametrize("options", [['print("a")', 'print("b")'], ['Inches (")', 'He said "no."', '""', "\\"]])
def test_an_enum_string_may_have_quotes_in_it(server, options):
    schema = {"type": "array", "minItems": 3, "maxItems": 3, "items": {"enum": options}}
    for seed in range(4):
        reply = server.complete("A list:", structured_outputs={"json": schema}, seed=seed, temperature=2, max_tokens=99)
        jsonschema.validate(json.loads(reply["text"]), schema)
