//! Models: their description, their weights, and their forward pass.

mod config;
mod layers;
mod llama;
mod rope;
mod weights;

pub use self::{config::ModelConfig, llama::Llama, weights::Checkpoint};
