//! Ways to say the same conversation with fewer of a template's features.
//!
//! Each depends only on the conversation's shape, and never on its text. So what [`super::outline`] finds out about
//! a conversation of that shape holds for the real one.

use serde_json::{Value, json};

use super::python::python_json;

/// The tags in which calls and results are written as text. They are those of the Hermes format.
pub const PLAIN_TOOL_TAGS: [&str; 4] = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];
const MISTRAL_ID_LENGTH: usize = 9;

pub type Rewrite = fn(Vec<Value>) -> Vec<Value>;

/// From the one that changes least to the one that changes most.
pub const REWRITES: [Rewrite; 7] = [
    join_parts,
    shorten_call_ids,
    separate_calls,
    merge_instructions,
    move_instructions_to_user,
    write_calls_as_text,
    merge_turns,
];

fn join_parts(mut messages: Vec<Value>) -> Vec<Value> {
    for message in messages.iter_mut().filter(|message| message["content"].is_array()) {
        message["content"] = text_of(message).into();
    }
    messages
}

/// Mistral's templates take only ids of nine letters and digits, and a conversation may have begun with another model.
fn shorten_call_ids(mut messages: Vec<Value>) -> Vec<Value> {
    let shorten = |id: Option<&mut Value>| {
        if let Some(Value::String(id)) = id.filter(|id| id.as_str().map(str::len) != Some(MISTRAL_ID_LENGTH))
        {
            *id = blake3::hash(id.as_bytes()).to_hex()[..MISTRAL_ID_LENGTH].into();
        }
    };
    for message in &mut messages {
        shorten(message.get_mut("tool_call_id"));
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            shorten(call.get_mut("id"));
        }
    }
    messages
}

/// Makes parallel calls into one turn for each, followed by its result.
fn separate_calls(messages: Vec<Value>) -> Vec<Value> {
    let mut separated = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message["tool_calls"].as_array().is_none_or(|calls| calls.len() < 2) {
            separated.push(message);
            continue;
        }
        let mut results: Vec<_> = std::iter::from_fn(|| messages.next_if(is_result)).collect();
        let calls = take_calls(&mut message);
        let mut first_turn = Some(message);
        for call in calls {
            let answers = |result: &Value| result.get("tool_call_id").is_none_or(|id| *id == call["id"]);
            let result = results.iter().position(answers).map(|position| results.remove(position));
            let mut turn = first_turn.take().unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
            turn["tool_calls"] = json!([call]);
            separated.push(turn);
            separated.extend(result);
        }
        separated.extend(results);
    }
    separated
}

/// Makes all system and developer messages into one system message at the start.
fn merge_instructions(messages: Vec<Value>) -> Vec<Value> {
    let (instructions, mut others) = take_instructions(messages);
    if let Some(text) = instructions {
        others.insert(0, json!({"role": "system", "content": text}));
    }
    others
}

/// Puts all system and developer messages before the text of the first user message.
fn move_instructions_to_user(messages: Vec<Value>) -> Vec<Value> {
    let (instructions, mut others) = take_instructions(messages);
    let Some(text) = instructions else { return others };
    match others.iter_mut().find(|message| message["role"] == "user") {
        Some(user) => user["content"] = format!("{text}\n\n{}", text_of(user)).into(),
        None => others.insert(0, json!({"role": "user", "content": text})),
    }
    others
}

fn take_instructions(messages: Vec<Value>) -> (Option<String>, Vec<Value>) {
    let (instructions, others): (Vec<_>, Vec<_>) = messages
        .into_iter()
        .partition(|message| message["role"] == "system" || message["role"] == "developer");
    let texts: Vec<_> = instructions.iter().map(text_of).collect();
    ((!texts.is_empty()).then(|| texts.join("\n\n")), others)
}

/// The results become text too. A template that drops calls prints a result as if the user had said it, and a model
/// then takes it for that.
fn write_calls_as_text(mut messages: Vec<Value>) -> Vec<Value> {
    for message in &mut messages {
        for call in take_calls(message) {
            append(message, &format!("<tool_call>\n{}\n</tool_call>", python_json(&call["function"])));
        }
    }
    write_results_as_text(messages)
}

/// Makes each run of results into one user message.
fn write_results_as_text(messages: Vec<Value>) -> Vec<Value> {
    let mut written = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while messages.peek().is_some() {
        let results = std::iter::from_fn(|| messages.next_if(is_result));
        let texts: Vec<_> = results
            .map(|result| format!("<tool_response>\n{}\n</tool_response>", text_of(&result)))
            .collect();
        if texts.is_empty() {
            written.extend(messages.next());
        } else {
            written.push(json!({"role": "user", "content": texts.join("\n")}));
        }
    }
    written
}

/// Joins neighbouring turns of one speaker, for templates that demand that the user and the assistant alternate.
fn merge_turns(messages: Vec<Value>) -> Vec<Value> {
    let mut merged = Vec::<Value>::new();
    for message in messages {
        let is_speech = |one: &Value| !is_result(one) && one.get("tool_calls").is_none();
        match merged.last_mut() {
            Some(last) if last["role"] == message["role"] && is_speech(last) && is_speech(&message) => {
                append(last, &format!("\n{}", text_of(&message)));
            }
            _ => merged.push(message),
        }
    }
    merged
}

/// For a template that knows no tools: writes the calls and their results as text, and adds a guide to the tools.
pub fn without_native_tools(messages: Vec<Value>, guide: Option<&str>) -> Vec<Value> {
    let mut messages = write_calls_as_text(messages);
    if let Some(guide) = guide {
        if messages.first().is_none_or(|first| first["role"] != "system") {
            messages.insert(0, json!({"role": "system", "content": ""}));
        }
        append(&mut messages[0], guide);
    }
    messages
}

pub fn tool_guide(tools: &[Value]) -> String {
    let listed: Vec<_> = tools.iter().map(|tool| python_json(&tool["function"])).collect();
    format!(
        "You can call these functions:\n{}\n\nTo call one, write:\n<tool_call>\n\
         {{\"name\": <its name>, \"arguments\": <a JSON object>}}\n</tool_call>\n\
         The result then comes in a <tool_response>. Use it to answer.",
        listed.join("\n")
    )
}

fn is_result(message: &Value) -> bool {
    message["role"] == "tool"
}

fn take_calls(message: &mut Value) -> Vec<Value> {
    match message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")) {
        Some(Value::Array(calls)) => calls,
        _ => Vec::new(),
    }
}

fn text_of(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => {
            parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
        text => text.as_str().unwrap_or_default().into(),
    }
}

fn append(message: &mut Value, paragraph: &str) {
    match &mut message["content"] {
        Value::String(text) => text.extend([if text.is_empty() { "" } else { "\n" }, paragraph]),
        _ => message["content"] = format!("{}\n{paragraph}", text_of(message)).into(),
    }
}
