//! The three kinds of record.

use std::collections::BTreeMap;

use crate::model::ModelSource;

pub type WorkerId = String;

/// All records at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// What the operator wants, by name.
    pub models: BTreeMap<String, ModelSpec>,
    /// What each worker says of itself.
    pub workers: BTreeMap<WorkerId, WorkerRecord>,
    /// What the controller wants each worker to hold.
    pub assignments: BTreeMap<WorkerId, Assignment>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub source: ModelSource,
    pub replicas: usize,
    pub tensor_parallel: usize,
    /// A reply ends before any of these.
    pub blocked_phrases: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub model: String,
    pub source: ModelSource,
    pub tensor_parallel: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerRecord {
    /// Where its gRPC service listens, as host:port.
    pub address: String,
    pub state: WorkerState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkerState {
    Idle,
    Loading(Assignment),
    Ready(Assignment, Capacity),
    /// The load failed for this reason.
    Failed(Assignment, String),
}

/// What a loaded model has room for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub cache_blocks: usize,
    /// The model's own context length, or the cache's if that is less.
    pub context_length: usize,
}

impl ModelSpec {
    pub fn assignment(&self, name: &str) -> Assignment {
        Assignment { model: name.into(), source: self.source.clone(), tensor_parallel: self.tensor_parallel }
    }
}
