//! A whole model on one rank, with its KV cache.

use anyhow::Result;
use tch::Tensor;
use weft_core::{blocks::Pool, model::architecture::Architecture};
use weft_engine::{CacheSize, executor::BlockCopy};

use super::{
    Checkpoint,
    layer::Layer,
    loader::{Loader, Norm, TokenTable},
};
use crate::{
    ops::{Adjustment, Ops},
    parallel::Rank,
};

pub struct Transformer<O: Ops> {
    embeddings: TokenTable<O>,
    embedding_scale: f32,
    rotaries: Vec<O::Vector>,
    /// Each with the index of its cache.
    layers: Vec<(Layer<O>, usize)>,
    caches: Vec<(Pool, O::Cache)>,
    final_norm: Norm<O>,
    /// None if the embeddings serve as the head.
    head: Option<TokenTable<O>>,
    logit_cap: Option<f32>,
}

/// As in `transformers`, a stored head that differs from the embeddings outranks a config that ties them.
fn has_own_head<O: Ops>(load: &Loader<O>) -> Result<bool> {
    if !load.model.tied_embeddings || !load.has("lm_head.weight") {
        return Ok(!load.model.tied_embeddings);
    }
    let table = |name| load.tensor(name, &[load.model.vocab_size, load.model.hidden_size]);
    let (head, embeddings) = (table("lm_head.weight")?, table("model.embed_tokens.weight")?);
    Ok(head.kind() != embeddings.kind() || !head.equal(&embeddings))
}

impl<O: Ops> Transformer<O> {
    pub fn load(
        rank: &Rank<O>,
        checkpoint: &Checkpoint,
        model: &Architecture,
        cache: CacheSize,
    ) -> Result<Self> {
        let top = Loader { rank, checkpoint, model, prefix: String::new() };
        let (load, hidden) = (top.within("model"), model.hidden_size);
        let embeddings = load.token_table("embed_tokens", hidden, 0..hidden)?;
        let (mut layers, mut caches) = (Vec::<(Layer<O>, usize)>::new(), Vec::new());
        for (index, described) in model.layers.iter().enumerate() {
            checkpoint.release_pages();
            let layer = Layer::load(&load, index)?;
            let own_cache = || {
                let window = model.window.filter(|_| described.attention.is_windowed);
                let pool = Pool::of(window);
                caches.push((pool, rank.ops.cache(layer.attention.heads, window, cache.blocks_in(pool))));
                caches.len() - 1
            };
            let cache = described.attention.borrows_from.map_or_else(own_cache, |lender| layers[lender].1);
            layers.push((layer, cache));
        }
        Ok(Self {
            embeddings,
            embedding_scale: model.dtype.round(model.embedding_scale),
            rotaries: model
                .rotaries
                .iter()
                .map(|frequencies| rank.ops.vector(&Tensor::from_slice(frequencies)))
                .collect(),
            layers,
            caches,
            final_norm: load.norm("norm")?,
            head: has_own_head(&top)?.then(|| top.token_table("lm_head", hidden, 0..hidden)).transpose()?,
            logit_cap: model.logit_cap,
        })
    }

    pub fn copy_blocks(&mut self, ops: &O, pool: Pool, copies: &[BlockCopy]) {
        let caches = self.caches.iter_mut().filter(|(own, _)| *own == pool).map(|(_, cache)| cache);
        ops.copy_blocks(caches, copies);
    }

    /// The logits of the batch's outputs, if it has any and this is rank 0.
    pub fn forward(&mut self, rank: &Rank<O>, batch: &O::Batch) -> Result<Option<O::Rows>> {
        let ops = &rank.ops;
        let rotations: Vec<_> =
            self.rotaries.iter().map(|frequencies| ops.rotation(frequencies, batch)).collect();
        let mut stream = self.embeddings.embed(rank, batch)?;
        let of_layer = |(layer, _): &(Layer<O>, _)| {
            layer.embedding.as_ref().map(|own| own.embed(rank, &stream, batch)).transpose()
        };
        let layer_embeddings: Vec<_> = self.layers.iter().map(of_layer).collect::<Result<_>>()?;
        if self.embedding_scale != 1.0 {
            ops.adjust(&mut stream, Adjustment::times(self.embedding_scale));
        }

        let mut delta = None;
        for (index, ((layer, cache), mut embedded)) in self.layers.iter().zip(layer_embeddings).enumerate() {
            let normed = layer.attention_norm.forward(ops, &mut stream, delta.as_ref());
            let rotation = &rotations[layer.attention.rotary];
            let mut attended =
                layer.attention.attend(ops, &normed, rotation, &mut self.caches[*cache].1, batch);
            if index + 1 == self.layers.len() {
                // The last keys and values are cached, so only tokens that want logits have to go on.
                let Some(outputs) = ops.outputs(stream, batch).zip(ops.outputs(attended, batch)) else {
                    return Ok(None);
                };
                (stream, attended) = outputs;
                embedded = embedded.and_then(|rows| ops.outputs(rows, batch));
            }
            delta = layer.finish(rank, &mut stream, &attended, embedded.as_ref())?;
        }

        let hidden = self.final_norm.forward(ops, &mut stream, delta.as_ref());
        let mut logits = self.head.as_ref().unwrap_or(&self.embeddings).logits(rank, &hidden)?;
        if let (Some(logits), cap @ Some(_)) = (&mut logits, self.logit_cap) {
            ops.adjust(logits, Adjustment { cap, ..Adjustment::times(1.0) });
        }
        Ok(logits)
    }
}
