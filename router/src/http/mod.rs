//! The OpenAI-compatible front end. It only translates: each call becomes the gRPC API's request type.

mod ask;
mod body;
mod chat;
mod completions;
mod error;
mod message;
mod openapi;
mod respond;
mod settings;
mod structure;
mod tls;
mod utility;

use std::sync::Arc;

use axum::{
    extract::{DefaultBodyLimit, Request, State},
    http::{HeaderValue, Method, StatusCode, Uri, header::AUTHORIZATION},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
    serve::ListenerExt,
};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use weft_core::net::MAX_MESSAGE_BYTES;

use self::{error::ApiError, tls::TlsListener};
use crate::{Router, caller::new_request_id};

pub async fn serve(
    router: Arc<Router>,
    listener: TcpListener,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let acceptor = router.tls.acceptor()?;
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(chat::handle))
        .route("/v1/completions", post(completions::handle))
        .route("/v1/ask", post(ask::handle))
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
        .layer(middleware::from_fn_with_state(router.clone(), admit))
        .with_state(router);
    // Nagle's algorithm would hold streamed tokens back. A socket that refuses the option still works.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    match acceptor {
        Some(tls) => {
            axum::serve(TlsListener::new(listener, tls), routes)
                .with_graceful_shutdown(stop.cancelled_owned())
                .await?
        }
        None => axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await?,
    }
    Ok(())
}

/// Names each request, and checks its API key before its body is read. Probes carry no key.
async fn admit(State(router): State<Arc<Router>>, mut request: Request, next: Next) -> Response {
    let id = new_request_id();
    let header = HeaderValue::from_str(&id).expect("an id is hexadecimal");
    let key = request.headers().get(AUTHORIZATION).map_or(&b""[..], HeaderValue::as_bytes);
    let mut response = match router.api_keys.admit(key, id) {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(_) if request.uri().path() == "/health" => next.run(request).await,
        Err(refusal) => ApiError::from(refusal).into_response(),
    };
    response.headers_mut().insert("x-request-id", header);
    response
}
