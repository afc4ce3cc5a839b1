//! `weft drain`

use std::time::{Duration, Instant};

use anyhow::Result;
use weft_proto::v1::{DrainWorkerRequest, WorkerStatus};

use super::Target;

#[derive(Debug, clap::Args)]
pub struct Drain {
    /// The worker's id.
    #[arg(env = "WEFT_ID")]
    worker: String,
    /// Lets the worker be used again instead.
    #[arg(long)]
    undo: bool,
    /// If it has a model's last replica, first waits this long at most for an idle worker with the same labels.
    #[arg(long, value_name = "SECONDS", default_value_t = 0, conflicts_with = "undo")]
    wait_for_spare: u32,
    #[command(flatten)]
    target: Target,
}

impl Drain {
    /// Returns once the worker is empty, so that a script can then stop it.
    pub async fn run(self) -> Result<()> {
        let Self { worker, undo, wait_for_spare, target } = self;
        let deadline = Instant::now() + Duration::from_secs(wait_for_spare.into());
        target
            .status_when(|status| Instant::now() >= deadline || !is_irreplaceable(&worker, &status.workers))
            .await?;

        let request = DrainWorkerRequest { worker: worker.clone(), undo };
        target.call(async |mut admin| admin.drain_worker(request.clone()).await).await?;
        let is_emptying = |one: &WorkerStatus| one.id == worker && one.draining && one.state != "idle";
        target.status_when(|status| undo || !status.workers.iter().any(is_emptying)).await?;
        println!("{worker} {}", if undo { "can be used again" } else { "is drained" });
        Ok(())
    }
}

/// Whether a drain would leave the worker's model unserved. One that is loading elsewhere is waited for.
fn is_irreplaceable(id: &str, workers: &[WorkerStatus]) -> bool {
    let Some(own) = workers.iter().find(|one| one.id == id && one.state == "ready") else { return false };
    let can_take_over = |other: &WorkerStatus| match other.state.as_str() {
        "ready" | "loading" => other.model == own.model,
        "idle" => other.labels == own.labels,
        _ => false,
    };
    !workers.iter().any(|other| other.id != id && !other.draining && can_take_over(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker(id: &str, state: &str, model: &str, pool: &str) -> WorkerStatus {
        let labels = [("pool".into(), pool.into())].into();
        WorkerStatus { id: id.into(), state: state.into(), model: model.into(), labels, ..Default::default() }
    }

    #[test]
    fn only_a_replica_or_an_idle_worker_of_the_same_kind_can_take_over() {
        let is_needed_beside = |other| is_irreplaceable("own", &[worker("own", "ready", "m", "a"), other]);
        assert!(!is_needed_beside(worker("other", "ready", "m", "b")));
        assert!(!is_needed_beside(worker("other", "loading", "m", "b")));
        assert!(!is_needed_beside(worker("other", "idle", "", "a")));

        assert!(is_needed_beside(worker("other", "idle", "", "b")));
        assert!(is_needed_beside(worker("other", "ready", "n", "a")));
        assert!(is_needed_beside(worker("other", "failed", "m", "a")));
        assert!(is_needed_beside(WorkerStatus { draining: true, ..worker("other", "ready", "m", "a") }));
        assert!(!is_irreplaceable("own", &[worker("own", "idle", "", "a")]));
    }
}
