//! What the CUDA operations need of a device. Besides a GPU, the tests have one that runs on the host.

use anyhow::Result;
use tch::{Kind, Tensor};

/// Work is queued, and runs in order. Only the function that [`Device::download`] returns waits for it.
pub trait Device {
    type Graph;

    /// Where libtorch keeps this device's tensors.
    fn location(&self) -> tch::Device;
    /// A tensor that holds anything at all.
    fn empty(&self, shape: &[i64], kind: Kind) -> Tensor;
    /// Fills the start of a vector of 32-bit integers.
    fn upload(&self, words: &[i32], into: &Tensor) -> Result<()>;
    /// Reads a tensor of 32-bit integers as it is after the work queued so far.
    fn download(&self, words: &Tensor) -> Result<Download>;

    fn launch(&self, launch: Launch) -> Result<()>;
    fn linear(&self, input: &Tensor, weights: &Tensor) -> Tensor;
    /// Causal attention of each sequence's last tokens. All three are [tokens, heads, head size].
    fn flash_attention(
        &self,
        queries_keys_values: [&Tensor; 3],
        spans: &Spans,
        window: Option<usize>,
        scale: f32,
    ) -> Result<Tensor>;

    /// Records the launches and products of `work`, with their addresses and scalars, and runs none.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Self::Graph>;
    fn replay(&self, graph: &Self::Graph) -> Result<()>;
}

pub type Download = Box<dyn FnOnce() -> Result<Vec<i32>>>;

pub struct Launch<'a> {
    pub kernel: &'static str,
    pub grid: [usize; 3],
    pub threads: usize,
    pub arguments: &'a [Argument<'a>],
}

/// Tensors are contiguous.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Read(&'a Tensor),
    Write(&'a Tensor),
    Null,
    Int(usize),
    Float(f32),
}

/// How packed queries and keys divide into sequences.
pub struct Spans {
    /// Where each sequence starts, and where the last one ends.
    pub query_starts: Tensor,
    pub key_starts: Tensor,
    pub most_queries: usize,
    pub most_keys: usize,
}
