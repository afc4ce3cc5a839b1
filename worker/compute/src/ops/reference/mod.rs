//! Every operation in plain libtorch calls: the oracle for the tuned forms, and the path for hardware
//! that has none. Its results may differ in the last bits with the batch.

mod sampler;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};
use weft_core::blocks::BLOCK_TOKENS;
use weft_engine::executor::{BlockCopy, SampleRow, Samples, StepPlan};

pub use self::sampler::survivors;
use super::{Forward, Heads, Ops};
use crate::{Dtype, parallel::Collective};

#[derive(Clone, Copy)]
pub struct Reference {
    pub device: Device,
    pub dtype: Dtype,
}

/// Keys and values of shape [slots, key heads, head size].
pub struct TensorCache {
    pub heads: Heads,
    pub keys: Tensor,
    pub values: Tensor,
}

pub struct ReferenceBatch {
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    outputs: Tensor,
    /// Each chunk's rows, and the slots of its whole sequence.
    chunks: Vec<(Range<usize>, Tensor)>,
}

impl TensorCache {
    pub fn new(heads: Heads, blocks: usize, allocate: impl Fn(&[i64]) -> Tensor) -> Self {
        let shape = [blocks * BLOCK_TOKENS, heads.key, heads.size].map(|size| size as i64);
        Self { heads, keys: allocate(&shape), values: allocate(&shape) }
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
    let (query, key) = (heads.query as i64, heads.key as i64);
    [by_head.narrow(1, 0, query), by_head.narrow(1, query, key), by_head.narrow(1, query + key, key)]
}

/// Attention of a sequence's last tokens over all of it. All tensors are [tokens, heads, head size].
pub fn causal_attention(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Tensor {
    let (new, all) = (queries.size()[0], keys.size()[0]);
    let visible = Tensor::ones([new, all], (Kind::Bool, queries.device())).tril(all - new);
    let [query, key, value] = [queries, keys, values].map(|part| part.transpose(0, 1).unsqueeze(0));
    let attended =
        Tensor::scaled_dot_product_attention(&query, &key, &value, Some(&visible), 0.0, false, None, true);
    attended.squeeze_dim(0).transpose(0, 1)
}

pub fn copy_blocks(caches: &[TensorCache], from: &Tensor, to: &Tensor) {
    for cache in caches {
        for part in [&cache.keys, &cache.values] {
            let mut blocks = part.view([-1, (BLOCK_TOKENS * cache.heads.key_width()) as i64]);
            let _ = blocks.index_copy_(0, to, &blocks.index_select(0, from));
        }
    }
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
    type Batch = ReferenceBatch;

    fn matrix(&self, weights: &Tensor) -> Tensor {
        self.copied(weights, self.dtype.kind())
    }

    fn vector(&self, values: &Tensor) -> Tensor {
        self.copied(values, Kind::Float)
    }

    fn cache(&self, heads: Heads, blocks: usize) -> TensorCache {
        TensorCache::new(heads, blocks, |shape| Tensor::empty(shape, (self.dtype.kind(), self.device)))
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
        let context = |chunk| self.indices(plan.slots_of(chunk, 0..chunk.positions().end));
        forward(&ReferenceBatch {
            tokens: self.indices(plan.tokens.iter().map(|&token| token as usize)),
            positions: self.indices(plan.positions()),
            slots: self.indices(plan.slots()),
            outputs: self.indices(plan.outputs.iter().copied()),
            chunks: plan.chunks.iter().map(|chunk| (chunk.tokens.clone(), context(chunk))).collect(),
        })
    }

    fn copy_blocks(&self, caches: &mut [TensorCache], copies: &[BlockCopy]) {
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
        let wide = residual.to_kind(Kind::Float);
        let scale = (wide.square().mean_dim(1, true, None) + f64::from(epsilon)).rsqrt();
        (wide * scale * weight).to_kind(residual.kind())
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
        let _ = cache.keys.index_copy_(0, &batch.slots, &rotated(&keys, rotation));
        let _ = cache.values.index_copy_(0, &batch.slots, &values);
    }

    fn attention(&self, qkv: &Tensor, cache: &TensorCache, batch: &ReferenceBatch) -> Tensor {
        let [queries, ..] = split_heads(qkv, cache.heads);
        let attend = |(rows, slots): &(Range<usize>, Tensor)| {
            let queries = queries.narrow(0, rows.start as i64, rows.len() as i64);
            causal_attention(
                &queries,
                &cache.keys.index_select(0, slots),
                &cache.values.index_select(0, slots),
            )
        };
        Tensor::cat(&batch.chunks.iter().map(attend).collect::<Vec<_>>(), 0).flatten(1, 2)
    }

    fn gated_activation(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
    }

    fn sample(&self, logits: &Tensor, rows: &[SampleRow]) -> Result<Samples> {
        let logits = logits.to_kind(Kind::Float);
        Ok(Samples::Ready(
            rows.iter().zip(0..).map(|(row, index)| sampler::sample(&logits.get(index), row)).collect(),
        ))
    }
}
