//! Reaching a router's gRPC API.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};
use weft_proto::v1::{Ending, GenerateRequest, Priority, Sampling, inference_client::InferenceClient};

pub const DEFAULT_URL: &str = "http://127.0.0.1:50051";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Client = InferenceClient<Channel>;

/// What `weft chat` and `weft generate` share.
#[derive(Debug, clap::Args)]
pub struct RequestOptions {
    /// The router's gRPC address.
    #[arg(long, default_value = DEFAULT_URL)]
    pub url: String,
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

pub async fn connect(url: &str) -> Result<Client> {
    let endpoint =
        Endpoint::from_shared(with_scheme(url)).map_err(|_| anyhow!("--url {url} is not a URL"))?;
    let channel = endpoint.connect_timeout(CONNECT_TIMEOUT).connect().await.map_err(|error| {
        anyhow!("cannot reach {url}: {}. Is `weft serve` running?", anyhow!(error).root_cause())
    })?;
    Ok(InferenceClient::new(channel).max_decoding_message_size(usize::MAX))
}

pub fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unknown | Code::Unimplemented => {
            anyhow!("{}; is --url a router's gRPC port?", status.message())
        }
        _ => anyhow!("{}", status.message()),
    }
}
