//! The Llama architecture.

use anyhow::Result;
use tch::Tensor;

use super::{
    Checkpoint, ModelConfig,
    layers::{Attention, GatedMlp, Loader, Norm, TokenTable},
};
use crate::{ops::Ops, parallel::Rank};

pub struct Llama<O: Ops> {
    embeddings: TokenTable<O>,
    rotary_frequencies: O::Vector,
    layers: Vec<Layer<O>>,
    final_norm: Norm<O>,
    /// None if the embeddings serve as the head.
    head: Option<TokenTable<O>>,
}

struct Layer<O: Ops> {
    attention_norm: Norm<O>,
    attention: Attention<O>,
    mlp_norm: Norm<O>,
    mlp: GatedMlp<O>,
}

impl<O: Ops> Llama<O> {
    pub fn load(rank: &Rank<O>, checkpoint: &Checkpoint, config: &ModelConfig) -> Result<Self> {
        let load = Loader { rank, checkpoint, config };
        let layer = |index| {
            Ok(Layer {
                attention_norm: load.norm(&format!("model.layers.{index}.input_layernorm"))?,
                attention: load.attention(&format!("model.layers.{index}.self_attn"))?,
                mlp_norm: load.norm(&format!("model.layers.{index}.post_attention_layernorm"))?,
                mlp: load.gated_mlp(&format!("model.layers.{index}.mlp"))?,
            })
        };
        Ok(Self {
            embeddings: load.token_table("model.embed_tokens")?,
            rotary_frequencies: rank.ops.vector(&Tensor::from_slice(&config.rotary_frequencies)),
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            final_norm: load.norm("model.norm")?,
            head: (!config.tied_embeddings).then(|| load.token_table("lm_head")).transpose()?,
        })
    }

    /// One cache for each layer.
    pub fn caches(&self, rank: &Rank<O>, blocks: usize) -> Vec<O::Cache> {
        self.layers.iter().map(|layer| rank.ops.cache(layer.attention.heads, blocks)).collect()
    }

    /// The logits of the batch's outputs, if it has any and this is rank 0.
    pub fn forward(
        &self,
        rank: &Rank<O>,
        batch: &O::Batch,
        caches: &mut [O::Cache],
    ) -> Result<Option<O::Rows>> {
        let rotation = rank.ops.rotation(&self.rotary_frequencies, batch);
        let mut residual = self.embeddings.embed(rank, batch)?;
        let mut delta = None;
        for (index, (layer, cache)) in self.layers.iter().zip(caches).enumerate() {
            let normed = layer.attention_norm.forward(rank, &mut residual, delta.as_ref());
            let mut attended = layer.attention.attend(rank, &normed, &rotation, cache, batch);
            if index + 1 == self.layers.len() {
                // The last keys and values are cached, so only tokens that want logits have to go on.
                let Some(outputs) = rank.ops.outputs(residual, batch).zip(rank.ops.outputs(attended, batch))
                else {
                    return Ok(None);
                };
                (residual, attended) = outputs;
            }
            let projected = layer.attention.project(rank, &attended)?;
            let normed = layer.mlp_norm.forward(rank, &mut residual, Some(&projected));
            delta = Some(layer.mlp.forward(rank, &normed)?);
        }
        let hidden = self.final_norm.forward(rank, &mut residual, delta.as_ref());
        self.head.as_ref().unwrap_or(&self.embeddings).logits(rank, &hidden)
    }
}
