//! The fields that chat and completions share.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1::{Ending, GenerateRequest, Priority, Sampling};

use super::body::Body;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Common {
    /// The model's name. It may be left out if only one is served.
    model: String,
    /// Another name for max_tokens.
    max_completion_tokens: Option<u32>,
    /// low, normal (the default), high or critical. Higher is admitted first and preempted last.
    priority: Option<String>,
    /// Sends the reply as server-sent events.
    stream: bool,
    /// What a stream says about usage.
    #[schema(inline)]
    stream_options: Option<StreamOptions>,
    /// Adds token_ids to each choice.
    return_token_ids: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StreamOptions {
    /// Sends a last chunk with the usage and no choices.
    pub include_usage: Option<bool>,
    /// Puts the usage so far into every chunk.
    pub continuous_usage_stats: Option<bool>,
    /// Accepted; Weft pads no chunks.
    include_obfuscation: Option<bool>,
}

/// OpenAI's bookkeeping fields, which say nothing about the reply.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Bookkeeping {
    /// Accepted, and does not affect the reply.
    user: Option<String>,
    /// Accepted, and does not affect the reply.
    safety_identifier: Option<String>,
    /// Accepted, and does not affect the reply.
    metadata: BTreeMap<String, Value>,
    /// Accepted; Weft stores no replies.
    store: bool,
    /// Accepted; use priority.
    service_tier: Option<String>,
    /// Accepted; requests are routed by their tokens.
    prompt_cache_key: Option<String>,
    /// Accepted; the cache keeps what was used last.
    prompt_cache_retention: Option<String>,
    /// Accepted; every prompt is cached, with no breakpoints to set.
    #[schema(value_type = Object)]
    prompt_cache_options: Option<Value>,
}

/// How a reply is sent.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub stream: Option<StreamOptions>,
    pub token_ids: bool,
}

/// Takes the shared fields, as a request that still lacks its input.
pub fn take(body: &mut Body, default_max_tokens: u32) -> Result<(GenerateRequest, Delivery), FieldError> {
    if let Some(stop) = body.get_mut("stop").filter(|stop| stop.is_string()) {
        // A form with an empty box for it sends an empty string.
        *stop = [stop.take()].into_iter().filter(|stop| stop != "").collect();
    }
    let common: Common = body.take()?;
    let mut sampling: Sampling = body.take()?;
    // HTTP clients mean the best token by a top_p of 0.
    sampling.top_p = sampling.top_p.map(|mass| if mass == 0.0 { f64::MIN_POSITIVE } else { mass });
    let mut ending: Ending = body.take()?;
    let structure = super::structure::take(body)?;
    body.take::<Bookkeeping>()?;

    ending.max_tokens = match (ending.max_tokens, common.max_completion_tokens) {
        (Some(one), Some(other)) if one != other => {
            return Err(FieldError::new(
                "max_completion_tokens",
                "differs from max_tokens; give one of them",
            ));
        }
        (one, other) => one.or(other).or(Some(default_max_tokens.max(ending.min_tokens()))),
    };
    let priority = common.priority.map_or(Ok(Priority::Normal), |name| Priority::from_name(&name));
    let request = GenerateRequest {
        model: common.model,
        sampling: Some(sampling),
        ending: Some(ending),
        structure: Some(structure),
        priority: priority.map_err(|problem| FieldError::new("priority", problem))?.into(),
        ..GenerateRequest::default()
    };
    let stream = common.stream.then(|| common.stream_options.unwrap_or_default());
    Ok((request, Delivery { stream, token_ids: common.return_token_ids }))
}
