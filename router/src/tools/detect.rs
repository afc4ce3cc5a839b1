//! Finding a model's call format: its template renders a sample call, and each format tries to read that back.

use serde_json::{Value, json};

use super::{
    Tool, ToolChoice, Toolbox,
    format::{FORMATS, Format, HERMES, Placement},
};

const TOOL: &str = "sample_tool";
const ARGUMENT: &str = "sample argument";
/// Mistral's templates accept only ids of nine letters and digits.
const CALL_ID: &str = "sample001";

/// None if the template has calls in a form that Weft does not know.
pub fn detect(render: impl Fn(&Value) -> Option<String>) -> Option<&'static Format> {
    let properties = json!({
        "text": {"type": "string", "description": "A text."},
        "count": {"type": "integer", "description": "A count."},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["text", "count"]});
    let definition = json!({"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": parameters}});
    let render_after_question = |turns: &[Value]| {
        let question = json!({"role": "user", "content": "Question?"});
        render(&json!({"messages": ([&[question], turns].concat()), "tools": [definition]}))
    };

    let arguments = json!({"text": ARGUMENT, "count": 2});
    let call = json!({"id": CALL_ID, "type": "function", "function": {"name": TOOL, "arguments": arguments}});
    let calling = render_after_question(&[
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": CALL_ID, "name": TOOL, "content": "Result."}),
    ]);
    let asking = render_after_question(&[]).unwrap_or_default();
    let Some(calling) = calling.filter(|text| text.contains(ARGUMENT)) else {
        return described_in(&asking);
    };
    // DeepSeek's templates have calls, but never tell the model which tools there are.
    if !asking.contains(TOOL) {
        return None;
    }

    // The assistant's own text begins where a turn that calls differs from one that answers.
    let answering = render_after_question(&[json!({"role": "assistant", "content": "Answer."})])?;
    let shared = calling.bytes().zip(answering.bytes()).take_while(|(one, other)| one == other).count();
    let shared = &calling[..calling.floor_char_boundary(shared)];
    // They may part inside a tag, as Qwen3's `<tool_call>` and `<think>` do.
    let open_tag = shared.rfind('<').filter(|&start| !shared[start..].contains('>'));
    let turn = &calling[open_tag.unwrap_or(shared.len())..];
    let tool = Tool::parse(&definition.to_string()).ok()?;
    let toolbox = Toolbox { tools: vec![tool], choice: ToolChoice::Auto, is_parallel: true };
    FORMATS.iter().find(|format| reads_back(format, turn, &toolbox, &arguments))
}

/// The format for a template that renders no calls. SmolLM3's tells the model to use Hermes's tags. A template that
/// does not show the tools either leaves it to Weft to describe them.
fn described_in(prompt: &str) -> Option<&'static Format> {
    let describes_hermes =
        [HERMES.opening, "\"name\"", "\"arguments\""].iter().all(|part| prompt.contains(part));
    (describes_hermes || !prompt.contains(TOOL)).then_some(&HERMES)
}

fn reads_back(format: &Format, turn: &str, toolbox: &Toolbox, arguments: &Value) -> bool {
    let body = match format.placement {
        Placement::Wrapped => turn.split_once(format.opening).map(|(_, body)| body),
        Placement::Bare => Some(turn.trim_start().trim_start_matches("<|python_tag|>"))
            .filter(|body| body.starts_with('{') && body.contains("\"parameters\"")),
        Placement::Header => Some(turn),
    };
    let (calls, rest) = toolbox.read(format, body.unwrap_or_default());
    let needs_closing = format.placement == Placement::Wrapped && format.closing != format.opening;
    let is_closed = !needs_closing || rest.is_empty() || rest.trim_start().starts_with(format.closing);
    let read_arguments = calls.first().and_then(|call| serde_json::from_str::<Value>(&call.arguments).ok());
    is_closed && read_arguments.as_ref() == Some(arguments)
}
