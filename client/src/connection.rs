//! Reaching a router's gRPC API.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow};
use tonic::{Code, Status, service::interceptor::InterceptedService, transport::Channel};
use weft_core::security::{self, Presenting, Secret, Unquoted, grpc_address};
use weft_proto::v1::{Ending, GenerateRequest, Priority, Sampling, inference_client::InferenceClient};

pub const DEFAULT_URL: &str = "http://127.0.0.1:50051";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Client = InferenceClient<InterceptedService<Channel, Presenting>>;

/// How a client is let in by a router.
#[derive(Debug, clap::Args)]
pub struct Credentials {
    /// Sent as a bearer token.
    #[arg(long, value_name = "KEY", hide_env_values = true, value_parser = Unquoted(Secret::new))]
    pub api_key: Option<Secret>,
    /// The authority that signed the server's certificate, for an https URL [default: the system's]
    #[arg(long, value_name = "PEM")]
    pub tls_ca: Option<PathBuf>,
}

/// What `weft chat` and `weft generate` share.
#[derive(Debug, clap::Args)]
pub struct RequestOptions {
    /// The router's gRPC address.
    #[arg(long, default_value = DEFAULT_URL, hide_env_values = true, value_parser = Unquoted(grpc_address))]
    pub url: String,
    #[command(flatten)]
    pub credentials: Credentials,
    /// The model's name, if several are served.
    #[arg(long)]
    pub model: Option<String>,
    /// A system message to begin the conversation with.
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// low, normal, high or critical.
    #[arg(long, default_value = "normal", value_parser = Priority::from_name)]
    pub priority: Priority,
    #[command(flatten)]
    pub sampling: Sampling,
    #[command(flatten)]
    pub ending: Ending,
}

impl RequestOptions {
    /// A request that has everything but the user's input.
    pub fn request(&self) -> GenerateRequest {
        GenerateRequest {
            model: self.model.clone().unwrap_or_default(),
            messages: self.system.iter().map(|text| message("system", text)).collect(),
            sampling: Some(self.sampling.clone()),
            ending: Some(self.ending.clone()),
            priority: self.priority.into(),
            ..GenerateRequest::default()
        }
    }
}

pub fn message(role: &str, content: &str) -> weft_proto::v1::Message {
    weft_proto::v1::Message { role: role.into(), content: content.into(), ..Default::default() }
}

/// People leave the scheme out as often as not.
pub fn with_scheme(url: &str) -> String {
    if url.contains("://") { url.into() } else { format!("http://{url}") }
}

pub async fn channel(url: &str, authority: Option<&Path>, server: &str) -> Result<Channel> {
    let endpoint = security::endpoint(&with_scheme(url), authority)?.connect_timeout(CONNECT_TIMEOUT);
    let unreachable = |error: tonic::transport::Error| {
        anyhow!("cannot reach {url}: {}. Is {server} running?", anyhow!(error).root_cause())
    };
    endpoint.connect().await.map_err(unreachable)
}

pub async fn connect(url: &str, credentials: &Credentials) -> Result<Client> {
    let channel = channel(url, credentials.tls_ca.as_deref(), "`weft serve` or a router").await?;
    Ok(InferenceClient::with_interceptor(channel, Presenting(credentials.api_key.clone()))
        .max_decoding_message_size(usize::MAX))
}

pub fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unimplemented => {
            anyhow!("that gRPC port belongs to another role: routers generate, and controllers administer")
        }
        Code::Internal if status.message().starts_with("protocol error") => {
            anyhow!("that is not a gRPC port; is it the HTTP one?")
        }
        _ => anyhow!("{}", status.message()),
    }
}
