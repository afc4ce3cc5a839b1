//! The commands that run a role, or all of them.

mod controller;
mod router;
#[cfg(feature = "worker")]
mod serve;
#[cfg(feature = "worker")]
mod worker;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use weft_core::telemetry::scrape::MetricsPort;

pub use self::{controller::RunController, router::RunRouter};
#[cfg(feature = "worker")]
pub use self::{serve::Serve, worker::RunWorker};

/// Opens the metrics port, if one is asked for, and returns its line of the role's banner.
async fn serve_metrics(port: MetricsPort, host: &str) -> Result<String> {
    Ok(port
        .serve(host)
        .await?
        .map(|address| format!("  Metrics http://{address}/metrics\n"))
        .unwrap_or_default())
}

/// Runs a role to its end. The first signal cancels its token, so that it winds down. The second ends it.
async fn until_signalled(stop: &CancellationToken, role: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let twice = async {
        signalled().await;
        tracing::info!("winding down; signal again to stop at once");
        stop.cancel();
        signalled().await;
    };
    tokio::select! {
        biased;
        () = twice => Ok(()),
        outcome = role => outcome,
    }
}
