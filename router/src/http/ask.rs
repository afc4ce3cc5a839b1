//! `POST /v1/ask`

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    http::HeaderValue,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tonic::Status;
use utoipa::ToSchema;
use weft_core::request::{FieldError, answers_json, questions_from_json};
use weft_proto::v1::{AskRequest, Priority};

use super::{
    ApiError,
    body::{Body, FromBody, Strict},
};
use crate::{Router, caller::Caller};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct AskFields {
    /// The model's name. It may be left out if only one is served.
    model: String,
    /// The text that the questions are about.
    context: String,
    /// 1 to 64 fields by name. Each has a type, and optionally instructions, enum, return_probabilities,
    /// permutations, depends_on, thinking and JSON Schema's bounds.
    #[schema(value_type = Object)]
    questions: Map<String, Value>,
    /// low, normal (the default), high or critical.
    priority: Option<String>,
}

impl FromBody for AskRequest {
    fn from_body(body: &mut Body) -> Result<Self, FieldError> {
        let (AskFields { model, context, questions, priority }, settings) = (body.take()?, body.take()?);
        let priority = priority.map_or(Ok(Priority::Normal), |name| Priority::from_name(&name));
        Ok(Self {
            model,
            context,
            questions: questions_from_json(questions),
            settings: Some(settings),
            priority: priority.map_err(|problem| FieldError::new("priority", problem))?.into(),
        })
    }
}

pub async fn handle(
    State(router): State<Arc<Router>>,
    Extension(caller): Extension<Caller>,
    Strict(request): Strict<AskRequest>,
) -> Result<Response, ApiError> {
    let (response, worker) = router.ask(&caller, request).await?;
    let worker = HeaderValue::from_str(&worker).ok().map(|worker| [("x-weft-worker", worker)]);
    let body = answers_json(&response).map_err(|error| Status::internal(error.to_string()))?;
    Ok((worker, Json(body)).into_response())
}

pub fn response_schema() -> Value {
    let count = json!({"type": "integer"});
    json!({
        "type": "object",
        "required": ["answers", "seed", "usage"],
        "properties": {
            "answers": {
                "type": "object",
                "description": "Each field's value, or with return_probabilities {value, probabilities}.",
            },
            "seed": {"type": "integer", "description": "Sending it again repeats the answers."},
            "usage": {
                "type": "object",
                "description": "The sums over all prompts that the questions needed.",
                "properties": {"prompt_tokens": count, "cached_tokens": count, "completion_tokens": count},
            },
        },
    })
}
