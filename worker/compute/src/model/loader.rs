//! Putting one rank's share of the weights on its device, as the simple parts that layers are made of.
//!
//! A block splits its first projection by output and its second by input, so that it needs one sum over
//! the ranks, at its end.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};
use weft_core::model::architecture::Architecture;

use super::{Checkpoint, weights::cut};
use crate::{
    ops::{Adjustment, Ops},
    parallel::Rank,
};

pub struct Loader<'a, O> {
    pub rank: &'a Rank<O>,
    pub checkpoint: &'a Checkpoint,
    pub model: &'a Architecture,
    /// What the names of tensors begin with.
    pub prefix: String,
}

pub struct Norm<O: Ops> {
    weight: O::Vector,
    epsilon: f32,
}

pub struct Linear<O: Ops> {
    weights: O::Matrix,
    bias: Option<O::Vector>,
}

/// Some outputs of a projection from the hidden state.
pub struct Outputs<'a> {
    pub name: &'a str,
    pub width: usize,
    pub share: Range<usize>,
}

/// Embeddings or the head: one row for each token of this rank's part of the vocabulary.
pub struct TokenTable<O: Ops> {
    rows: O::Matrix,
    tokens: Range<usize>,
    vocab_size: usize,
}

impl<O: Ops> Loader<'_, O> {
    pub fn within(&self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}.", self.prefix), ..*self }
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.has(&format!("{}{name}", self.prefix))
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{}{name}", self.prefix);
        self.checkpoint.floats(self.checkpoint.stored_name(&name, self.model), shape)
    }

    pub fn norm_weight(&self, name: &str, width: usize) -> Result<Tensor> {
        Ok(self.tensor(&format!("{name}.weight"), &[width])?.to_kind(Kind::Float)
            + f64::from(self.model.norm_offset))
    }

    pub fn norm(&self, name: &str) -> Result<Norm<O>> {
        Ok(self.norm_of(&self.norm_weight(name, self.model.hidden_size)?))
    }

    pub fn optional_norm(&self, name: Option<&str>) -> Result<Option<Norm<O>>> {
        name.map(|name| self.norm(name)).transpose()
    }

    pub fn norm_of(&self, weight: &Tensor) -> Norm<O> {
        Norm { weight: self.rank.ops.vector(weight), epsilon: self.model.norm_epsilon }
    }

    /// Several projections from the hidden state, fused into one.
    pub fn by_outputs(&self, parts: &[Outputs], has_bias: bool) -> Result<Linear<O>> {
        let joined = |kind: &str, inputs: &[usize]| {
            let part = |Outputs { name, width, share }: &Outputs| {
                Ok(cut(&self.tensor(&format!("{name}.{kind}"), &[&[*width], inputs].concat())?, 0, share))
            };
            let mut parts = parts.iter().map(part).collect::<Result<Vec<_>>>()?;
            anyhow::Ok(if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(&parts, 0) })
        };
        let bias = has_bias.then(|| joined("bias", &[])).transpose()?;
        Ok(self.linear(&joined("weight", &[self.model.hidden_size])?, bias))
    }

    /// A projection onto the hidden state, for some of its inputs.
    pub fn by_inputs(
        &self,
        name: &str,
        width: usize,
        share: Range<usize>,
        has_bias: bool,
    ) -> Result<Linear<O>> {
        let hidden = self.model.hidden_size;
        let bias =
            self.adds_bias(has_bias).then(|| self.tensor(&format!("{name}.bias"), &[hidden])).transpose()?;
        Ok(self.linear(&cut(&self.tensor(&format!("{name}.weight"), &[hidden, width])?, 1, &share), bias))
    }

    /// Where the ranks' results are summed, only one of them may add the bias.
    pub fn adds_bias(&self, has_bias: bool) -> bool {
        has_bias && self.rank.shard.rank == 0
    }

    fn linear(&self, weights: &Tensor, bias: Option<Tensor>) -> Linear<O> {
        Linear { weights: self.rank.ops.matrix(weights), bias: bias.map(|bias| self.rank.ops.vector(&bias)) }
    }

    /// Some columns of a table that is `width` wide.
    pub fn token_table(&self, name: &str, width: usize, columns: Range<usize>) -> Result<TokenTable<O>> {
        let vocab_size = self.model.vocab_size;
        let (table, tokens) =
            (self.tensor(&format!("{name}.weight"), &[vocab_size, width])?, self.rank.shard.of(vocab_size));
        Ok(TokenTable {
            rows: self.rank.ops.matrix(&cut(&cut(&table, 0, &tokens), 1, &columns)),
            tokens,
            vocab_size,
        })
    }
}

impl<O: Ops> Norm<O> {
    /// Adds `delta` to the stream, and returns the stream's norm.
    pub fn forward(&self, ops: &O, stream: &mut O::Rows, delta: Option<&O::Rows>) -> O::Rows {
        ops.add_norm(stream, delta, &self.weight, self.epsilon)
    }

    /// The rows, normed if there is a norm.
    pub fn maybe(norm: &Option<Self>, ops: &O, mut rows: O::Rows) -> O::Rows {
        norm.as_ref().map(|norm| norm.forward(ops, &mut rows, None)).unwrap_or(rows)
    }

    /// Norms as many heads of each row as there are weights for.
    pub fn heads(&self, ops: &O, qkv: &mut O::Rows, head_size: usize) {
        ops.norm_heads(qkv, &self.weight, head_size, self.epsilon);
    }
}

impl<O: Ops> Linear<O> {
    pub fn forward(&self, ops: &O, input: &O::Rows) -> O::Rows {
        let mut output = ops.linear(input, &self.weights);
        if let Some(bias) = &self.bias {
            ops.adjust(&mut output, Adjustment { bias: Some(bias), ..Adjustment::times(1.0) });
        }
        output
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
