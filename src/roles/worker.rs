//! `weft worker`

use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use weft_compute::{Backend, DeviceOptions};
use weft_core::{
    cluster::{EtcdOptions, check_name},
    net,
    security::{ClusterAccess, ServerTls},
    telemetry::scrape::MetricsPort,
};
use weft_engine::{EngineOptions, Worker};

#[derive(clap::Args)]
pub struct RunWorker {
    /// Names the worker. A process that restarts under its old id takes over at once [default: its address]
    #[arg(long, value_parser = check_name)]
    id: Option<String>,
    /// The address to listen on. Any but loopback needs --cluster-token.
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port that routers connect to; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 50053)]
    grpc_port: u16,
    #[command(flatten)]
    metrics: MetricsPort,
    /// Where routers reach this worker [default: --host, or the machine's name if that is 0.0.0.0]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// A model's replicas are spread over zones.
    #[arg(long, default_value = "", hide_default_value = true)]
    zone: String,
    /// What a model's --selector can ask for.
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = weft_client::parse_label)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    etcd: EtcdOptions,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    access: ClusterAccess,
    #[command(flatten)]
    tls: ServerTls,
}

impl RunWorker {
    pub async fn run(self) -> Result<()> {
        let listener = net::listen(&self.host, self.grpc_port, "--grpc-port").await?;
        let address = listener.local_addr()?;
        self.access.guard(address)?;
        let metrics = super::serve_metrics(self.metrics, &self.host).await?;
        let advertised =
            net::with_port(&self.advertise.unwrap_or_else(|| net::host_name(address)), address.port())?;
        let (backend, stop) = (Backend::new(self.device, 1)?, CancellationToken::new());
        let worker = Worker {
            id: self.id.unwrap_or_else(|| advertised.clone()),
            store: self.etcd.open().await?,
            devices: backend.inventory()?,
            loader: Arc::new(move |files, assignment| backend.load(0, files, assignment)),
            options: self.engine,
            zone: self.zone,
            labels: self.labels.into_iter().collect(),
            advertised: Some(advertised),
            access: self.access,
            tls: self.tls,
        };
        super::until_signalled(&stop, async {
            println!("Worker {}\n{metrics}  gRPC    {address}", worker.id);
            worker.run(listener, stop.clone()).await
        })
        .await
    }
}
