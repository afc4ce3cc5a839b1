//! From what a caller sends to the tokens that the model sees.

mod conversation;
mod literal;
mod template;
mod tojson;

use std::sync::Arc;

use anyhow::Result;
use weft_core::{
    TokenId,
    model::{Metadata, Tokenizer},
    request::FieldError,
};
use weft_proto::v1::{ChatOptions, Message};

use self::{conversation::Conversation, literal::SpecialTokens, template::ChatTemplate};
use crate::tools::Toolbox;

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Conversation),
}

pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    special_tokens: SpecialTokens,
    template: Option<ChatTemplate>,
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
        let template =
            metadata.chat_template.as_ref().map(|source| ChatTemplate::new(source, &metadata.named_tokens));
        Ok(Self {
            special_tokens: SpecialTokens::new(&tokenizer)?,
            template: template.transpose()?,
            tokenizer,
        })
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
        let tokens = if is_chat {
            self.special_tokens.encode(&text, &self.tokenizer)
        } else {
            self.tokenizer.encode_prompt(&text)
        };
        tokens.map_err(|error| FieldError::new("prompt", format!("cannot be split into tokens: {error}")))
    }

    fn render(&self, conversation: Conversation) -> Result<String, FieldError> {
        let Some(template) = &self.template else {
            return Err(FieldError::new(
                "messages",
                "need a chat template, and this model has none; send a prompt",
            ));
        };
        if conversation.variables.contains_key("reasoning_effort") && !template.mentions("reasoning_effort") {
            return Err(FieldError::new(
                "reasoning_effort",
                "means nothing to this model; see thinking_token_budget",
            ));
        }
        template.render(&conversation.into_variables(template, &self.special_tokens)?).map_err(|error| {
            FieldError::new("messages", format!("were refused by the chat template: {error}"))
        })
    }
}
