//! A checkpoint's chat templates: where they are, and their syntax. The router renders them.

use anyhow::{Context, Result, bail};
use minijinja::{Environment, syntax::SyntaxConfig};
use serde_json::Value;

use super::{
    ModelFiles,
    files::{CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, DEFAULT_TEMPLATE, TOKENIZER_CONFIG, TOOL_USE_TEMPLATE},
    read_text,
};

/// The name of the one template in the environment that [`compile_template`] returns.
pub const TEMPLATE_NAME: &str = "chat template";

/// The two templates that `transformers` picks by itself. It uses others only when they are asked for by name.
#[derive(Default)]
pub(super) struct Templates {
    pub default: Option<String>,
    pub tool_use: Option<String>,
}

impl Templates {
    /// Template files replace all that `tokenizer_config.json` has, even if they lack one of its names.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let read = |name: &str| {
            let path = files.path(name);
            let source = files.has(name).then(|| read_text(&path)).transpose()?;
            checked(source).with_context(|| format!("cannot use {}", path.display()))
        };
        let default = if files.has(DEFAULT_TEMPLATE) { DEFAULT_TEMPLATE } else { CHAT_TEMPLATE };
        let mut templates = Self { default: read(default)?, tool_use: read(TOOL_USE_TEMPLATE)? };
        for name in [TOKENIZER_CONFIG, CHAT_TEMPLATE_JSON] {
            if templates.default.is_none() && templates.tool_use.is_none() {
                let file: Value = files.read_optional(name)?;
                templates = Self::from_entry(&file["chat_template"])
                    .with_context(|| format!("cannot use {}", files.path(name).display()))?;
            }
        }
        templates.tool_use.take_if(|tool_use| Some(&*tool_use) == templates.default.as_ref());
        Ok(templates)
    }

    fn from_entry(entry: &Value) -> Result<Self> {
        let named = |name: &str| {
            let source = match entry {
                Value::Null => None,
                Value::String(only) => Some(only.as_str()).filter(|_| name == "default"),
                Value::Object(by_name) => by_name.get(name).and_then(Value::as_str),
                Value::Array(list) => {
                    list.iter().rfind(|item| item["name"] == name).and_then(|item| item["template"].as_str())
                }
                _ => bail!("chat_template is neither a template nor a list of named ones"),
            };
            checked(source.map(String::from))
        };
        Ok(Self { default: named("default")?, tool_use: named("tool_use")? })
    }
}

fn checked(source: Option<String>) -> Result<Option<String>> {
    source.as_deref().map(compile_template).transpose()?;
    Ok(source)
}

/// Parses a template in the Jinja dialect of `transformers`.
pub fn compile_template(source: &str) -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // Jinja reads every kind of line ending as a newline.
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    // `transformers` adds a `{% generation %}` block, which marks the assistant's tokens for training. It renders
    // its body in a scope of its own, as `{% with %}` does. The parser finds the tags, so that the same words in a
    // string or a comment are left alone.
    while let Err(error) = environment.add_template_owned(TEMPLATE_NAME, source.clone()) {
        match (error.detail(), error.range()) {
            (Some("unknown statement generation"), Some(tag)) => source.replace_range(tag, "with"),
            (Some("unknown statement endgeneration"), Some(tag)) => source.replace_range(tag, "endwith"),
            _ => bail!("cannot understand the chat template: {error}"),
        }
    }
    Ok(environment)
}
