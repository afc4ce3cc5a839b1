//! The two syntaxes for arguments that are not JSON.

use serde_json::{Map, Value};

use super::Tool;

pub const GEMMA_QUOTE: &str = "<|\"|>";

/// Gemma's `{key:<|"|>text<|"|>,other:[1,true]}`: JSON with bare keys, and a token for a quote.
pub fn gemma(arguments: &str, _: &Tool) -> Option<Value> {
    let quote_key = |piece: &str| match piece.split_once(':') {
        Some((key, rest)) if !key.trim().is_empty() => format!("{}:{rest}", Value::from(key.trim())),
        _ => piece.into(),
    };
    let json = arguments.split(GEMMA_QUOTE).enumerate().map(|(index, stretch)| match index % 2 {
        0 => stretch.split_inclusive(['{', '[', ',']).map(quote_key).collect(),
        _ => Value::from(stretch).to_string(),
    });
    serde_json::from_str(&json.collect::<String>()).ok()
}

/// Qwen's `<parameter=key>` elements. Their text has no quotes, so the tool's schema says what is a string.
pub fn xml(arguments: &str, tool: &Tool) -> Option<Value> {
    let mut object = Map::new();
    for element in arguments.trim().split_terminator("</parameter>") {
        let (key, text) = element.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let is_string = tool.parameters["properties"][key]["type"] == "string";
        object.insert(
            key.into(),
            serde_json::from_str(json).ok().filter(|_| !is_string).unwrap_or_else(|| text.into()),
        );
    }
    Some(object.into())
}
