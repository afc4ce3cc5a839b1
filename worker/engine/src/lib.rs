//! The worker without its model: scheduler, prefix cache, sequence state and the gRPC service.
//!
//! It drives an [`executor::Executor`] and links no libtorch, so all of it can be tested on a scripted model.

mod activity;
mod engine;
pub mod executor;
mod feed;
mod guide;
mod jobs;
mod sampler;
mod scheduler;
mod service;
mod telemetry;
mod thread;
mod worker;

pub use self::{
    activity::{Activity, Occupancy, Phase, Timeline, Totals},
    engine::Engine,
    feed::CacheFeed,
    guide::{Compiler, Guide},
    jobs::{Events, Submission},
    scheduler::{CacheSize, Limits},
    thread::{EngineOptions, LoadedModel},
    worker::{Loader, Worker},
};
