//! Writing constraints and tool calls as Lark grammars.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use weft_core::request::FieldError;

use super::schema;
use crate::{
    protocol::{Kind, Part, Protocol},
    tools::{ARGUMENTS, Format, NAME, ToolChoice, Toolbox},
};

/// A model that is made to call tools may otherwise go on calling them until its tokens run out.
const MAX_PARALLEL_CALLS: usize = 16;
const MAX_DEFINITIONS: usize = 5000;
const ANY_TEXT: &str = "/(?s:.+)/";

#[derive(Default)]
pub struct GrammarWriter {
    /// The keys and enum strings of the schemas so far.
    pub strings: BTreeSet<String>,
}

impl GrammarWriter {
    /// The expansion that matches a schema's JSON.
    pub fn json(&mut self, field: &str, schema: &Value) -> Result<String, FieldError> {
        let rewritten =
            schema::rewrite(schema, &mut self.strings).map_err(|problem| FieldError::new(field, problem))?;
        Ok(format!("%json {rewritten}"))
    }

    /// A caller's grammar, with each schema in it held to the same rules as any other.
    pub fn lark(&mut self, field: &str, mut source: &str) -> Result<String, FieldError> {
        let definitions = source.lines().filter(|line| line.contains(':')).count();
        if definitions > MAX_DEFINITIONS {
            return Err(FieldError::new(
                field,
                format!("has {definitions} rules and terminals, and the limit is {MAX_DEFINITIONS}"),
            ));
        }
        let mut grammar = String::new();
        while let Some((before, after)) = source.split_once("%json") {
            let mut values = serde_json::Deserializer::from_str(after).into_iter::<Value>();
            let (expansion, length) = match values.next() {
                Some(Ok(schema)) if schema.is_object() => (self.json(field, &schema)?, values.byte_offset()),
                _ => ("%json".into(), 0),
            };
            grammar.extend([before, &expansion]);
            source = &after[length..];
        }
        Ok(grammar + source)
    }

    /// A reply that calls tools. If it need not, it may be `answer` instead, or any text if that is None.
    pub fn calls(
        &mut self,
        protocol: &Protocol,
        format: &Format,
        toolbox: &Toolbox,
        answer: Option<&str>,
    ) -> Result<String, FieldError> {
        let markup = |text: &str| literal(protocol, text);
        let (mut rules, mut calls) = (String::new(), Vec::new());
        for (index, tool) in toolbox.tools.iter().enumerate() {
            let mut parameters = match toolbox.choice {
                ToolChoice::Named(named) if named != index => continue,
                ToolChoice::Auto if !tool.is_strict => json!({}),
                _ => tool.parameters.clone(),
            };
            parameters["type"] = "object".into();
            close(&mut parameters);
            rules += &format!(
                "arguments_{index}: {}\n",
                self.json(&format!("tools[{index}].function.parameters"), &parameters)?
            );
            let call = format.call.replace(NAME, &tool.name);
            let (before, after) = call.split_once(ARGUMENTS).expect("every format has arguments");
            calls.push(format!("{} arguments_{index} {}", markup(before), markup(after)));
        }
        let more = format.separator.filter(|_| toolbox.is_parallel);
        let more =
            more.map(|separator| format!("({} call){{0,{}}}", markup(separator), MAX_PARALLEL_CALLS - 1));
        let (list_start, list_end) = (markup(format.list.0), markup(format.list.1));
        rules += &format!(
            "call: {}\ncalls: {list_start} call {} {list_end}\n",
            calls.join(" | "),
            more.unwrap_or_default()
        );

        let opening = markup(format.opening);
        let is_token = matches!(protocol.parts(format.opening)[..], [Part::Control(_)]);
        let start = match answer {
            _ if toolbox.choice != ToolChoice::Auto => format!("{opening} calls"),
            _ if protocol.kind == Kind::Harmony => {
                format!(
                    "{opening} calls | {} answer\nanswer: {}",
                    markup("final<|message|>"),
                    answer.unwrap_or(ANY_TEXT)
                )
            }
            Some(answer) => format!("{opening} calls | answer\nanswer: {answer}"),
            None if format.is_bare => format!(r"{opening} calls | /\s*[^\s{{](?s:.*)/"),
            None if is_token => format!("{ANY_TEXT}? ({opening} calls)?"),
            // The lazy rule ends the text at the first opening, however the model spells it.
            None => format!("{ANY_TEXT}? | opened calls\nopened[lazy]: /(?s:.*)/ {opening}"),
        };
        Ok(format!("start: {start}\n{rules}"))
    }
}

/// A function takes no arguments but those that it declares, although few schemas for one say so.
fn close(parameters: &mut Value) {
    const PLAIN: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"];
    let (Some(schema), Some(declared)) = (parameters.as_object(), parameters["properties"].as_object())
    else {
        return;
    };
    let mut required = parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if schema.keys().all(|keyword| PLAIN.contains(&keyword.as_str()))
        && required.all(|name| declared.contains_key(name))
    {
        parameters["additionalProperties"] = false.into();
    }
}

fn literal(protocol: &Protocol, markup: &str) -> String {
    let symbol = |part| match part {
        Part::Text(text) => Value::from(text).to_string(),
        Part::Control(token) => format!("<[{token}]>"),
    };
    protocol.parts(markup).into_iter().map(symbol).collect::<Vec<_>>().join(" ")
}

/// `\d` and `\w` are ASCII, as in JSON Schema's patterns.
pub fn regex(pattern: &str) -> String {
    format!("start: /{}/", llguidance::regex_to_lark(pattern, "dw"))
}
