//! Comparing tuned operations with their reference, on inputs of any shape.
//!
//! Workers run this before they serve, `weft doctor` prints it, and the tests run it on many odd shapes.

use anyhow::{Result, bail};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tch::{Device, Kind, Tensor};
use weft_core::{
    blocks::BLOCK_TOKENS,
    request::{MirostatMode, Truncation},
};
use weft_engine::executor::{BlockCopy, Draw, Filter, Pick, SampleRow, Sampled, StepPlan, Term};

use super::{Heads, Ops, reference::Reference};
use crate::Dtype;

#[derive(Clone, Debug)]
pub struct Shape {
    pub heads: Heads,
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
            inputs: 72,
            outputs: 601,
            sequences: vec![(0, 19), (21, 14), (47, 1), (270, 1)],
            seed: 1,
        }
    }

    /// Decodes, with the round widths and the long rows that send kernels down their fast paths.
    pub fn round(heads: Heads) -> Self {
        Self { heads, inputs: 32, outputs: 4352, sequences: vec![(70, 1), (0, 1)], seed: 2 }
    }
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Fails, naming the kernel, unless all agree with their reference.
pub fn require(ops: &impl Ops, dtype: Dtype, heads: Heads) -> Result<()> {
    match survey(ops, dtype, heads)?.into_iter().find(|check| !check.passed()) {
        Some(Check { kernel, error, tolerance }) => bail!(
            "the tuned kernel for {kernel} disagrees with its reference (by {error:.1e}, where {tolerance:.0e} is \
             allowed); --kernels reference serves without it"
        ),
        None => Ok(()),
    }
}

/// Each kernel's worst result on the shapes that are checked at start-up.
pub fn survey(ops: &impl Ops, dtype: Dtype, heads: Heads) -> Result<Vec<Check>> {
    let mut checks = compare(ops, dtype, &Shape::small(heads))?;
    compare(ops, dtype, &Shape::round(heads))?.into_iter().for_each(|check| keep_worst(&mut checks, check));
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

/// Outputs, each under its kernel's name.
type Results = Vec<(&'static str, Tensor)>;

/// Runs every operation once on inputs that depend only on the shape.
struct Trial<'a, O> {
    ops: &'a O,
    dtype: Dtype,
    shape: &'a Shape,
    random: StdRng,
    results: Results,
}

impl<'a, O: Ops> Trial<'a, O> {
    fn new(ops: &'a O, dtype: Dtype, shape: &'a Shape) -> Self {
        Self { ops, dtype, shape, random: StdRng::seed_from_u64(shape.seed), results: Vec::new() }
    }

    fn run(mut self) -> Result<(Results, Vec<Sampled>)> {
        self.projections();
        self.attention()?;
        let rows = sample_rows(self.shape.outputs, &mut self.random);
        let logits = self.ops.rows(&(self.values(rows.len(), self.shape.outputs) * 4.0));
        Ok((self.results, self.ops.sample(&logits, &rows)?.wait()?))
    }

    /// Values that the dtype holds exactly, so that both sides start from the same numbers.
    fn values(&mut self, rows: usize, columns: usize) -> Tensor {
        let values: Vec<f32> = (0..rows * columns).map(|_| self.random.random_range(-2.0..2.0)).collect();
        Tensor::from_slice(&values).view([rows as i64, columns as i64]).to_kind(self.dtype.kind())
    }

    fn rows(&mut self, rows: usize, columns: usize) -> O::Rows {
        self.ops.rows(&self.values(rows, columns))
    }

    fn read(&self, rows: &mut O::Rows) -> Tensor {
        self.ops.with_tensor(rows, |tensor| tensor.to_device_(Device::Cpu, Kind::Float, false, true))
    }

    fn record(&mut self, kernel: &'static str, mut rows: O::Rows) {
        self.results.push((kernel, self.read(&mut rows)));
    }

    fn projections(&mut self) {
        let (ops, &Shape { inputs, outputs, .. }) = (self.ops, self.shape);
        let count = self.shape.sequences.iter().map(|&(_, new)| new).sum();
        let (input, weights) = (self.rows(count, inputs), ops.matrix(&self.values(outputs, inputs)));
        self.record("linear", ops.linear(&input, &weights));

        let (mut residual, weight) = (self.rows(count, inputs), ops.vector(&self.values(1, inputs).get(0)));
        self.record("add + norm", ops.add_norm(&mut residual, None, &weight, 1e-5));
        self.record("add + norm", ops.add_norm(&mut residual, Some(&input), &weight, 1e-5));
        self.record("add + norm", residual);

        let gate_up = self.rows(count, 2 * outputs);
        self.record("gated activation", ops.gated_activation(&gate_up));
    }

    /// Caches each sequence's start, moves it to other blocks, and then runs the step that is compared.
    fn attention(&mut self) -> Result<()> {
        let (ops, Shape { heads, sequences, .. }) = (self.ops, self.shape);
        let lengths = sequences.iter().map(|(cached, new)| (cached + new).div_ceil(BLOCK_TOKENS));
        let blocks = lengths.clone().sum::<usize>() as u32;
        let mut free: Vec<_> = (0..blocks).collect();
        free.shuffle(&mut self.random);

        let (mut first, mut second) = (StepPlan::default(), StepPlan::default());
        for (&(cached, new), length) in sequences.iter().zip(lengths) {
            let table = free.split_off(free.len() - length);
            let tokens: Vec<_> = (0..cached + new).map(|_| self.random.random_range(0..40)).collect();
            if cached > 0 {
                first.push(
                    &tokens[..cached],
                    0,
                    &table.iter().map(|block| block + blocks).collect::<Vec<_>>(),
                    0,
                );
            }
            second.push(&tokens[cached..], cached, &table, 1);
        }
        let mut caches = [ops.cache(*heads, 2 * blocks as usize)];
        if !first.tokens.is_empty() {
            self.step(&first, &mut caches[0])?;
            let copies: Vec<_> =
                first.blocks.iter().map(|&from| BlockCopy { from, to: from - blocks }).collect();
            ops.copy_blocks(&mut caches, &copies);
        }
        self.step(&second, &mut caches[0])
    }

    fn step(&mut self, plan: &StepPlan, cache: &mut O::Cache) -> Result<()> {
        let (ops, heads) = (self.ops, self.shape.heads);
        let frequencies = ops.vector(&(self.values(1, heads.size / 2).get(0) / 8.0));
        let table = ops.matrix(&self.values(30, heads.qkv_width()));
        let mut kept = Vec::new();
        let outputs = ops.step(plan, None, &mut |batch| {
            // The embeddings serve as projections, so that the rows are as many as the batch is padded to.
            let mut qkv = ops.embed(&table, 5..35, batch);
            ops.rotary_cache_write(&mut qkv, &ops.rotation(&frequencies, batch), cache, batch);
            let outputs = ops.outputs(ops.attention(&qkv, cache, batch), batch);
            kept = vec![ops.embed(&table, 5..35, batch), ops.attention(&qkv, cache, batch), qkv];
            Ok(outputs)
        })?;
        let [embedded, attended, qkv] =
            [0, 1, 2].map(|at| self.read(&mut kept[at]).narrow(0, 0, plan.tokens.len() as i64));
        self.results.push(("embedding", embedded));
        self.results.push(("rotary + cache write", qkv.narrow(1, 0, heads.query_width() as i64)));
        self.results.push(("attention", attended));
        if let Some(outputs) = outputs {
            self.record("attention", outputs);
        }
        Ok(())
    }
}

/// A row for each way through the sampler.
fn sample_rows(vocab_size: usize, random: &mut StdRng) -> Vec<SampleRow> {
    let none = Truncation::default();
    let all = Truncation {
        top_k: Some(90),
        top_p: Some(0.97),
        min_p: Some(0.01),
        tail_free: Some(0.95),
        typical_p: Some(0.9),
    };
    let truncations = [
        none,
        Truncation { top_k: Some(5), ..none },
        Truncation { top_p: Some(0.6), ..none },
        Truncation { min_p: Some(0.3), ..none },
        Truncation { tail_free: Some(0.7), ..none },
        Truncation { typical_p: Some(0.4), ..none },
        all,
    ];
    let mirostats =
        [MirostatMode::Zipf, MirostatMode::Surprise].map(|mode| Filter::Mirostat { mode, mu: 6.0 });
    let filters = truncations.map(Filter::Truncation).into_iter().chain(mirostats);
    let draws: Vec<_> = filters
        .map(|filter| Pick::Draw(Draw { temperature: 0.9, filter, noise_key: random.random() }))
        .collect();

    let mut rows = Vec::new();
    for pick in [Pick::Given(vocab_size as u32 - 1), Pick::Best, Pick::Candidates(6)].into_iter().chain(draws)
    {
        rows.push(SampleRow { pick, ..SampleRow::UNUSED });
        let mask = Some((0..vocab_size.div_ceil(32)).map(|_| random.random()).collect());
        let term =
            |token| Term { token, bias: random.random_range(-3.0..3.0), repetition: 1.3, penalty: 0.25 };
        let terms = (0..vocab_size as u32).step_by(3).map(term).collect();
        rows.push(SampleRow { mask, terms, pick, logprobs: Some(3) });
    }
    rows.push(SampleRow {
        mask: Some(vec![0; vocab_size.div_ceil(32)].into()),
        pick: Pick::Best,
        ..SampleRow::UNUSED
    });
    rows
}
