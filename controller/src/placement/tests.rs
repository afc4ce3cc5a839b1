use proptest::prelude::*;
use weft_core::{cluster::Capacity, model::ModelSource};

use super::*;

fn spec(revision: &str, replicas: usize) -> ModelSpec {
    let source =
        ModelSource { location: "owner/name".into(), revision: revision.into(), random_weights: false };
    ModelSpec { replicas, ..ModelSpec::new(source) }
}

fn worker(zone: &str) -> WorkerRecord {
    let (url, token_check, labels, failures) = Default::default();
    let devices = Devices::Cpu { memory: 100 };
    WorkerRecord {
        incarnation: 1,
        url,
        token_check,
        devices,
        zone: zone.into(),
        labels,
        state: WorkerState::Idle,
        failures,
        is_leaving: false,
    }
}

/// Workers named 0, 1, ... in these zones.
fn cluster(models: &[(&str, usize)], zones: &str) -> Cluster {
    Cluster {
        models: models.iter().map(|&(name, replicas)| (name.into(), spec("old", replicas))).collect(),
        workers: zones
            .chars()
            .enumerate()
            .map(|(id, zone)| (id.to_string(), worker(&zone.to_string())))
            .collect(),
        ..Cluster::default()
    }
}

/// Places, and moves each worker one step on. A revision named "broken" fails to load.
fn step(cluster: &mut Cluster) {
    cluster.assignments = place(cluster);
    for (id, worker) in &mut cluster.workers {
        let state = match (cluster.assignments[id].clone(), &worker.state) {
            (None, _) => WorkerState::Idle,
            (Some(new), state) if state.assignment() != Some(&new) => WorkerState::Loading(new),
            (Some(held), _) if held.source.revision == "broken" => WorkerState::Failed(held, "broken".into()),
            (Some(held), _) => WorkerState::Ready(held, Capacity { cache_blocks: 1, context_length: 1 }),
        };
        worker.set_state(state);
    }
}

/// Steps until nothing changes, and returns the fewest workers that were ready at once.
fn settle(cluster: &mut Cluster) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..60 {
        let before = cluster.clone();
        step(cluster);
        fewest = fewest.min(
            cluster.workers.values().filter(|worker| matches!(worker.state, WorkerState::Ready(..))).count(),
        );
        if *cluster == before {
            return fewest;
        }
    }
    panic!("placement does not converge: {cluster:#?}");
}

fn holdings(cluster: &Cluster) -> String {
    let describe = |held: &Option<Assignment>| {
        held.as_ref().map_or("-".into(), |held| format!("{}:{}", held.model, held.source.revision))
    };
    cluster.assignments.values().map(describe).collect::<Vec<_>>().join(" ")
}

fn settled(models: &[(&str, usize)], zones: &str) -> Cluster {
    let mut cluster = cluster(models, zones);
    settle(&mut cluster);
    cluster
}

#[test]
fn scarce_workers_serve_every_model_once_first_and_replicas_spread_over_zones() {
    assert_eq!(holdings(&settled(&[("a", 2), ("b", 1)], "xx")), "a:old b:old");
    assert_eq!(holdings(&settled(&[("a", 3)], "xxxyz")), "a:old - - a:old a:old");
}

#[test]
fn a_changed_spec_is_made_before_the_old_is_broken() {
    for (zones, fewest_ready) in [("xxx", 2), ("xx", 1)] {
        let mut cluster = settled(&[("a", 2)], zones);
        cluster.models.insert("a".into(), spec("new", 2));
        assert_eq!(settle(&mut cluster), fewest_ready);
        assert_eq!(
            (holdings(&cluster).matches("a:new").count(), holdings(&cluster).contains("old")),
            (2, false)
        );
    }
}

#[test]
fn a_spec_that_cannot_load_does_not_take_the_working_one_down() {
    let mut cluster = settled(&[("a", 2)], "xxx");
    cluster.models.insert("a".into(), spec("broken", 2));
    assert_eq!((settle(&mut cluster), holdings(&cluster).as_str()), (2, "a:old a:old a:broken"));
}

#[test]
fn a_drained_worker_serves_until_its_replacement_is_ready() {
    let mut cluster = settled(&[("a", 1)], "xx");
    cluster.drains.insert("0".into(), 1);
    assert_eq!((settle(&mut cluster), holdings(&cluster).as_str()), (1, "- a:old"));
}

#[test]
fn workers_whose_leases_all_lapsed_keep_what_they_hold() {
    let mut cluster = settled(&[("a", 1), ("b", 1)], "xxx");
    let before = std::mem::take(&mut cluster.assignments);
    assert_eq!(place(&cluster), before);
}

fn any_spec() -> impl Strategy<Value = ModelSpec> {
    (prop::sample::select(vec!["old", "new", "broken"]), 0..4usize, 1..4usize, 0..150u64, any::<bool>())
        .prop_map(|(revision, replicas, tensor_parallel, weight_bytes, is_picky)| {
            let selector = is_picky.then(|| ("pool".into(), "fast".into())).into_iter().collect();
            ModelSpec { tensor_parallel, weight_bytes, selector, ..spec(revision, replicas) }
        })
}

fn any_worker() -> impl Strategy<Value = WorkerRecord> {
    ("[xyz]", 0..4usize, 20..120u64, any::<bool>(), 0..8).prop_map(
        |(zone, count, memory, is_fast, leaving)| WorkerRecord {
            devices: if count == 0 {
                Devices::Cpu { memory }
            } else {
                Devices::Gpus { count, memory_each: memory }
            },
            labels: is_fast.then(|| ("pool".into(), "fast".into())).into_iter().collect(),
            is_leaving: leaving == 0,
            ..worker(&zone)
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn placement_fits_converges_and_is_stable(
        histories in prop::collection::vec(prop::collection::btree_map("[abc]", any_spec(), 0..4), 1..4),
        workers in prop::collection::btree_map("[0-9]", any_worker(), 0..9),
        newcomer in any_worker(),
    ) {
        let mut cluster = Cluster { workers, ..Cluster::default() };
        for models in histories {
            cluster.models = models;
            step(&mut cluster);
            step(&mut cluster);
        }
        settle(&mut cluster);

        let mut replicas = BTreeMap::new();
        for (name, spec) in &cluster.models {
            let wanted = spec.assignment(name);
            let fits = |id: &String| misfit(spec, &cluster.workers[id]).is_none() && !cluster.is_draining(id);
            let is_ready = |id: &&String| matches!(&cluster.workers[*id].state, WorkerState::Ready(held, _) if *held == wanted);
            let ready: Vec<_> = cluster.workers.keys().filter(is_ready).filter(|id| fits(id)).collect();
            prop_assert!(ready.len() <= spec.replicas);
            let has_idle_fit = cluster.assignments.iter().any(|(id, held)| held.is_none() && fits(id));
            prop_assert!(ready.len() == spec.replicas || !has_idle_fit, "{name} lacks a replica beside an idle worker");
            replicas.extend(ready.into_iter().map(|id| (id.clone(), Some(wanted.clone()))));
        }

        cluster.workers.insert("newcomer".into(), newcomer);
        let placed = place(&cluster);
        prop_assert!(replicas.iter().all(|(id, held)| placed[id] == *held), "a ready replica moved");
        for (id, held) in placed.iter().filter_map(|(id, held)| Some((id, held.as_ref()?))) {
            let is_new = cluster.workers[id].state.assignment() != Some(held);
            prop_assert!(!is_new || (misfit(&cluster.models[&held.model], &cluster.workers[id]).is_none() && !cluster.is_draining(id)));
        }
    }
}
