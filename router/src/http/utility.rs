//! The endpoints that need no worker: models, tokens and health.

use std::sync::{Arc, LazyLock};

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1::{DetokenizeRequest, TokenizeRequest};

use super::{
    ApiError,
    body::{Body, FromBody, Strict},
    message,
    respond::unix_time,
};
use crate::Router;

static FIRST_LISTED: LazyLock<u64> = LazyLock::new(unix_time);

#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    #[schema(inline)]
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
pub struct Model {
    /// The name that requests use.
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The most tokens that a prompt and its reply may have together.
    max_model_len: u32,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct TokenizeFields {
    /// The model's name. It may be left out if only one is served.
    model: String,
    /// Text, as for completions, instead of messages.
    prompt: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    /// The most tokens that a prompt and its reply may have together.
    max_model_len: u32,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct DetokenizeFields {
    /// The model's name. It may be left out if only one is served.
    model: String,
    /// The tokens to join.
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    /// The text, with special tokens spelled out.
    prompt: String,
}

impl Model {
    fn new(id: String, max_model_len: u32) -> Self {
        Self { id, object: "model", created: *FIRST_LISTED, owned_by: "weft", max_model_len }
    }
}

impl FromBody for TokenizeRequest {
    fn from_body(body: &mut Body) -> Result<Self, FieldError> {
        let (TokenizeFields { model, prompt }, (messages, chat)) = (body.take()?, message::take(body)?);
        Ok(Self { model, prompt, messages, chat: Some(chat) })
    }
}

impl FromBody for DetokenizeRequest {
    fn from_body(body: &mut Body) -> Result<Self, FieldError> {
        let DetokenizeFields { model, tokens } = body.take()?;
        Ok(Self { model, token_ids: tokens })
    }
}

pub async fn models(State(router): State<Arc<Router>>) -> Json<ModelList> {
    let models = router
        .catalog
        .list(&router.presets)
        .into_iter()
        .map(|model| Model::new(model.name, model.context_length));
    Json(ModelList { object: "list", data: models.collect() })
}

pub async fn model(
    State(router): State<Arc<Router>>,
    Path(name): Path<String>,
) -> Result<Json<Model>, ApiError> {
    let context_length = router.catalog.find(&name)?.context_length;
    Ok(Json(Model::new(name, context_length as u32)))
}

pub async fn tokenize(
    State(router): State<Arc<Router>>,
    Strict(request): Strict<TokenizeRequest>,
) -> Result<Json<Tokenized>, ApiError> {
    let response = router.tokenize(request).await?;
    Ok(Json(Tokenized {
        count: response.token_ids.len(),
        tokens: response.token_ids,
        max_model_len: response.context_length,
    }))
}

pub async fn detokenize(
    State(router): State<Arc<Router>>,
    Strict(request): Strict<DetokenizeRequest>,
) -> Result<Json<Detokenized>, ApiError> {
    Ok(Json(Detokenized { prompt: router.detokenize(request).await? }))
}

pub async fn health(State(router): State<Arc<Router>>) -> Result<&'static str, ApiError> {
    if router.readiness().is_ready() {
        Ok("ok\n")
    } else {
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no model can be served yet"))
    }
}
