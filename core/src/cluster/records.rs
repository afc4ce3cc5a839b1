//! The records, and how they are stored: JSON with a format version, under one key each.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::model::ModelSource;

/// A release reads every version up to its own. Fields that are added later must have defaults.
const FORMAT_VERSION: u32 = 1;
const MAX_NAME_BYTES: usize = 200;

pub type WorkerId = String;
/// Tells apart the processes that have had one id.
pub type Incarnation = u64;
pub type Labels = BTreeMap<String, String>;

/// All records at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// What the operator wants, by name.
    pub models: BTreeMap<String, ModelSpec>,
    /// What each worker says of itself, for as long as its lease lasts.
    pub workers: BTreeMap<WorkerId, WorkerRecord>,
    /// What the controller wants each worker to hold: a model, or nothing. A worker with no entry keeps what
    /// it has, so that a lapsed lease unloads nothing.
    pub assignments: BTreeMap<WorkerId, Option<Assignment>>,
    /// The processes that the operator has drained.
    pub drains: BTreeMap<WorkerId, Incarnation>,
    pub leader: Option<Leader>,
    /// Keys whose records are damaged, or from a later release.
    pub unreadable: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    pub source: ModelSource,
    pub replicas: usize,
    pub tensor_parallel: usize,
    /// The memory that the weights take, by which workers with too little memory are ruled out.
    pub weight_bytes: u64,
    /// Labels that a worker must have.
    pub selector: Labels,
    /// A reply ends before any of these.
    pub blocked_phrases: Vec<String>,
    /// The routers' preset from which unset sampling fields come, before the checkpoint's own advice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_preset: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub model: String,
    pub source: ModelSource,
    pub tensor_parallel: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub incarnation: Incarnation,
    /// Where its gRPC service is reached.
    pub url: String,
    /// Of the cluster token that it demands, if any.
    pub token_check: Option<u16>,
    pub devices: Devices,
    pub zone: String,
    pub labels: Labels,
    pub state: WorkerState,
    /// What it has lately failed to load. Without this, two broken models would take turns on it for ever.
    pub failures: Vec<Assignment>,
    /// Set once it has been told to exit.
    pub is_leaving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Devices {
    Cpu { memory: u64 },
    Gpus { count: usize, memory_each: u64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Idle,
    Loading(Assignment),
    Ready(Assignment, Capacity),
    /// The last try at loading failed for this reason.
    Failed(Assignment, String),
}

/// What a loaded model has room for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub cache_blocks: usize,
    /// The model's own context length, or the cache's if that is less.
    pub context_length: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leader {
    pub address: String,
    pub incarnation: Incarnation,
    /// Of its cluster token, which is taken to be the routers' too.
    pub token_check: Option<u16>,
}

#[derive(Clone, Copy)]
pub enum Key<'a> {
    Model(&'a str),
    Worker(&'a str),
    Assignment(&'a str),
    Drain(&'a str),
    Leader,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Model(name) => write!(formatter, "models/{name}"),
            Self::Worker(id) => write!(formatter, "workers/{id}"),
            Self::Assignment(id) => write!(formatter, "assignments/{id}"),
            Self::Drain(id) => write!(formatter, "drains/{id}"),
            Self::Leader => formatter.write_str("leader"),
        }
    }
}

pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: FORMAT_VERSION, record }).expect("records have only string keys")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let Versioned { version, record } = serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)?;
    ensure!(
        version <= FORMAT_VERSION,
        "its format version is {version}, and this release knows {FORMAT_VERSION}"
    );
    Ok(serde_json::from_value(record)?)
}

impl Cluster {
    /// Takes a key's new value, or its removal.
    pub fn apply(&mut self, key: &str, value: Option<&[u8]>) {
        fn set<T: DeserializeOwned>(
            records: &mut BTreeMap<String, T>,
            name: &str,
            value: Option<&[u8]>,
        ) -> Result<()> {
            records.remove(name);
            records.extend(value.map(decode).transpose()?.map(|record| (name.into(), record)));
            Ok(())
        }
        let outcome = match key.split_once('/') {
            Some(("models", name)) => set(&mut self.models, name, value),
            Some(("workers", id)) => set(&mut self.workers, id, value),
            Some(("assignments", id)) => set(&mut self.assignments, id, value),
            Some(("drains", id)) => set(&mut self.drains, id, value),
            None if key == "leader" => value.map(decode).transpose().map(|leader| self.leader = leader),
            _ => Ok(()),
        };
        self.unreadable.remove(key);
        if let Err(error) = outcome {
            tracing::error!("cannot read the record {key:?}: {error}");
            self.unreadable.insert(key.into());
        }
    }

    /// Whether a worker demands another token than the cluster's, so that no router could use it.
    pub fn is_stranger(&self, worker: &WorkerRecord) -> bool {
        worker.token_check.is_some()
            && self.leader.as_ref().is_some_and(|leader| leader.token_check != worker.token_check)
    }

    /// Whether a worker is to get no new model, and to give up its own.
    pub fn is_draining(&self, id: &str) -> bool {
        self.workers
            .get(id)
            .is_some_and(|worker| worker.is_leaving || self.drains.get(id) == Some(&worker.incarnation))
    }
}

impl ModelSpec {
    /// One replica on one device, on any worker.
    pub fn new(source: ModelSource) -> Self {
        Self {
            source,
            replicas: 1,
            tensor_parallel: 1,
            weight_bytes: 0,
            selector: Labels::new(),
            blocked_phrases: Vec::new(),
            default_preset: None,
        }
    }

    pub fn assignment(&self, name: &str) -> Assignment {
        Assignment { model: name.into(), source: self.source.clone(), tensor_parallel: self.tensor_parallel }
    }
}

impl WorkerRecord {
    pub fn set_state(&mut self, state: WorkerState) {
        const REMEMBERED_FAILURES: usize = 16;
        if let WorkerState::Ready(tried, _) | WorkerState::Failed(tried, _) = &state {
            self.failures.retain(|earlier| earlier != tried);
        }
        if let WorkerState::Failed(tried, _) = &state {
            self.failures.insert(0, tried.clone());
            self.failures.truncate(REMEMBERED_FAILURES);
        }
        self.state = state;
    }
}

impl WorkerState {
    pub fn assignment(&self) -> Option<&Assignment> {
        match self {
            Self::Idle => None,
            Self::Loading(held) | Self::Ready(held, _) | Self::Failed(held, _) => Some(held),
        }
    }
}

/// Checks a name that goes into keys, headers and logs.
pub fn check_name(name: &str) -> Result<String> {
    let is_plain = name.len() <= MAX_NAME_BYTES && !name.is_empty() && !name.contains(char::is_control);
    ensure!(is_plain, "a name must have 1 to {MAX_NAME_BYTES} bytes, and no control characters");
    Ok(name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What format version 1 wrote. Every later release must go on reading these.
    const VERSION_1: [(&str, &str); 6] = [
        (
            "models/owner/name",
            r#"{"version":1,"record":{"source":{"location":"owner/name","revision":"ab","random_weights":false},"replicas":2,"tensor_parallel":4,"weight_bytes":9,"selector":{"pool":"a"},"blocked_phrases":["x"]}}"#,
        ),
        (
            "workers/w",
            r#"{"version":1,"record":{"incarnation":7,"url":"http://w:1","token_check":6,"devices":{"gpus":{"count":4,"memory_each":5}},"zone":"z","labels":{"pool":"a"},"state":{"ready":[{"model":"owner/name","source":{"location":"owner/name","revision":"ab","random_weights":false},"tensor_parallel":4},{"cache_blocks":3,"context_length":48}]},"failures":[],"is_leaving":false}}"#,
        ),
        (
            "assignments/w",
            r#"{"version":1,"record":{"model":"owner/name","source":{"location":"owner/name","revision":"ab","random_weights":false},"tensor_parallel":4}}"#,
        ),
        ("assignments/idle", r#"{"version":1,"record":null}"#),
        ("drains/w", r#"{"version":1,"record":7}"#),
        ("leader", r#"{"version":1,"record":{"address":"c:1","incarnation":8,"token_check":6}}"#),
    ];

    #[test]
    fn version_1_opens_whole() {
        let mut cluster = Cluster::default();
        VERSION_1.iter().for_each(|(key, value)| cluster.apply(key, Some(value.as_bytes())));
        let Cluster { models, workers, assignments, drains, leader, .. } = &cluster;
        let written = [
            encode(&models["owner/name"]),
            encode(&workers["w"]),
            encode(&assignments["w"]),
            encode(&assignments["idle"]),
            encode(&drains["w"]),
            encode(leader),
        ];
        assert_eq!(written.map(|bytes| String::from_utf8(bytes).unwrap()), VERSION_1.map(|(_, value)| value));
        assert!(cluster.is_draining("w"));
    }

    #[test]
    fn a_record_from_a_later_release_is_set_aside() {
        let mut cluster = Cluster::default();
        cluster.apply("drains/w", Some(br#"{"version":2,"record":7}"#));
        assert!(cluster.drains.is_empty() && cluster.unreadable.contains("drains/w"));
        cluster.apply("drains/w", None);
        assert_eq!(cluster, Cluster::default());
    }
}
