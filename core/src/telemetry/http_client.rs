//! Lends the OTLP exporter the HTTP client that downloads models. Its own would be a second copy of
//! `reqwest`, with a second cryptography library.

use axum::body::{Body, to_bytes};
use opentelemetry_http::{Bytes, HttpError, Request, Response};
use tokio::runtime::Handle;

use crate::{
    net::MAX_MESSAGE_BYTES,
    security::{AUTHORIZATION, Secret},
};

#[derive(Debug)]
pub struct HttpClient {
    client: reqwest::Client,
    /// The user and password that the endpoint's URL had.
    login: Option<Secret>,
    /// The exporter calls from a thread that has no runtime.
    runtime: Handle,
}

impl HttpClient {
    pub fn new(client: reqwest::Client, login: Option<Secret>) -> Self {
        Self { client, login, runtime: Handle::current() }
    }
}

#[tonic::async_trait]
impl opentelemetry_http::HttpClient for HttpClient {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        if let Some(login) = &self.login {
            request.headers_mut().entry(AUTHORIZATION).or_insert_with(|| login.header());
        }
        request.headers_mut().values_mut().for_each(|value| value.set_sensitive(true));
        let client = self.client.clone();
        let exchange = async move {
            let (head, body) = Response::from(client.execute(request.try_into()?).await?).into_parts();
            let body = to_bytes(Body::new(body), MAX_MESSAGE_BYTES).await?;
            Ok(Response::from_parts(head, body))
        };
        self.runtime.spawn(exchange).await?
    }
}
