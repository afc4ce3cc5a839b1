//! A conversation, as the variables that a chat template expects.

use serde_json::{Map, Value, json};
use weft_core::request::FieldError;
use weft_proto::v1::{Message, ToolCall};

use super::{literal::SpecialTokens, template::ChatTemplate, tojson::python_json};
use crate::tools::Toolbox;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

const MAX_MESSAGES: usize = 4096;

pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
}

impl Conversation {
    pub fn new(
        messages: Vec<Message>,
        toolbox: Option<&Toolbox>,
        variables: Option<&str>,
    ) -> Result<Self, FieldError> {
        if messages.len() > MAX_MESSAGES {
            return Err(FieldError::new(
                "messages",
                format!("has {} entries, and the limit is {MAX_MESSAGES}", messages.len()),
            ));
        }
        let refuse = |problem: String| FieldError::new("chat_template_kwargs", problem);
        let variables: Map<_, _> = serde_json::from_str(variables.unwrap_or("{}"))
            .map_err(|error| refuse(format!("is not a JSON object: {error}")))?;
        if let Some(name) = ["messages", "tools"].into_iter().find(|&name| variables.contains_key(name)) {
            return Err(refuse(format!("cannot set {name}")));
        }
        let tools =
            toolbox.iter().flat_map(|toolbox| &toolbox.tools).map(|tool| tool.definition.clone()).collect();
        Ok(Self { messages, tools, variables })
    }

    /// All of it comes from the caller, so all of it is escaped.
    pub fn into_variables(
        mut self,
        template: &ChatTemplate,
        special: &SpecialTokens,
    ) -> Result<Value, FieldError> {
        let mut messages = Vec::new();
        for (index, message) in self.messages.into_iter().enumerate() {
            let locate = |(field, problem)| FieldError::new(format!("messages[{index}].{field}"), problem);
            messages.push(describe(message, template, special).map_err(locate)?);
        }
        if !template.knows_tools() {
            spell_out_tools(&mut messages, &self.tools);
        } else if !self.tools.is_empty() {
            self.variables.insert("tools".into(), self.tools.into());
        }
        self.variables.insert("messages".into(), messages.into());
        Ok(special.escape_all(self.variables.into()))
    }
}

fn describe(
    message: Message,
    template: &ChatTemplate,
    special: &SpecialTokens,
) -> Result<Value, (&'static str, String)> {
    let Message { role, content, name, parts, reasoning, tool_calls, tool_call_id } = message;
    let role = match role.as_str() {
        // OpenAI's newer name for the system role, which most templates have not heard of.
        "developer" if !template.mentions("developer") => "system",
        role if ROLES.contains(&role) => role,
        _ => return Err(("role", format!("must be one of {}", ROLES.join(", ")))),
    };
    // A template may put parts side by side, where they could spell a special token that neither has alone.
    let keeps_parts = template.takes_parts(role)
        && !special.is_in(&parts.iter().map(|part| part.trim()).collect::<String>());
    let content = match (parts.is_empty(), content.is_empty()) {
        (true, _) => content.into(),
        (false, true) if keeps_parts => {
            parts.iter().map(|text| json!({"type": "text", "text": text})).collect()
        }
        (false, true) => Value::from(parts.join("\n")),
        (false, false) => return Err(("parts", "cannot be used with content".into())),
    };
    let mut description = json!({"role": role, "content": content});
    // Harmony's template shows the content of a turn with calls as its reasoning, and refuses to have both.
    let thinking = reasoning.clone().filter(|_| tool_calls.is_empty() || content == "");
    let optional = [
        ("name", name),
        ("tool_call_id", tool_call_id),
        ("reasoning_content", reasoning.clone()),
        ("reasoning", reasoning),
        ("thinking", thinking),
    ];
    for (key, text) in optional.into_iter().filter_map(|(key, text)| Some((key, text?))) {
        description[key] = text.into();
    }
    if !tool_calls.is_empty() {
        description["tool_calls"] = tool_calls.into_iter().map(describe_call).collect::<Result<_, _>>()?;
    }
    Ok(description)
}

fn describe_call(ToolCall { id, name, arguments }: ToolCall) -> Result<Value, (&'static str, String)> {
    let arguments: Map<_, _> = serde_json::from_str(if arguments.is_empty() { "{}" } else { &arguments })
        .map_err(|error| ("tool_calls", format!("has arguments that are not a JSON object: {error}")))?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// For a template that knows no tools: describes them, the calls and their results in plain turns.
fn spell_out_tools(messages: &mut Vec<Value>, tools: &[Value]) {
    let mut plain = Vec::<Value>::new();
    let mut follows_result = false;
    for mut message in messages.drain(..) {
        for call in message["tool_calls"].as_array().cloned().unwrap_or_default() {
            append(&mut message, &format!("<tool_call>\n{}\n</tool_call>", python_json(&call["function"])));
        }
        let is_result = message["role"] == "tool";
        if is_result && !follows_result {
            plain.push(json!({"role": "user", "content": ""}));
        }
        match plain.last_mut().filter(|_| is_result) {
            Some(turn) => append(turn, &format!("<tool_response>\n{}\n</tool_response>", text_of(&message))),
            None => plain.push(message),
        }
        follows_result = is_result;
    }
    if !tools.is_empty() {
        if plain.first().is_none_or(|first| first["role"] != "system") {
            plain.insert(0, json!({"role": "system", "content": ""}));
        }
        let listed: Vec<_> = tools.iter().map(|tool| python_json(&tool["function"])).collect();
        let guide = format!(
            "You can call these functions:\n{}\n\nTo call one, write:\n<tool_call>\n\
             {{\"name\": <its name>, \"arguments\": <a JSON object>}}\n</tool_call>\n\
             The result then comes in a <tool_response>. Use it to answer.",
            listed.join("\n")
        );
        append(&mut plain[0], &guide);
    }
    *messages = plain;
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
