//! Tool calls in every format.

use serde_json::{Value, json};

use crate::{
    constraints::{flag_schema, with},
    protocols::{GEMMA, HARMONY, THINK},
    stage::Stage,
};

const HERMES: &str = "{# tools <tool_call> #}";

/// A template, and how it writes a call of `add` with these arguments.
fn formats(arguments: &str) -> [(&'static str, String); 7] {
    let object = format!(r#"{{"name": "add", "arguments": {arguments}}}"#);
    [
        (HERMES, format!("<tool_call>\n{object}\n</tool_call>")),
        (
            "{# tools <parameter= #}",
            format!("<tool_call>\n<function=add>\n{arguments}\n</function>\n</tool_call>"),
        ),
        (r#"{# tools "parameters": #}"#, object.replace("arguments", "parameters")),
        ("{# tools [TOOL_CALLS] #}", format!("[TOOL_CALLS][{object}]")),
        ("{# tools [ARGS] #}", format!("[TOOL_CALLS]add[ARGS]{arguments}")),
        (GEMMA, format!("<|channel>thought\n<channel|><|tool_call>call:add{arguments}<tool_call|>")),
        (
            HARMONY,
            format!("<|channel|>commentary to=functions.add <|constrain|>json<|message|>{arguments}<|call|>"),
        ),
    ]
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
    for ((template, good), (_, bad)) in formats(r#"{"n": 7}"#).into_iter().zip(formats(r#"{"n": "x"}"#)) {
        let stage = Stage::new(template).await;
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

        let prose = match template {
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
    let call = &formats(r#"{"n": 1, "more": 2}"#)[0].1;
    assert_eq!(
        Stage::new(HERMES).await.chat(call, tools(false, named("add"))).await.calls,
        [r#"add{"n": 1}"#]
    );
}

#[tokio::test]
async fn calls_follow_reasoning_and_are_parallel_unless_forbidden() {
    let stage = Stage::new(&format!("{THINK}{HERMES}")).await;
    let [first, second] = [r#"{"n": 1}"#, r#"{"n": 2}"#].map(|arguments| formats(arguments)[0].1.clone());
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
async fn a_call_cut_short_ends_with_length_and_an_idle_stop_string_changes_nothing() {
    let (stage, call) = (Stage::new(HERMES).await, &formats(r#"{"n": 1234567}"#)[0].1);
    let cut =
        stage.chat(call, with(tools(false, json!("required")), json!({"max_tokens": call.find('4')}))).await;
    assert_eq!((cut.parts(), cut.calls.len()), (["", "", "length"], 0));

    let idle_stop = json!({"stop": "</tool_call> and then some more"});
    let plain = stage.chat(call, tools(false, json!("auto"))).await;
    assert_eq!(stage.chat(call, with(tools(false, json!("auto")), idle_stop)).await, plain);
}

#[tokio::test]
async fn optional_tools_go_with_a_schema_and_required_ones_do_not() {
    let (stage, call) = (Stage::new(HERMES).await, &formats(r#"{"n": 1}"#)[0].1);
    let fields = with(flag_schema(), tools(false, json!("auto")));
    assert_eq!(stage.chat(call, fields.clone()).await.calls, [r#"add{"n": 1}"#]);
    assert_eq!(stage.chat(r#"{"ok": 3}"#, fields).await.content, r#"{"ok": false}"#);

    for (fields, cause) in [
        (with(flag_schema(), tools(false, json!("required"))), "only if no call is required or strict"),
        (tools(false, named("absent")), "not among the tools"),
        (json!({"tools": [named("two words")]}), "tools[0] needs a name"),
        (json!({"tool_choice": "required"}), "there are no tools"),
    ] {
        assert!(stage.refusal(fields).await.contains(cause));
    }
}
