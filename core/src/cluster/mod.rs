//! The records through which controller, workers and routers agree, and the store that holds them.

mod records;
mod store;

pub use self::{
    records::{
        Assignment, Capacity, Cluster, Devices, Incarnation, Key, Labels, Leader, ModelSpec, WorkerId,
        WorkerRecord, WorkerState, check_name,
    },
    store::{Backend, Change, Condition, EtcdOptions, LeaseId, Memory, Registration, Snapshot, Store, Write},
};
