//! `weft router`, and the front ends that `weft serve` shares with it.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use weft_core::{
    cluster::{EtcdOptions, Store},
    model::read_json,
    net,
    request::Presets,
    security::ClusterAccess,
    telemetry::scrape::MetricsPort,
};
use weft_router::{Router, RouterOptions};

#[derive(clap::Args)]
pub struct RunRouter {
    #[command(flatten)]
    front: FrontOptions,
    #[command(flatten)]
    etcd: EtcdOptions,
    #[command(flatten)]
    access: ClusterAccess,
}

#[derive(Debug, clap::Args)]
pub struct FrontOptions {
    /// The address to listen on. Without --api-keys, whoever reaches it can use it.
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port of the OpenAI-compatible API; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 8000)]
    http_port: u16,
    /// The port of the gRPC API; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 50051)]
    grpc_port: u16,
    #[command(flatten)]
    metrics: MetricsPort,
    /// More sampling presets, as JSON like {"terse": {"temperature": 0.2, "top_k": 10}}.
    #[arg(long, value_name = "FILE", help_heading = "Policy")]
    presets: Option<PathBuf>,
    #[command(flatten)]
    router: RouterOptions,
}

/// Front ends whose ports are open and whose files are read.
pub struct Front {
    http: TcpListener,
    grpc: TcpListener,
    pub presets: Presets,
    options: RouterOptions,
    /// Where clients find them.
    pub addresses: String,
}

impl RunRouter {
    pub async fn run(self) -> Result<()> {
        let (front, stop) = (self.front.open().await?, CancellationToken::new());
        let banner = format!("Router\n{}", front.addresses);
        let (_, serving) = front.start(&self.etcd.open().await?, self.access, stop.clone());
        super::until_signalled(&stop, async {
            println!("{banner}");
            serving.await
        })
        .await
    }
}

impl FrontOptions {
    pub async fn open(self) -> Result<Front> {
        let mut presets = Presets::default();
        if let Some(path) = &self.presets {
            for (name, preset) in read_json::<BTreeMap<String, _>>(path)? {
                presets
                    .insert(name.clone(), preset)
                    .with_context(|| format!("preset {name:?} in {}", path.display()))?;
            }
        }
        self.router.tls.acceptor()?;
        let http = net::listen(&self.host, self.http_port, "--http-port").await?;
        let grpc = net::listen(&self.host, self.grpc_port, "--grpc-port").await?;
        let (http_address, grpc_address) = (http.local_addr()?, grpc.local_addr()?);
        if self.router.api_keys.is_empty() && !http_address.ip().is_loopback() {
            tracing::warn!(
                "anyone who can reach {} can use the models; --api-keys would keep them out",
                self.host
            );
        }
        let metrics = super::serve_metrics(self.metrics, &self.host).await?;
        let addresses = format!(
            "  OpenAI  {}://{http_address}/v1\n{metrics}  gRPC    {grpc_address}",
            self.router.tls.scheme()
        );
        Ok(Front { http, grpc, presets, options: self.router, addresses })
    }
}

impl Front {
    pub fn start(
        self,
        store: &Store,
        access: ClusterAccess,
        stop: CancellationToken,
    ) -> (Arc<Router>, impl Future<Output = Result<()>> + use<>) {
        let router = Router::new(store, self.presets, self.options, access);
        (router.clone(), router.serve(self.http, self.grpc, stop))
    }
}
