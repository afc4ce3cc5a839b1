//! The OpenAI-compatible front end. It only translates: each call becomes the gRPC API's request type.

mod body;
mod chat;
mod completions;
mod error;
mod message;
mod openapi;
mod respond;
mod settings;
mod structure;
mod utility;

use std::sync::Arc;

use axum::{
    Extension,
    extract::{DefaultBodyLimit, Request},
    http::{HeaderValue, Method, StatusCode, Uri},
    middleware::{self, Next},
    response::Response,
    routing::{get, post},
    serve::ListenerExt,
};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use weft_core::net::MAX_MESSAGE_BYTES;

use self::error::ApiError;
use crate::{Router, reply::new_request_id};

#[derive(Clone)]
struct RequestId(String);

pub async fn serve(
    router: Arc<Router>,
    listener: TcpListener,
    stop: CancellationToken,
) -> std::io::Result<()> {
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(chat::handle))
        .route("/v1/completions", post(completions::handle))
        .route("/v1/models", get(utility::models))
        .route("/v1/models/{*name}", get(utility::model))
        .route("/tokenize", post(utility::tokenize))
        .route("/detokenize", post(utility::detokenize))
        .route("/health", get(utility::health))
        .route("/openapi.json", get(openapi::handle))
        .fallback(async |uri: Uri| {
            ApiError::new(
                StatusCode::NOT_FOUND,
                format!("there is no {:.200}; see /openapi.json", uri.path()),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{:.200} does not take {method}", uri.path()),
            )
        })
        .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
        .layer(middleware::from_fn(identify))
        .with_state(router);
    // Nagle's algorithm would hold streamed tokens back. A socket that refuses the option still works.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await
}

async fn identify(mut request: Request, next: Next) -> Response {
    let id = new_request_id();
    let header = HeaderValue::from_str(&id).expect("an id is hexadecimal");
    request.extensions_mut().insert(RequestId(id));
    let mut response = next.run(request).await;
    response.headers_mut().insert("x-request-id", header);
    response
}

type Identified = Extension<RequestId>;
