//! The controller: it decides which worker holds which model, and answers operators.

mod admin;
mod placement;
mod status;
mod telemetry;

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use opentelemetry::metrics::Counter;
use weft_core::{
    cluster::{Cluster, Condition, Key, Leader, Registration, Store, Write},
    security::ClusterAccess,
};

pub use self::admin::serve_admin;

/// etcd takes at most 128 operations in a transaction.
const WRITES_PER_TRANSACTION: usize = 100;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub struct Controller {
    store: Store,
    identity: Leader,
    candidacy: Registration,
    placements: Counter<u64>,
}

impl Controller {
    /// Stands for election. Operators know the controller by `address`.
    pub fn new(store: Store, address: String, access: &ClusterAccess) -> Self {
        let identity = Leader { address, incarnation: rand::random(), token_check: access.token_check() };
        telemetry::observe(&store, identity.clone());
        Self {
            candidacy: store.campaign(Key::Leader, &identity),
            store,
            identity,
            placements: telemetry::placements(),
        }
    }

    /// Keeps the assignments in step with the specs and the workers, whenever it is the leader.
    pub async fn run(&self) -> Infallible {
        let mut cluster = self.store.watch();
        let mut was_leader = false;
        loop {
            let view = cluster.borrow_and_update().clone();
            let is_leader = view.leader.as_ref() == Some(&self.identity);
            if std::mem::replace(&mut was_leader, is_leader) != is_leader {
                tracing::debug!(is_leader, "the leader changed");
            }
            // With a record unread, placement would take its model or worker to be gone.
            if is_leader && view.unreadable.is_empty() && !self.write(&differences(&view)).await {
                tokio::time::sleep(RETRY_DELAY).await;
            } else if cluster.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    /// Each transaction checks the leadership, so a leader that was replaced unawares writes nothing.
    async fn write(&self, writes: &[Write]) -> bool {
        let fence = [Condition::holds(Key::Leader, &self.identity)];
        for part in writes.chunks(WRITES_PER_TRANSACTION) {
            if !self
                .store
                .commit(&fence, part)
                .await
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .unwrap_or(false)
            {
                return false;
            }
            self.placements.add(part.len() as u64, &[]);
        }
        true
    }

    /// Lets another controller lead at once.
    pub async fn resign(self) {
        self.candidacy.withdraw().await;
    }
}

fn differences(cluster: &Cluster) -> Vec<Write> {
    let wanted = placement::place(cluster);
    let workers: BTreeSet<_> = wanted.keys().chain(cluster.assignments.keys()).collect();
    let changed = workers.into_iter().filter(|&id| wanted.get(id) != cluster.assignments.get(id));
    let write = |id: &String| match wanted.get(id) {
        Some(assignment) => Write::put(Key::Assignment(id), assignment),
        None => Write::remove(Key::Assignment(id)),
    };
    changed.map(write).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_leader_can_write_and_another_follows_when_it_resigns() {
        let store = Store::in_memory().await;
        let leads = async |controller: &Controller| {
            store
                .watch()
                .wait_for(|cluster| cluster.leader.as_ref() == Some(&controller.identity))
                .await
                .is_ok()
        };
        let first = Controller::new(store.clone(), "first".into(), &ClusterAccess::default());
        assert!(leads(&first).await);
        let second = Controller::new(store.clone(), "second".into(), &ClusterAccess::default());
        let writes = [Write::remove(Key::Assignment("w"))];
        assert_eq!((first.write(&writes).await, second.write(&writes).await), (true, false));

        first.resign().await;
        assert!(leads(&second).await && second.write(&writes).await);
    }
}
