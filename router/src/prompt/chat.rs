//! From a conversation to its prompt, with one template.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Map, Value, json};
use weft_core::request::FieldError;

use super::{
    conversation::{Conversation, Escaped},
    definitions::COMPLETIONS,
    effort,
    literal::Markup,
    outline::{self, Origin, Outline},
    probe::{Capabilities, sample_tool},
    rewrite::{tool_guide, without_native_tools},
    template::ChatTemplate,
};

pub struct ChatRenderer {
    pub template: ChatTemplate,
    capabilities: Capabilities,
}

impl ChatRenderer {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let template = ChatTemplate::new(source, named_tokens)?;
        Ok(Self { capabilities: Capabilities::probe(&template), template })
    }

    /// Whether the template writes or looks for this text.
    pub fn uses(&self, text: &str) -> bool {
        self.template.mentions(text) || self.capabilities.samples.contains(text)
    }

    pub fn render(&self, conversation: Conversation, markup: &Markup) -> Result<String, FieldError> {
        let Escaped { mut messages, mut tools, mut variables } =
            conversation.into_escaped(&self.capabilities, markup)?;
        effort::apply(&mut variables, &self.template, &self.capabilities)?;

        let mut outline = Outline::of(&messages);
        if !self.capabilities.knows_tools {
            let guide = (!tools.is_empty()).then(|| tool_guide(&std::mem::take(&mut tools)));
            messages = without_native_tools(messages, guide.as_deref());
            // A template that prints only the last message is made for bare prompts, which get no guide put in them.
            outline = outline.without_native_tools(guide.is_some() && self.capabilities.keeps_history);
        }
        let sample_tools = if tools.is_empty() { Vec::new() } else { vec![sample_tool()] };
        let render_outline =
            |messages| self.template.render(&self.inputs(messages, sample_tools.clone(), &variables));
        let plan = outline.plan(render_outline).map_err(|origin| {
            let field = match origin {
                Origin::Message(index) => format!("messages[{index}]"),
                Origin::Tools => "tools".into(),
            };
            FieldError::new(field, "would be left out of the prompt by this model's chat template")
        })?;

        let inputs = self.inputs(outline::apply(&plan, messages), tools, &variables);
        self.render_completing_tools(inputs).map_err(|error| {
            FieldError::new("messages", format!("were refused by the chat template: {error}"))
        })
    }

    fn inputs(&self, mut messages: Vec<Value>, tools: Vec<Value>, variables: &Map<String, Value>) -> Value {
        if self.capabilities.needs_parts {
            for message in messages.iter_mut().filter(|message| message["content"].is_string()) {
                message["content"] = json!([{"type": "text", "text": message["content"].take()}]);
            }
        }
        let mut inputs = variables.clone();
        inputs.insert("messages".into(), messages.into());
        if !tools.is_empty() {
            inputs.insert("tools".into(), tools.into());
        }
        inputs.into()
    }

    /// The tools stay as the caller wrote them, unless the template fails on those.
    fn render_completing_tools(&self, mut inputs: Value) -> Result<String, String> {
        let mut rendered = self.template.render(&inputs);
        for complete in COMPLETIONS {
            let Some(Value::Array(tools)) = inputs.get_mut("tools").filter(|_| rendered.is_err()) else {
                break;
            };
            tools.iter_mut().for_each(complete);
            rendered = self.template.render(&inputs);
        }
        rendered
    }
}
