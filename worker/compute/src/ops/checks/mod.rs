//! Comparing tuned operations with their reference, on inputs of any shape.
//!
//! Workers run this before they serve, `weft doctor` prints it, and the tests run it on many odd shapes.

mod trial;

use anyhow::{Result, bail};
use tch::{Device, Tensor};
use weft_core::model::architecture::{Architecture, Feed, HeadShare, Shard};
use weft_engine::executor::Sampled;

use self::trial::Trial;
use super::{Heads, Ops, cuda::MOST_DECODES, reference::Reference};
use crate::Dtype;

/// It ends inside a block, and inside the small shape's chunks.
const SHORT_WINDOW: usize = 18;
const FEW_EXPERTS: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub heads: Heads,
    pub window: Option<usize>,
    pub has_sinks: bool,
    /// How many there are, which may be none.
    pub experts: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// For each sequence, the tokens that are cached first and the tokens of the compared step.
    pub sequences: Vec<(usize, usize)>,
    pub seed: u64,
}

pub struct Check {
    pub kernel: &'static str,
    /// The largest difference, as a fraction of the largest value. For the sampler, the rows that differ.
    pub error: f64,
    pub tolerance: f64,
}

impl Shape {
    /// Small, but with a ragged edge everywhere: prompts, a resumed chunk and decodes, over several blocks.
    pub fn small(heads: Heads) -> Self {
        Self {
            heads,
            window: None,
            has_sinks: false,
            experts: 0,
            inputs: 72,
            outputs: 601,
            sequences: vec![(0, 19), (21, 14), (47, 1), (270, 1)],
            seed: 1,
        }
    }

    /// Decodes, with the round widths and the long rows that send kernels down their fast paths.
    fn round(&self) -> Self {
        Self {
            inputs: 32,
            outputs: 4352,
            experts: self.experts.min(2),
            sequences: vec![(70, 1), (0, 1)],
            seed: 2,
            ..*self
        }
    }

    /// More tokens than any decode step has, for which a GPU multiplies experts in another way.
    fn long(&self) -> Self {
        let heads = Heads { query: 1, key: 1, size: 8 };
        Self {
            experts: self.experts,
            inputs: 8,
            outputs: 8,
            sequences: vec![(0, MOST_DECODES + 1)],
            ..Self::small(heads)
        }
    }

    /// With their round and long forms, these reach every way through the operations.
    pub fn of_all_kinds() -> [Self; 4] {
        let small = |query, key, size| Self::small(Heads { query, key, size });
        [
            small(8, 2, 128),
            Self { window: Some(SHORT_WINDOW), ..small(2, 1, 64) },
            Self { window: Some(SHORT_WINDOW), has_sinks: true, experts: FEW_EXPERTS, ..small(2, 1, 20) },
            small(2, 1, 512),
        ]
    }

    /// A shape for each kind of layer that one rank of a model has.
    pub fn for_model(model: &Architecture, shard: Shard) -> Vec<Self> {
        let experts =
            if model.feeds().any(|feed| matches!(feed, Feed::Experts(_))) { FEW_EXPERTS } else { 0 };
        let mut shapes = Vec::new();
        for attention in model.layers.iter().map(|layer| &layer.attention) {
            let (window, has_sinks) = (attention.is_windowed.then_some(SHORT_WINDOW), attention.has_sinks);
            let shape = Self {
                window,
                has_sinks,
                experts,
                ..Self::small(HeadShare::new(attention.heads, shard).heads)
            };
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        shapes
    }
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Fails, naming the kernel, unless all agree with their reference.
pub fn require(ops: &impl Ops, dtype: Dtype, shapes: &[Shape]) -> Result<()> {
    match survey(ops, dtype, shapes)?.into_iter().find(|check| !check.passed()) {
        Some(Check { kernel, error, tolerance }) => bail!(
            "the tuned kernel for {kernel} disagrees with its reference (by {error:.1e}, where {tolerance:.0e} is \
             allowed); --kernels reference serves without it"
        ),
        None => Ok(()),
    }
}

/// Each kernel's worst result on these shapes, and on their round and long forms.
pub fn survey(ops: &impl Ops, dtype: Dtype, shapes: &[Shape]) -> Result<Vec<Check>> {
    let (mut checks, long) = (Vec::new(), shapes.iter().find(|shape| shape.experts > 0).map(Shape::long));
    for shape in shapes.iter().flat_map(|shape| [shape.clone(), shape.round()]).chain(long) {
        compare(ops, dtype, &shape)?.into_iter().for_each(|check| keep_worst(&mut checks, check));
    }
    Ok(checks)
}

fn keep_worst(checks: &mut Vec<Check>, new: Check) {
    match checks.iter_mut().find(|check| check.kernel == new.kernel) {
        Some(check) => check.error = check.error.max(new.error),
        None => checks.push(new),
    }
}

pub fn compare(ops: &impl Ops, dtype: Dtype, shape: &Shape) -> Result<Vec<Check>> {
    let tolerance = match dtype {
        Dtype::Bf16 => 2e-2,
        Dtype::F16 => 3e-3,
        Dtype::F32 => 2e-5,
    };
    let (tuned, tuned_samples) = Trial::new(ops, dtype, shape).run()?;
    let (expected, expected_samples) =
        Trial::new(&Reference { device: Device::Cpu, dtype: Dtype::F32 }, dtype, shape).run()?;
    let mut checks = Vec::new();
    for ((kernel, tuned), (_, expected)) in tuned.into_iter().zip(expected) {
        let largest = |tensor: Tensor| tensor.abs().max().double_value(&[]);
        let error = largest(&tuned - &expected) / largest(expected).max(1e-6);
        let error = if error.is_nan() { f64::INFINITY } else { error };
        keep_worst(&mut checks, Check { kernel, error, tolerance });
    }
    let differing = tuned_samples.iter().zip(&expected_samples).filter(|(a, b)| !agree(a, b)).count();
    checks.push(Check { kernel: "sampling", error: differing as f64, tolerance: 0.0 });
    Ok(checks)
}

/// Whether two samples have the same tokens, and logprobs that differ only by rounding.
pub fn agree(a: &Sampled, b: &Sampled) -> bool {
    let (Ok(a), Ok(b)) = (a, b) else { return a == b };
    let entries = |sample: &weft_engine::executor::Sample| {
        let ranked = sample.top.iter().chain(&sample.candidates).map(|ranked| (ranked.token, ranked.logprob));
        [(sample.token, sample.logprob), (0, sample.surprise)].into_iter().chain(ranked).collect::<Vec<_>>()
    };
    let (a, b) = (entries(a), entries(b));
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0 == b.0 && (a.1 == b.1 || (a.1 - b.1).abs() < 1e-3))
}
