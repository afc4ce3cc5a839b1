"""Chat templates, against the rendering of `transformers`."""

import copy
import json

import jinja2
import pytest
from harness import Server
from transformers.utils.chat_template_utils import render_jinja_template

TOOL = {
    "type": "function",
    "function": {
        "name": "convert",
        "description": 'Converts é < 5 & "more".',
        "parameters": {
            "type": "object",
            "properties": {
                "z": {"type": "number", "description": "How much", "minimum": 0.5, "default": 1.0},
                "a": {"type": "string", "description": "The unit", "enum": ["m", "ft"]},
                "tags": {"type": "array", "description": "Labels", "items": {"type": "string"}},
                "options": {"type": "object", "description": "More", "properties": {"exact": {"type": "boolean"}}},
            },
            "required": ["z"],
        },
    },
}
ARGUMENTS = {"z": 2.5, "a": "m", "tags": ["é", "it's"], "options": {"exact": True}}
CALL = {"id": "abc123XYZ", "type": "function", "function": {"name": "convert", "arguments": ARGUMENTS}}

USER = {"role": "user", "content": " Hello, wörld!\n"}
SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Hi."}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": '{"ft": 8.2}'}
THOUGHT = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "Let me see.")
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}

CONVERSATIONS = {
    "plain": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "multi-turn": {"messages": [SYSTEM, USER, ANSWER, USER]},
    "thinking on": {"messages": [USER], "kwargs": {"enable_thinking": True, "thinking": True}},
    "thinking off": {"messages": [USER], "kwargs": {"enable_thinking": False, "thinking": False}},
    "past thinking": {"messages": [USER, {**ANSWER, **THOUGHT}, USER]},
    "inline thinking": {"messages": [USER, {**ANSWER, "content": "<think>\nHm.\n</think>\n\nHi."}, USER]},
    "tools": {"messages": [SYSTEM, USER], "tools": [TOOL]},
    "tool result": {"messages": [USER, {**CALLING, **THOUGHT}, RESULT], "tools": [TOOL]},
    "after tools": {"messages": [USER, CALLING, RESULT, ANSWER, USER], "tools": [TOOL]},
}
PARTS = [{"role": "user", "content": [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two."}]}]

OWN_TEMPLATE = """\
{{- bos_token }}
{%- for tool in tools or [] %}
    {{- tool | tojson(indent=2) }} {{ tool.function.parameters | tojson(ensure_ascii=False) }}
{% endfor %}
{%- for message in messages %}
    {% if message.content is string %}
<{{ message.role.upper() }}>{{ message.content.strip().split('</think>')[-1] }}
    {% else %}
<{{ message.role.upper() }}>{{ message.content | map(attribute='text') | join('+') }}
    {% endif %}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function.arguments }}{% endfor %}
{%- endfor %}
{{- enable_thinking }}{{ eos_token if add_generation_prompt }}
"""


def as_sent(messages):
    """Over HTTP, arguments are JSON in a string."""
    messages = copy.deepcopy(messages)
    for message in messages:
        message.pop("thinking", None)
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


def differences(template, folder, conversations):
    """The conversations that Weft renders otherwise. The model is bytewise, so its tokens are the text."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 256, **sizes}))
    (folder / "chat_template.jinja").write_text(template)
    named = {"bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))

    def theirs(messages, tools=None, kwargs=None):
        try:
            variables = {"chat_template": template, "add_generation_prompt": True, **named, **(kwargs or {})}
            return render_jinja_template([messages], tools, **variables)[0][0]
        except jinja2.TemplateError:
            return None

    def ours(messages, tools=None, kwargs=None):
        body = {"messages": as_sent(messages), "tools": tools, "chat_template_kwargs": kwargs}
        reply = json.load(server.request("/tokenize", body))
        print(reply.get("error", ""), end="")
        return None if "error" in reply else bytes(reply["tokens"]).decode()

    with Server("--random-weights", "--kv-cache=1MiB", model=folder) as server:
        # Some templates print the date, which may change between the renderings.
        found = {name: (theirs(**one), ours(**one), theirs(**one)) for name, one in conversations.items()}
    assert found["plain"][1]
    return {name: texts[:2] for name, texts in found.items() if texts[1] not in (texts[0], texts[2])}


def test_python_idioms_and_parts_render_alike(tmp_path):
    assert differences(OWN_TEMPLATE, tmp_path, {**CONVERSATIONS, "parts": {"messages": PARTS}}) == {}


@pytest.mark.corpus
def test_published_templates_render_alike(tmp_path, corpus):
    paths, failures = sorted(corpus.glob("templates/*.jinja")), {}
    for path in paths:
        template = path.read_text()
        # Weft describes tools itself to a model whose template would drop them, and joins parts likewise.
        conversations = {name: one for name, one in CONVERSATIONS.items() if "tool" in template or "tools" not in one}
        if "gemma" in path.name or "3.5" in path.name:
            conversations["parts"] = {"messages": PARTS}
        for name, (theirs, ours) in differences(template, tmp_path, conversations).items():
            failures[path.name, name] = f"\n{theirs!r}\n{ours!r}"
            print(path.name, name, failures[path.name, name])
    assert paths and not failures
