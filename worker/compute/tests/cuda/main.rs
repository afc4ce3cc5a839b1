//! The CUDA path, as far as it runs without a GPU.

mod host;
mod kernels;
mod libraries;
mod model;
mod process;
mod sampler;
