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

NAMED_TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}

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


def bytewise_model(template, folder):
    """A server whose tokens are the bytes of the text."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 256, **sizes}))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED_TOKENS))
    return Server("--random-weights", "--kv-cache=1MiB", model=folder)


def render(server, messages, tools=None, kwargs=None, **fields):
    """The prompt, or the error's message after "refused: "."""
    body = {"messages": as_sent(messages), "tools": tools, "chat_template_kwargs": kwargs, **fields}
    reply = json.load(server.request("/tokenize", body))
    return f"refused: {reply['error']['message']}" if "error" in reply else bytes(reply["tokens"]).decode()


def differences(template, folder, conversations):
    """The conversations that Weft renders otherwise."""

    def theirs(messages, tools=None, kwargs=None):
        try:
            variables = {"chat_template": template, "add_generation_prompt": True, **NAMED_TOKENS, **(kwargs or {})}
            return render_jinja_template([messages], tools, **variables)[0][0]
        except jinja2.TemplateError:
            return None

    def ours(**conversation):
        text = render(server, **conversation)
        return None if text.startswith("refused: ") else text

    with bytewise_model(template, folder) as server:
        # Some templates print the date, which may change between the renderings.
        found = {name: (theirs(**one), ours(**one), theirs(**one)) for name, one in conversations.items()}
    assert found["plain"][1]
    return {name: texts[:2] for name, texts in found.items() if texts[1] not in (texts[0], texts[2])}


def test_python_idioms_and_parts_render_alike(tmp_path):
    assert differences(OWN_TEMPLATE, tmp_path, {**CONVERSATIONS, "parts": {"messages": PARTS}}) == {}


def test_generation_blocks_render_their_body_in_a_scope(tmp_path):
    template = """{% set last = 'outer' %}{# {% generation %} #}{{ '{% generation %}' }}
    {% for message in messages %}
        {% generation %}
        {% set last = 'inner' %}{{ message.content }}
        {%- endgeneration -%}
        {{ last }}
    {% endfor %}"""
    assert differences(template, tmp_path, {"plain": CONVERSATIONS["plain"]}) == {}


VALUES = {
    "s": " It's a-b c_d,\u00e9,\x1c x\r\ny\u2028z ",
    "n": None,
    "floats": [1.0, 1e-7, 1e16, 0.1, -2.5e-5, 123456789.125],
    "d": {"b": [1, True, None], "a": {"q": 'say "it\'s"\u00a0\u200b\U0001f600e\u0301\t'}},
    "rows": [{"k": "b", "v": 2}, {"k": "a", "v": 1}, {"k": "b", "v": 3}],
}
EXPRESSIONS = """\
n | true | floats | floats[1] | d | (1,) | (1, 'a') | floats + [2] | missing | 7 / 2 | 7 // 2 | 2 ** 3 | -7 % 3
d|string | floats[2]|string | 'x' ~ n ~ true ~ 1.0 ~ [1, 'a'] | rows|map(attribute='v')|list | d.items()|list
s.split() | s.split(',', 1) | s.split(None, 2) | s.split(',', maxsplit=1) | s.rsplit(',', 1) | s.rsplit(None, 1)
s.strip() | s.lstrip(' It') | s.rstrip() | s.splitlines() | s.splitlines(True) | s.partition(',') | s.rpartition('?')
s.removeprefix(' It') | s.removesuffix('z ') | s.title() | s.title().istitle() | s.swapcase() | s.casefold()
s.find('x') | s.find(',', 14) | s.rfind(',', 0, -9) | s.index('a') | s.rindex(',') | s.count(',', 14)
s[1:-2] | s[::-1] | rows|map(attribute='z', default=0)|list
s.startswith('It', 1) | s.endswith(('a', 'z ')) | s.replace(',', ';', 1) | s.capitalize() | s.upper() | '-'.join(d)
'-7'.zfill(4) | 'ab'.center(5, '*') | 'ab'.ljust(4) | 'ab'.rjust(4, '.') | 'a_1'.isidentifier() | '12'.isdecimal()
'{} {x:>4}'.format(1, x='a') | '%s=%d'|format('a', 2) | 'ab' * 2 | 'a' in missing | missing|length | missing|list
d.get('z') | d.get('z', 1) | d.keys()|list | d.values()|list | d.copy() | d.b.index(None) | d.b.count(None)
dict(a=1) | dict.fromkeys(['a', 'b'], 0) | range(1, 6, 2)|list | namespace(a=1).a | missing|items|list | missing|first
d|tojson | floats|tojson | d|tojson(true) | d|tojson(false, 2) | d|tojson(indent='--') | d|tojson(indent=0)
d|tojson(sort_keys=true, separators=(',', ':')) | {1: 2, none: true}|tojson | (1, 2)|tojson | s|tojson(indent=none)
s|trim | n|trim | s|trim(' z') | s|replace(',', '', 1) | 12|replace(1, 3) | s|title | s|capitalize | 'a'|center(4)
n|default('x') | missing|default(none) | ''|default('x', true) | 0|default('x', boolean=true) | missing|d
'one two three four'|truncate(9, leeway=0) | 'one two three four'|truncate(9, true, '~', 0) | 'one two'|wordcount
'one two three'|wordwrap(width=7) | '<b>a</b> b'|striptags | 'a b/c'|urlencode | '<"a"/>'|e | 1500|filesizeformat
'a\\nb'|indent(2) | 'a\\nb'|indent(2, true) | 2.5|round | 2.567|round(2) | '3.7'|int | 'x'|int | '2'|float | -2|abs
rows|sort(attribute='k') | rows|selectattr('k', 'eq', 'b')|list | rows|sum(attribute='v') | rows|max(attribute='v')
rows|map(attribute='k')|unique|join(',') | rows|groupby('k')|map('first')|list | d|dictsort | d.b|join('+')
d.b|reject('none')|list | d.b|batch(2)|list | d.b|reverse|list | d.b|last | d|list
floats|join(',') | rows|join('/', attribute='k') | ['b', 'A']|sort(true) | ['a', 'A']|unique(true)|list | 'x'|float
d|dictsort(false, 'key', true) | 'a\\n\\nb\\n'|indent('> ') | ([1] + [1]).count(1) | cycler('a', 'b').next()
n is iterable | missing is iterable | s is sequence | d is mapping | true is number | 1.0 is integer | n is none
range is callable | s is callable | 1 is in d.b | 1 == 1.0 | 1 < 2 < 3 | s is string | true is boolean | 'a' if n"""


def test_expressions_give_what_they_give_in_python(tmp_path):
    expressions = EXPRESSIONS.replace("\n", " | ").split(" | ")
    branches = "".join(f"{{% elif chosen == {index} %}}{{{{ {text} }}}}" for index, text in enumerate(expressions))
    template = f"{{{{ messages[0].content }}}}{{% if false %}}{branches}{{% endif %}}"
    cases = {text: {"messages": [USER], "kwargs": {"chosen": i, **VALUES}} for i, text in enumerate(expressions)}
    assert differences(template, tmp_path, {"plain": CONVERSATIONS["plain"], **cases}) == {}


def published(corpus):
    paths = sorted([*corpus.glob("templates/*.jinja"), *corpus.glob("published/templates/*.jinja")])
    assert paths
    return paths


@pytest.mark.corpus
def test_published_templates_render_alike(tmp_path, corpus):
    failures = {}
    for path in published(corpus):
        template = path.read_text()
        # Weft describes tools itself to a model whose template would drop them, and joins parts likewise.
        conversations = {name: one for name, one in CONVERSATIONS.items() if "tool" in template or "tools" not in one}
        if "gemma" in path.name or "3.5" in path.name:
            conversations["parts"] = {"messages": PARTS}
        for name, (theirs, ours) in differences(template, tmp_path, conversations).items():
            failures[path.name, name] = f"\n{theirs!r}\n{ours!r}"
            print(path.name, name, failures[path.name, name])
    assert not failures
