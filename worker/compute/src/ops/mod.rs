//! The operations that models are written in.
//!
//! [`reference`] says what each means, in plain libtorch calls that run on any device. [`cpu`] is the tuned
//! form for x86-64, and [`cuda`] for NVIDIA GPUs. [`checks`] compares a tuned form with the reference.

mod arguments;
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
use weft_core::model::architecture::Activation;
pub use weft_core::model::architecture::Heads;
use weft_engine::executor::{BlockCopy, SampleRow, Samples, StepPlan};

pub use self::arguments::{Adjustment, Expert, Routing, Scoring};
use self::arguments::{GELU, MXFP4_DOUBLED};
use crate::parallel::Collective;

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
    type Cache: 'static;
    /// One projection's weights for all of a layer's experts.
    type Bank;
    /// Which experts a batch's tokens go to, and with what weights.
    type Routes;
    /// A [`StepPlan`] in the form that the kernels read.
    type Batch;

    /// Copies weights of shape [outputs, inputs].
    fn matrix(&self, weights: &Tensor) -> Self::Matrix;
    fn vector(&self, values: &Tensor) -> Self::Vector;
    fn bank(&self, experts: &[Expert]) -> Self::Bank;
    /// With a window, its blocks are those of the windowed pool.
    fn cache(&self, heads: Heads, window: Option<usize>, blocks: usize) -> Self::Cache;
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
    fn copy_blocks<'a>(&self, caches: impl Iterator<Item = &'a mut Self::Cache>, copies: &[BlockCopy]);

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
    fn adjust(&self, rows: &mut Self::Rows, adjustment: Adjustment<Self>);
    /// Replaces the first heads of each row, as many as there are weights for, by their RMS norms times those.
    fn norm_heads(&self, qkv: &mut Self::Rows, weights: &Self::Vector, head_size: usize, epsilon: f32);
    /// Rotates the queries in place, and caches the rotated keys and the values. Rows may hold queries alone.
    fn rotary_cache_write(
        &self,
        qkv: &mut Self::Rows,
        rotation: &Self::Rows,
        cache: &mut Self::Cache,
        batch: &Self::Batch,
    );
    /// Causal attention of each token's queries over its sequence's cached keys and values.
    fn attention(
        &self,
        qkv: &Self::Rows,
        cache: &Self::Cache,
        scoring: Scoring<Self::Vector>,
        batch: &Self::Batch,
    ) -> Self::Rows;
    /// Without `ups`, they are the second half of each row of `gates`.
    fn gated_activation(
        &self,
        gates: &Self::Rows,
        ups: Option<&Self::Rows>,
        activation: Activation,
    ) -> Self::Rows;

    fn route(&self, logits: &Self::Rows, routing: Routing<Self::Vector>) -> Self::Routes;
    /// A copy of each row for each of its experts, in an order that the routes know.
    fn dispatch(&self, rows: &Self::Rows, routes: &Self::Routes) -> Self::Rows;
    /// Projects each dispatched row by its own expert.
    fn expert_linear(&self, input: &Self::Rows, bank: &Self::Bank, routes: &Self::Routes) -> Self::Rows;
    /// For each token, the weighted sum of its dispatched rows.
    fn combine(&self, rows: &Self::Rows, routes: &Self::Routes) -> Self::Rows;

    /// Chooses a token from each row of logits.
    fn sample(&self, logits: &Self::Rows, rows: &[SampleRow]) -> Result<Samples>;
}
