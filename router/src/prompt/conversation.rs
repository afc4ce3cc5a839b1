//! A conversation, as the variables that a chat template expects.

use serde_json::{Map, Value, json};
use weft_core::request::FieldError;
use weft_proto::v1::{Message, ToolCall};

use super::{literal::Markup, probe::Capabilities};
use crate::tools::Toolbox;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

const MAX_MESSAGES: usize = 4096;

pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
}

/// A conversation in the form that `transformers` gives a template, with all of the caller's text escaped.
pub struct Escaped {
    pub messages: Vec<Value>,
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

    pub fn into_escaped(self, capabilities: &Capabilities, markup: &Markup) -> Result<Escaped, FieldError> {
        let mut messages = Vec::new();
        for (index, message) in self.messages.into_iter().enumerate() {
            let locate = |(field, problem)| FieldError::new(format!("messages[{index}].{field}"), problem);
            messages.push(markup.escape_message(describe(message, capabilities, markup).map_err(locate)?));
        }
        Ok(Escaped {
            messages,
            tools: self.tools.into_iter().map(|tool| markup.escape_all(tool)).collect(),
            variables: self
                .variables
                .into_iter()
                .map(|(name, value)| (name, markup.escape_all(value)))
                .collect(),
        })
    }
}

fn describe(
    message: Message,
    capabilities: &Capabilities,
    markup: &Markup,
) -> Result<Value, (&'static str, String)> {
    let Message { role, content, name, parts, reasoning, tool_calls, tool_call_id } = message;
    let role = match role.as_str() {
        // OpenAI's newer name for the system role, which most templates have not heard of.
        "developer" if !capabilities.knows_developer => "system",
        role if ROLES.contains(&role) => role,
        _ => return Err(("role", format!("must be one of {}", ROLES.join(", ")))),
    };
    // A template may put parts side by side, where they could spell a markup token that neither has alone.
    let keeps_parts = capabilities.roles_with_parts.contains(&role)
        && !markup.is_in(&parts.iter().map(|part| part.trim()).collect::<String>());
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
        description["tool_calls"] = tool_calls.into_iter().map(describe_call).collect();
    }
    Ok(description)
}

/// Templates take arguments as an object. An agent also sends back a call that another model botched, with the error
/// that it caused, and then the model is shown that text as it was.
fn describe_call(ToolCall { id, name, arguments }: ToolCall) -> Value {
    let arguments = match serde_json::from_str(&arguments) {
        Ok(Value::Object(members)) => members.into(),
        _ if ["", "null"].contains(&arguments.trim()) => json!({}),
        _ => json!({"arguments": arguments}),
    };
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}
