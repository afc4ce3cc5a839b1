//! The metrics in Prometheus's text format, and the port that serves them.

use std::{net::SocketAddr, sync::LazyLock};

use anyhow::Result;
use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use opentelemetry_prometheus::PrometheusExporter;
use prometheus::{Registry, TextEncoder};

use crate::net;

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct MetricsPort {
    /// Serves /metrics and /live on this port of --host, without credentials or TLS; 0 picks a free one.
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
}

impl MetricsPort {
    /// Serves until the process ends, so also while it waits for etcd, loads a model or drains.
    pub async fn serve(self, host: &str) -> Result<Option<SocketAddr>> {
        let Some(port) = self.metrics_port else { return Ok(None) };
        let listener = net::listen(host, port, "--metrics-port").await?;
        let address = listener.local_addr()?;
        // Answering at all is the proof of life: a worker whose engine is stuck ends its process.
        let routes = axum::Router::new().route("/metrics", get(handle)).route("/live", get(async || "ok\n"));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Some(address))
    }
}

pub(super) fn reader() -> Result<PrometheusExporter> {
    Ok(opentelemetry_prometheus::exporter()
        .with_registry(REGISTRY.clone())
        .scope_info_enabled(false)
        .build()?)
}

/// `GET /metrics`
pub async fn handle() -> Response {
    match tokio::task::spawn_blocking(|| TextEncoder.encode_to_string(&REGISTRY.gather())).await {
        Ok(Ok(text)) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be collected\n").into_response(),
    }
}
