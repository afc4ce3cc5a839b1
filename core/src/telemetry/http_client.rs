//! Lends the OTLP exporter the HTTP client that downloads models. Its own would be a second copy of
//! `reqwest`, with a second cryptography library.

use axum::body::{Body, to_bytes};
use opentelemetry_http::{Bytes, HttpError, Request, Response};
use tokio::runtime::Handle;

use crate::net::MAX_MESSAGE_BYTES;

#[derive(Debug)]
pub struct HttpClient {
    client: reqwest::Client,
    /// The exporter calls from a thread that has no runtime.
    runtime: Handle,
}

impl HttpClient {
    pub fn new(client: reqwest::Client) -> Self {
        Self { client, runtime: Handle::current() }
    }
}

#[tonic::async_trait]
impl opentelemetry_http::HttpClient for HttpClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let exchange = async move {
            let (head, body) = Response::from(client.execute(request.try_into()?).await?).into_parts();
            let body = to_bytes(Body::new(body), MAX_MESSAGE_BYTES).await?;
            Ok(Response::from_parts(head, body))
        };
        self.runtime.spawn(exchange).await?
    }
}
