//! Whole-system tests that need a model to do one particular thing.

#![cfg(all(feature = "worker", target_arch = "x86_64"))]

mod constraints;
mod corpus;
mod failover;
mod heartbeat;
mod isolation;
mod model;
mod protocols;
mod questions;
mod stage;
mod stops;
mod tools;
