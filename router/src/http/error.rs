//! Errors in OpenAI's shape.

use axum::{
    Json,
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use tonic::{Code, Status};
use utoipa::ToSchema;
use weft_core::request::FieldError;

const STATUSES: [(Code, StatusCode); 5] = [
    (Code::InvalidArgument, StatusCode::BAD_REQUEST),
    (Code::Unauthenticated, StatusCode::UNAUTHORIZED),
    (Code::NotFound, StatusCode::NOT_FOUND),
    (Code::ResourceExhausted, StatusCode::TOO_MANY_REQUESTS),
    (Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE),
];

#[derive(Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    #[schema(inline)]
    error: Detail,
}

#[derive(Serialize, ToSchema)]
struct Detail {
    /// What was wrong.
    message: String,
    /// invalid_request_error, rate_limit_error or server_error.
    r#type: &'static str,
    /// The field at fault, if there is one.
    param: Option<String>,
    /// context_length_exceeded, invalid_api_key, model_not_found or rate_limit_exceeded, if that is the cause.
    code: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let kind = match status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        Self { status, error: Detail { message: message.into(), r#type: kind, param: None, code: None } }
    }
}

/// What gRPC would have answered, so that both APIs' failures are counted alike.
pub fn code(status: StatusCode) -> Code {
    match STATUSES.iter().find(|(_, other)| *other == status) {
        Some(&(code, _)) => code,
        None if status.is_success() => Code::Ok,
        None if status.is_client_error() => Code::InvalidArgument,
        None => Code::Internal,
    }
}

impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        let code = STATUSES.iter().find(|(code, _)| *code == status.code());
        let code = code.map_or(StatusCode::INTERNAL_SERVER_ERROR, |&(_, status)| status);
        let mut error = Self::new(code, status.message());
        let implied_code = match status.code() {
            Code::NotFound => Some("model_not_found"),
            Code::Unauthenticated => Some("invalid_api_key"),
            Code::ResourceExhausted => Some("rate_limit_exceeded"),
            _ => None,
        };
        error.error.param = FieldError::field_of(&status);
        error.error.code = FieldError::code_of(&status).or(implied_code).map(String::from);
        error
    }
}

impl From<FieldError> for ApiError {
    fn from(error: FieldError) -> Self {
        Status::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_passing =
            matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        (self.status, is_passing.then_some([(RETRY_AFTER, "1")]), Json(self)).into_response()
    }
}
