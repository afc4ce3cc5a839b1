//! One layer: attention, the feed-forward branches, and what some families do around them.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use weft_core::model::architecture::{self, Activation};

use super::{
    attention::Attention,
    experts::Experts,
    loader::{Linear, Loader, Norm, Outputs, TokenTable},
};
use crate::{
    ops::{Adjustment, Ops},
    parallel::Rank,
};

pub struct Layer<O: Ops> {
    pub attention_norm: Norm<O>,
    pub attention: Attention<O>,
    attention_output_norm: Option<Norm<O>>,
    branches: Vec<Branch<O>>,
    branches_output_norm: Option<Norm<O>>,
    pub embedding: Option<LayerEmbedding<O>>,
    activation: Activation,
    scale: f32,
}

struct Branch<O: Ops> {
    input_norm: Norm<O>,
    feed: Feed<O>,
    output_norm: Option<Norm<O>>,
}

enum Feed<O: Ops> {
    Dense { gate_up: Linear<O>, down: Linear<O> },
    Experts(Experts<O>),
}

/// A small embedding of the token for this layer alone, which the stream gates and takes in. Apart from the
/// table, every rank holds all of it.
pub struct LayerEmbedding<O: Ops> {
    table: TokenTable<O>,
    /// The factor on the table's rows.
    table_scale: f32,
    projection: Linear<O>,
    projection_norm: Norm<O>,
    gate: Linear<O>,
    output: Linear<O>,
    output_norm: Norm<O>,
}

impl<O: Ops> Layer<O> {
    /// `model` loads what lies directly under the model's own prefix.
    pub fn load(model: &Loader<O>, index: usize) -> Result<Self> {
        let (load, described) = (&model.within(&format!("layers.{index}")), &model.model.layers[index]);
        let embedding =
            model.model.layer_embedding_size.map(|size| LayerEmbedding::load(model, load, index, size));
        let scale = described.scale.map(|name| load.tensor(name, &[1])).transpose()?;
        Ok(Self {
            attention_norm: load.norm("input_layernorm")?,
            attention: Attention::load(&load.within("self_attn"), &described.attention)?,
            attention_output_norm: load.optional_norm(described.attention_output_norm)?,
            branches: described
                .branches
                .iter()
                .map(|branch| Branch::load(load, branch))
                .collect::<Result<_>>()?,
            branches_output_norm: load.optional_norm(described.branches_output_norm)?,
            embedding: embedding.transpose()?,
            activation: model.model.activation,
            scale: scale.map_or(1.0, |scale| scale.double_value(&[0]) as f32),
        })
    }

    /// All that follows attention. It may leave something to add to the stream, which the next norm does for free.
    pub fn finish(
        &self,
        rank: &Rank<O>,
        stream: &mut O::Rows,
        attended: &O::Rows,
        embedded: Option<&O::Rows>,
    ) -> Result<Option<O::Rows>> {
        let ops = &rank.ops;
        let add = |to: &mut O::Rows, rows: &O::Rows, factor| {
            ops.adjust(to, Adjustment { added: Some(rows), ..Adjustment::times(factor) })
        };
        let projected =
            Norm::maybe(&self.attention_output_norm, ops, self.attention.project(rank, attended)?);
        let mut delta = self.branches[0].forward(rank, stream, Some(&projected), self.activation)?;
        for branch in &self.branches[1..] {
            add(&mut delta, &branch.forward(rank, stream, None, self.activation)?, 1.0);
        }
        let mut delta = Norm::maybe(&self.branches_output_norm, ops, delta);
        if let Some((embedding, embedded)) = self.embedding.as_ref().zip(embedded) {
            add(stream, &delta, 1.0);
            let gated =
                ops.gated_activation(&embedding.gate.forward(ops, stream), Some(embedded), self.activation);
            delta = embedding.output_norm.forward(ops, &mut embedding.output.forward(ops, &gated), None);
        }
        if self.scale == 1.0 {
            return Ok(Some(delta));
        }
        add(stream, &delta, self.scale);
        Ok(None)
    }
}

impl<O: Ops> Branch<O> {
    fn load(load: &Loader<O>, described: &architecture::Branch) -> Result<Self> {
        let share = load.rank.shard.of_feed(&described.feed);
        let feed = match described.feed {
            architecture::Feed::Dense { width, has_bias } => {
                let gate_up = ["mlp.gate_proj", "mlp.up_proj"].map(|name| Outputs {
                    name,
                    width,
                    share: share.clone(),
                });
                Feed::Dense {
                    gate_up: load.by_outputs(&gate_up, has_bias)?,
                    down: load.by_inputs("mlp.down_proj", width, share, has_bias)?,
                }
            }
            architecture::Feed::Experts(ref experts) => Feed::Experts(Experts::load(load, experts, share)?),
        };
        Ok(Self {
            input_norm: load.norm(described.input_norm)?,
            feed,
            output_norm: load.optional_norm(described.output_norm)?,
        })
    }

    fn forward(
        &self,
        rank: &Rank<O>,
        stream: &mut O::Rows,
        delta: Option<&O::Rows>,
        activation: Activation,
    ) -> Result<O::Rows> {
        let ops = &rank.ops;
        let input = self.input_norm.forward(ops, stream, delta);
        let part = match &self.feed {
            Feed::Dense { gate_up, down } => {
                down.forward(ops, &ops.gated_activation(&gate_up.forward(ops, &input), None, activation))
            }
            Feed::Experts(experts) => experts.forward(ops, stream, &input, activation),
        };
        Ok(Norm::maybe(&self.output_norm, ops, rank.sum(part)?))
    }
}

impl<O: Ops> LayerEmbedding<O> {
    fn load(model: &Loader<O>, layer: &Loader<O>, index: usize, size: usize) -> Result<Self> {
        let (width, share) = (model.model.layers.len() * size, index * size..(index + 1) * size);
        // The norm's weights take the factor that `embed` leaves off the table's rows.
        let table_scale = model.model.dtype.round((size as f32).sqrt());
        let weight = model.norm_weight("per_layer_projection_norm", size)? / f64::from(table_scale);
        Ok(Self {
            table: model.token_table("embed_tokens_per_layer", width, share.clone())?,
            table_scale,
            projection: model
                .by_outputs(&[Outputs { name: "per_layer_model_projection", width, share }], false)?,
            projection_norm: model.norm_of(&weight),
            gate: layer.by_outputs(
                &[Outputs { name: "per_layer_input_gate", width: size, share: 0..size }],
                false,
            )?,
            output: layer.by_inputs("per_layer_projection", size, 0..size, false)?,
            output_norm: layer.norm("post_per_layer_input_norm")?,
        })
    }

    /// The table's row, blended with a projection of the token's main embedding as that is stored.
    pub fn embed(&self, rank: &Rank<O>, unscaled: &O::Rows, batch: &O::Batch) -> Result<O::Rows> {
        let projected =
            self.projection_norm.forward(&rank.ops, &mut self.projection.forward(&rank.ops, unscaled), None);
        let mut rows = self.table.embed(rank, batch)?;
        rank.ops.adjust(
            &mut rows,
            Adjustment { added: Some(&projected), ..Adjustment::times(self.table_scale * FRAC_1_SQRT_2) },
        );
        Ok(rows)
    }
}
