//! Sending one streamed request, by either API, and timing its pieces.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use eventsource_stream::Eventsource;
use futures::TryStreamExt;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::{Map, Value, json};
use weft_core::security::SecretUrl;
use weft_proto::v1::{GenerateRequest, ListModelsRequest, Usage};

use crate::connection::{self, Client, Credentials, explain};

pub struct Target {
    pub model: String,
    api: Api,
}

enum Api {
    Grpc(Client),
    OpenAi { client: reqwest::Client, base: String },
}

#[derive(Default)]
pub struct Timing {
    /// When each piece arrived, from the start of the request.
    pub arrivals: Vec<Duration>,
    pub usage: Usage,
    pub text: String,
}

impl Target {
    pub async fn connect(
        server: &SecretUrl,
        model: Option<String>,
        credentials: &Credentials,
    ) -> Result<Self> {
        let url = server.base();
        let api = if url.ends_with("/v1") {
            let secret = server.credentials.as_ref().or(credentials.api_key.as_ref());
            let headers = HeaderMap::from_iter(secret.map(|secret| (AUTHORIZATION, secret.header())));
            // A connection that the server closed between waves would fail the next request.
            let mut client = reqwest::Client::builder().default_headers(headers).pool_max_idle_per_host(0);
            if let Some(path) = &credentials.tls_ca {
                client = client.add_root_certificate(reqwest::Certificate::from_pem(
                    weft_core::model::read_text(path)?.as_bytes(),
                )?);
            }
            Api::OpenAi { client: client.build()?, base: url.into() }
        } else {
            ensure!(
                server.credentials.is_none(),
                "--url takes a password only for an OpenAI-compatible server"
            );
            Api::Grpc(connection::connect(url, credentials).await?)
        };
        let model = match model {
            Some(model) => model,
            None => api.first_model().await.with_context(|| {
                format!("cannot list the models at {url} (an OpenAI-compatible URL ends in /v1)")
            })?,
        };
        Ok(Self { model, api })
    }

    pub async fn send(&self, mut request: GenerateRequest) -> Result<Timing> {
        request.model.clone_from(&self.model);
        let timing = match &self.api {
            Api::Grpc(client) => by_grpc(client.clone(), request).await?,
            Api::OpenAi { client, base } => by_http(client, base, request).await?,
        };
        ensure!(timing.usage.completion_tokens > 0, "the server reported no generated tokens");
        Ok(timing)
    }
}

impl Api {
    async fn first_model(&self) -> Result<String> {
        let first = match self {
            Self::Grpc(client) => {
                let models = client.clone().list_models(ListModelsRequest {}).await.map_err(explain)?;
                models.into_inner().models.into_iter().next().map(|model| model.name)
            }
            Self::OpenAi { client, base } => {
                let models: Value =
                    client.get(format!("{base}/models")).send().await?.error_for_status()?.json().await?;
                models["data"][0]["id"].as_str().map(String::from)
            }
        };
        first.context("it serves none")
    }
}

async fn by_grpc(mut client: Client, request: GenerateRequest) -> Result<Timing> {
    let (began, mut timing) = (Instant::now(), Timing::default());
    let mut pieces = client.generate_stream(request).await.map_err(explain)?.into_inner();
    while let Some(piece) = pieces.message().await.map_err(explain)? {
        timing.arrivals.push(began.elapsed());
        timing.usage = piece.usage.unwrap_or_default();
        timing.text.extend(piece.choices.into_iter().map(|choice| choice.text));
    }
    Ok(timing)
}

async fn by_http(client: &reqwest::Client, base: &str, request: GenerateRequest) -> Result<Timing> {
    let path = if request.prompt.is_some() { "completions" } else { "chat/completions" };
    let (body, began, mut timing) = (http_body(request), Instant::now(), Timing::default());
    let response = client.post(format!("{base}/{path}")).json(&body).send().await?;
    if !response.status().is_success() {
        bail!("{}: {:.500}", response.status(), response.text().await?);
    }
    let mut events = response.bytes_stream().eventsource();
    while let Some(event) = events.try_next().await?.filter(|event| event.data != "[DONE]") {
        let chunk: Value = serde_json::from_str(&event.data)?;
        ensure!(chunk["error"].is_null(), "{}", chunk["error"]);
        let choice = &chunk["choices"][0];
        // Some servers open a chat with a piece that has only the role, before any token is there.
        let text = choice["text"].as_str().or(choice["delta"]["content"].as_str());
        if let Some(text) = text.filter(|text| !text.is_empty() || choice["delta"]["role"].is_null()) {
            timing.arrivals.push(began.elapsed());
            timing.text += text;
        }
        if let Some(usage) = chunk.get("usage").filter(|usage| usage.is_object()) {
            let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0) as u32;
            timing.usage = Usage {
                prompt_tokens: count("/prompt_tokens"),
                cached_tokens: count("/prompt_tokens_details/cached_tokens"),
                completion_tokens: count("/completion_tokens"),
            };
        }
    }
    Ok(timing)
}

/// Only fields that are set are sent, since other servers know only some of Weft's.
fn http_body(request: GenerateRequest) -> Map<String, Value> {
    let GenerateRequest { model, prompt, messages, sampling, ending, structure, .. } = request;
    let schema = structure.and_then(|structure| serde_json::from_str::<Value>(&structure.json?).ok());
    let messages: Vec<_> =
        messages.iter().map(|turn| json!({"role": turn.role, "content": turn.content})).collect();
    let format = schema
        .map(|schema| json!({"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}));
    let own = json!({
        "model": model,
        "prompt": prompt,
        "messages": messages,
        "response_format": format,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let groups = [own, json!(sampling), json!(ending)];
    let fields = groups.iter().filter_map(Value::as_object).flatten();
    let unset = [json!(null), json!(false), json!([]), json!({})];
    fields
        .filter(|(_, value)| !unset.contains(value))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
