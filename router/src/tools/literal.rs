//! Reading a value that a model writes in a call, which is not always JSON.
//!
//! Models that are shown tools as Python dictionaries answer with Python's quotes and constants. Gemma leaves
//! keys bare and has a token for a quote. Any model may break a line inside a string or leave a last comma.

use serde_json::{Number, Value, value::RawValue};

pub const GEMMA_QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 100;

/// The value that the text begins with, as JSON, and the text after it. JSON is kept as it was written.
pub fn read(text: &str) -> Option<(String, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    match values.next() {
        Some(Ok(json)) => Some((json.to_string(), &text[values.byte_offset()..])),
        _ => read_loosely(text, 0),
    }
}

fn read_loosely(text: &str, depth: usize) -> Option<(String, &str)> {
    let text = text.trim_start();
    if let Some((string, rest)) = read_string(text) {
        return Some((Value::from(string).to_string(), rest));
    }
    if text.starts_with(['{', '[']) {
        return read_collection(text, depth);
    }
    let is_in_word = |character: char| character.is_ascii_alphanumeric() || "+-.".contains(character);
    let (word, rest) = text.split_at(text.find(|character| !is_in_word(character)).unwrap_or(text.len()));
    let json = match word {
        "true" | "True" => "true",
        "false" | "False" => "false",
        "null" | "None" => "null",
        number => number.parse::<Number>().ok().map(|_| number)?,
    };
    Some((json.into(), rest))
}

fn read_collection(text: &str, depth: usize) -> Option<(String, &str)> {
    let is_object = text.starts_with('{');
    let closing = if is_object { '}' } else { ']' };
    let mut rest = text[1..].trim_start();
    let mut elements = Vec::new();
    while !rest.starts_with(closing) {
        let mut element = String::new();
        if is_object {
            let (key, after_key) = read_string(rest).or_else(|| read_bare_key(rest))?;
            element = format!("{}:", Value::from(key));
            rest = after_key.trim_start().strip_prefix(':')?;
        }
        let (value, after_value) = (depth < MAX_DEPTH).then(|| read_loosely(rest, depth + 1))??;
        elements.push(element + &value);
        rest = after_value.trim_start();
        if !rest.starts_with(closing) {
            rest = rest.strip_prefix(',')?.trim_start();
        }
    }
    Some((format!("{}{}{closing}", &text[..1], elements.join(",")), &rest[1..]))
}

fn read_bare_key(text: &str) -> Option<(String, &str)> {
    let (key, rest) = text.split_at(text.find([':', ',', '{', '}', '[', ']', '"', '\''])?);
    Some((key.trim().to_owned(), rest)).filter(|(key, _)| !key.is_empty())
}

fn read_string(text: &str) -> Option<(String, &str)> {
    if let Some(inside) = text.strip_prefix(GEMMA_QUOTE) {
        return inside.split_once(GEMMA_QUOTE).map(|(string, rest)| (string.into(), rest));
    }
    let mut characters = text.chars();
    let quote = characters.next().filter(|first| ['"', '\''].contains(first))?;
    let mut json = String::from('"');
    loop {
        match characters.next()? {
            end if end == quote => break,
            '\\' => match characters.next()? {
                '\'' => json.push('\''),
                escape @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {
                    json.extend(['\\', escape])
                }
                // As in Python, a backslash that begins no escape stands for itself.
                other => json.extend(['\\', '\\', other]),
            },
            '"' => json.push_str("\\\""),
            control if control < ' ' => json.push_str(&format!("\\u{:04x}", u32::from(control))),
            plain => json.push(plain),
        }
    }
    Some((serde_json::from_str(&(json + "\"")).ok()?, characters.as_str()))
}
