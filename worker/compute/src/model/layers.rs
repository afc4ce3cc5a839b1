//! The layers that models are made of, each holding one rank's share of its weights.
//!
//! A layer splits its first projection by output and its second by input, so that it needs one sum
//! over the ranks, at its end.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use super::{Checkpoint, ModelConfig};
use crate::{
    ops::{Heads, Ops},
    parallel::{HeadShare, Rank},
};

/// Puts one rank's weights on its device.
pub struct Loader<'a, O> {
    pub rank: &'a Rank<O>,
    pub checkpoint: &'a Checkpoint,
    pub config: &'a ModelConfig,
}

pub struct Norm<O: Ops> {
    weight: O::Vector,
    epsilon: f32,
}

pub struct Attention<O: Ops> {
    pub heads: Heads,
    qkv: O::Matrix,
    output: O::Matrix,
}

pub struct GatedMlp<O: Ops> {
    gate_up: O::Matrix,
    down: O::Matrix,
}

/// The embeddings or the head: one row for each token of this rank's part of the vocabulary.
pub struct TokenTable<O: Ops> {
    rows: O::Matrix,
    tokens: Range<usize>,
    vocab_size: usize,
}

impl<O: Ops> Loader<'_, O> {
    pub fn norm(&self, name: &str) -> Result<Norm<O>> {
        let weight = self.checkpoint.vector(&format!("{name}.weight"), self.config.hidden_size)?;
        Ok(Norm { weight: self.rank.ops.vector(&weight), epsilon: self.config.norm_epsilon })
    }

    pub fn attention(&self, name: &str) -> Result<Attention<O>> {
        let all = self.config.heads;
        let HeadShare { heads, query_columns, key_columns } = HeadShare::new(all, self.rank.shard);
        let qkv = [
            self.outputs(&format!("{name}.q_proj"), all.query_width(), query_columns.clone())?,
            self.outputs(&format!("{name}.k_proj"), all.key_width(), key_columns.clone())?,
            self.outputs(&format!("{name}.v_proj"), all.key_width(), key_columns)?,
        ];
        Ok(Attention {
            heads,
            qkv: self.rank.ops.matrix(&Tensor::cat(&qkv, 0)),
            output: self.by_inputs(&format!("{name}.o_proj"), all.query_width(), query_columns)?,
        })
    }

    pub fn gated_mlp(&self, name: &str) -> Result<GatedMlp<O>> {
        let width = self.config.intermediate_size;
        let share = self.rank.shard.of(width);
        let gate_up = [
            self.outputs(&format!("{name}.gate_proj"), width, share.clone())?,
            self.outputs(&format!("{name}.up_proj"), width, share.clone())?,
        ];
        Ok(GatedMlp {
            gate_up: self.rank.ops.matrix(&Tensor::cat(&gate_up, 0)),
            down: self.by_inputs(&format!("{name}.down_proj"), width, share)?,
        })
    }

    pub fn token_table(&self, name: &str) -> Result<TokenTable<O>> {
        let vocab_size = self.config.vocab_size;
        let tokens = self.rank.shard.of(vocab_size);
        Ok(TokenTable {
            rows: self.rank.ops.matrix(&self.outputs(name, vocab_size, tokens.clone())?),
            tokens,
            vocab_size,
        })
    }

    /// Some outputs of a projection from the hidden state.
    fn outputs(&self, name: &str, width: usize, share: Range<usize>) -> Result<Tensor> {
        let hidden = self.config.hidden_size;
        self.checkpoint.matrix(&format!("{name}.weight"), [width, hidden], share, 0..hidden)
    }

    /// A projection onto the hidden state, for some of its inputs.
    fn by_inputs(&self, name: &str, width: usize, share: Range<usize>) -> Result<O::Matrix> {
        let hidden = self.config.hidden_size;
        Ok(self.rank.ops.matrix(&self.checkpoint.matrix(
            &format!("{name}.weight"),
            [hidden, width],
            0..hidden,
            share,
        )?))
    }
}

impl<O: Ops> Norm<O> {
    pub fn forward(&self, rank: &Rank<O>, residual: &mut O::Rows, delta: Option<&O::Rows>) -> O::Rows {
        rank.ops.add_norm(residual, delta, &self.weight, self.epsilon)
    }
}

impl<O: Ops> Attention<O> {
    pub fn attend(
        &self,
        rank: &Rank<O>,
        input: &O::Rows,
        rotation: &O::Rows,
        cache: &mut O::Cache,
        batch: &O::Batch,
    ) -> O::Rows {
        let mut qkv = rank.ops.linear(input, &self.qkv);
        rank.ops.rotary_cache_write(&mut qkv, rotation, cache, batch);
        rank.ops.attention(&qkv, cache, batch)
    }

    pub fn project(&self, rank: &Rank<O>, attended: &O::Rows) -> Result<O::Rows> {
        rank.sum(rank.ops.linear(attended, &self.output))
    }
}

impl<O: Ops> GatedMlp<O> {
    pub fn forward(&self, rank: &Rank<O>, input: &O::Rows) -> Result<O::Rows> {
        let ops = &rank.ops;
        rank.sum(ops.linear(&ops.gated_activation(&ops.linear(input, &self.gate_up)), &self.down))
    }
}

impl<O: Ops> TokenTable<O> {
    pub fn embed(&self, rank: &Rank<O>, batch: &O::Batch) -> Result<O::Rows> {
        rank.sum(rank.ops.embed(&self.rows, self.tokens.clone(), batch))
    }

    /// The logits of the whole vocabulary, on rank 0.
    pub fn logits(&self, rank: &Rank<O>, hidden: &O::Rows) -> Result<Option<O::Rows>> {
        rank.gather(rank.ops.linear(hidden, &self.rows), self.vocab_size)
    }
}
