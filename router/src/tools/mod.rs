//! Tools: their definitions, and reading the model's calls to them.

mod detect;
pub mod format;
mod literal;
mod read;
mod xml;

use serde_json::{Value, json};
use weft_core::request::FieldError;
use weft_proto::v1::ChatOptions;

pub use self::{
    detect::detect,
    format::{ARGUMENTS, Body, Format, NAME, Placement, XML_FUNCTION},
    read::Call,
};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;

pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
    /// As the caller wrote it, for the template.
    pub definition: Value,
}

/// The tools that a reply may call.
pub struct Toolbox {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub is_parallel: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    Required,
    /// The tool of this index, once.
    Named(usize),
}

impl Toolbox {
    /// None if there are no tools, or none may be called.
    pub fn parse(options: &ChatOptions) -> Result<Option<Self>, FieldError> {
        if options.tools.len() > MAX_TOOLS {
            return Err(FieldError::new(
                "tools",
                format!("has {} entries, and the limit is {MAX_TOOLS}", options.tools.len()),
            ));
        }
        let mut tools = Vec::<Tool>::new();
        for (index, definition) in options.tools.iter().enumerate() {
            let refuse = |problem| FieldError::new(format!("tools[{index}]"), problem);
            let tool = Tool::parse(definition).map_err(refuse)?;
            if tools.iter().any(|other| other.name == tool.name) {
                return Err(refuse(format!("is a second tool named {}", tool.name)));
            }
            tools.push(tool);
        }
        let refuse = |problem: &str| FieldError::new("tool_choice", problem);
        let choice = match (options.tool_choice.as_deref(), &options.tool_name) {
            (Some(_), Some(_)) => return Err(refuse("cannot be used with tool_name")),
            (None, Some(name)) => {
                let index = tools.iter().position(|tool| tool.name == *name);
                ToolChoice::Named(
                    index.ok_or_else(|| refuse("names a function that is not among the tools"))?,
                )
            }
            (Some("none"), _) => return Ok(None),
            (Some("required"), _) if tools.is_empty() => {
                return Err(refuse("is required, but there are no tools"));
            }
            (Some("required"), _) => ToolChoice::Required,
            (Some("auto") | None, _) => ToolChoice::Auto,
            (Some(_), _) => return Err(refuse("must be auto, none, required or a function")),
        };
        let is_parallel =
            options.parallel_tool_calls != Some(false) && !matches!(choice, ToolChoice::Named(_));
        Ok((!tools.is_empty()).then_some(Self { tools, choice, is_parallel }))
    }

    /// Whether calls are written under a grammar.
    pub fn is_constraint(&self) -> bool {
        self.choice != ToolChoice::Auto || self.tools.iter().any(|tool| tool.is_strict)
    }
}

impl Tool {
    fn parse(text: &str) -> Result<Self, String> {
        let definition: Value =
            serde_json::from_str(text).map_err(|error| format!("is not valid JSON: {error}"))?;
        let function = &definition["function"];
        let Some(name) = function["name"].as_str().filter(|_| definition["type"] == "function") else {
            return Err(r#"must be like {"type": "function", "function": {"name": "..."}}"#.into());
        };
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_character) {
            return Err(format!(
                "needs a name of 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores"
            ));
        }
        let parameters = match &function["parameters"] {
            Value::Null => json!({"additionalProperties": false}),
            Value::Object(schema) => schema.clone().into(),
            _ => return Err("has parameters that are not a JSON Schema".into()),
        };
        let is_strict = match function["strict"] {
            Value::Null => false,
            Value::Bool(is_strict) => is_strict,
            _ => return Err("has a strict that is neither true nor false".into()),
        };
        Ok(Self { name: name.into(), parameters, is_strict, definition })
    }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}
