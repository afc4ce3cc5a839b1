//! What the engine asks of a model. Everything that crosses this line is plain data.

mod plan;
mod sample;

use anyhow::Result;

pub use self::{
    plan::{BlockCopy, BlockId, CarriedToken, Chunk, StepPlan},
    sample::{Draw, Filter, Pick, Ranked, Sample, SampleFault, SampleRow, Sampled, Term},
};

/// A model with its KV cache. An error from it is the end of the worker.
pub trait Executor {
    /// Runs the model and keeps the logits of `plan.outputs` on the device. It may return before the
    /// device is done.
    fn forward(&mut self, plan: &StepPlan) -> Result<()>;

    /// Chooses a token from each row of the last forward pass's logits.
    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples>;
}

/// The results of [`Executor::sample`], one for each row.
pub enum Samples {
    Ready(Vec<Sampled>),
    /// The device is still at work. The engine starts the next forward pass before it calls this to wait.
    Pending(Box<dyn FnOnce() -> Result<Vec<Sampled>>>),
}

impl Samples {
    pub fn wait(self) -> Result<Vec<Sampled>> {
        match self {
            Self::Ready(samples) => Ok(samples),
            Self::Pending(wait) => wait(),
        }
    }
}
