//! The OTLP exporters that the `OTEL_*` variables ask for.
//!
//! The library reads the endpoints, headers, timeouts and compression. Here are the variables that it leaves
//! to its user, or would pass over when they are wrong.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use opentelemetry_otlp::{
    MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig,
    WithHttpConfig, WithTonicConfig,
};
use tonic::transport::{ClientTlsConfig, Identity};

use super::http_client::HttpClient;
use crate::{model::read_text, security, variable};

pub fn spans() -> Result<Option<SpanExporter>> {
    let builder = SpanExporter::builder();
    let exporter = match Signal("TRACES").transport()? {
        None => return Ok(None),
        Some(Transport::Grpc(tls)) => builder.with_tonic().with_tls_config(*tls).build(),
        Some(Transport::Http(client)) => {
            builder.with_http().with_protocol(Protocol::HttpBinary).with_http_client(client).build()
        }
    };
    Ok(Some(exporter.context("cannot export traces")?))
}

pub fn metrics() -> Result<Option<MetricExporter>> {
    let builder = MetricExporter::builder();
    let exporter = match Signal("METRICS").transport()? {
        None => return Ok(None),
        Some(Transport::Grpc(tls)) => builder.with_tonic().with_tls_config(*tls).build(),
        Some(Transport::Http(client)) => {
            builder.with_http().with_protocol(Protocol::HttpBinary).with_http_client(client).build()
        }
    };
    Ok(Some(exporter.context("cannot export metrics")?))
}

enum Transport {
    Grpc(Box<ClientTlsConfig>),
    Http(HttpClient),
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
        let mut is_encrypted = false;
        if let Some(Setting { variable, value }) = self.setting("ENDPOINT") {
            // The value is not repeated, since a URL can hold a password.
            let url = reqwest::Url::parse(&value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let url = url.with_context(|| format!("{variable} must be a URL like http://collector:4318"))?;
            is_encrypted = url.scheme() == "https";
        }
        if let Some(Setting { variable, value }) = self.setting("COMPRESSION") {
            let is_known = matches!(value.to_lowercase().as_str(), "gzip" | "none");
            ensure!(is_known, "{variable} is {value:?}; it must be gzip or none");
        }
        let transport = match self.setting("PROTOCOL") {
            Some(protocol) if protocol.value.eq_ignore_ascii_case("grpc") => {
                // Reading the system's authorities fails on a machine that has none.
                Transport::Grpc(Box::new(if is_encrypted {
                    self.grpc_tls()?
                } else {
                    ClientTlsConfig::new()
                }))
            }
            Some(Setting { variable, value }) if !value.eq_ignore_ascii_case("http/protobuf") => {
                bail!("{variable} is {value:?}; it must be http/protobuf or grpc")
            }
            _ => Transport::Http(self.http_client()?),
        };
        Ok(Some(transport))
    }

    fn grpc_tls(&self) -> Result<ClientTlsConfig> {
        let authority = self.setting("CERTIFICATE").map(|setting| PathBuf::from(setting.value));
        let tls = security::trusting(authority.as_deref()).context("the collector's authority")?;
        Ok(match self.identity()? {
            Some((certificate, key)) => tls.identity(Identity::from_pem(certificate, key)),
            None => tls,
        })
    }

    fn http_client(&self) -> Result<HttpClient> {
        let mut client = reqwest::Client::builder().timeout(self.timeout()?);
        if let Some(authority) = self.setting("CERTIFICATE") {
            let certificates = reqwest::Certificate::from_pem_bundle(authority.read()?.as_bytes())?;
            ensure!(!certificates.is_empty(), "{} has no PEM certificate", authority.variable);
            client = (certificates.into_iter())
                .fold(client.tls_built_in_root_certs(false), reqwest::ClientBuilder::add_root_certificate);
        }
        if let Some((certificate, key)) = self.identity()? {
            client =
                client.identity(reqwest::Identity::from_pem(format!("{certificate}\n{key}").as_bytes())?);
        }
        Ok(HttpClient::new(client.build()?))
    }

    /// The certificate and key that the collector is shown.
    fn identity(&self) -> Result<Option<(String, String)>> {
        match (self.setting("CLIENT_CERTIFICATE"), self.setting("CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Ok(Some((certificate.read()?, key.read()?))),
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
    fn read(&self) -> Result<String> {
        read_text(self.value.as_ref()).with_context(|| self.variable.clone())
    }
}
