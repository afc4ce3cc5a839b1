//! Choosing the worker that can answer soonest, which is mostly the one that holds the prefix.
//!
//! [`Table`] makes the decisions and does no I/O. [`Pool`] feeds it from the workers' own reports.

mod index;
mod link;
mod pool;
mod table;

pub use self::table::{Policy, Prompt, Slot, Table, Ticket};
pub(crate) use self::{
    link::{Candidate, Link},
    pool::{Lease, Pool, PoolSettings},
};
