//! What a worker measures and traces, all of it away from the engine's thread.

mod metrics;
mod stages;

pub(crate) use self::{
    metrics::observe,
    stages::{Compilation, Stages},
};
