//! The records through which controller, workers and routers agree, and the store that holds them.

mod records;
mod store;

pub use self::{
    records::{Assignment, Capacity, Cluster, ModelSpec, WorkerId, WorkerRecord, WorkerState},
    store::{Registration, Store},
};
