//! The in-memory store, for roles that share a process.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::{Assignment, Cluster, ModelSpec, WorkerId, WorkerRecord, WorkerState};

#[derive(Clone, Default)]
pub struct Store {
    cluster: watch::Sender<Cluster>,
}

/// Keeps a worker's record in the store until it is dropped.
pub struct Registration {
    store: Store,
    id: WorkerId,
}

impl Store {
    /// The records, now and after every change.
    pub fn watch(&self) -> watch::Receiver<Cluster> {
        self.cluster.subscribe()
    }

    pub fn put_model(&self, name: String, spec: ModelSpec) {
        self.cluster.send_modify(|cluster| drop(cluster.models.insert(name, spec)));
    }

    pub fn set_assignments(&self, assignments: BTreeMap<WorkerId, Assignment>) {
        self.cluster.send_if_modified(|cluster| {
            let changed = cluster.assignments != assignments;
            cluster.assignments = assignments;
            changed
        });
    }

    pub fn register(&self, id: WorkerId, record: WorkerRecord) -> Registration {
        self.cluster.send_modify(|cluster| drop(cluster.workers.insert(id.clone(), record)));
        Registration { store: self.clone(), id }
    }
}

impl Registration {
    pub fn set_state(&self, state: WorkerState) {
        self.store.cluster.send_modify(|cluster| {
            if let Some(record) = cluster.workers.get_mut(&self.id) {
                record.state = state;
            }
        });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.store.cluster.send_modify(|cluster| drop(cluster.workers.remove(&self.id)));
    }
}
