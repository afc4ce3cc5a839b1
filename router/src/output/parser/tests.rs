use serde_json::json;
use weft_core::model::Tokenizer;
use weft_proto::v1::ChatOptions;

use super::*;

const THINKING_HERMES: &str = "tools </think> <tool_call>";
const GEMMA: &str = "tools <|channel> <|tool_call>";
const HARMONY: &str = "tools <|channel|> <|call|>";
const SPECIAL: &str = r#"<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|channel|> <|message|> <|start|> <|end|>
                         <|constrain|> [TOOL_CALLS] [ARGS] [CALL_ID]"#;

/// The reply as "reasoning | answer | calls", which must be the same wherever its bytes are cut.
fn parse(template: &str, reply: &str, was_cut: bool) -> String {
    let protocol = Protocol::detect(
        &Tokenizer::bytewise(&SPECIAL.split_whitespace().collect::<Vec<_>>()),
        Some(template),
    );
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}});
    let layout = Arc::new(Layout {
        first: if protocol.kind == Kind::Harmony { Section::Header } else { Section::Start },
        protocol: Arc::new(protocol),
        prelude: None,
        may_reason: true,
        calls_only_first: false,
        toolbox: Toolbox::parse(&ChatOptions { tools: vec![tool.to_string()], ..ChatOptions::default() })
            .unwrap(),
    });
    let bytes = layout.protocol.coded(reply);
    let run = |pieces: Vec<&[u8]>| {
        let (mut parser, mut choice) = (Parser::new(layout.clone(), 0), Choice::default());
        pieces.into_iter().for_each(|piece| parser.push(piece, &mut choice));
        parser.finish(was_cut, &mut choice);
        choice
    };
    let whole = run(vec![&bytes]);
    assert_eq!(run(bytes.chunks(1).collect()), whole, "{reply:?} byte by byte");
    for (first, second) in
        (0..bytes.len()).flat_map(|first| (first..bytes.len()).map(move |second| (first, second)))
    {
        assert_eq!(
            run(vec![&bytes[..first], &bytes[first..second], &bytes[second..]]),
            whole,
            "{reply:?} at {first}, {second}"
        );
    }
    let calls: Vec<_> =
        whole.tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect();
    format!("{} | {} | {}", whole.reasoning, whole.text, calls.join(" "))
}

#[test]
fn each_protocol_and_format_parses_alike_at_every_split() {
    let cases = [
        (THINKING_HERMES, "<think>\nhm </thin\n\nk\n</think>\n\n a <b\n", "hm </thin\n\nk |  a <b\n | "),
        (THINKING_HERMES, " <thinker> and <think>", " |  <thinker> and <think> | "),
        (
            THINKING_HERMES,
            "Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"</tool_call>\"}}\n</tool_call>\n\
             <tool_call>{\"arguments\": {}, \"name\": \"f\"}</tool_call>\n",
            r#" | Sure. | f{"s": "</tool_call>"} f{}"#,
        ),
        (
            THINKING_HERMES,
            "<tool_call>{\"name\": \"g\"}</tool_call>",
            " | <tool_call>{\"name\": \"g\"}</tool_call> | ",
        ),
        (
            "tools <tool_call> <parameter=",
            "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>",
            r#" |  | f{"s":"12","n":12}"#,
        ),
        (r#"tools "parameters": "#, r#"{"name": "f", "parameters": {"n": 1}}"#, r#" |  | f{"n": 1}"#),
        (r#"tools "parameters": "#, r#"{"name": "Ada"}"#, r#" | {"name": "Ada"} | "#),
        (
            "tools [TOOL_CALLS]",
            r#"[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "x"}, {"name": "f", "arguments": {"n": 2}}]"#,
            r#" |  | f{} f{"n": 2}"#,
        ),
        (
            "tools [ARGS]",
            r#"Ok[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"n": 2}"#,
            r#" | Ok | f{} f{"n": 2}"#,
        ),
        (GEMMA, "<|channel>thought\nhm\n<channel|>Yes.", "hm | Yes. | "),
        (
            GEMMA,
            r#"<|tool_call>call:f{s:<|"|>a, "b": c<|"|>,deep:{n:[1,true]}}<tool_call|><|tool_call>call:f{"n": 1}<tool_call|>"#,
            r#" |  | f{"s":"a, \"b\": c","deep":{"n":[1,true]}} f{"n": 1}"#,
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "hm | Yes. | ",
        ),
        (
            HARMONY,
            r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}"#,
            r#" |  | f{"n": 1}"#,
        ),
        (HARMONY, r#" to=functions.f<|channel|>commentary json<|message|>{}"#, " |  | f{}"),
    ];
    for (template, reply, expected) in cases {
        assert_eq!(parse(template, reply, false), expected);
    }
}

#[test]
fn markup_that_is_cut_short_does_not_leak() {
    assert_eq!(parse(THINKING_HERMES, "Sure.<tool_call>\n{\"name\": \"f\", \"argu", true), " | Sure. | ");
    assert_eq!(
        parse(HARMONY, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>fin", true),
        "hm |  | "
    );
    assert_eq!(parse(THINKING_HERMES, "<think>\nstill thinking\n", true), "still thinking |  | ");
}
