//! `POST /v1/chat/completions`

use std::{collections::HashMap, sync::Arc};

use axum::{Extension, extract::State, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use weft_core::request::{FieldError, alternatives};
use weft_proto::v1::{Choice, GenerateRequest, TokenLogprob};

use super::{
    ApiError,
    body::{Body, FromBody, Strict},
    message::{self, ToolCall},
    respond::{Format, respond, token_text},
    settings::{self, Delivery},
};
use crate::{Router, caller::Caller};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ChatFields {
    /// Returns the model's own logprob of each generated token.
    logprobs: bool,
    /// With logprobs, also returns this many best alternatives for each, up to 20.
    top_logprobs: Option<u32>,
    /// Must be ["text"].
    modalities: Vec<String>,
    /// Must be medium. Ask for another length in the messages.
    verbosity: Option<String>,
    /// Accepted, and does not affect the reply. Drafts come from the messages and the reply itself.
    #[schema(value_type = Object)]
    prediction: Option<Value>,
    /// Must be empty; use tools.
    functions: Vec<Value>,
    /// Must be none or auto; use tool_choice.
    function_call: Option<Value>,
}

impl ChatFields {
    /// These fields are served only with the values that ask for what Weft does anyway.
    fn refuse_other_wishes(&self) -> Result<(), FieldError> {
        if self.modalities.iter().any(|modality| modality != "text") {
            Err(FieldError::new("modalities", "must be [\"text\"], since Weft serves only text"))
        } else if self.verbosity.as_ref().is_some_and(|verbosity| verbosity != "medium") {
            Err(FieldError::new(
                "verbosity",
                "must be medium; ask for a shorter or longer reply in the messages",
            ))
        } else if !self.functions.is_empty() {
            Err(FieldError::new("functions", "is not supported; use tools"))
        } else if self.function_call.as_ref().is_some_and(|choice| choice != "none" && choice != "auto") {
            Err(FieldError::new("function_call", "is not supported; use tools and tool_choice"))
        } else {
            Ok(())
        }
    }
}

pub struct ChatCall(GenerateRequest, Delivery);

impl FromBody for ChatCall {
    fn from_body(body: &mut Body) -> Result<Self, FieldError> {
        let (messages, chat) = message::take(body)?;
        let fields: ChatFields = body.take()?;
        fields.refuse_other_wishes()?;
        let ChatFields { logprobs, top_logprobs, .. } = fields;
        let (request, delivery) = settings::take(body, u32::MAX)?;
        if messages.is_empty() {
            return Err(FieldError::new("messages", "must have at least one message"));
        }
        if alternatives("top_logprobs", top_logprobs)? > Some(0) && !logprobs {
            return Err(FieldError::new("top_logprobs", "needs logprobs to be true"));
        }
        let logprobs = logprobs.then(|| top_logprobs.unwrap_or(0));
        Ok(Self(GenerateRequest { messages, chat: Some(chat), logprobs, ..request }, delivery))
    }
}

pub(super) async fn handle(
    State(router): State<Arc<Router>>,
    Extension(caller): Extension<Caller>,
    Strict(ChatCall(request, delivery)): Strict<ChatCall>,
) -> Result<Response, ApiError> {
    let format = ChatFormat {
        is_streamed: delivery.stream.is_some(),
        with_logprobs: request.logprobs.is_some(),
        calls: HashMap::new(),
    };
    let prepared = router.prepare(&caller, request).await?;
    respond(router, caller, vec![prepared], delivery, format).await
}

struct ChatFormat {
    is_streamed: bool,
    with_logprobs: bool,
    /// How many calls each choice has made.
    calls: HashMap<u32, usize>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatContent {
    /// The whole reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    message: Option<Turn>,
    /// In a stream, the next piece of the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    delta: Option<Turn>,
    #[schema(inline)]
    logprobs: Option<Logprobs>,
}

#[derive(Default, Serialize, ToSchema)]
struct Turn {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// The answer. Null if the reply has only tool calls.
    content: Option<String>,
    /// What the model thought first.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same, under the name that other clients read.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    /// In a stream each call comes whole.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(inline, required = false)]
    tool_calls: Vec<ToolCall>,
    /// Always null.
    refusal: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Logprobs {
    #[schema(inline)]
    content: Vec<Position>,
    /// Always null.
    refusal: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Position {
    #[serde(flatten)]
    #[schema(inline)]
    chosen: Token,
    #[schema(inline)]
    top_logprobs: Vec<Token>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Format for ChatFormat {
    type Content = ChatContent;
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE_OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    /// OpenAI's client expects choices to first appear in order, and with nothing but their role.
    fn opening(&self) -> Option<ChatContent> {
        let turn = Turn { role: Some("assistant"), content: Some(String::new()), ..Turn::default() };
        Some(ChatContent { message: None, delta: Some(turn), logprobs: None })
    }

    fn has_called(&self, index: u32) -> bool {
        self.calls.get(&index).is_some_and(|&calls| calls > 0)
    }

    fn content(
        &mut self,
        index: u32,
        Choice { text, reasoning, tool_calls, logprobs, .. }: Choice,
    ) -> ChatContent {
        let earlier_calls = self.calls.get(&index).copied().unwrap_or(0);
        self.calls.insert(index, earlier_calls + tool_calls.len());
        let reasoning = Some(reasoning).filter(|reasoning| !reasoning.is_empty());
        let content = Some(text).filter(|text| !text.is_empty() || tool_calls.is_empty());
        let calls = tool_calls.into_iter().zip(earlier_calls..);
        let turn = Some(Turn {
            role: (!self.is_streamed).then_some("assistant"),
            content,
            reasoning_content: reasoning.clone(),
            reasoning,
            tool_calls: calls
                .map(|(call, place)| ToolCall::new(call, self.is_streamed.then_some(place)))
                .collect(),
            refusal: None,
        });
        let (message, delta) = if self.is_streamed { (None, turn) } else { (turn, None) };
        let token = |token: &TokenLogprob| Token {
            token: token_text(&token.token),
            logprob: token.logprob,
            bytes: token.token.clone(),
        };
        let positions = logprobs
            .iter()
            .map(|at| Position { chosen: token(at), top_logprobs: at.top.iter().map(token).collect() });
        let logprobs = self.with_logprobs.then(|| Logprobs { content: positions.collect(), refusal: None });
        ChatContent { message, delta, logprobs }
    }
}
