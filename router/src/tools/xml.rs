//! Qwen's arguments: a `<parameter=key>` element for each, whose text has no quotes.

use serde_json::Value;

use super::{Tool, format::QWEN_XML, literal};
use crate::structure::Schema;

const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// Reads the inside of a function element as a JSON object, and returns the text after the element too.
pub fn read_arguments<'a>(text: &'a str, tool: &Tool) -> Option<(String, &'a str)> {
    // Under a grammar the arguments are JSON.
    if let Some((json, rest)) = literal::read(text) {
        return Some((json, rest.trim_start().strip_prefix(FUNCTION_END)?));
    }
    let mut schema = Schema::read(&tool.parameters).ok();
    let mut members = Vec::new();
    let mut rest = text.trim_start();
    while !rest.starts_with(FUNCTION_END) {
        let (key, inside) = rest.strip_prefix(PARAMETER)?.split_once('>')?;
        let (value, after_value) = split_value(inside)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        members.push(format!("{}:{}", Value::from(key), typed(value, key, schema.as_mut())));
        rest = after_value.trim_start();
    }
    Some((format!("{{{}}}", members.join(",")), &rest[FUNCTION_END.len()..]))
}

/// A value may itself contain tags, so only an end tag that markup follows ends it. A model may also leave the
/// end tag out.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let is_markup =
        |rest: &str| [PARAMETER, FUNCTION_END].iter().any(|tag| rest.trim_start().starts_with(tag));
    let mut ends = text.match_indices(PARAMETER_END).map(|(at, tag)| (&text[..at], &text[at + tag.len()..]));
    let closed = ends.find(|(_, rest)| is_markup(rest));
    let inside = closed.map_or(text, |(value, _)| value);
    if let Some(next) = inside.find(&format!("\n{PARAMETER}")).filter(|_| !inside.contains(PARAMETER_END)) {
        return Some(text.split_at(next + 1));
    }
    // The text has the call's closing only once the reply has ended. Until then the value may still go on.
    let unclosed = || text.trim_end().strip_suffix(QWEN_XML.closing)?.trim_end().strip_suffix(FUNCTION_END);
    closed.or_else(|| unclosed().map(|value| text.split_at(value.len())))
}

/// The JSON for an argument's text. Text that reads as another type stays a string if the tool takes a string
/// there, unless it takes that other value too and nothing of the text is lost.
fn typed(text: &str, key: &str, schema: Option<&mut Schema>) -> String {
    let as_string = || Value::from(text).to_string();
    let Some((json, _)) = literal::read(text).filter(|(_, rest)| rest.trim().is_empty()) else {
        return as_string();
    };
    let Ok(value) = serde_json::from_str::<Value>(&json) else { return as_string() };
    let spelling = value.as_number().map(ToString::to_string);
    let keeps_digits = spelling.is_none_or(|spelling| spelling == json);
    let stays_text = value.is_string()
        || schema.is_some_and(|schema| {
            schema.allows_string_member(key) && !(keeps_digits && schema.allows_member(key, &value))
        });
    if stays_text { as_string() } else { json }
}
