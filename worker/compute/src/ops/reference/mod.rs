//! Every operation in plain libtorch calls: the oracle for the tuned forms, and the path for hardware
//! that has none. Its results may differ in the last bits with the batch.

mod experts;
mod sampler;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use weft_core::{
    blocks::{BLOCK_TOKENS, Pool},
    model::architecture::Activation,
};
use weft_engine::executor::{BlockCopy, Chunk, SampleRow, Samples, StepPlan};

use self::experts::Routes;
pub use self::{experts::TensorBank, sampler::survivors};
use super::{Adjustment, Expert, Forward, Heads, Ops, Routing, Scoring};
use crate::{Dtype, parallel::Collective};

#[derive(Clone, Copy)]
pub struct Reference {
    pub device: Device,
    pub dtype: Dtype,
}

/// Keys and values of shape [slots, key heads, head size].
pub struct TensorCache {
    pub heads: Heads,
    pub window: Option<usize>,
    pub keys: Tensor,
    pub values: Tensor,
}

pub struct ReferenceBatch {
    tokens: Tensor,
    positions: Tensor,
    outputs: Tensor,
    /// For each pool that the model has.
    places: Vec<Places>,
}

struct Places {
    slots: Tensor,
    /// Each chunk's rows, and the slots of all that they see.
    chunks: Vec<(Range<usize>, Tensor)>,
}

impl TensorCache {
    pub fn new(
        heads: Heads,
        window: Option<usize>,
        blocks: usize,
        allocate: impl Fn(&[i64]) -> Tensor,
    ) -> Self {
        let shape = [blocks * BLOCK_TOKENS, heads.key, heads.size].map(|size| size as i64);
        Self { heads, window, keys: allocate(&shape), values: allocate(&shape) }
    }
}

impl Reference {
    fn indices(&self, values: impl Iterator<Item = usize>) -> Tensor {
        Tensor::from_slice(&values.map(|value| value as i64).collect::<Vec<_>>()).to(self.device)
    }

    fn copied(&self, tensor: &Tensor, kind: Kind) -> Tensor {
        tensor.contiguous().to_device_(self.device, kind, false, true)
    }
}

/// Splits a fused projection into queries, keys and values of shape [tokens, heads, head size].
pub fn split_heads(qkv: &Tensor, heads: Heads) -> [Tensor; 3] {
    let by_head = qkv.view([qkv.size()[0], -1, heads.size as i64]);
    let (query, key) = (heads.query as i64, (by_head.size()[1] - heads.query as i64) / 2);
    [by_head.narrow(1, 0, query), by_head.narrow(1, query, key), by_head.narrow(1, query + key, key)]
}

/// Attention of a sequence's last tokens over all of it, or a window. The tensors are [tokens, heads, head size].
pub fn causal_attention(
    [queries, keys, values]: [&Tensor; 3],
    window: Option<usize>,
    scoring: &Scoring<Tensor>,
) -> Tensor {
    let ((new, heads, _), all) = (queries.size3().expect("queries have three dimensions"), keys.size()[0]);
    let behind = window.map_or(all, |window| window as i64);
    let visible =
        Tensor::ones([new, all], (Kind::Bool, queries.device())).tril(all - new).triu(all - new - behind + 1);
    let [query, mut key, mut value] = [queries, keys, values].map(|part| part.transpose(0, 1).unsqueeze(0));
    let mut mask = visible.shallow_clone();
    // A sink is a key and a value of zeros, whose score comes from the mask.
    if let Some(sinks) = scoring.sinks {
        [key, value] = [key, value].map(|part| part.constant_pad_nd([0, 0, 0, 1]));
        let of_keys = visible.to_kind(Kind::Float).log().expand([heads, new, all], false);
        mask = Tensor::cat(&[of_keys, sinks.view([heads, 1, 1]).expand([heads, new, 1], false)], 2)
            .to_kind(query.kind())
            .unsqueeze(0);
    }
    let scale = Some(f64::from(scoring.scale));
    Tensor::scaled_dot_product_attention(&query, &key, &value, Some(&mask), 0.0, false, scale, true)
        .squeeze_dim(0)
        .transpose(0, 1)
}

pub fn copy_blocks<'a>(caches: impl Iterator<Item = &'a mut TensorCache>, from: &Tensor, to: &Tensor) {
    for cache in caches {
        for part in [&cache.keys, &cache.values] {
            let mut blocks = part.view([-1, (BLOCK_TOKENS * cache.heads.key_width()) as i64]);
            let _ = blocks.index_copy_(0, to, &blocks.index_select(0, from));
        }
    }
}

fn normed(values: &Tensor, weight: &Tensor, epsilon: f32) -> Tensor {
    let wide = values.to_kind(Kind::Float);
    let scale = (wide.square().mean_dim(-1, true, None) + f64::from(epsilon)).rsqrt();
    (wide * scale * weight).to_kind(values.kind())
}

fn rotated(heads: &Tensor, rotation: &Tensor) -> Tensor {
    let (halves, waves) = (heads.to_kind(Kind::Float).chunk(2, 2), rotation.unsqueeze(1).chunk(2, 2));
    let (first, second, cos, sin) = (&halves[0], &halves[1], &waves[0], &waves[1]);
    Tensor::cat(&[first * cos - second * sin, second * cos + first * sin], 2).to_kind(heads.kind())
}

impl Ops for Reference {
    type Rows = Tensor;
    type Matrix = Tensor;
    type Vector = Tensor;
    type Cache = TensorCache;
    type Bank = TensorBank;
    type Routes = Routes;
    type Batch = ReferenceBatch;

    fn matrix(&self, weights: &Tensor) -> Tensor {
        self.copied(weights, crate::kind(self.dtype))
    }

    fn vector(&self, values: &Tensor) -> Tensor {
        self.copied(values, Kind::Float)
    }

    fn bank(&self, experts: &[Expert]) -> TensorBank {
        TensorBank::new(self, experts)
    }

    fn cache(&self, heads: Heads, window: Option<usize>, blocks: usize) -> TensorCache {
        TensorCache::new(heads, window, blocks, |shape| {
            Tensor::empty(shape, (crate::kind(self.dtype), self.device))
        })
    }

    fn rows(&self, values: &Tensor) -> Tensor {
        self.matrix(values)
    }

    fn with_tensor<T>(&self, rows: &mut Tensor, borrower: impl FnOnce(&Tensor) -> T) -> T {
        borrower(rows)
    }

    fn step(
        &self,
        plan: &StepPlan,
        _: Option<&dyn Collective>,
        forward: &mut Forward<Self>,
    ) -> Result<Option<Tensor>> {
        let places = |window| {
            let seen =
                |chunk: &Chunk| self.indices(plan.slots_of(chunk, Pool::of(window), chunk.visible(window)));
            Places {
                slots: self.indices(plan.slots(Pool::of(window))),
                chunks: plan.chunks.iter().map(|chunk| (chunk.tokens.clone(), seen(chunk))).collect(),
            }
        };
        forward(&ReferenceBatch {
            tokens: self.indices(plan.tokens.iter().map(|&token| token as usize)),
            positions: self.indices(plan.positions()),
            outputs: self.indices(plan.outputs.iter().copied()),
            places: plan.windows().map(places).collect(),
        })
    }

    fn copy_blocks<'a>(&self, caches: impl Iterator<Item = &'a mut TensorCache>, copies: &[BlockCopy]) {
        let from = self.indices(copies.iter().map(|copy| copy.from as usize));
        copy_blocks(caches, &from, &self.indices(copies.iter().map(|copy| copy.to as usize)));
    }

    fn embed(&self, table: &Tensor, tokens: Range<usize>, batch: &ReferenceBatch) -> Tensor {
        let local = &batch.tokens - tokens.start as i64;
        let held = local.clamp(0, tokens.len() as i64 - 1);
        table.index_select(0, &held).masked_fill(&held.ne_tensor(&local).unsqueeze(1), 0.0)
    }

    fn rotation(&self, frequencies: &Tensor, batch: &ReferenceBatch) -> Tensor {
        let angles = batch.positions.to_kind(Kind::Float).outer(frequencies);
        Tensor::cat(&[angles.cos(), angles.sin()], 1)
    }

    fn outputs(&self, rows: Tensor, batch: &ReferenceBatch) -> Option<Tensor> {
        (batch.outputs.numel() > 0).then(|| rows.index_select(0, &batch.outputs))
    }

    fn linear(&self, input: &Tensor, weights: &Tensor) -> Tensor {
        input.linear::<Tensor>(weights, None)
    }

    fn add_norm(
        &self,
        residual: &mut Tensor,
        delta: Option<&Tensor>,
        weight: &Tensor,
        epsilon: f32,
    ) -> Tensor {
        if let Some(delta) = delta {
            *residual += delta;
        }
        normed(residual, weight, epsilon)
    }

    fn adjust(&self, rows: &mut Tensor, Adjustment { added, bias, factor, cap }: Adjustment<Self>) {
        let sum = [added, bias].into_iter().flatten().fold(rows.to_kind(Kind::Float), |sum, term| sum + term);
        let scaled = sum * f64::from(factor);
        rows.copy_(&cap.map(f64::from).map(|cap| (&scaled / cap).tanh() * cap).unwrap_or(scaled));
    }

    fn norm_heads(&self, qkv: &mut Tensor, weights: &Tensor, head_size: usize, epsilon: f32) {
        let weights = weights.view([-1, head_size as i64]);
        let mut heads = qkv.view([qkv.size()[0], -1, head_size as i64]).narrow(1, 0, weights.size()[0]);
        heads.copy_(&normed(&heads, &weights, epsilon));
    }

    fn rotary_cache_write(
        &self,
        qkv: &mut Tensor,
        rotation: &Tensor,
        cache: &mut TensorCache,
        batch: &ReferenceBatch,
    ) {
        let [mut queries, keys, values] = split_heads(qkv, cache.heads);
        queries.copy_(&rotated(&queries, rotation));
        if keys.numel() > 0 {
            let slots = &batch.places[Pool::of(cache.window) as usize].slots;
            let _ = cache.keys.index_copy_(0, slots, &rotated(&keys, rotation));
            let _ = cache.values.index_copy_(0, slots, &values);
        }
    }

    fn attention(
        &self,
        qkv: &Tensor,
        cache: &TensorCache,
        scoring: Scoring<Tensor>,
        batch: &ReferenceBatch,
    ) -> Tensor {
        let [queries, ..] = split_heads(qkv, cache.heads);
        let attend = |(rows, slots): &(Range<usize>, Tensor)| {
            let queries = queries.narrow(0, rows.start as i64, rows.len() as i64);
            let [keys, values] = [&cache.keys, &cache.values].map(|part| part.index_select(0, slots));
            causal_attention([&queries, &keys, &values], cache.window, &scoring)
        };
        let chunks = &batch.places[Pool::of(cache.window) as usize].chunks;
        Tensor::cat(&chunks.iter().map(attend).collect::<Vec<_>>(), 0).flatten(1, 2)
    }

    fn gated_activation(&self, gates: &Tensor, ups: Option<&Tensor>, activation: Activation) -> Tensor {
        let halves =
            ups.map_or_else(|| gates.chunk(2, 1), |ups| vec![gates.shallow_clone(), ups.shallow_clone()]);
        let (gates, ups) = (&halves[0], &halves[1]);
        match activation {
            Activation::Silu => gates.silu() * ups,
            Activation::Gelu => gates.gelu("tanh") * ups,
            Activation::Clamped { slope, limit } => {
                let (limit, gates) = (f64::from(limit), gates.clamp_max(f64::from(limit)));
                (&gates * f64::from(slope)).sigmoid() * gates * (ups.clamp(-limit, limit) + 1.0)
            }
        }
    }

    fn route(&self, logits: &Tensor, routing: Routing<Tensor>) -> Routes {
        Routes::new(logits, routing)
    }

    fn dispatch(&self, rows: &Tensor, routes: &Routes) -> Tensor {
        routes.dispatch(rows)
    }

    fn expert_linear(&self, input: &Tensor, bank: &TensorBank, routes: &Routes) -> Tensor {
        routes.multiply(self, input, bank)
    }

    fn combine(&self, rows: &Tensor, routes: &Routes) -> Tensor {
        routes.combine(rows)
    }

    fn sample(&self, logits: &Tensor, rows: &[SampleRow]) -> Result<Samples> {
        let logits = logits.to_kind(Kind::Float);
        Ok(Samples::Ready(
            rows.iter().zip(0..).map(|(row, index)| sampler::sample(&logits.get(index), row)).collect(),
        ))
    }
}
