//! Chat templates, in the Jinja dialect and with the helpers of `transformers`.

use std::{collections::BTreeMap, fmt::Write};

use anyhow::{Context, Result};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind},
};

use serde_json::json;

use super::tojson::tojson;

const NAME: &str = "chat template";
/// Bounds the instructions of one rendering, so that a template with a runaway loop fails its request.
const FUEL: u64 = 20_000_000;

const PROBED_ROLES: [&str; 3] = ["system", "user", "assistant"];

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// The roles whose content the template also understands as a list of parts.
    roles_with_parts: Vec<&'static str>,
}

impl ChatTemplate {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // To Python, none is not iterable, and strings and mappings are sequences.
        let is_collection = |value: &Value| {
            matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable)
        };
        environment.add_test("iterable", is_collection);
        environment.add_test("sequence", is_collection);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_global("add_generation_prompt", true);
        environment.add_global("tools", Value::from(()));
        environment.add_global("documents", Value::from(()));
        for (name, token) in named_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // Jinja reads every kind of line ending as a newline.
        let source = source.replace("\r\n", "\n");
        compile(&mut environment, source.clone()).context("cannot understand the chat template")?;
        let mut template = Self { environment, source, roles_with_parts: Vec::new() };
        template.roles_with_parts =
            PROBED_ROLES.into_iter().filter(|role| template.probe_parts(role)).collect();
        Ok(template)
    }

    /// Whether one part renders as its text alone does.
    fn probe_parts(&self, probed: &str) -> bool {
        let render = |content: serde_json::Value| {
            let turn = |role| json!({"role": role, "content": if role == probed { content.clone() } else { "text".into() }});
            self.render(&json!({"messages": PROBED_ROLES.map(turn)})).ok()
        };
        render("probe".into())
            .is_some_and(|plain| Some(plain) == render(json!([{"type": "text", "text": "probe"}])))
    }

    pub fn takes_parts(&self, role: &str) -> bool {
        self.roles_with_parts.contains(&role)
    }

    pub fn knows_tools(&self) -> bool {
        crate::tools::knows_tools(&self.source)
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.source.contains(word)
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String, String> {
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| error.detail().map_or_else(|| error.to_string(), String::from))
    }
}

/// `transformers` adds a `{% generation %}` block, which marks the assistant's tokens for training. It renders
/// its body in a scope of its own, as `{% with %}` does. The parser finds the tags, so that the same words in a
/// string or a comment are left alone.
fn compile(environment: &mut Environment<'static>, mut source: String) -> Result<(), Error> {
    loop {
        let Err(error) = environment.add_template_owned(NAME, source.clone()) else { return Ok(()) };
        match (error.detail(), error.range()) {
            (Some("unknown statement generation"), Some(tag)) => source.replace_range(tag, "with"),
            (Some("unknown statement endgeneration"), Some(tag)) => source.replace_range(tag, "endwith"),
            _ => return Err(error),
        }
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is no date format")))?;
    Ok(text)
}
