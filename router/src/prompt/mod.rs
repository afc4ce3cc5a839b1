//! From what a caller sends to the tokens that the model sees.

mod literal;
mod template;
mod tojson;

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use weft_core::{
    TokenId,
    model::{Metadata, Tokenizer},
    request::FieldError,
};
use weft_proto::v1::Message;

use self::{literal::SpecialTokens, template::ChatTemplate};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Vec<Message>),
}

pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    special_tokens: SpecialTokens,
    template: Option<ChatTemplate>,
}

impl Input {
    pub fn one_of(
        prompt: Option<String>,
        tokens: Vec<TokenId>,
        messages: Vec<Message>,
    ) -> Result<Self, FieldError> {
        match (prompt, tokens.is_empty(), messages.is_empty()) {
            (Some(text), true, true) => Ok(Self::Text(text)),
            (None, false, true) => Ok(Self::Tokens(tokens)),
            (None, true, false) => Ok(Self::Chat(messages)),
            (None, true, true) => Err(FieldError::new("prompt", "or token_ids or messages must be given")),
            _ => {
                Err(FieldError::new("prompt", "or token_ids or messages must be given, but only one of them"))
            }
        }
    }

    /// Roughly how many bytes there are to work through.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => tokens.len(),
            Self::Chat(messages) => messages.iter().map(|message| message.content.len() + 64).sum(),
        }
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
            Input::Chat(messages) => (self.render(&messages)?, true),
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

    fn render(&self, messages: &[Message]) -> Result<String, FieldError> {
        let Some(template) = &self.template else {
            return Err(FieldError::new(
                "messages",
                "need a chat template, and this model has none; send a prompt",
            ));
        };
        let messages =
            messages.iter().enumerate().map(|(index, message)| self.describe(index, message, template));
        template.render(&json!({"messages": messages.collect::<Result<Vec<_>, _>>()?})).map_err(|error| {
            FieldError::new("messages", format!("were refused by the chat template: {error}"))
        })
    }

    fn describe(
        &self,
        index: usize,
        message: &Message,
        template: &ChatTemplate,
    ) -> Result<Value, FieldError> {
        let role = match message.role.as_str() {
            // OpenAI's newer name for the system role, which most templates have not heard of.
            "developer" if !template.mentions("developer") => "system",
            role if ROLES.contains(&role) => role,
            _ => {
                let problem = format!("must be one of {}", ROLES.join(", "));
                return Err(FieldError::new(format!("messages[{index}].role"), problem));
            }
        };
        let mut description = json!({"role": role, "content": self.special_tokens.escape(&message.content)});
        if let Some(name) = &message.name {
            description["name"] = self.special_tokens.escape(name).into();
        }
        Ok(description)
    }
}
