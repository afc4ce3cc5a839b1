//! Tool calls in every format.

use serde_json::{Value, json};

use crate::{
    constraints::{flag_schema, with},
    protocols::{GEMMA, HARMONY, THINK},
    stage::Stage,
};

const HERMES: &str = "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>";
const QWEN_XML: &str = "<tool_call>\n<function=NAME>\nARGUMENTS\n</function>\n</tool_call>";
const LLAMA: &str = r#"{"name": "NAME", "parameters": ARGUMENTS}"#;
/// How a template ends its prompt, what a reply begins with, and how a call is written.
const FORMATS: [(&str, &str, &str); 7] = [
    ("", "", HERMES),
    ("", "", QWEN_XML),
    ("", "", LLAMA),
    ("", "", r#"[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}]"#),
    ("", "", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    (GEMMA, "<|channel>thought\n<channel|>", "<|tool_call>call:NAMEARGUMENTS<tool_call|>"),
    (HARMONY, "", "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>"),
];

fn add(format: &str, arguments: &str) -> String {
    format.replace("NAME", "add").replace("ARGUMENTS", arguments)
}

fn tools(is_strict: bool, choice: Value) -> Value {
    let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let add = json!({"type": "function", "function": {"name": "add", "parameters": parameters, "strict": is_strict}});
    json!({"tools": [add, {"type": "function", "function": {"name": "wait"}}], "tool_choice": choice})
}

fn named(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

#[tokio::test]
async fn every_format_is_read_freely_and_enforced_when_strict_required_or_named() {
    for (ending, lead, template) in FORMATS {
        let [good, bad] =
            [r#"{"n": 7}"#, r#"{"n": "x"}"#].map(|arguments| lead.to_owned() + &add(template, arguments));
        let stage = Stage::with_calls(template, ending).await;
        let free = stage.chat(&good, tools(false, json!("auto"))).await;
        assert_eq!(
            (free.parts(), &free.calls[..]),
            (["", "", "tool_calls"], &[r#"add{"n": 7}"#.to_owned()][..]),
            "{template}"
        );
        for fields in
            [tools(true, json!("auto")), tools(false, json!("required")), tools(false, named("add"))]
        {
            assert_eq!(stage.chat(&good, fields.clone()).await, free, "{template}");
            assert_eq!(stage.chat(&bad, fields).await.calls, [r#"add{"n": 0}"#], "{template}");
        }
        assert_eq!(
            stage.chat("I would rather chat.", tools(false, named("wait"))).await.calls,
            ["wait{}"],
            "{template}"
        );

        let prose = match ending {
            GEMMA => "<|channel>thought\n<channel|>No need.",
            HARMONY => "<|channel|>final<|message|>No need.",
            _ => "No need.",
        };
        assert_eq!(
            stage.chat(prose, tools(true, json!("auto"))).await.parts(),
            ["", "No need.", "stop"],
            "{template}"
        );
    }
}

#[tokio::test]
async fn an_enforced_call_has_no_undeclared_arguments() {
    let call = &add(HERMES, r#"{"n": 1, "more": 2}"#);
    assert_eq!(
        Stage::with_calls(HERMES, "").await.chat(call, tools(false, named("add"))).await.calls,
        [r#"add{"n": 1}"#]
    );
}

#[tokio::test]
async fn calls_follow_reasoning_and_are_parallel_unless_forbidden() {
    let stage = Stage::with_calls(HERMES, THINK).await;
    let [first, second] = [r#"{"n": 1}"#, r#"{"n": 2}"#].map(|arguments| add(HERMES, arguments));
    let script = format!("<think>hm</think>{first}\n{second}");
    for choice in ["auto", "required"] {
        let both = stage.chat(&script, tools(false, json!(choice))).await;
        assert_eq!((both.parts(), both.calls.len()), (["hm", "", "tool_calls"], 2));
        let one = stage
            .chat(&script, with(tools(false, json!(choice)), json!({"parallel_tool_calls": false})))
            .await;
        assert_eq!((one.parts(), &one.calls[..]), (["hm", "", "tool_calls"], &both.calls[..1]));
    }
    assert!(stage.chat(&script, tools(false, json!("none"))).await.calls.is_empty());
}

#[tokio::test]
async fn a_line_break_after_an_enforced_call_does_not_force_another() {
    let (stage, call) = (Stage::with_calls(HERMES, "").await, add(HERMES, r#"{"n": 1}"#));
    for fields in [tools(false, json!("required")), tools(true, json!("auto"))] {
        let reply = stage.chat(&format!("{call}\n"), fields).await;
        assert_eq!((reply.parts(), reply.calls.len()), (["", "", "tool_calls"], 1));
    }
}

#[tokio::test]
async fn a_call_cut_short_ends_with_length_and_an_idle_stop_string_changes_nothing() {
    let (stage, call) = (Stage::with_calls(HERMES, "").await, &add(HERMES, r#"{"n": 1234567}"#));
    let cut =
        stage.chat(call, with(tools(false, json!("required")), json!({"max_tokens": call.find('4')}))).await;
    assert_eq!((cut.parts(), cut.calls.len()), (["", "", "length"], 0));

    let idle_stop = json!({"stop": "</tool_call> and then some more"});
    let plain = stage.chat(call, tools(false, json!("auto"))).await;
    assert_eq!(stage.chat(call, with(tools(false, json!("auto")), idle_stop)).await, plain);
}

#[tokio::test]
async fn optional_tools_go_with_a_schema_and_required_ones_do_not() {
    let (stage, call) = (Stage::with_calls(HERMES, "").await, &add(HERMES, r#"{"n": 1}"#));
    let fields = with(flag_schema(), tools(false, json!("auto")));
    assert_eq!(stage.chat(call, fields.clone()).await.calls, [r#"add{"n": 1}"#]);
    assert_eq!(stage.chat(r#"{"ok": 3}"#, fields).await.content, r#"{"ok": false}"#);

    for (fields, cause) in [
        (with(flag_schema(), tools(false, json!("required"))), "if tool_choice is auto"),
        (tools(false, named("absent")), "not among the tools"),
        (json!({"tools": [named("two words")]}), "tools[0] needs a name"),
        (json!({"tool_choice": "required"}), "there are no tools"),
    ] {
        assert!(stage.refusal(fields).await.contains(cause));
    }
}

#[tokio::test]
async fn strict_tools_beside_a_schema_give_a_fitting_call_or_a_fitting_answer() {
    let fields = with(flag_schema(), tools(true, json!("auto")));
    for (ending, lead, format) in FORMATS {
        let stage = Stage::with_calls(format, ending).await;
        let call = stage.chat(&(lead.to_owned() + &add(format, r#"{"n": "x"}"#)), fields.clone()).await;
        assert_eq!(
            (call.parts(), &call.calls.concat()[..]),
            (["", "", "tool_calls"], r#"add{"n": 0}"#),
            "{format}"
        );
        let lead = if ending == HARMONY { "<|channel|>final<|message|>" } else { lead };
        let answer = stage.chat(&format!(r#"{lead}{{"ok": 3}}"#), fields.clone()).await;
        assert_eq!(answer.parts(), ["", r#"{"ok": false}"#, "stop"], "{format}");
    }
}

#[tokio::test]
async fn beside_a_schema_a_second_call_is_a_call_or_is_dropped_wherever_it_is_cut() {
    let stage = Stage::with_calls(HERMES, "").await;
    let call = add(HERMES, r#"{"n": 1}"#);
    let script = format!("{call}\n{call}");
    let fields = with(flag_schema(), tools(false, json!("auto")));
    assert_eq!(stage.chat(&script, fields.clone()).await.calls.len(), 2);
    for max_tokens in call.len()..script.rfind('}').unwrap() {
        let cut = stage.chat(&script, with(fields.clone(), json!({"max_tokens": max_tokens}))).await;
        assert_eq!((cut.parts(), cut.calls.len()), (["", "", "length"], 1), "{max_tokens}");
    }
}

#[tokio::test]
async fn a_strict_call_is_enforced_even_where_its_markup_is_missing() {
    let stage = Stage::with_calls(QWEN_XML, "").await;
    let reply = stage.chat("Sure.\n<function=add>\n{\"n\": \"x\"}", tools(true, json!("auto"))).await;
    assert_eq!((reply.parts(), &reply.calls[0][..]), (["", "Sure.", "tool_calls"], r#"add{"n": 0}"#));

    let unfit = add(LLAMA, r#"{"n": "x"}"#);
    let any_object = with(json!({"response_format": {"type": "json_object"}}), tools(true, json!("auto")));
    assert_eq!(
        Stage::with_calls(LLAMA, "").await.chat(&unfit, any_object).await.parts(),
        ["", &unfit, "stop"]
    );
}

#[tokio::test]
async fn a_free_call_keeps_its_arguments_or_stays_content() {
    let stage = Stage::with_calls(HERMES, "").await;
    let free = || tools(false, json!("auto"));
    let abbreviated = add(HERMES, r#"{"n": 1}"#).replace("arguments", "args");
    assert_eq!(stage.chat(&abbreviated, free()).await.calls, [r#"add{"n": 1}"#]);
    let between_words = format!("Sure.\n{abbreviated}\nDone.");
    assert_eq!(stage.chat(&between_words, free()).await.content, "Sure.\nDone.");
    let flat = r#"<tool_call>{"name": "add", "n": 1}</tool_call>"#;
    assert_eq!(stage.chat(flat, free()).await.parts(), ["", flat, "stop"]);

    let definition = r#"{"name": "add", "description": "Adds.", "parameters": {"type": "object"}}"#;
    let echo = Stage::with_calls(LLAMA, "").await.chat(definition, free()).await;
    assert_eq!(echo.parts(), ["", definition, "stop"]);
}

#[tokio::test]
async fn a_format_that_only_resembles_a_known_one_is_refused() {
    for format in [
        "<tool_call>NAME\n<arg_key>all</arg_key><arg_value>ARGUMENTS</arg_value></tool_call>",
        r#"<call>{"name": "NAME", "parameters": ARGUMENTS}</call>"#,
        r#"<tool_call>{"name": "NAME", "arguments": ARGUMENTS}<end>"#,
    ] {
        let message = Stage::with_calls(format, "").await.refusal(tools(false, named("add"))).await;
        assert!(message.contains("a form that Weft does not know"), "{format}: {message}");
    }
}

#[tokio::test]
async fn one_keyword_sinks_only_a_strict_tool_that_cannot_do_without_it() {
    let stage = Stage::with_calls(HERMES, "").await;
    let tool = |property: Value, is_strict: bool| {
        let parameters = json!({"properties": {"n": property}, "required": ["n"]});
        let function = json!({"name": "add", "parameters": parameters, "strict": is_strict});
        json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"})
    };
    let set = json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true});
    let either = json!({"anyOf": [{"type": "integer"}, {"type": "string", "pattern": "^((?!a).)*$"}]});
    for (fields, wanted, written) in [
        (tool(set.clone(), false), r#"{"n": [1, "x"]}"#, r#"add{"n": [1, 0]}"#),
        (tool(either.clone(), false), r#"{"n": "x"}"#, r#"add{"n": "x"}"#),
        (tool(json!({"$ref": "https://example.com/gone"}), false), r#"{"n": 1}"#, r#"add{"n": 1}"#),
        (tool(either, true), r#"{"n": "x"}"#, r#"add{"n": 0}"#),
    ] {
        assert_eq!(stage.chat(&add(HERMES, wanted), fields).await.calls, [written]);
    }
    assert!(stage.refusal(tool(set, true)).await.contains("#/properties/n/uniqueItems"));
}

#[tokio::test]
async fn allowed_tools_narrow_the_choice() {
    let choice =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("wait")]}});
    let reply = Stage::with_calls(HERMES, "").await.chat(&add(HERMES, "{}"), tools(false, choice)).await;
    assert_eq!(reply.calls, ["wait{}"]);
}
