//! The controller's metrics. Every controller reports the cluster as it sees it, whether it leads or not.

use opentelemetry::{
    KeyValue,
    metrics::{AsyncInstrument, Counter},
};
use weft_core::{
    cluster::{Cluster, Leader, Store},
    telemetry::{MODEL, STATE, instruments::Metric},
};

use crate::status::describe;

/// Each is reported even when no worker is in it, so that an alert has a zero to rest on.
const WORKER_STATES: [&str; 5] = ["idle", "loading", "ready", "failed", "draining"];

pub fn placements() -> Counter<u64> {
    let counter =
        Metric("weft.controller.placements", "{assignment}", "Assignments that it has written.").counter();
    counter.add(0, &[]);
    counter
}

pub fn observe(store: &Store, identity: Leader) {
    let leads = Metric("weft.controller.leader", "", "1 if this controller leads, and else 0.");
    observe_view(leads, store, move |cluster, level| {
        level.observe((cluster.leader.as_ref() == Some(&identity)).into(), &[]);
    });
    let replicas = Metric("weft.controller.replicas", "{replica}", "A model's wanted and ready replicas.");
    observe_view(replicas, store, |cluster, level| {
        for model in describe(cluster).models {
            for (state, replicas) in [("wanted", model.replicas), ("ready", model.ready)] {
                level.observe(
                    replicas.into(),
                    &[KeyValue::new(MODEL, model.name.clone()), KeyValue::new(STATE, state)],
                );
            }
        }
    });
    observe_view(
        Metric("weft.controller.workers", "{worker}", "The workers in each state."),
        store,
        |cluster, level| {
            let workers = describe(cluster).workers;
            let states: Vec<_> = workers
                .iter()
                .map(|worker| if worker.draining { "draining" } else { &worker.state })
                .collect();
            for state in WORKER_STATES {
                let workers = states.iter().filter(|&&other| other == state).count();
                level.observe(workers as u64, &[KeyValue::new(STATE, state)]);
            }
        },
    );
    let unreadable =
        Metric("weft.controller.unreadable_records", "{record}", "Records that stop all placement.");
    observe_view(unreadable, store, |cluster, level| level.observe(cluster.unreadable.len() as u64, &[]));
}

fn observe_view(
    metric: Metric,
    store: &Store,
    read: impl Fn(&Cluster, &dyn AsyncInstrument<u64>) + Send + Sync + 'static,
) {
    let cluster = store.watch();
    metric.observe_level(move |level| read(&cluster.borrow(), level));
}
