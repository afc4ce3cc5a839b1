//! A chat template, ready to render as it does in `transformers`.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use minijinja::{Environment, Value, value::Serde};
use weft_core::model::{TEMPLATE_NAME, compile_template};

use super::python;

/// Bounds the instructions of one rendering, so that a template with a runaway loop fails its request.
const FUEL: u64 = 20_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// The variables that it may read without having set them.
    inputs: HashSet<String>,
}

impl ChatTemplate {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = compile_template(source)?;
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        environment.add_global("add_generation_prompt", true);
        environment.add_global("tools", Value::from(()));
        environment.add_global("documents", Value::from(()));
        for (name, token) in named_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        let inputs = environment.get_template(TEMPLATE_NAME)?.undeclared_variables(false);
        Ok(Self { environment, source: source.into(), inputs })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.inputs.contains(variable)
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<String, String> {
        let template = self.environment.get_template(TEMPLATE_NAME);
        let rendered = template.and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| error.detail().map_or_else(|| error.to_string(), String::from))
    }
}
