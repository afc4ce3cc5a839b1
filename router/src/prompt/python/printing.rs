//! Python's `str` and `repr`. Some templates print a whole tool definition that way.

use minijinja::{Value, value::ValueKind};

use crate::prompt::literal::MARK;

/// Python's `str`.
pub fn to_text(value: &Value) -> Value {
    match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Undefined => Value::from(""),
        _ => repr(value).into(),
    }
}

pub fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let listed = || items().map(|item| repr(&item)).collect::<Vec<_>>().join(", ");
    match value.kind() {
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or(f64::NAN)),
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => format!("({},)", listed()),
        ValueKind::Seq if value.is_tuple() => format!("({})", listed()),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", listed()),
        ValueKind::Map => {
            let entry = |key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", items().map(entry).collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// Rust changes to an exponent at the same sizes as Python, which gives it a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    let Some((mantissa, exponent)) = text.split_once('e') else { return text };
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    format!("{mantissa}e{exponent:+03}")
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('\n' | '\r' | '\t' | '\\', _) => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            _ if character == MARK || is_printable(character) => quoted.push(character),
            (_, code @ ..=0xff) => quoted += &format!("\\x{code:02x}"),
            (_, code @ ..=0xffff) => quoted += &format!("\\u{code:04x}"),
            (_, code) => quoted += &format!("\\U{code:08x}"),
        }
    }
    quoted.push(quote);
    quoted
}

fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // Rust escapes the same characters as Python, and also a combining mark that begins a text.
    String::from_iter(['a', character]).escape_debug().count() == 2
}
