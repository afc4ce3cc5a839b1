//! The `tojson` filter of `transformers`, which is Python's `json.dumps`: its spacing, its key order, and
//! no HTML escaping.

use std::fmt::Write;

use minijinja::{
    Error, Value,
    value::{Rest, ValueKind},
};

use super::{
    arguments::{FilterArguments, bind},
    invalid,
    printing::repr,
};
use crate::prompt::literal::MARK;

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    /// What each level of nesting is indented by.
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

/// Bounds an indent, which may come from a request.
const MAX_INDENT: i64 = 1024;

pub fn tojson(value: &Value, arguments: FilterArguments) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments.0, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.value().map(|indent| match indent.as_i64() {
        Some(spaces) => " ".repeat(spaces.clamp(0, MAX_INDENT) as usize),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match separators.value() {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let style = Style {
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        indent,
        item_separator,
        key_separator,
    };
    let mut json = String::new();
    style.write(value, 0, &mut json)?;
    Ok(json)
}

/// What `json.dumps` makes of a value, with its characters left as they are.
pub fn python_json(value: &serde_json::Value) -> String {
    tojson(&minijinja::value::Serde(value).into(), Rest(Vec::new())).expect("JSON can be written as JSON")
}

impl Style {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => json.push_str("null"),
            ValueKind::Bool => write!(json, "{}", value.is_true())?,
            ValueKind::Number => json.push_str(&repr(value)),
            ValueKind::String => self.write_string(&value.to_string(), json)?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, json)?,
            kind => return Err(invalid(format!("{kind} cannot be written as JSON"))),
        }
        Ok(())
    }

    fn write_items(&self, collection: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Vec<_> = collection.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                json.push_str(&self.item_separator);
            }
            self.break_line(depth + 1, json);
            if is_map {
                // A key that is no string is written as JSON, and then quoted.
                let mut key = item.as_str().unwrap_or_default().to_owned();
                if item.kind() != ValueKind::String {
                    self.write(item, depth, &mut key)?;
                }
                self.write_string(&key, json)?;
                json.push_str(&self.key_separator);
                self.write(&collection.get_item(item)?, depth + 1, json)?;
            } else {
                self.write(item, depth + 1, json)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, json);
        }
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, depth: usize, json: &mut String) {
        if let Some(indent) = &self.indent {
            json.push('\n');
            json.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, json: &mut String) -> Result<(), Error> {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != MARK {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(json, "\\u{unit:04x}")?;
                }
            } else {
                json.push(character);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::prompt::template::ChatTemplate;

    #[test]
    fn it_writes_what_python_writes() {
        let variables = json!({"tool": {"z": "é < 5", "a": [1, 2.0, null, true, {}]}});
        let render = |call| {
            let template = ChatTemplate::new(&format!("{{{{ tool | {call} }}}}"), &Default::default());
            template.unwrap().render(&variables).unwrap()
        };
        assert_eq!(render("tojson"), r#"{"z": "é < 5", "a": [1, 2.0, null, true, {}]}"#);
        assert_eq!(
            render("tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':'))"),
            r#"{"a":[1,2.0,null,true,{}],"z":"\u00e9 < 5"}"#
        );
        assert_eq!(
            render("tojson(indent=1)"),
            "{\n \"z\": \"é < 5\",\n \"a\": [\n  1,\n  2.0,\n  null,\n  true,\n  {}\n ]\n}"
        );
    }
}
