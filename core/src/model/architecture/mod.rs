//! What a model is made of, as plain data. A file in [`families`] builds it from `config.json`.
//!
//! Workers load and run it, and the controller sizes it, so the two can't disagree.

mod config;
mod dtype;
mod families;
mod layer;
mod rope;
mod shard;
mod size;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

pub use self::{
    dtype::Dtype,
    layer::{Activation, Attention, Branch, Experts, Feed, Heads, Layer, MXFP4_GROUP, Router, Storage},
    shard::{HeadShare, Shard},
};
use super::read_json;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub layers: Vec<Layer>,
    /// Each is the angle per position, for each pair of a head's dimensions.
    pub rotaries: Vec<Vec<f32>>,
    /// How many positions a windowed layer sees, the token's own included.
    pub window: Option<usize>,
    pub activation: Activation,
    pub norm_epsilon: f32,
    /// Added to the stored weights of every norm.
    pub norm_offset: f32,
    /// Models are trained with it rounded to their dtype, and so it is rounded when they are loaded.
    pub embedding_scale: f32,
    /// The width of an embedding that each layer has of its own for each token.
    pub layer_embedding_size: Option<usize>,
    pub tied_embeddings: bool,
    /// Logits are squeezed by a tanh to within this.
    pub logit_cap: Option<f32>,
    /// The format of the weights: the one that the checkpoint names, unless a worker is told to use another.
    pub dtype: Dtype,
}

impl Architecture {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_config(read_json(path)?).with_context(|| format!("cannot serve {}", path.display()))
    }

    pub fn from_config(config: Value) -> Result<Self> {
        families::describe(config)
    }
}
