"""SmolLM3-3B, a trained model that reasons and calls tools. `make test-smollm3` runs these."""

import json
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
from harness import Server
from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel
from transformers import AutoTokenizer

pytestmark = pytest.mark.smollm3

MODEL = "HuggingFaceTB/SmolLM3-3B"
HERE = Path(__file__).parent
SUM = [{"role": "user", "content": "What is 17 + 25? Think briefly, then answer in JSON with the key total."}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


class Total(BaseModel, extra="forbid"):
    total: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With the sampling that the checkpoint recommends, and a seed, so that a run can be repeated."""
    presets = tmp_path_factory.mktemp("presets") / "presets.json"
    presets.write_text(json.dumps({"seeded": {"seed": 1}}))
    with Server("--presets", presets, "--default-preset=seeded", "--kv-cache=512MiB", model=MODEL) as running:
        yield running


@pytest.fixture(scope="module")
def folder(server):
    return str(Path(try_to_load_from_cache(MODEL, "config.json")).parent)


@pytest.fixture(scope="module")
def frameworks_python():
    """The frameworks pin their own OpenAI client, so they get an environment of their own."""
    environment = oracle.CACHE.with_name("agent-frameworks")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", "-r", HERE / "requirements.txt"], check=True)
    return environment / "bin/python"


def chat(server, messages, **fields):
    (choice,) = server.json("/v1/chat/completions", {"messages": messages, "max_tokens": 1500, **fields})["choices"]
    return choice


def test_prompts_and_logprobs_are_those_of_transformers(server, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for fields, options in [({}, {}), ({"tools": [WEATHER]},) * 2, (NO_THINKING, {"enable_thinking": False})]:
        prompt = server.json("/tokenize", {"messages": SUM, **fields})["tokens"]
        assert prompt == tokenizer.apply_chat_template(SUM, add_generation_prompt=True, **options)["input_ids"]

    reply = server.complete(prompt, max_tokens=24, ignore_eos=True, logprobs=0)
    sequence = prompt + reply["token_ids"]
    ours = server.score(sequence)
    assert ours[-24:] == pytest.approx(reply["logprobs"]["token_logprobs"], abs=1e-6)

    def mean_error(logprobs):
        return sum(abs(one - other) for one, other in zip(logprobs, exact, strict=True)) / len(exact)

    exact = oracle.remembered_logprobs(folder, "float32", sequence)
    oracle.load.cache_clear()
    theirs = oracle.remembered_logprobs(folder, "bfloat16", sequence)
    oracle.load.cache_clear()
    print(f"mean error against f32: Weft {mean_error(ours):.4f}, transformers in bf16 {mean_error(theirs):.4f}")
    assert mean_error(ours) <= mean_error(theirs)


def test_it_reasons_and_then_fills_a_schema(server):
    reply = server.openai.chat.completions.parse(model="smol", messages=SUM, response_format=Total)
    message = reply.choices[0].message
    assert message.parsed == Total(total=42) and "42" in message.reasoning and "think>" not in message.reasoning


def test_a_budget_closes_the_reasoning_and_an_effort_of_none_skips_it(server):
    schema = {"structured_outputs": {"json": Total.model_json_schema()}}
    cut = chat(server, SUM, thinking_token_budget=12, **schema)["message"]
    assert 0 < len(server.json("/tokenize", {"prompt": cut["reasoning"]})["tokens"]) <= 13
    assert Total.model_validate_json(cut["content"]).total == 42
    for fields in [{"reasoning_effort": "none"}, NO_THINKING]:
        direct = chat(server, SUM, **schema, **fields)["message"]
        assert "reasoning" not in direct and Total.model_validate_json(direct["content"]).total == 42


@pytest.mark.parametrize("fields", [{}, NO_THINKING], ids=["thinking", "direct"])
def test_it_calls_a_tool_freely_and_uses_the_result(server, fields):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    first = chat(server, messages, tools=[WEATHER], **fields)
    (call,) = first["message"]["tool_calls"]
    assert (first["finish_reason"], json.loads(call["function"]["arguments"])) == ("tool_calls", {"city": "Oslo"})

    messages += [first["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Heavy snow."}]
    second = chat(server, messages, tools=[WEATHER], **fields)
    assert second["finish_reason"] == "stop" and "snow" in second["message"]["content"].lower()


def test_a_question_may_be_thought_about(server):
    odd = {"type": "boolean", "instructions": "Is the total an odd number?", "thinking": True}
    total = {"type": "integer", "instructions": "How many apples are there in all?"}
    body = {"context": "Ada has 17 apples and Bo has 26.", "questions": {"odd": odd, "total": total}}
    reply = server.json("/v1/ask", {**body, "thinking_token_budget": 200})
    assert reply["answers"] == {"odd": True, "total": 43} and reply["usage"]["completion_tokens"] > 30


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langchain"])
def test_an_agent_framework_completes_a_task_with_two_tools(server, frameworks_python, framework):
    command = [frameworks_python, HERE / "agents_task.py", framework, f"{server.url}/v1"]
    outcome = json.loads(subprocess.check_output(command, text=True, timeout=1800).splitlines()[-1])
    assert outcome["report"] == {"celsius": -7, "free_bikes": 213}
    assert {*map(tuple, outcome["calls"])} == {("get_temperature", "Oslo"), ("count_free_bikes", "Oslo")}
