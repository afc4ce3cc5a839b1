//! The cluster in an operator's terms, with the reason for each replica that is not ready.

use std::collections::BTreeMap;

use indicatif::HumanBytes;
use weft_core::cluster::{Cluster, Devices, ModelSpec, WorkerRecord, WorkerState};
use weft_proto::v1::{ClusterStatus, ModelStatus, WorkerStatus};

use crate::placement::{Misfit, misfit};

pub fn describe(cluster: &Cluster) -> ClusterStatus {
    ClusterStatus {
        models: cluster.models.iter().map(|(name, spec)| model(cluster, name, spec)).collect(),
        workers: cluster.workers.iter().map(|(id, record)| worker(cluster, id, record)).collect(),
        leader: cluster.leader.as_ref().map(|leader| leader.address.clone()).unwrap_or_default(),
        unreadable_records: cluster.unreadable.iter().cloned().collect(),
    }
}

fn model(cluster: &Cluster, name: &str, spec: &ModelSpec) -> ModelStatus {
    let wanted = spec.assignment(name);
    let (mut ready, mut obstacles) = (0, BTreeMap::<String, Vec<&str>>::new());
    for (id, worker) in &cluster.workers {
        let obstacle = match (&worker.state, misfit(spec, worker)) {
            _ if cluster.is_draining(id) => "drained".into(),
            _ if cluster.is_stranger(worker) => "its cluster token is not the controller's".into(),
            (_, Some(Misfit::Labels)) => {
                let labels: Vec<_> =
                    spec.selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
                format!("not labelled {}", labels.join(","))
            }
            (_, Some(Misfit::TooFewGpus)) => format!("fewer than {} GPUs", spec.tensor_parallel),
            (_, Some(Misfit::TooLittleMemory)) => {
                format!("too little memory for {} of weights", HumanBytes(spec.weight_bytes))
            }
            (WorkerState::Ready(held, _), _) if *held == wanted => {
                ready += 1;
                continue;
            }
            (WorkerState::Failed(tried, reason), _) if *tried == wanted => {
                format!("loading failed, and is tried again: {reason}")
            }
            (WorkerState::Loading(held), _) if *held == wanted => "loading".into(),
            (state, _) => match state.assignment() {
                Some(held) if held.model == name => "still on the earlier spec".into(),
                Some(held) => format!("busy with {}", held.model),
                None if cluster.leader.is_none() => "waiting for a leader".into(),
                None => "idle".into(),
            },
        };
        obstacles.entry(obstacle).or_default().push(id);
    }
    let mut problems: Vec<_> =
        obstacles.into_iter().map(|(obstacle, ids)| format!("{}: {obstacle}", listed(&ids))).collect();
    if cluster.workers.len() < spec.replicas {
        problems.push(format!("each replica needs a worker, and the cluster has {}", cluster.workers.len()));
    }
    ModelStatus {
        name: name.into(),
        model: spec.source.location.clone(),
        revision: spec.source.revision.clone(),
        replicas: spec.replicas as u32,
        ready: ready as u32,
        tensor_parallel: spec.tensor_parallel as u32,
        default_preset: spec.default_preset.clone(),
        blocked_phrases: spec.blocked_phrases.len() as u32,
        problems: if ready < spec.replicas { problems } else { Vec::new() },
    }
}

fn listed(ids: &[&str]) -> String {
    match ids {
        [first, second, _, _, ..] => format!("{first}, {second} and {} more", ids.len() - 2),
        few => few.join(", "),
    }
}

fn worker(cluster: &Cluster, id: &str, record: &WorkerRecord) -> WorkerStatus {
    let state = match record.state {
        WorkerState::Idle => "idle",
        WorkerState::Loading(_) => "loading",
        WorkerState::Ready(..) => "ready",
        WorkerState::Failed(..) => "failed",
    };
    WorkerStatus {
        id: id.into(),
        url: record.url.clone(),
        state: state.into(),
        model: record.state.assignment().map(|held| held.model.clone()).unwrap_or_default(),
        draining: cluster.is_draining(id),
        devices: match record.devices {
            Devices::Cpu { memory } => format!("CPU, {}", HumanBytes(memory)),
            Devices::Gpus { count: usize::MAX, memory_each } => {
                format!("a shared GPU, {}", HumanBytes(memory_each))
            }
            Devices::Gpus { count, memory_each } => {
                format!("{count} x GPU, {} each", HumanBytes(memory_each))
            }
        },
        zone: record.zone.clone(),
        labels: record.labels.clone(),
    }
}
