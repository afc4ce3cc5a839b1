//! Reading the calls in a model's reply.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::{
    Tool, Toolbox,
    format::{Body, Format, Placement, XML_FUNCTION},
    is_name_character, literal, xml,
};
use crate::structure::Schema;

pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The keys that an object may have if it is a call without arguments.
const CALL_KEYS: [&str; 7] = ["name", "function", "type", "id", "arguments", "parameters", "args"];

type Fields<'a> = HashMap<String, &'a RawValue>;

impl Toolbox {
    /// The calls of these tools that the text after a format's opening begins with, and the text after them.
    pub fn read<'a>(&self, format: &Format, body: &'a str) -> (Vec<Call>, &'a str) {
        let mut calls = Vec::new();
        // A Harmony header has the channel before the recipient, or after it.
        let mut rest = match (format.placement, format.body) {
            (Placement::Header, Body::Named { name_after, .. }) => {
                &body[body.find(name_after).unwrap_or(0)..]
            }
            _ => body,
        };
        while let Some((call, after)) = self.read_call(format, without_filler(format, rest)) {
            calls.push(call);
            rest = after;
        }
        (calls, if without_filler(format, rest).is_empty() { "" } else { rest })
    }

    /// Whether a reply that begins so is a call with no markup around it. None if it is too early to tell.
    pub fn begins_bare_call(&self, reply: &[u8]) -> Option<bool> {
        let by_name = self.tools.iter().map(|tool| format!("{{\"name\":\"{}\"", tool.name));
        let by_other_key =
            [r#"{"type":"function""#, r#"{"function":"#, r#"{"parameters":"#].map(String::from);
        let mut verdict = Some(false);
        for beginning in by_name.chain(by_other_key) {
            let printed = reply.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
            let printed: Vec<_> = printed.take(beginning.len()).collect();
            if beginning.as_bytes() == printed {
                return Some(true);
            } else if beginning.as_bytes().starts_with(&printed) {
                verdict = None;
            }
        }
        verdict
    }

    fn read_call<'a>(&self, format: &Format, text: &'a str) -> Option<(Call, &'a str)> {
        let (tool, (arguments, rest)) = match format.body {
            Body::Object => {
                let (object, rest) = literal::read(text)?;
                let (tool, arguments) = self.read_object(&object, format)?;
                (tool, (arguments, rest))
            }
            Body::Named { name_after, arguments_after } => {
                let (tool, rest) = self.read_name(text.strip_prefix(name_after)?)?;
                (tool, literal::read(rest.split_once(arguments_after)?.1)?)
            }
            Body::Xml => {
                let (tool, rest) = self.read_name(text.strip_prefix(XML_FUNCTION)?)?;
                (tool, xml::read_arguments(rest.strip_prefix('>')?, tool)?)
            }
        };
        arguments.starts_with('{').then(|| (Call { name: tool.name.clone(), arguments }, rest))
    }

    fn read_name<'a>(&self, text: &'a str) -> Option<(&Tool, &'a str)> {
        let text = text.trim_start();
        let (name, rest) = text.split_at(text.find(|character| !is_name_character(character))?);
        Some((self.find(name)?, rest))
    }

    /// Models also imitate the shapes in which they are shown tools, with the name in or under `function`.
    fn read_object(&self, json: &str, format: &Format) -> Option<(&Tool, String)> {
        let outer: Fields = serde_json::from_str(json).ok()?;
        let inner =
            outer.get("function").and_then(|function| serde_json::from_str::<Fields>(function.get()).ok());
        let field = |names: &[&str]| {
            let mut found =
                inner.iter().chain([&outer]).flat_map(|fields| names.iter().map(|&name| fields.get(name)));
            found.find_map(|value| Some(value?.get()).filter(|&json| json != "null"))
        };
        let tool = self.find(&serde_json::from_str::<String>(field(&["name", "function"])?).ok()?)?;
        let is_bare = format.placement == Placement::Bare;
        let mut keys = inner.iter().chain([&outer]).flat_map(HashMap::keys);
        let arguments = match field(&["arguments", "parameters", "args"]) {
            // The model is quoting the tool's definition.
            _ if is_bare && field(&["description"]).is_some() => return None,
            // As in OpenAI's API, the arguments may be JSON inside a string.
            Some(json) => match serde_json::from_str::<String>(json) {
                Ok(text) => literal::read(&text).filter(|(_, rest)| rest.trim().is_empty())?.0,
                Err(_) => json.into(),
            },
            // Any other key may be an argument, which the call would lose.
            None if is_bare || keys.any(|key| !CALL_KEYS.contains(&key.as_str())) => return None,
            None => "{}".into(),
        };
        // A JSON answer can look like a bare call, and then no grammar has held it to the tool's schema.
        let fits = || {
            let arguments = serde_json::from_str(&arguments).unwrap_or_default();
            Schema::read(&tool.parameters).is_ok_and(|mut schema| schema.allows(&arguments))
        };
        (!(is_bare && tool.is_strict) || fits()).then_some((tool, arguments))
    }

    fn find(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

/// Skips what models put around and between their calls: the marks of a list, code fences, a brace too many, and
/// the format's own markers again.
fn without_filler<'a>(format: &Format, mut text: &'a str) -> &'a str {
    let markers =
        if format.placement == Placement::Wrapped { [format.opening, format.closing] } else { [""; 2] };
    loop {
        text = text.trim_start();
        let fillers = markers.into_iter().chain(["```json", "```", ",", ";", "[", "]", "}"]);
        match fillers.filter(|filler| !filler.is_empty()).find_map(|filler| text.strip_prefix(filler)) {
            Some(rest) => text = rest,
            None => return text,
        }
    }
}
