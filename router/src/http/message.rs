//! A chat message as OpenAI's clients write it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1;

use super::body::Body;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Message {
    /// system, developer, user, assistant or tool.
    role: String,
    /// The text, or a list of {"type": "text", "text": ...} parts, which are joined by newlines.
    #[serde(default)]
    content: Value,
    /// The speaker's name, for templates that show one.
    name: Option<String>,
    /// Accepted in a reply that is sent back, and does not affect the prompt.
    annotations: Option<Vec<Value>>,
}

/// Clients send a reply back with all the fields that it did not use, as nulls.
pub fn drop_null_fields(body: &mut Body) {
    let messages = body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    messages.filter_map(Value::as_object_mut).for_each(|message| message.retain(|_, value| !value.is_null()));
}

pub fn convert(messages: Vec<Message>) -> Result<Vec<v1::Message>, FieldError> {
    let convert = |(index, Message { role, content, name, .. })| {
        let refuse = |problem| FieldError::new(format!("messages[{index}].content"), problem);
        let content = match content {
            Value::String(text) => text,
            Value::Null if role == "assistant" => String::new(),
            Value::Array(parts) => {
                parts.iter().map(text_of).collect::<Result<Vec<_>, _>>().map_err(refuse)?.join("\n")
            }
            _ => return Err(refuse("must be a string or a list of text parts".into())),
        };
        Ok(v1::Message { role, content, name })
    };
    messages.into_iter().enumerate().map(convert).collect()
}

fn text_of(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some(kind), _) if kind != "text" => {
            Err(format!("has a part of type {kind:.40}, and Weft serves only text"))
        }
        _ => Err(r#"has a part that is not like {"type": "text", "text": "..."}"#.into()),
    }
}
