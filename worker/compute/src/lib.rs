//! The engine's `Executor`: models, weights, kernels, the sampler and collectives.
//!
//! A model is written once against [`ops::Ops`], which has a reference form in plain libtorch calls and
//! tuned forms for CPUs and GPUs. This is the only crate that links libtorch, and the only one with `unsafe`.

#![allow(unsafe_code)]

mod backend;
mod doctor;
pub mod gpu;
pub mod memory;
pub mod model;
pub mod ops;
pub mod parallel;

pub use self::{
    backend::{Backend, DeviceOptions},
    doctor::Doctor,
};
pub use weft_core::model::architecture::Dtype;

/// Ends the process without running libtorch's destructors. They would pull its state away under a thread that is
/// still loading or running a model, which then panics.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

/// libtorch's name for a dtype.
fn kind(dtype: Dtype) -> tch::Kind {
    match dtype {
        Dtype::Bf16 => tch::Kind::BFloat16,
        Dtype::F16 => tch::Kind::Half,
        Dtype::F32 => tch::Kind::Float,
    }
}
