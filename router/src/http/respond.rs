//! Sending replies in OpenAI's shape, whole or as server-sent events.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use axum::{
    Json,
    http::HeaderValue,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{Stream, StreamExt, TryStreamExt, future::try_join_all, stream};
use serde::Serialize;
use utoipa::ToSchema;
use weft_core::{TokenId, request::FieldError};
use weft_proto::v1::{self, FinishReason, TokenLogprob};

use super::{
    ApiError,
    settings::{Delivery, StreamOptions},
};
use crate::{
    Router,
    caller::Caller,
    reply::{Reply, failure},
    request::Prepared,
};

/// A silent stream gets a comment this often, since proxies take a minute of silence for a dead connection.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// What differs between chat and completions.
pub trait Format: Send + 'static {
    /// The fields of a choice that hold its text and logprobs.
    type Content: Serialize;
    const ID_PREFIX: &str;
    const WHOLE_OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// Comes before the first content for that prompt.
    fn prompt_scored(&mut self, _prompt: usize, _logprobs: Vec<TokenLogprob>) {}
    fn content(&mut self, index: u32, choice: v1::Choice) -> Self::Content;

    /// What a stream sends for each choice, in the order of their indices, before any token.
    fn opening(&self) -> Option<Self::Content> {
        None
    }

    /// Whether the choice's content so far has had a tool call.
    fn has_called(&self, _index: u32) -> bool {
        false
    }
}

#[derive(Serialize, ToSchema)]
pub struct Completion<'a, Content> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    /// The seed that was used. Sending it again repeats the reply.
    seed: i64,
    #[schema(inline)]
    choices: Vec<Choice<Content>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(inline)]
    usage: Option<Usage>,
}

#[derive(Serialize, ToSchema)]
struct Choice<Content> {
    index: u32,
    #[serde(flatten)]
    #[schema(inline)]
    content: Content,
    /// stop, length, tool_calls or content_filter; null until the choice ends.
    finish_reason: Option<&'static str>,
    /// The caller's stop string or stop token that ended the choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<serde_json::Value>,
    /// With return_token_ids, the generated tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    token_ids: Option<Vec<TokenId>>,
    /// With beam search, the beam's score.
    #[serde(skip_serializing_if = "Option::is_none")]
    score: Option<f64>,
}

#[derive(Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    #[schema(inline)]
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Default, Serialize, ToSchema)]
struct PromptTokensDetails {
    /// How many prompt tokens came from the prefix cache.
    cached_tokens: u32,
}

/// Joins the replies to a call's prompts into one completion.
struct Writer<F> {
    format: F,
    id: String,
    created: u64,
    model: String,
    seed: i64,
    choices_per_prompt: u32,
    with_token_ids: bool,
    /// Each prompt's usage so far.
    usages: BTreeMap<usize, v1::Usage>,
}

pub async fn respond<F: Format>(
    router: Arc<Router>,
    caller: Caller,
    prompts: Vec<Prepared>,
    delivery: Delivery,
    format: F,
) -> Result<Response, ApiError> {
    let first = &prompts[0];
    if first.is_beam_search && delivery.stream.is_some() {
        return Err(FieldError::new("use_beam_search", "cannot be used with stream").into());
    }
    let writer = Writer {
        format,
        id: format!("{}-{}", F::ID_PREFIX, caller.call.id),
        created: unix_time(),
        model: first.model.name.clone(),
        seed: first.seed(),
        choices_per_prompt: first.choices,
        with_token_ids: delivery.token_ids,
        usages: BTreeMap::new(),
    };
    let call = caller.call.clone();
    let mut starting = Box::pin(async move {
        try_join_all(prompts.into_iter().map(|prompt| router.start(&caller, prompt))).await
    });
    let Some(options) = delivery.stream else {
        let replies = starting.await?;
        return Ok((worker_header(&replies), writer.whole(replies).await?).into_response());
    };
    // Headers wait for the first token, so that a refusal is a status. A long wait must show signs of life instead.
    if let Ok(replies) = tokio::time::timeout(HEARTBEAT, &mut starting).await {
        let replies = replies?;
        return Ok((worker_header(&replies), event_stream(writer.events(replies, options))).into_response());
    }
    Ok(event_stream(async_stream::stream! {
        yield Event::default().comment("waiting");
        match call.answer(starting).await {
            Ok(replies) => for await event in writer.events(replies, options) {
                yield event;
            },
            Err(status) => yield event(ApiError::from(status)),
        }
    }))
}

fn worker_header(replies: &[Reply]) -> Option<[(&'static str, HeaderValue); 1]> {
    HeaderValue::from_str(&replies[0].worker).ok().map(|worker| [("x-weft-worker", worker)])
}

fn event_stream(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new().interval(HEARTBEAT));
    // nginx would otherwise collect the events in its buffer.
    ([("x-accel-buffering", "no")], events).into_response()
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// A token's text. One that is part of a character is spelled in escapes, as OpenAI does.
pub fn token_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
}

impl<F: Format> Writer<F> {
    async fn whole(mut self, replies: Vec<Reply>) -> Result<Response, ApiError> {
        let mut choices = Vec::new();
        for (prompt, whole) in
            try_join_all(replies.into_iter().map(Reply::whole)).await?.into_iter().enumerate()
        {
            choices.extend(self.choices(prompt, whole)?);
        }
        Ok(Json(self.completion(F::WHOLE_OBJECT, choices, true)).into_response())
    }

    fn events(mut self, replies: Vec<Reply>, options: StreamOptions) -> impl Stream<Item = Event> {
        let numbered =
            replies.into_iter().enumerate().map(|(prompt, reply)| reply.pieces.map_ok(move |p| (prompt, p)));
        let mut pieces = stream::select_all(numbered);
        async_stream::stream! {
            let with_usage = options.continuous_usage_stats == Some(true);
            for index in 0..self.choices_per_prompt {
                let Some(content) = self.format.opening() else { break };
                let (stop_reason, token_ids) = (None, self.with_token_ids.then(Vec::new));
                let choice = Choice { index, content, finish_reason: None, stop_reason, token_ids, score: None };
                yield event(self.completion(F::CHUNK_OBJECT, vec![choice], with_usage));
            }
            while let Some(piece) = pieces.next().await {
                let choices = piece.map_err(ApiError::from).and_then(|(prompt, piece)| self.choices(prompt, piece));
                let chunk = choices.map(|choices| event(self.completion(F::CHUNK_OBJECT, choices, with_usage)));
                match chunk {
                    Ok(chunk) => yield chunk,
                    Err(error) => {
                        yield event(error);
                        return;
                    }
                }
            }
            if options.include_usage == Some(true) {
                yield event(self.completion(F::CHUNK_OBJECT, Vec::new(), true));
            }
            yield Event::default().data("[DONE]");
        }
    }

    fn choices(
        &mut self,
        prompt: usize,
        piece: v1::GenerateResponse,
    ) -> Result<Vec<Choice<F::Content>>, ApiError> {
        if self.usages.insert(prompt, piece.usage.unwrap_or_default()).is_none() {
            self.format.prompt_scored(prompt, piece.prompt_logprobs);
        }
        let convert = |mut choice: v1::Choice| {
            failure(&choice).map_or(Ok(()), Err)?;
            let (index, reason, score) = (
                prompt as u32 * self.choices_per_prompt + choice.index,
                choice.finish_reason(),
                choice.score,
            );
            let stop_reason =
                choice.stop_string.take().map(Into::into).or(choice.stop_token_id.map(Into::into));
            let token_ids = self.with_token_ids.then(|| std::mem::take(&mut choice.token_ids));
            let content = self.format.content(index, choice);
            let finish_reason = match reason {
                FinishReason::Eos if self.format.has_called(index) => Some("tool_calls"),
                FinishReason::Stop | FinishReason::Eos => Some("stop"),
                FinishReason::Length => Some("length"),
                FinishReason::ContentFilter => Some("content_filter"),
                _ => None,
            };
            Ok(Choice { index, content, finish_reason, stop_reason, token_ids, score })
        };
        piece.choices.into_iter().map(convert).collect()
    }

    fn completion(
        &self,
        object: &'static str,
        choices: Vec<Choice<F::Content>>,
        with_usage: bool,
    ) -> Completion<'_, F::Content> {
        let usage = with_usage.then(|| self.usage());
        Completion {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            seed: self.seed,
            choices,
            usage,
        }
    }

    fn usage(&self) -> Usage {
        let mut sum = Usage::default();
        for usage in self.usages.values() {
            sum.prompt_tokens += usage.prompt_tokens;
            sum.completion_tokens += usage.completion_tokens;
            sum.prompt_tokens_details.cached_tokens += usage.cached_tokens;
        }
        Usage { total_tokens: sum.prompt_tokens + sum.completion_tokens, ..sum }
    }
}

fn event(data: impl Serialize) -> Event {
    Event::default().data(serde_json::to_string(&data).expect("replies have only string keys"))
}
