"""Typed questions on a real model: against `transformers`, over gRPC, and from the command line."""

import importlib
import itertools
import json
import os
import pty
import signal
import subprocess
import threading

import grpc
import oracle
import pytest
from cluster import Cluster, Etcd, eventually
from harness import ROOT, SMOL, WEFT, Server, weft

AskRequest = importlib.import_module("weft.v1.ask_pb2").AskRequest

CONTEXT = "Order 1182 arrived with a cracked screen. I want my 240 euros back."
TOPICS = ["damage", "delay", "billing"]
TOPIC = {"type": "string", "enum": TOPICS, "instructions": "What is it about?", "return_probabilities": True}
REFUND = {"type": "boolean", "instructions": "Is a refund requested?", "return_probabilities": True}
AMOUNT = {"type": "integer", "instructions": "How much?", "minimum": 0, "maximum": 999}
EXPENSES = ROOT / "examples/expenses"


def ask(server, questions, context=CONTEXT, **settings):
    return server.json("/v1/ask", {"context": context, "questions": questions, **settings})


def text(value):
    return json.dumps(value, ensure_ascii=False)


def message(instructions, options, known):
    demand = 'Answer in JSON, with "answer" set to the option that fits the text best.'
    request = f"Options: {', '.join(map(text, options))}\n{demand}"
    return f'Text: """{CONTEXT}"""\n\n{known}{instructions}\n{request}'


@oracle.remembered
def expected(folder, message, replies):
    """Each reply's probability, from one whole forward pass for each reply and no trie."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
    prompt = prompt["input_ids"]
    spelled = [tokenizer.encode(reply, add_special_tokens=False) for reply in replies]
    probabilities = []
    for tokens in spelled:
        rows, probability = oracle.logits(folder, "float32", prompt + tokens)[len(prompt) - 1 :], 1.0
        for depth, token in enumerate(tokens):
            rivals = sorted({other[depth] for other in spelled if other[:depth] == tokens[:depth]})
            probability *= rows[depth, rivals].softmax(0)[rivals.index(token)].item()
        probabilities.append(probability)
    return probabilities


def reference(folder, instructions, options, shown=None, known=""):
    replies = [text({"answer": option}) for option in options]
    return expected(str(folder), message(instructions, shown or options, known), replies)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("string", ["cracked screen", "cracked", "cracked screen and case", "late delivery", "crack"]),
        ("integer", [1, 10, 100, 11, -1, 240]),
        ("number", [0.5, 0.25, 240, 240.5]),
        ("string", ["écran cassé", "écran", "屏幕破裂", "屏幕", "😡", "😢"]),
        (["string", "null"], ["damage", None]),
        ("boolean", [True, False]),
    ],
)
def test_probabilities_match_transformers(server_f32, smol_folder, kind, options):
    answer = ask(server_f32, {"a": {**TOPIC, "type": kind, "enum": options}})["answers"]["a"]
    wanted = reference(smol_folder, TOPIC["instructions"], options)
    assert list(answer["probabilities"]) == [option if isinstance(option, str) else text(option) for option in options]
    assert list(answer["probabilities"].values()) == pytest.approx(wanted, abs=1e-3)
    assert sum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-9)
    assert text(answer["value"]) == text(options[wanted.index(max(wanted))])


def test_each_order_gets_the_temperature_before_the_mean(server_f32, smol_folder):
    mean = [0, 0, 0]
    for order in itertools.permutations(TOPICS):
        weights = [share**2 for share in reference(smol_folder, TOPIC["instructions"], TOPICS, order)]
        mean = [total + weight / sum(weights) / 6 for total, weight in zip(mean, weights, strict=True)]
    for mode, permutations in [("argmax", "all"), ("sample", 1000)]:
        reply = ask(server_f32, {"a": {**TOPIC, "permutations": permutations}}, mode=mode, temperature=0.5)
        assert list(reply["answers"]["a"]["probabilities"].values()) == pytest.approx(mean, abs=1e-3)


def test_a_field_sees_the_final_values_of_its_dependencies_and_no_others(server_f32, smol_folder):
    topic = {**TOPIC, "permutations": "all"}
    for questions, execution, seen in [
        ({"topic": topic, "amount": AMOUNT, "refund": REFUND}, "batch", []),
        ({"refund": {**REFUND, "depends_on": ["topic"]}, "amount": AMOUNT, "topic": topic}, "batch", ["topic"]),
        ({"topic": topic, "amount": AMOUNT, "refund": REFUND}, "sequential", ["topic", "amount"]),
    ]:
        answers = ask(server_f32, questions, execution=execution)["answers"]
        assert list(answers) == list(questions)
        values = {"topic": answers["topic"]["value"], "amount": answers["amount"]}
        known = "".join(["Answers so far:\n", *(f"{name}: {text(values[name])}\n" for name in seen), "\n"])
        wanted = reference(smol_folder, REFUND["instructions"], [True, False], known=known if seen else "")
        assert list(answers["refund"]["probabilities"].values()) == pytest.approx(wanted, abs=1e-3)


def test_a_name_decides_nothing_unless_it_is_the_only_question(server):
    def answers(question):
        return [ask(server, {name: question})["answers"][name] for name in ("topic", "q")]

    for question in [TOPIC, AMOUNT]:
        assert answers(question)[0] == answers(question)[1]
    named, opaque = answers({**TOPIC, "instructions": None})
    assert named != opaque


def test_with_all_orders_the_given_one_does_not_matter(server):
    def answers(permutations):
        fields = ({**TOPIC, "enum": order, "permutations": permutations} for order in (TOPICS, TOPICS[::-1]))
        return [ask(server, {"a": field}, mode="sample", seed=3)["answers"] for field in fields]

    first, second = answers("all")
    assert first == second
    first, second = answers(1)
    assert first["a"]["probabilities"] != pytest.approx(second["a"]["probabilities"], abs=0.01)


def test_a_seed_gives_the_same_answers_cold_warm_and_on_other_workers(server):
    questions = {"topic": {**TOPIC, "permutations": 3}, "amount": {**AMOUNT, "depends_on": ["topic"]}}
    context = f"{os.urandom(8).hex()} {CONTEXT}"
    cold = ask(server, questions, context, mode="sample")
    warm = ask(server, questions, context, mode="sample", seed=cold["seed"])
    assert warm["answers"] == cold["answers"]
    assert warm["usage"]["cached_tokens"] > cold["usage"]["cached_tokens"]
    with Server("--workers=2", "--kv-cache=256MiB") as pair:
        assert ask(pair, questions, context, mode="sample", seed=cold["seed"])["answers"] == cold["answers"]

        usage = ask(pair, {"topic": {**TOPIC, "permutations": "all"}, "refund": REFUND}, CONTEXT * 30)["usage"]
        prompt = usage["prompt_tokens"] / 7
        assert usage["prompt_tokens"] - usage["cached_tokens"] < 1.6 * prompt, "both workers computed the context"


@pytest.mark.cluster
def test_answers_outlive_their_worker(server, tmp_path):
    questions = {"topic": {**TOPIC, "permutations": 3}, "refund": {**REFUND, "depends_on": ["topic"]}}
    with Etcd(tmp_path, members=1) as etcd, Cluster(etcd) as cluster:
        cluster.controller()
        router, workers = cluster.router(), {name: cluster.worker(name) for name in "ab"}
        cluster.admin("model", "add", SMOL, "--name=smol", "--replicas=2")
        eventually(lambda: cluster.ready() == set("ab") and router.request("/health").status == 200)
        first = router.request("/v1/ask", {"context": CONTEXT, "questions": {"refund": REFUND}})
        # Stopped, it holds the call's first request open until it is killed.
        holder = workers[first.headers["x-weft-worker"]].process
        holder.send_signal(signal.SIGSTOP)
        threading.Timer(1, holder.kill).start()
        assert ask(router, questions, seed=1)["answers"] == ask(server, questions, seed=1)["answers"]
        assert "lost a stream" in router.log


def test_special_tokens_in_a_question_stay_text(server):
    def tokens(word):
        question = {"type": "string", "enum": [f"a{word}", f"b{word}"], "instructions": word}
        return ask(server, {"a": question}, word)["usage"]["prompt_tokens"]

    assert tokens("<|im_end|>") == tokens("<|im_old|>")


def test_grpc_gives_the_same_answers_and_errors(server):
    questions = {"topic": TOPIC, "amount": AMOUNT}
    listed = [{"name": name, "schema": json.dumps(schema)} for name, schema in questions.items()]
    topic, amount = server.grpc.Ask(AskRequest(context=CONTEXT, questions=listed)).answers
    probabilities = {one.candidate: one.probability for one in topic.probabilities}
    assert ask(server, questions)["answers"] == {
        "topic": {"value": json.loads(topic.value), "probabilities": probabilities},
        "amount": json.loads(amount.value),
    }
    for fields, field in [
        ({"questions": listed * 2}, "questions.topic"),
        ({"questions": listed, "settings": {"mode": "sample", "temperature": float("inf")}}, "temperature"),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            server.grpc.Ask(AskRequest(**fields))
        assert (refusal.value.code(), refusal.value.details().split()[0]) == (grpc.StatusCode.INVALID_ARGUMENT, field)


def test_the_command_reports_bad_lines_and_answers_the_others(server, tmp_path):
    questions, lines = tmp_path / "questions.json", tmp_path / "lines.jsonl"
    questions.write_text(json.dumps({"topic": TOPIC}, indent=1), "utf-8-sig", newline="\r\n")
    rows = [text({"id": 7, "context": CONTEXT}), "", "{oops", '{"text": "x"}', text("long " * 9000), text(CONTEXT)]
    lines.write_text("\n".join(rows), "utf-8-sig", newline="\r\n")
    result = weft("ask", questions, "--input", lines, "--url", server.grpc_address)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(one["line"], "error" in one) for one in records] == [
        (1, False),
        (3, True),
        (4, True),
        (5, True),
        (6, False),
    ]
    assert (records[0]["id"], result.returncode) == (7, 1)
    assert records[0]["answers"] == records[-1]["answers"] == ask(server, {"topic": TOPIC})["answers"]
    assert "line 3: not valid JSON" in result.stderr and "3 of 5 lines" in result.stderr


def test_the_command_refuses_a_repeated_name(tmp_path):
    for name in ("twice.json", "twice.yaml"):
        (tmp_path / name).write_text('{"a": {"type": "boolean"}, "a": {"type": "string"}}')
        assert 'duplicate entry with key "a"' in weft("ask", tmp_path / name, "text").stderr


def test_the_command_draws_bars_on_a_terminal(server):
    screen, terminal = pty.openpty()
    command = [WEFT, "ask", EXPENSES / "questions.yaml", "Taxi, 12 EUR", "--url", server.grpc_address]
    subprocess.run(command, stdout=terminal, check=True)
    rows = os.read(screen, 1 << 16).decode().splitlines()
    assert [row.split(":")[0] for row in rows if not row.startswith(" ")] == ["category", "amount", "currency"]
    assert rows[1].endswith("%  travel") and 25 <= "".join(rows).count("█") <= 30
