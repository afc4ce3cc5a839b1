//! Writing constraints and tool calls as Lark grammars.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use weft_core::request::FieldError;

use super::schema::{Enforcement, Problem, Schema};
use crate::{
    protocol::{Kind, Part, Protocol},
    tools::{ARGUMENTS, Body, Format, NAME, Placement, Tool, ToolChoice, Toolbox, XML_FUNCTION},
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
        Schema::read(schema)
            .and_then(|schema| schema.into_lark(Enforcement::Exact, &mut self.strings))
            .map_err(|problem| FieldError::new(field, &*problem))
    }

    /// The expansion that matches a tool's arguments. A tool that is not strict is never refused for its schema.
    fn arguments(&mut self, tool: &Tool, choice: ToolChoice) -> Result<String, Problem> {
        let mut compile = |parameters: &Value, enforcement| {
            Schema::read(parameters)?.objects_only().into_lark(enforcement, &mut self.strings)
        };
        if tool.is_strict {
            return compile(&closed(&tool.parameters), Enforcement::EnforceableBranches);
        }
        // Under `auto` the caller has asked for no grammar on this tool.
        let enforced =
            (choice != ToolChoice::Auto).then(|| compile(&closed(&tool.parameters), Enforcement::BestEffort));
        enforced.and_then(Result::ok).map_or_else(|| compile(&json!({}), Enforcement::Exact), Ok)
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
        let markup = |text: &str| match format.placement {
            Placement::Bare => json_lexemes(text),
            Placement::Wrapped | Placement::Header => literal(protocol, text),
        };
        let mut rules = String::new();
        let mut calls = Vec::new();
        let mut unwrapped_calls = Vec::new();
        for (index, tool) in toolbox.tools.iter().enumerate() {
            if matches!(toolbox.choice, ToolChoice::Named(named) if named != index) {
                continue;
            }
            let arguments = self.arguments(tool, toolbox.choice);
            let refuse =
                |problem: Problem| FieldError::new(format!("tools[{index}].function.parameters"), &*problem);
            rules += &format!("arguments_{index}: {}\n", arguments.map_err(refuse)?);
            let call = format.call.replace(NAME, &tool.name);
            if format.placement == Placement::Bare {
                // A worker keeps a model to the strings that it knows of, and here these compete with an answer's keys.
                let strings =
                    format.opening.split('"').skip(1).step_by(2).chain(call.split('"').skip(1).step_by(2));
                self.strings.extend(strings.map(String::from));
            }
            let (before, after) = call.split_once(ARGUMENTS).expect("every format has arguments");
            let call_from = |before| format!("{} arguments_{index} {}", markup(before), markup(after));
            calls.push(call_from(before));
            unwrapped_calls.extend(before.split_once(XML_FUNCTION).map(|(_, rest)| call_from(rest)));
        }
        let more = format.separator.filter(|_| toolbox.is_parallel).map_or_else(String::new, |separator| {
            // Some models end every call with a line break, which must not commit them to another call.
            let last_break = if separator.starts_with('\n') { r#""\n"?"# } else { "" };
            format!("({} call){{0,{}}} {last_break}", markup(separator), MAX_PARALLEL_CALLS - 1)
        });
        let (list_start, list_end) = (markup(format.list.0), markup(format.list.1));
        rules += &format!("call: {}\ncalls: {list_start} call {more} {list_end}\n", calls.join(" | "));

        let opening = markup(format.opening);
        let is_token = matches!(protocol.parts(format.opening)[..], [Part::Control(_)]);
        let mut start = match answer {
            _ if toolbox.choice != ToolChoice::Auto => format!("{opening} calls"),
            _ if protocol.kind == Kind::Harmony => {
                rules += &format!("answer: {}\n", answer.unwrap_or(ANY_TEXT));
                format!("{opening} calls | {} answer", markup("final<|message|>"))
            }
            Some(answer) => {
                rules += &format!("answer: {answer}\n");
                format!("{opening} calls | answer")
            }
            None if format.placement == Placement::Bare => {
                format!(r"{opening} calls | /\s*[^\s{{](?s:.*)/")
            }
            None if is_token => format!("{ANY_TEXT}? ({opening} calls)?"),
            None => {
                // A lazy rule ends the text at the first opening, however the model spells it.
                rules += &format!("opened[lazy]: /(?s:.*)/ {opening}\n");
                format!("{ANY_TEXT}? | opened calls")
            }
        };
        // The parser also takes a function element without its opening, so the grammar must hold there too.
        if matches!(format.body, Body::Xml) && toolbox.choice == ToolChoice::Auto {
            let lead = if answer.is_some() { "" } else { "/(?s:.*)/" };
            rules += &format!("unwrapped[lazy]: {lead} {}\n", markup(XML_FUNCTION));
            start += &format!(" | unwrapped ({}) {more}", unwrapped_calls.join(" | "));
        }
        Ok(format!("start: {start}\n{rules}"))
    }
}

/// A function takes no arguments but those that it declares, although few schemas for one say so.
fn closed(parameters: &Value) -> Value {
    const PLAIN: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"];
    let mut closed = parameters.clone();
    let (Some(schema), Some(declared)) = (parameters.as_object(), parameters["properties"].as_object())
    else {
        return closed;
    };
    let mut required = parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if schema.keys().all(|keyword| PLAIN.contains(&keyword.as_str()))
        && required.all(|name| declared.contains_key(name))
    {
        closed["additionalProperties"] = false.into();
    }
    closed
}

fn literal(protocol: &Protocol, markup: &str) -> String {
    let symbol = |part| match part {
        Part::Text(text) => Value::from(text).to_string(),
        Part::Control(token) => format!("<[{token}]>"),
    };
    protocol.parts(markup).into_iter().map(symbol).collect::<Vec<_>>().join(" ")
}

/// Splits JSON where a schema's grammar does. The lexer never backs up, so one long literal for a bare call would
/// turn every answer that begins with `{"` into a call.
fn json_lexemes(json: &str) -> String {
    let stretches = json.split('"').enumerate().filter(|(_, stretch)| !stretch.is_empty());
    let lexeme = |(index, stretch): (usize, &str)| {
        let is_string = index % 2 == 1;
        Value::from(if is_string { format!("\"{stretch}\"") } else { stretch.into() }).to_string()
    };
    stretches.map(lexeme).collect::<Vec<_>>().join(" ")
}

/// `\d` and `\w` are ASCII, as in JSON Schema's patterns.
pub fn regex(pattern: &str) -> String {
    format!("start: /{}/", llguidance::regex_to_lark(pattern, "dw"))
}
