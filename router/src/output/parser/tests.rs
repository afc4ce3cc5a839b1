use serde_json::json;
use weft_core::model::Tokenizer;
use weft_proto::v1::ChatOptions;

use super::*;
use crate::tools::format;

/// A template by which the protocol is recognised, and the format of calls.
type Model = (&'static str, &'static Format);

const THINKING_HERMES: Model = ("</think>", &format::HERMES);
const QWEN_XML: Model = ("", &format::QWEN_XML);
const LLAMA: Model = ("", &format::LLAMA_3);
const MISTRAL_LIST: Model = ("", &format::MISTRAL_LIST);
const MISTRAL_NAMED: Model = ("", &format::MISTRAL_NAMED);
const GEMMA: Model = ("<|channel>", &format::GEMMA);
const HARMONY: Model = ("<|channel|>", &format::HARMONY);
const SPECIAL: &str = r#"<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|channel|> <|message|> <|start|> <|end|>
                         <|constrain|> [TOOL_CALLS] [ARGS] [CALL_ID]"#;

/// The reply as "reasoning | answer | calls", which must be the same wherever its bytes are cut.
fn parse((template, format): Model, reply: &str, was_cut: bool) -> String {
    let protocol = Protocol::detect(
        &Tokenizer::bytewise(&SPECIAL.split_whitespace().collect::<Vec<_>>()),
        Some(template),
        Some(format),
    );
    let properties = json!({
        "s": {"type": "string"}, "nullable": {"type": ["string", "null"]}, "referred": {"$ref": "#/$defs/code"},
        "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]}, "price": {"type": "number"},
    });
    let parameters =
        json!({"properties": properties, "$defs": {"code": {"anyOf": [{"type": "string"}, false]}}});
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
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
            QWEN_XML,
            "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>",
            r#" |  | f{"s":"12","n":12}"#,
        ),
        (LLAMA, r#"{"name": "f", "parameters": {"n": 1}}"#, r#" |  | f{"n": 1}"#),
        (LLAMA, r#"{"name": "Ada"}"#, r#" | {"name": "Ada"} | "#),
        (
            MISTRAL_LIST,
            r#"[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "x"}, {"name": "f", "arguments": {"n": 2}}]"#,
            r#" |  | f{} f{"n": 2}"#,
        ),
        (
            MISTRAL_NAMED,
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
fn calls_are_read_as_real_models_write_them() {
    let function = |inside: &str| format!("<function=f>\n{inside}</function>");
    let with_text = |text: &str| function(&format!("<parameter=s>\n{text}\n</parameter>\n"));
    let hermes = |inside: &str| format!("<tool_call>\n{inside}\n</tool_call>");
    let cases = [
        (LLAMA, "\n{\n    \"name\": \"f\",\n    \"parameters\": {}\n}".into(), " |  | f{}"),
        (LLAMA, r#"{"type": "function", "name": "f", "parameters": {"n": 1}}"#.into(), r#" |  | f{"n": 1}"#),
        (LLAMA, r#"{"type": "function", "function": {"name": "f", "parameters": {}}}"#.into(), " |  | f{}"),
        (LLAMA, r#"{"type": "function", "function": "f", "parameters": {}}"#.into(), " |  | f{}"),
        (
            LLAMA,
            r#"{"name": "f", "parameters": {"s": ";"}}; {"name": "f", "parameters": {}}"#.into(),
            r#" |  | f{"s": ";"} f{}"#,
        ),
        (LLAMA, "{\"name\": \"f\", \"parameters\": {}}\nDone.".into(), " | Done. | f{}"),
        (LLAMA, r#"{"name": "f", "age": 3}"#.into(), r#" | {"name": "f", "age": 3} | "#),
        (
            QWEN_XML,
            format!("Let me look.\n{}\n</tool_call>", with_text("a")),
            r#" | Let me look. | f{"s":"a"}"#,
        ),
        (QWEN_XML, format!("{}\n{}", function(""), hermes(&function(""))), " |  | f{} f{}"),
        (QWEN_XML, hermes(&(function("") + &function(""))), " |  | f{} f{}"),
        (
            QWEN_XML,
            hermes(&with_text("</function></tool_call>")),
            r#" |  | f{"s":"</function></tool_call>"}"#,
        ),
        (QWEN_XML, hermes(&function("<parameter=s>\na\n<parameter=n>\n1\n")), r#" |  | f{"s":"a","n":1}"#),
        (QWEN_XML, "Write <function=g> there.".into(), " | Write <function=g> there. | "),
        (
            THINKING_HERMES,
            hermes("{'name': 'f', 'arguments': {'s': \"it's\", 'b': True}}"),
            r#" |  | f{"s":"it's","b":true}"#,
        ),
        (THINKING_HERMES, hermes(r#"{"name": "f", "arguments": "{\"n\": 1}"}"#), r#" |  | f{"n": 1}"#),
        (THINKING_HERMES, hermes("```json\n{\"name\": \"f\"}}\n```"), " |  | f{}"),
        (
            THINKING_HERMES,
            hermes("{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\",}}"),
            r#" |  | f{"s":"a\nb"}"#,
        ),
        (
            THINKING_HERMES,
            "<tool_call>{\"name\": \"f\"}\n<tool_call>{\"name\": \"f\"}".into(),
            " |  | f{} f{}",
        ),
        (GEMMA, "<|tool_call>call:f{n:[None,-1.50]}<tool_call|>".into(), r#" |  | f{"n":[null,-1.50]}"#),
    ];
    for (model, reply, expected) in cases {
        assert_eq!(parse(model, &reply, false), expected, "{reply}");
    }
}

#[test]
fn an_xml_argument_has_the_type_that_its_schema_gives_it() {
    let cases = [
        ("nullable", "94107", r#""94107""#),
        ("nullable", "None", "null"),
        ("referred", "1.10", r#""1.10""#),
        ("referred", "true", r#""true""#),
        ("either", "7", "7"),
        ("either", "1.5", r#""1.5""#),
        ("either", "007", r#""007""#),
        ("price", "1.10", "1.10"),
        ("s", r#""quoted""#, r#""\"quoted\"""#),
        ("undeclared", "['a', False]", r#"["a",false]"#),
    ];
    for (key, text, json) in cases {
        let reply = format!("<function=f><parameter={key}>{text}</parameter></function>");
        assert_eq!(parse(QWEN_XML, &reply, false), format!(" |  | f{{\"{key}\":{json}}}"));
    }
}

#[test]
fn markup_that_is_cut_short_does_not_leak() {
    assert_eq!(parse(THINKING_HERMES, "Sure.<tool_call>\n{\"name\": \"f\", \"argu", true), " | Sure. | ");
    assert_eq!(
        parse(HARMONY, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>fin", true),
        "hm |  | "
    );
    assert_eq!(parse(THINKING_HERMES, "Sure.<tool_ca", true), " | Sure. | ");
    assert_eq!(parse(THINKING_HERMES, "<think>hm</thi", true), "hm |  | ");
    assert_eq!(parse(THINKING_HERMES, "1 <", true), " | 1 < | ");
    assert_eq!(parse(LLAMA, r#"{"name": "f", "parameters": {}}; {"name": "f", "param"#, true), " |  | f{}");
    assert_eq!(parse(LLAMA, r#"{"name": "Ad"#, true), r#" | {"name": "Ad | "#);
    assert_eq!(
        parse(MISTRAL_LIST, r#"[TOOL_CALLS][{"name": "f", "arguments": {}}, {"na"#, true),
        " |  | f{}"
    );
    assert_eq!(parse(QWEN_XML, "Sure.<function=f>\n<parameter=s>\nha", true), " | Sure. | ");
    assert_eq!(parse(THINKING_HERMES, "<think>\nstill thinking\n", true), "still thinking |  | ");
}
