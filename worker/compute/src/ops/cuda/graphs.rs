//! Decode steps as CUDA graphs: one for each bucket of batch sizes, all reading one fixed buffer.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};
use weft_engine::executor::StepPlan;

use super::{
    Cuda, Device,
    batch::{self, Batch},
};
use crate::ops::Forward;

/// A batch is padded to the next of these sizes.
pub const BUCKETS: [usize; 15] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256];
pub const MOST_DECODES: usize = BUCKETS[BUCKETS.len() - 1];
/// Block tables for four million tokens, or two with windows. A step with more is so long that its launches don't matter.
const BUFFER_WORDS: usize = 1 << 18;

pub struct Captured<D: Device> {
    pub rows: usize,
    pub buffer: Tensor,
    graph: D::Graph,
    /// Each replay overwrites them, and so may the replay of another bucket, whose memory is shared.
    logits: Tensor,
}

impl<D: Device> Captured<D> {
    pub fn takes(&self, plan: &StepPlan) -> bool {
        batch::is_decode(plan)
            && plan.tokens.len() <= self.rows
            && Batch::most_words(plan, self.rows, false) <= BUFFER_WORDS
    }

    pub fn replay(&self, device: &D, plan: &StepPlan) -> Result<Tensor> {
        device.replay(&self.graph)?;
        Ok(self.logits.narrow(0, 0, plan.tokens.len() as i64))
    }
}

impl<D: Device> Cuda<D> {
    /// Captures the largest bucket first, so that the others fit into the memory that it has used.
    pub(super) fn capture_buckets(&self, forward: &mut Forward<Self>) -> Result<Vec<Captured<D>>> {
        let buffer = self.device.empty(&[BUFFER_WORDS as i64], Kind::Int);
        let capture = |rows| {
            // All rows are padding, so the cache stays untouched.
            let batch = self.upload(&StepPlan::default(), rows, false, &buffer, None)?;
            // cuBLAS sets itself up on first use, which a capture would not survive.
            forward(&batch)?;
            let mut logits = None;
            let graph = self.device.capture(&mut || {
                logits = forward(&batch)?;
                self.failure()
            })?;
            let logits = logits.context("the model gave no logits")?;
            Ok(Captured { rows, buffer: buffer.shallow_clone(), graph, logits })
        };
        let buckets = BUCKETS.into_iter().rev().filter(|&rows| rows <= self.largest_graph);
        buckets.map(capture).collect::<Result<_>>().context("cannot capture CUDA graphs; try --no-graphs")
    }
}
