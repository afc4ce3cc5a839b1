//! One run of every operation.

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tch::{Device, Kind, Tensor};
use weft_core::{
    blocks::BLOCK_TOKENS,
    model::architecture::{Activation, MXFP4_GROUP},
    request::{MirostatMode, Truncation},
};
use weft_engine::executor::{BlockCopy, Draw, Filter, Pick, SampleRow, Sampled, StepPlan, Term};

use super::Shape;
use crate::{
    Dtype,
    ops::{Adjustment, Expert, Ops, Routing, Scoring},
};

/// Outputs, each under its kernel's name.
type Results = Vec<(&'static str, Tensor)>;

/// Runs every operation once on inputs that depend only on the shape.
pub struct Trial<'a, O> {
    ops: &'a O,
    dtype: Dtype,
    shape: &'a Shape,
    random: StdRng,
    results: Results,
}

impl<'a, O: Ops> Trial<'a, O> {
    pub fn new(ops: &'a O, dtype: Dtype, shape: &'a Shape) -> Self {
        Self { ops, dtype, shape, random: StdRng::seed_from_u64(shape.seed), results: Vec::new() }
    }

    pub fn run(mut self) -> Result<(Results, Vec<Sampled>)> {
        self.projections();
        self.attention()?;
        if self.shape.experts > 0 {
            self.experts();
        }
        let rows = sample_rows(self.shape.outputs, &mut self.random);
        let logits = self.ops.rows(&(self.values(rows.len(), self.shape.outputs) * 4.0));
        Ok((self.results, self.ops.sample(&logits, &rows)?.wait()?))
    }

    /// Values that the dtype holds exactly, so that both sides start from the same numbers.
    fn values(&mut self, rows: usize, columns: usize) -> Tensor {
        let values: Vec<f32> = (0..rows * columns).map(|_| self.random.random_range(-2.0..2.0)).collect();
        Tensor::from_slice(&values).view([rows as i64, columns as i64]).to_kind(crate::kind(self.dtype))
    }

    fn rows(&mut self, rows: usize, columns: usize) -> O::Rows {
        self.ops.rows(&self.values(rows, columns))
    }

    fn vector(&mut self, length: usize) -> O::Vector {
        self.ops.vector(&self.values(1, length).get(0))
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

        let (mut residual, weight) = (self.rows(count, inputs), self.vector(inputs));
        self.record("add + norm", ops.add_norm(&mut residual, None, &weight, 1e-5));
        self.record("add + norm", ops.add_norm(&mut residual, Some(&input), &weight, 1e-5));
        self.record("add + norm", residual);

        for cap in [None, Some(1.5)] {
            let mut rows = self.rows(count, inputs);
            ops.adjust(&mut rows, Adjustment { added: Some(&input), bias: Some(&weight), factor: 0.75, cap });
            ops.adjust(&mut rows, Adjustment::times(2.0));
            self.record("bias, scale and cap", rows);
        }

        let heads = self.shape.heads;
        let (mut qkv, weights) =
            (self.rows(count, heads.qkv_width()), self.vector(heads.query_width() + heads.key_width()));
        ops.norm_heads(&mut qkv, &weights, heads.size, 1e-5);
        self.record("head norm", qkv);

        let (gate_up, ups) = (self.rows(count, 2 * outputs), self.rows(count, inputs));
        for activation in
            [Activation::Silu, Activation::Gelu, Activation::Clamped { slope: 1.7, limit: 1.25 }]
        {
            self.record("gated activation", ops.gated_activation(&gate_up, None, activation));
        }
        self.record("gated activation", ops.gated_activation(&input, Some(&ups), Activation::Gelu));
    }

    /// Plain experts with one kind of routing, and MXFP4 ones with the other.
    fn experts(&mut self) {
        let (ops, &Shape { inputs, outputs, experts, .. }) = (self.ops, self.shape);
        let (count, outputs) = (self.shape.sequences.iter().map(|&(_, new)| new).sum(), outputs.min(45));
        for is_packed in [false, true] {
            let inputs = if is_packed { inputs.next_multiple_of(MXFP4_GROUP) } else { inputs };
            let bank: Vec<_> = (0..experts).map(|_| self.expert(outputs, inputs, is_packed)).collect();
            // Coarse logits, so that there are ties.
            let (logits, scales) = (ops.rows(&self.values(count, experts).round()), self.vector(experts));
            let routes = ops.route(
                &logits,
                Routing {
                    chosen: experts.div_ceil(2),
                    renormalizes: is_packed,
                    scales: is_packed.then_some(&scales),
                },
            );
            let dispatched = ops.dispatch(&self.rows(count, inputs), &routes);
            let results = ops.expert_linear(&dispatched, &ops.bank(&bank), &routes);
            self.record(if is_packed { "mxfp4 experts" } else { "experts" }, ops.combine(&results, &routes));
        }
    }

    fn expert(&mut self, outputs: usize, inputs: usize, is_packed: bool) -> Expert {
        if !is_packed {
            return Expert::plain(self.values(outputs, inputs));
        }
        let mut bytes = |each: usize, range: std::ops::RangeInclusive<u8>| {
            let bytes: Vec<_> = (0..outputs * inputs / MXFP4_GROUP * each)
                .map(|_| self.random.random_range(range.clone()))
                .collect();
            Tensor::from_slice(&bytes).view([outputs as i64, -1, each as i64])
        };
        let (weights, scales) = (bytes(MXFP4_GROUP / 2, 0..=255), bytes(1, 123..=127).squeeze_dim(2));
        Expert { weights, scales: Some(scales), bias: Some(self.values(1, outputs).get(0)) }
    }

    /// Caches each sequence's start, moves it to other blocks, and then runs the step that is compared.
    fn attention(&mut self) -> Result<()> {
        let (ops, &Shape { heads, window, ref sequences, .. }) = (self.ops, self.shape);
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
        let mut caches = [ops.cache(heads, window, 2 * blocks as usize)];
        if !first.tokens.is_empty() {
            self.step(&first, &mut caches[0])?;
            let copies: Vec<_> =
                first.blocks.iter().map(|&from| BlockCopy { from, to: from - blocks }).collect();
            ops.copy_blocks(caches.iter_mut(), &copies);
        }
        self.step(&second, &mut caches[0])
    }

    fn step(&mut self, plan: &StepPlan, cache: &mut O::Cache) -> Result<()> {
        let (ops, heads) = (self.ops, self.shape.heads);
        let frequencies = ops.vector(&(self.values(1, heads.size / 2).get(0) / 8.0));
        let table = ops.matrix(&self.values(30, heads.qkv_width()));
        let (queries_table, sinks) =
            (ops.matrix(&self.values(30, heads.query_width())), self.vector(heads.query));
        let scoring = || Scoring {
            scale: 0.8 / (heads.size as f32).sqrt(),
            sinks: self.shape.has_sinks.then_some(&sinks),
        };
        let mut plan = plan.clone();
        if self.shape.window.is_some() {
            // The full pool's tables must play no part.
            (plan.window, plan.windowed_blocks) = (self.shape.window, plan.blocks.clone());
            plan.blocks.fill(0);
        }
        let mut kept = Vec::new();
        let outputs = ops.step(&plan, None, &mut |batch| {
            // The embeddings serve as projections, so that the rows are as many as the batch is padded to.
            let [mut qkv, mut queries] = [&table, &queries_table].map(|table| ops.embed(table, 5..35, batch));
            for rows in [&mut qkv, &mut queries] {
                ops.rotary_cache_write(rows, &ops.rotation(&frequencies, batch), cache, batch);
            }
            let outputs = ops.outputs(ops.attention(&queries, cache, scoring(), batch), batch);
            kept = vec![ops.embed(&table, 5..35, batch), ops.attention(&qkv, cache, scoring(), batch), qkv];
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
