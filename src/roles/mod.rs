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

pub use self::{controller::RunController, router::RunRouter};
#[cfg(feature = "worker")]
pub use self::{serve::Serve, worker::RunWorker};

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
