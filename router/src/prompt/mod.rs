//! From what a caller sends to the tokens that the model sees.

mod chat;
mod conversation;
mod definitions;
mod effort;
mod literal;
mod outline;
mod probe;
mod python;
mod rewrite;
mod template;

use std::sync::Arc;

use anyhow::Result;
use weft_core::{
    TokenId,
    model::{Metadata, Tokenizer},
    request::FieldError,
};
use weft_proto::v1::{ChatOptions, Message};

use self::{chat::ChatRenderer, conversation::Conversation, literal::Markup, rewrite::PLAIN_TOOL_TAGS};
use crate::tools::Toolbox;

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Conversation),
}

pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    markup: Markup,
    default_template: Option<ChatRenderer>,
    /// It takes the place of the default one when a request has tools.
    tool_use_template: Option<ChatRenderer>,
}

impl Input {
    /// The one input that is given, and the tools that a reply to it may call.
    pub fn one_of(
        prompt: Option<String>,
        tokens: Vec<TokenId>,
        messages: Vec<Message>,
        chat: ChatOptions,
    ) -> Result<(Self, Option<Toolbox>), FieldError> {
        if messages.is_empty() && chat != ChatOptions::default() {
            return Err(FieldError::new("chat", "needs messages"));
        }
        let toolbox = Toolbox::parse(&chat)?;
        let input = match (prompt, tokens.is_empty(), messages.is_empty()) {
            (Some(text), true, true) => Self::Text(text),
            (None, false, true) => Self::Tokens(tokens),
            (None, true, false) => Self::Chat(Conversation::new(
                messages,
                toolbox.as_ref(),
                chat.chat_template_kwargs.as_deref(),
            )?),
            _ => {
                return Err(FieldError::new(
                    "prompt",
                    "or token_ids or messages must be given, and only one of them",
                ));
            }
        };
        Ok((input, toolbox))
    }
}

impl Prompter {
    pub fn new(tokenizer: Arc<Tokenizer>, metadata: &Metadata) -> Result<Self> {
        let prepare = |source: &Option<String>| {
            source.as_ref().map(|source| ChatRenderer::new(source, &metadata.named_tokens)).transpose()
        };
        let default_template = prepare(&metadata.chat_template)?;
        let tool_use_template = prepare(&metadata.tool_use_template)?;
        let is_used = |text: &str| {
            default_template.iter().chain(&tool_use_template).any(|template| template.uses(text))
                || metadata.named_tokens.values().any(|token| token == text)
                || PLAIN_TOOL_TAGS.contains(&text)
        };
        let edits_text =
            default_template.iter().chain(&tool_use_template).any(|template| template.uses("replace"));
        let markup = Markup::new(tokenizer.clone(), is_used, edits_text)?;
        Ok(Self { tokenizer, markup, default_template, tool_use_template })
    }

    /// Text that can't have as few as `context_length` tokens is refused without being encoded.
    pub fn encode(&self, input: Input, context_length: usize) -> Result<Vec<TokenId>, FieldError> {
        let (text, is_chat) = match input {
            Input::Tokens(tokens) => return Ok(tokens),
            Input::Text(text) => (text, false),
            Input::Chat(conversation) => (self.render(conversation)?, true),
        };
        let fewest = self.tokenizer.fewest_tokens(text.len());
        if fewest > context_length {
            return Err(FieldError::prompt_too_long(format_args!("at least {fewest}"), context_length));
        }
        let tokens = if is_chat { self.markup.encode(&text) } else { self.tokenizer.encode_prompt(&text) };
        tokens.map_err(|error| FieldError::new("prompt", format!("cannot be split into tokens: {error}")))
    }

    /// What the template for requests with tools makes of these variables. None if it refuses them.
    pub fn render_with_tools(&self, variables: &serde_json::Value) -> Option<String> {
        self.renderer(true)?.template.render(variables).ok()
    }

    fn renderer(&self, has_tools: bool) -> Option<&ChatRenderer> {
        self.tool_use_template.as_ref().filter(|_| has_tools).or(self.default_template.as_ref())
    }

    fn render(&self, conversation: Conversation) -> Result<String, FieldError> {
        let Some(renderer) = self.renderer(!conversation.tools.is_empty()) else {
            return Err(FieldError::new(
                "messages",
                "need a chat template, and this model has none; send a prompt",
            ));
        };
        renderer.render(conversation, &self.markup)
    }
}
