"""The command-line clients, and the operator's files."""

import json
import signal

from harness import Server, decoding, pb, refusal, weft

QUESTION = "What is the capital of France?"


def test_generate_takes_the_sampling_flags(server):
    fields = {"seed": -4, "temperature": 1.4, "top_k": 9, "logit_bias": {"260": -100, "28": 2}, "max_tokens": 9}
    flags = ["--seed", -4, "--temperature=1.4", "--top-k=9", "--logit-bias=260=-100,28=2", "--max-tokens=9"]
    printed = weft("generate", "--url", server.grpc_address, "--raw", *flags, input="Once")
    assert printed.stdout == server.complete("Once", **fields)["text"] + "\n"

    beams = ["--use-beam-search", "--n=2", "--max-tokens=4", "--json", "--logprobs=1"]
    reply = json.loads(weft("generate", QUESTION, *beams, env={"WEFT_URL": server.grpc_address}).stdout)
    assert [len(choice["logprobs"]) for choice in reply["choices"]] == [4, 4]

    refused = weft("generate", "--url", server.grpc_address, "--top-p=2", QUESTION)
    assert (refused.returncode, refused.stderr) == (1, "error: top_p must be above 0.0 and at most 1.0, not 2.0\n")


def test_chat_remembers_and_answers_as_the_api_does(server):
    messages, expected = [], ""
    for line in [QUESTION, "And of Italy?"]:
        messages.append({"role": "user", "content": line})
        body = {"messages": messages, "max_tokens": 12, "preset": "chat"}
        reply = server.json("/v1/chat/completions", body)["choices"][0]["message"]
        messages.append(reply)
        expected += reply["content"] + "\n"
    printed = weft("chat", "--url", server.grpc_address, "--max-tokens=12", input=f"{QUESTION}\nAnd of Italy?\n")
    assert printed.stdout.replace("> ", "") == expected
    assert printed.stderr.startswith("Using --preset chat")
    assert weft("chat", "--url", server.grpc_address, "--temperature=0", input="").stderr == ""


def test_bench_measures_over_both_apis(server):
    small = ["--workload=single,batch", "--runs=1", "--streams=2", "--input-tokens=20", "--output-tokens=5"]
    for url in [server.grpc_address, f"{server.url}/v1"]:
        report = json.loads(weft("bench", "--url", url, "--json", *small).stdout)
        counts = [(one["mean_prompt_tokens"], one["mean_output_tokens"]) for one in report["workloads"]]
        assert counts == [(20, 5), (20, 5)]
    assert "inter-token ms" in weft("bench", "--url", url, *small).stdout


def test_presets_and_blocked_phrases_as_windows_saves_them(tmp_path):
    presets, phrases = tmp_path / "presets.json", tmp_path / "blocked.txt"
    presets.write_text(json.dumps({"stutter": {"allowed_token_ids": [260]}}), encoding="utf-8-sig")
    phrases.write_bytes("\ufeffis Paris \r\n\r\nsomething else\r\n".encode())
    with Server("--presets", presets, "--blocked-phrases", phrases) as server:
        assert server.complete("Hi", preset="stutter", max_tokens=2)["text"] == " the the"
        messages = [{"role": "user", "content": QUESTION}]
        (choice,) = server.json("/v1/chat/completions", {"messages": messages, "temperature": 0})["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("The capital of France ", "content_filter")
        request = pb.GenerateRequest(messages=messages, sampling={"temperature": 0}, logprobs=0)
        (choice,) = server.grpc.Generate(request).choices
        assert (choice.finish_reason, len(choice.logprobs)) == (decoding.FINISH_REASON_CONTENT_FILTER, 4)

    presets.write_text('{"wild": {"top_p": 7}}')
    assert 'preset "wild"' in refusal("unused", "--presets", presets)


def test_sigterm_lets_an_open_reply_finish():
    with Server() as server:
        request = {"prompt": "Count:", "max_tokens": 60, "ignore_eos": True, "stream": True}
        stream = server.request("/v1/completions", request)
        server.process.send_signal(signal.SIGTERM)
        assert stream.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(timeout=60) == 0
