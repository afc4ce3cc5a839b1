//! A conversation as OpenAI's clients write it.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1;

use super::body::Body;

/// The fields of a message that would change the prompt, so that they can't just be ignored.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("function_call", "is not supported; use tool_calls"),
    ("audio", "is not supported, since Weft serves only text"),
    ("prefix", "is not supported; to continue a text, use /v1/completions"),
];

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ConversationFields {
    /// The conversation to answer.
    #[schema(inline)]
    messages: Vec<Message>,
    /// Functions that the model may call, each {"type": "function", "function": {"name", "description",
    /// "parameters", "strict"}}. At most 128.
    tools: Vec<Value>,
    /// auto (the default), none, required, {"type": "function", "function": {"name": ...}}, or
    /// {"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}.
    tool_choice: Value,
    /// Whether a reply may have several calls. Default true.
    parallel_tool_calls: Option<bool>,
    /// Further variables for the chat template, such as {"enable_thinking": false}.
    #[schema(value_type = Object)]
    chat_template_kwargs: Map<String, Value>,
    /// low, medium or high, for a model whose template takes it.
    reasoning_effort: Option<String>,
}

/// Clients send a conversation back with fields of their own and of other providers. Those are ignored.
#[derive(Serialize, Deserialize, ToSchema)]
struct Message {
    /// system, developer, user, assistant or tool.
    role: String,
    /// The text, or a list of {"type": "text", "text": ...} parts.
    #[serde(default)]
    content: Value,
    /// The speaker's name, for templates that show one.
    name: Option<String>,
    /// In an assistant's turn, what it thought first.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    reasoning: Value,
    /// Another name for reasoning.
    reasoning_content: Option<String>,
    /// In an assistant's turn, the tools that it called.
    #[serde(default)]
    #[schema(inline)]
    tool_calls: Vec<ToolCall>,
    /// In a tool's turn, the id of the call that it answers.
    tool_call_id: Option<String>,
    /// In an assistant's turn without content, what it said instead.
    refusal: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ToolCall {
    /// In a stream, the call's place among the reply's calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(default)]
    id: String,
    #[serde(default)]
    r#type: String,
    #[schema(inline)]
    function: Function,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Function {
    name: String,
    /// A JSON object, written as a string.
    #[serde(default)]
    arguments: Value,
}

impl ToolCall {
    pub fn new(v1::ToolCall { id, name, arguments }: v1::ToolCall, index: Option<usize>) -> Self {
        Self {
            index,
            id,
            r#type: "function".into(),
            function: Function { name, arguments: arguments.into() },
        }
    }
}

pub fn take(body: &mut Body) -> Result<(Vec<v1::Message>, v1::ChatOptions), FieldError> {
    let messages = body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    for (index, message) in messages.enumerate() {
        drop_nulls(message);
        message
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .for_each(drop_nulls);
        let is_set = |name: &str| message.get(name).is_some_and(|value| value != false);
        if let Some((name, problem)) = UNSUPPORTED.iter().find(|(name, _)| is_set(name)) {
            return Err(FieldError::new(format!("messages[{index}].{name}"), *problem));
        }
    }

    let mut fields: ConversationFields = body.take()?;
    if fields.tool_choice["type"] == "allowed_tools" {
        fields.keep_allowed_tools()?;
    }
    let (tool_choice, tool_name) =
        match (&fields.tool_choice, fields.tool_choice["function"]["name"].as_str()) {
            (Value::Null, _) => (None, None),
            (_, Some(name)) => (None, Some(name.into())),
            (choice, None) => (Some(choice.as_str().unwrap_or_default().into()), None),
        };
    let variables = &mut fields.chat_template_kwargs;
    variables.extend(fields.reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let options = v1::ChatOptions {
        tools: fields.tools.iter().map(Value::to_string).collect(),
        tool_choice,
        tool_name,
        parallel_tool_calls: fields.parallel_tool_calls,
        chat_template_kwargs: (!variables.is_empty())
            .then(|| Value::from(std::mem::take(variables)).to_string()),
    };
    let convert = |(index, message): (usize, Message)| {
        message.convert().map_err(|problem| FieldError::new(format!("messages[{index}].content"), problem))
    };
    Ok((fields.messages.into_iter().enumerate().map(convert).collect::<Result<_, _>>()?, options))
}

/// Clients send a reply back with all the fields that it did not use, as nulls.
fn drop_nulls(object: &mut Value) {
    if let Value::Object(fields) = object {
        fields.retain(|_, value| !value.is_null());
    }
}

impl ConversationFields {
    /// Turns a choice among some of the tools into the same choice among only those.
    fn keep_allowed_tools(&mut self) -> Result<(), FieldError> {
        let name_of = |tool: &Value| tool["function"]["name"].as_str().map(String::from);
        let choice = &self.tool_choice["allowed_tools"];
        let allowed: HashSet<_> = choice["tools"].as_array().into_iter().flatten().map(name_of).collect();
        self.tools.retain(|tool| allowed.contains(&name_of(tool)));
        if self.tools.len() < allowed.len() {
            return Err(FieldError::new("tool_choice", "allows a function that is not among the tools"));
        }
        self.tool_choice = choice["mode"].clone();
        Ok(())
    }
}

impl Message {
    fn convert(self) -> Result<v1::Message, String> {
        let mut reasoning = self.reasoning.as_str().map(String::from).or(self.reasoning_content);
        let mut parts = Vec::new();
        let content = match self.content {
            Value::String(text) => text,
            Value::Null if self.role == "assistant" => self.refusal.unwrap_or_default(),
            // A tool may have returned nothing.
            Value::Null if self.role == "tool" => String::new(),
            Value::Array(listed) => {
                for part in &listed {
                    match Part::read(part, &self.role)? {
                        Part::Text(text) => parts.push(text.into()),
                        Part::Reasoning(text) => reasoning = reasoning.or(text.map(String::from)),
                    }
                }
                String::new()
            }
            _ => return Err("must be a string or a list of text parts".into()),
        };
        let call = |ToolCall { id, function: Function { name, arguments }, .. }| v1::ToolCall {
            id,
            name,
            arguments: json_text(arguments),
        };
        Ok(v1::Message {
            role: self.role,
            content,
            parts,
            name: self.name,
            reasoning,
            tool_calls: self.tool_calls.into_iter().map(call).collect(),
            tool_call_id: self.tool_call_id,
        })
    }
}

enum Part<'a> {
    Text(&'a str),
    /// Other providers keep an assistant's reasoning among its parts, at times encrypted.
    Reasoning(Option<&'a str>),
}

impl<'a> Part<'a> {
    fn read(part: &'a Value, role: &str) -> Result<Self, String> {
        let text = match part["type"].as_str() {
            Some("text" | "input_text" | "output_text") => part["text"].as_str(),
            Some("refusal") => part["refusal"].as_str(),
            Some("thinking" | "redacted_thinking" | "reasoning") if role == "assistant" => {
                return Ok(Self::Reasoning(
                    ["thinking", "reasoning", "text"].iter().find_map(|key| part[key].as_str()),
                ));
            }
            Some(kind) => return Err(format!("has a part of type {kind:.40}, and Weft serves only text")),
            None => None,
        };
        text.map(Self::Text)
            .ok_or_else(|| r#"has a part that is not like {"type": "text", "text": "..."}"#.into())
    }
}

/// JSON that clients send either as it is or inside a string.
pub fn json_text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}
