//! The OpenAI-compatible front end. It only translates: each call becomes the gRPC API's request type.

mod ask;
mod body;
mod chat;
mod completions;
mod cors;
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
use weft_core::{net::MAX_MESSAGE_BYTES, telemetry::scrape};

pub use self::cors::parse_origin;
use self::{error::ApiError, tls::TlsListener};
use crate::{
    Router,
    caller::{Caller, new_request_id},
    telemetry::{Call, Operation},
};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const ASK: &str = "/v1/ask";

pub async fn serve(
    router: Arc<Router>,
    listener: TcpListener,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let acceptor = router.tls.acceptor()?;
    let routes = axum::Router::new()
        .route(CHAT, post(chat::handle))
        .route(COMPLETIONS, post(completions::handle))
        .route(ASK, post(ask::handle))
        .route("/v1/models", get(utility::models))
        .route("/v1/models/{*name}", get(utility::model))
        .route("/tokenize", post(utility::tokenize))
        .route("/detokenize", post(utility::detokenize))
        .route("/health", get(utility::health))
        .route("/metrics", get(scrape::handle))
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
        .with_state(router.clone());
    // A browser's preflight request has no API key, so it is answered before the key is checked.
    let routes =
        if router.cors_origins.is_empty() { routes } else { routes.layer(cors::layer(&router.cors_origins)) };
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

/// What the paths that reach a model do there.
fn operation(path: &str) -> Option<Operation> {
    match path {
        CHAT => Some(Operation::Chat),
        COMPLETIONS => Some(Operation::TextCompletion),
        ASK => Some(Operation::Ask),
        _ => None,
    }
}

/// Names each request, and checks its API key before its body is read. Probes carry no key.
async fn admit(State(router): State<Arc<Router>>, mut request: Request, next: Next) -> Response {
    let id = new_request_id();
    let header = HeaderValue::from_str(&id).expect("an id is hexadecimal");
    let key = request.headers().get(AUTHORIZATION).map_or(&b""[..], HeaderValue::as_bytes);
    let mut response = match (router.api_keys.admit(key), operation(request.uri().path())) {
        (Ok(tenant), Some(operation)) => {
            let call = Call::begin(id, operation, request.headers());
            request.extensions_mut().insert(Caller { call: call.clone(), tenant });
            let response = next.run(request).await;
            call.note_answer(error::code(response.status()));
            response
        }
        (Err(refusal), _) if request.uri().path() != "/health" => ApiError::from(refusal).into_response(),
        _ => next.run(request).await,
    };
    response.headers_mut().insert("x-request-id", header);
    response
}
