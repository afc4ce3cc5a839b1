//! `weft controller`

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use weft_controller::{Controller, serve_admin};
use weft_core::{
    cluster::EtcdOptions,
    net,
    security::{ClusterAccess, ServerTls},
    telemetry::scrape::MetricsPort,
};

#[derive(clap::Args)]
pub struct RunController {
    /// The address to listen on. Any but loopback needs --cluster-token.
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port of the admin API; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 50052)]
    grpc_port: u16,
    #[command(flatten)]
    metrics: MetricsPort,
    #[command(flatten)]
    etcd: EtcdOptions,
    #[command(flatten)]
    access: ClusterAccess,
    #[command(flatten)]
    tls: ServerTls,
}

impl RunController {
    pub async fn run(self) -> Result<()> {
        let listener = net::listen(&self.host, self.grpc_port, "--grpc-port").await?;
        let address = listener.local_addr()?;
        self.access.guard(address)?;
        let metrics = super::serve_metrics(self.metrics, &self.host).await?;
        let store = self.etcd.open().await?;
        let admin = serve_admin(store.clone(), listener, &self.access, &self.tls)?;
        let (controller, stop) = (
            Controller::new(store, format!("{}:{}", net::host_name(address), address.port()), &self.access),
            CancellationToken::new(),
        );
        super::until_signalled(&stop, async {
            println!("Controller\n{metrics}  gRPC    {address}");
            tokio::select! {
                served = admin => served?,
                never = controller.run() => match never {},
                () = stop.cancelled() => {}
            }
            controller.resign().await;
            Ok(())
        })
        .await
    }
}
