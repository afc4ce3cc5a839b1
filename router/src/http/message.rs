//! A conversation as OpenAI's clients write it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1;

use super::body::Body;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ConversationFields {
    /// The conversation to answer.
    #[schema(inline)]
    messages: Vec<Message>,
    /// Functions that the model may call, each {"type": "function", "function": {"name", "description",
    /// "parameters", "strict"}}. At most 128.
    tools: Vec<Value>,
    /// auto (the default), none, required, or {"type": "function", "function": {"name": ...}}.
    tool_choice: Value,
    /// Whether a reply may have several calls. Default true.
    parallel_tool_calls: Option<bool>,
    /// Further variables for the chat template, such as {"enable_thinking": false}.
    #[schema(value_type = Object)]
    chat_template_kwargs: Map<String, Value>,
    /// low, medium or high, for a model whose template takes it.
    reasoning_effort: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Message {
    /// system, developer, user, assistant or tool.
    role: String,
    /// The text, or a list of {"type": "text", "text": ...} parts.
    #[serde(default)]
    content: Value,
    /// The speaker's name, for templates that show one.
    name: Option<String>,
    /// In an assistant's turn, what it thought first.
    reasoning: Option<String>,
    /// Another name for reasoning.
    reasoning_content: Option<String>,
    /// In an assistant's turn, the tools that it called.
    #[serde(default)]
    #[schema(inline)]
    tool_calls: Vec<ToolCall>,
    /// In a tool's turn, the id of the call that it answers.
    tool_call_id: Option<String>,
    /// Accepted in a reply that is sent back, and does not affect the prompt.
    annotations: Option<Vec<Value>>,
    /// The same.
    #[serde(default)]
    parsed: Value,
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
    // Clients send a reply back with all the fields that it did not use, as nulls.
    let messages = body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    messages.filter_map(Value::as_object_mut).for_each(|message| message.retain(|_, value| !value.is_null()));

    let mut fields: ConversationFields = body.take()?;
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

impl Message {
    fn convert(self) -> Result<v1::Message, String> {
        let (content, parts) = match self.content {
            Value::String(text) => (text, Vec::new()),
            Value::Null if self.role == "assistant" => Default::default(),
            Value::Array(parts) => (String::new(), parts.iter().map(text_of).collect::<Result<_, _>>()?),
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
            reasoning: self.reasoning.or(self.reasoning_content),
            tool_calls: self.tool_calls.into_iter().map(call).collect(),
            tool_call_id: self.tool_call_id,
        })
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

fn text_of(part: &Value) -> Result<String, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.into()),
        (Some(kind), _) if kind != "text" => {
            Err(format!("has a part of type {kind:.40}, and Weft serves only text"))
        }
        _ => Err(r#"has a part that is not like {"type": "text", "text": "..."}"#.into()),
    }
}
