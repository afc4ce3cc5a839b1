//! The attention half of a layer.

use anyhow::Result;
use tch::Tensor;
use weft_core::model::architecture::{self, HeadShare, Heads};

use super::{
    loader::{Linear, Loader, Norm, Outputs},
    weights::cut,
};
use crate::{
    ops::{Ops, Scoring},
    parallel::Rank,
};

pub struct Attention<O: Ops> {
    /// This rank's.
    pub heads: Heads,
    pub rotary: usize,
    scale: f32,
    qkv: Linear<O>,
    head_norm: Option<Norm<O>>,
    sinks: Option<O::Vector>,
    output: Linear<O>,
}

impl<O: Ops> Attention<O> {
    pub fn load(load: &Loader<O>, described: &architecture::Attention) -> Result<Self> {
        let all = described.heads;
        let HeadShare { heads, query_columns, key_columns } = HeadShare::new(all, load.rank.shard);
        let of_keys = |name| Outputs { name, width: all.key_width(), share: key_columns.clone() };
        let projections = [
            Outputs { name: "q_proj", width: all.query_width(), share: query_columns.clone() },
            of_keys("k_proj"),
            of_keys(if described.keys_are_values { "k_proj" } else { "v_proj" }),
        ];
        let projections = &projections[..if described.borrows_from.is_some() { 1 } else { 3 }];
        let query_heads = query_columns.start / all.size..query_columns.end / all.size;
        let sinks = described.has_sinks.then(|| load.tensor("sinks", &[all.query])).transpose()?;
        Ok(Self {
            heads,
            rotary: described.rotary,
            scale: described.scale,
            qkv: load.by_outputs(projections, described.has_input_bias)?,
            head_norm: described.norms_heads.then(|| head_norm(load, described, heads)).transpose()?,
            sinks: sinks.map(|sinks| load.rank.ops.vector(&cut(&sinks, 0, &query_heads))),
            output: load.by_inputs("o_proj", all.query_width(), query_columns, described.has_output_bias)?,
        })
    }

    pub fn attend(
        &self,
        ops: &O,
        input: &O::Rows,
        rotation: &O::Rows,
        cache: &mut O::Cache,
        batch: &O::Batch,
    ) -> O::Rows {
        let mut qkv = self.qkv.forward(ops, input);
        if let Some(norm) = &self.head_norm {
            norm.heads(ops, &mut qkv, self.heads.size);
        }
        ops.rotary_cache_write(&mut qkv, rotation, cache, batch);
        ops.attention(&qkv, cache, Scoring { scale: self.scale, sinks: self.sinks.as_ref() }, batch)
    }

    pub fn project(&self, rank: &Rank<O>, attended: &O::Rows) -> Result<O::Rows> {
        rank.sum(self.output.forward(&rank.ops, attended))
    }
}

/// The weights for each normed head, side by side as the heads are.
fn head_norm<O: Ops>(load: &Loader<O>, described: &architecture::Attention, heads: Heads) -> Result<Norm<O>> {
    let mut weights = vec![load.norm_weight("q_norm", heads.size)?.repeat([heads.query as i64])];
    if described.borrows_from.is_none() {
        weights.push(load.norm_weight("k_norm", heads.size)?.repeat([heads.key as i64]));
        weights.extend(described.norms_values.then(|| weights[1].ones_like()));
    }
    Ok(load.norm_of(&Tensor::cat(&weights, 0)))
}
