//! The words in which a question is put and answered.
//!
//! What more prompts share comes earlier: the context, earlier answers, the question, and last the options.
//! `benches/questions/wordings.py` compares this wording with others.

use serde_json::Value;
use weft_proto::v1::Answer;

use super::field::Field;

/// Ends every reply, so that no candidate's text is the beginning of another's.
const TERMINATOR: &str = "}";
/// The key of every reply to a question that has instructions.
const ANSWER_KEY: &str = "answer";

/// The key under which a reply gives its value. A name stands in only for missing instructions, since a name such
/// as `q` would lead the model away from them.
pub fn reply_key<'a>(name: &'a str, instructions: Option<&str>) -> &'a str {
    if instructions.is_some() { ANSWER_KEY } else { name }
}

pub fn listed_question<'a>(
    context: &str,
    seen: &[Answer],
    field: &Field,
    options: impl Iterator<Item = &'a Value>,
) -> String {
    let options: Vec<_> = options.map(Value::to_string).collect();
    let wanted =
        format!("Options: {}\n{}", options.join(", "), demand(field, "the option that fits the text best."));
    question(context, seen, field, &wanted)
}

pub fn open_question(context: &str, seen: &[Answer], field: &Field, schema: &Value) -> String {
    question(context, seen, field, &demand(field, &format!("a value that fits this schema: {schema}")))
}

fn demand(field: &Field, value: &str) -> String {
    format!("Answer in JSON, with {} set to {value}", quoted(field.reply_key()))
}

fn question(context: &str, seen: &[Answer], field: &Field, wanted: &str) -> String {
    let mut text = String::new();
    if !context.is_empty() {
        text += &format!("Text: \"\"\"{context}\"\"\"\n\n");
    }
    if !seen.is_empty() {
        let known: String =
            seen.iter().map(|answer| format!("{}: {}\n", answer.name, answer.value)).collect();
        text += &format!("Answers so far:\n{known}\n");
    }
    format!("{text}{}\n{wanted}", field.instructions.as_ref().unwrap_or(&field.name))
}

/// The reply that gives a value.
pub fn reply(key: &str, value: &Value) -> String {
    format!("{} {value}{TERMINATOR}", opening(key))
}

/// A grammar for the replies whose values fit a schema.
pub fn grammar(key: &str, schema: &Value) -> String {
    // A key must not be able to spell `%json`.
    let opening = quoted(&(opening(key) + " ")).replace('%', "\\u0025");
    format!("start: {opening} value {}\nvalue: %json {schema}", quoted(TERMINATOR))
}

/// The value of a reply that followed the grammar, as JSON.
pub fn value_in(key: &str, reply: &str) -> Option<String> {
    let value = reply.trim().strip_prefix(&opening(key))?.strip_suffix(TERMINATOR)?;
    Some(serde_json::from_str::<Value>(value).ok()?.to_string())
}

fn opening(key: &str) -> String {
    format!("{{{}:", quoted(key))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
