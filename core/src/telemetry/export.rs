//! The OTLP exporters that the `OTEL_*` variables ask for.
//!
//! The library reads the headers, timeouts and compression. Here are the variables that it leaves
//! to its user, or would pass over when they are wrong.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use opentelemetry_otlp::{
    MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig,
    WithHttpConfig, WithTonicConfig,
};
use reqwest::header::HeaderName;
use tonic::{metadata::MetadataMap, transport::ClientTlsConfig};

use super::http_client::HttpClient;
use crate::{
    security::{self, AUTHORIZATION, PrivateKey, Secret, SecretUrl},
    variable,
};

pub fn spans() -> Result<Option<SpanExporter>> {
    let builder = SpanExporter::builder();
    let exporter = match Signal("TRACES").transport()? {
        None => return Ok(None),
        Some(Transport::Grpc(grpc)) => grpc.configure(builder.with_tonic()).build(),
        Some(Transport::Http(http)) => http.configure(builder.with_http()).build(),
    };
    Ok(Some(exporter.context("cannot export traces")?))
}

pub fn metrics() -> Result<Option<MetricExporter>> {
    let builder = MetricExporter::builder();
    let exporter = match Signal("METRICS").transport()? {
        None => return Ok(None),
        Some(Transport::Grpc(grpc)) => grpc.configure(builder.with_tonic()).build(),
        Some(Transport::Http(http)) => http.configure(builder.with_http()).build(),
    };
    Ok(Some(exporter.context("cannot export metrics")?))
}

/// The library logs its endpoint, so it is given the address without the password, which goes into a header.
enum Transport {
    Grpc(Box<Grpc>),
    Http(Http),
}

struct Grpc {
    endpoint: Option<SecretUrl>,
    tls: ClientTlsConfig,
}

struct Http {
    /// The signal's own URL, with its path.
    url: Option<String>,
    client: HttpClient,
}

impl Grpc {
    fn configure<Builder: WithExportConfig + WithTonicConfig>(self, builder: Builder) -> Builder {
        let builder = builder.with_tls_config(self.tls);
        let Some(endpoint) = self.endpoint else { return builder };
        let mut metadata = MetadataMap::new();
        if let Some(login) = &endpoint.credentials {
            metadata.insert(AUTHORIZATION, login.metadata());
        }
        builder.with_endpoint(endpoint.base()).with_metadata(metadata)
    }
}

impl Http {
    fn configure<Builder: WithExportConfig + WithHttpConfig>(self, builder: Builder) -> Builder {
        let builder = builder.with_protocol(Protocol::HttpBinary).with_http_client(self.client);
        match self.url {
            Some(url) => builder.with_endpoint(url),
            None => builder,
        }
    }
}

/// TRACES or METRICS, as the variables spell it.
struct Signal(&'static str);

struct Setting {
    variable: String,
    value: String,
}

impl Signal {
    /// The signal's own variable, or else the one for all signals.
    fn setting(&self, suffix: &str) -> Option<Setting> {
        let names =
            [format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.0), format!("OTEL_EXPORTER_OTLP_{suffix}")];
        names.into_iter().find_map(|name| Some(Setting { value: variable(&name)?, variable: name }))
    }

    fn is_exported(&self) -> Result<bool> {
        if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(false);
        }
        let name = format!("OTEL_{}_EXPORTER", self.0);
        match variable(&name).map(|value| value.to_lowercase()).as_deref() {
            None => Ok(self.setting("ENDPOINT").is_some()),
            Some("otlp") => Ok(true),
            Some("none") => Ok(false),
            Some(other) => bail!("{name} is {other:?}; it must be otlp or none"),
        }
    }

    fn transport(&self) -> Result<Option<Transport>> {
        if !self.is_exported()? {
            return Ok(None);
        }
        let endpoint = self.setting("ENDPOINT").map(|Setting { variable, value }| {
            SecretUrl::parse(&value)
                .ok()
                .with_context(|| format!("{variable} must be a URL like http://collector:4318"))
        });
        let endpoint = endpoint.transpose()?;
        if let Some(Setting { variable, value }) = self.setting("HEADERS") {
            // The library would drop a malformed entry, and log its first half as a header's name.
            let is_header = |entry: &str| {
                entry.split_once('=').is_some_and(|(name, _)| name.trim().parse::<HeaderName>().is_ok())
            };
            let mut entries = value.split(',').filter(|entry| !entry.trim().is_empty());
            ensure!(entries.all(is_header), "{variable} must be like name=value,name=value");
        }
        if let Some(Setting { variable, value }) = self.setting("COMPRESSION") {
            let is_known = matches!(value.to_lowercase().as_str(), "gzip" | "none");
            ensure!(is_known, "{variable} is {value:?}; it must be gzip or none");
        }
        let transport = match self.setting("PROTOCOL") {
            Some(protocol) if protocol.value.eq_ignore_ascii_case("grpc") => {
                // Reading the system's authorities fails on a machine that has none.
                let is_encrypted = endpoint.as_ref().is_some_and(|url| url.address.scheme() == "https");
                let tls = if is_encrypted { self.grpc_tls()? } else { ClientTlsConfig::new() };
                Transport::Grpc(Box::new(Grpc { endpoint, tls }))
            }
            Some(Setting { variable, value }) if !value.eq_ignore_ascii_case("http/protobuf") => {
                bail!("{variable} is {value:?}; it must be http/protobuf or grpc")
            }
            _ => Transport::Http(Http {
                url: endpoint.as_ref().map(|endpoint| self.http_url(endpoint)),
                client: self.http_client(endpoint.and_then(|endpoint| endpoint.credentials))?,
            }),
        };
        Ok(Some(transport))
    }

    /// A signal's own endpoint is used as it is. The one for all signals gets the signal's path.
    fn http_url(&self, endpoint: &SecretUrl) -> String {
        match variable(&format!("OTEL_EXPORTER_OTLP_{}_ENDPOINT", self.0)) {
            Some(_) => endpoint.address.to_string(),
            None => format!("{}/v1/{}", endpoint.base(), self.0.to_lowercase()),
        }
    }

    fn grpc_tls(&self) -> Result<ClientTlsConfig> {
        let authority = self.setting("CERTIFICATE").map(|setting| PathBuf::from(setting.value));
        let tls = security::trusting(authority.as_deref()).context("the collector's authority")?;
        Ok(match self.identity()? {
            Some((certificate, key)) => tls.identity(key.grpc_identity(&certificate)),
            None => tls,
        })
    }

    fn http_client(&self, login: Option<Secret>) -> Result<HttpClient> {
        let mut client = reqwest::Client::builder().timeout(self.timeout()?);
        if let Some(authority) = self.setting("CERTIFICATE") {
            let certificates =
                reqwest::Certificate::from_pem_bundle(authority.read_certificates()?.as_bytes())?;
            client = (certificates.into_iter())
                .fold(client.tls_built_in_root_certs(false), reqwest::ClientBuilder::add_root_certificate);
        }
        if let Some((certificate, key)) = self.identity()? {
            client = client.identity(key.http_identity(&certificate)?);
        }
        Ok(HttpClient::new(client.build()?, login))
    }

    /// The certificate and key that the collector is shown.
    fn identity(&self) -> Result<Option<(String, PrivateKey)>> {
        match (self.setting("CLIENT_CERTIFICATE"), self.setting("CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Ok(Some((
                certificate.read_certificates()?,
                PrivateKey::read(key.value.as_ref(), &key.variable)?,
            ))),
            (None, None) => Ok(None),
            _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together"),
        }
    }

    fn timeout(&self) -> Result<Duration> {
        self.setting("TIMEOUT").map_or(
            Ok(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT),
            |Setting { variable, value }| {
                let milliseconds = value.parse().map(Duration::from_millis);
                milliseconds.with_context(|| format!("{variable} is {value:?}; it must be milliseconds"))
            },
        )
    }
}

impl Setting {
    fn read_certificates(&self) -> Result<String> {
        security::read_certificates(self.value.as_ref()).with_context(|| self.variable.clone())
    }
}
