//! The operations that models are written in.
//!
//! [`reference`] says what each means, in plain libtorch calls that run on any device. [`cpu`] is the tuned
//! form for x86-64, and [`cuda`] for NVIDIA GPUs. [`checks`] compares a tuned form with the reference.

pub mod checks;
#[cfg(target_arch = "x86_64")]
pub mod cpu;
pub mod cuda;
mod noise;
pub mod reference;
mod zipf;

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;
use weft_engine::executor::{BlockCopy, SampleRow, Samples, StepPlan};

use crate::parallel::Collective;

/// The attention heads of one layer. A row of the fused projection holds its queries, keys and values,
/// in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Key heads, and as many value heads.
    pub key: usize,
    pub size: usize,
}

/// A model's forward pass on a batch.
pub type Forward<'a, O> = dyn FnMut(&<O as Ops>::Batch) -> Result<Option<<O as Ops>::Rows>> + 'a;

/// The operations on one device, in one dtype.
pub trait Ops {
    /// Activations: one row for each token.
    type Rows;
    /// A projection's weights, laid out for `linear`.
    type Matrix;
    /// A few f32 parameters.
    type Vector;
    /// One layer's keys and values.
    type Cache;
    /// A [`StepPlan`] in the form that the kernels read.
    type Batch;

    /// Copies weights of shape [outputs, inputs].
    fn matrix(&self, weights: &Tensor) -> Self::Matrix;
    fn vector(&self, values: &Tensor) -> Self::Vector;
    fn cache(&self, heads: Heads, blocks: usize) -> Self::Cache;
    fn rows(&self, values: &Tensor) -> Self::Rows;
    /// Lends rows out as a contiguous tensor on the same memory.
    fn with_tensor<T>(&self, rows: &mut Self::Rows, borrower: impl FnOnce(&Tensor) -> T) -> T;

    /// Shows the device, once, the `forward` that every later step will run.
    fn prepare(&self, _forward: &mut Forward<Self>) -> Result<()> {
        Ok(())
    }

    /// Brings a plan to the device and runs `forward` on it.
    fn step(
        &self,
        plan: &StepPlan,
        collective: Option<&dyn Collective>,
        forward: &mut Forward<Self>,
    ) -> Result<Option<Self::Rows>>;
    fn copy_blocks(&self, caches: &mut [Self::Cache], copies: &[BlockCopy]);

    /// The table's row for each token, or zeros for one outside `tokens`, which another rank holds.
    fn embed(&self, table: &Self::Matrix, tokens: Range<usize>, batch: &Self::Batch) -> Self::Rows;
    /// For each token, the cosines and then the sines of its position times the frequencies.
    fn rotation(&self, frequencies: &Self::Vector, batch: &Self::Batch) -> Self::Rows;
    /// The rows whose logits are wanted, if there are any.
    fn outputs(&self, rows: Self::Rows, batch: &Self::Batch) -> Option<Self::Rows>;

    fn linear(&self, input: &Self::Rows, weights: &Self::Matrix) -> Self::Rows;
    /// Adds `delta` to the residual stream, and returns the stream's RMS norm times `weight`.
    fn add_norm(
        &self,
        residual: &mut Self::Rows,
        delta: Option<&Self::Rows>,
        weight: &Self::Vector,
        epsilon: f32,
    ) -> Self::Rows;
    /// Rotates the queries in place, and caches the rotated keys and the values.
    fn rotary_cache_write(
        &self,
        qkv: &mut Self::Rows,
        rotation: &Self::Rows,
        cache: &mut Self::Cache,
        batch: &Self::Batch,
    );
    /// Causal attention of each token's queries over its sequence's cached keys and values.
    fn attention(&self, qkv: &Self::Rows, cache: &Self::Cache, batch: &Self::Batch) -> Self::Rows;
    /// SiLU of the first half of each row, times the second half.
    fn gated_activation(&self, gate_up: &Self::Rows) -> Self::Rows;
    /// Chooses a token from each row of logits.
    fn sample(&self, logits: &Self::Rows, rows: &[SampleRow]) -> Result<Samples>;
}

impl Heads {
    /// How many query heads share a key head.
    pub fn group_size(self) -> usize {
        self.query / self.key
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn key_width(self) -> usize {
        self.key * self.size
    }

    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.key_width()
    }

    /// What scores are multiplied by before the softmax.
    pub fn scale(self) -> f32 {
        (self.size as f32).powf(-0.5)
    }
}
