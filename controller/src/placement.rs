//! Placement, as a pure function of the cluster's records.

use std::collections::BTreeMap;

use weft_core::cluster::{Assignment, Cluster, WorkerId};

/// Gives each model its replicas as far as the workers go, and moves none that is still wanted.
pub fn place(cluster: &Cluster) -> BTreeMap<WorkerId, Assignment> {
    let mut placed = BTreeMap::new();
    let mut missing = Vec::new();
    for (name, spec) in &cluster.models {
        let wanted = spec.assignment(name);
        let holders = cluster.workers.keys().filter(|&id| cluster.assignments.get(id) == Some(&wanted));
        let before = placed.len();
        placed.extend(holders.take(spec.replicas).map(|id| (id.clone(), wanted.clone())));
        missing.extend((placed.len() - before..spec.replicas).map(|replica| (replica, wanted.clone())));
    }
    // Every model gets its first replica before any gets its second.
    missing.sort_by_key(|&(replica, _)| replica);
    let free: Vec<_> = cluster.workers.keys().filter(|&id| !placed.contains_key(id)).cloned().collect();
    placed.extend(free.into_iter().zip(missing.into_iter().map(|(_, assignment)| assignment)));
    placed
}

#[cfg(test)]
mod tests {
    use weft_core::{
        cluster::{ModelSpec, WorkerRecord, WorkerState},
        model::ModelSource,
    };

    use super::*;

    fn cluster(models: &[(&str, usize)], workers: &[&str]) -> Cluster {
        let spec = |replicas| ModelSpec {
            source: ModelSource {
                location: "owner/name".into(),
                revision: "1".into(),
                random_weights: false,
            },
            replicas,
            tensor_parallel: 1,
            blocked_phrases: Vec::new(),
        };
        let record = WorkerRecord { address: String::new(), state: WorkerState::Idle };
        Cluster {
            models: models.iter().map(|&(name, replicas)| (name.into(), spec(replicas))).collect(),
            workers: workers.iter().map(|&id| (id.into(), record.clone())).collect(),
            assignments: BTreeMap::new(),
        }
    }

    fn summary(cluster: &Cluster) -> Vec<String> {
        place(cluster).iter().map(|(worker, assignment)| format!("{worker}:{}", assignment.model)).collect()
    }

    #[test]
    fn scarce_workers_serve_every_model_once_first() {
        assert_eq!(summary(&cluster(&[("a", 2), ("b", 1)], &["1", "2"])), ["1:a", "2:b"]);
    }

    #[test]
    fn a_lost_worker_is_replaced_and_the_others_stay() {
        let assignments = place(&cluster(&[("a", 1), ("b", 1)], &["1", "2"]));
        let after = Cluster { assignments, ..cluster(&[("a", 1), ("b", 1)], &["2", "3"]) };
        assert_eq!(summary(&after), ["2:b", "3:a"]);
    }
}
