//! How much memory a model's weights and cache take, and how far it can be split.

use anyhow::{Result, ensure};

use super::{Architecture, Dtype, Feed, HeadShare, Layer, MXFP4_GROUP, Shard, Storage};
use crate::blocks::{BLOCK_TOKENS, Pool};

impl Architecture {
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let units = self.feeds().map(Feed::width_and_unit).map(|(width, unit)| width / unit);
        let heads = self.layers.iter().map(|layer| layer.attention.heads.query);
        let most = units.chain(heads).fold(self.vocab_size, usize::min);
        ensure!(ranks <= most, "--tp {ranks} is more than this model can be split into; the most is {most}");
        Ok(())
    }

    pub fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.layers.iter().flat_map(|layer| &layer.branches).map(|branch| &branch.feed)
    }

    /// The size of one rank's matrices. Norms and biases, which are about a thousandth, are left out.
    pub fn weight_bytes(&self, shard: Shard, dtype: Dtype) -> u64 {
        let tokens = shard.of(self.vocab_size).len() as u64;
        let (hidden, own) = (self.hidden_size as u64, self.layer_embedding_size.unwrap_or(0) as u64);
        let tables = if self.tied_embeddings { 1 } else { 2 } * tokens * hidden;
        let layer_embeddings = self.layers.len() as u64 * own * (tokens + 3 * hidden);
        let layers: u64 = self.layers.iter().map(|layer| layer.bytes_per_hidden(shard, dtype)).sum();
        (tables + layer_embeddings) * dtype.bytes() as u64 + layers * hidden
    }

    /// The size of one block of one rank's KV cache, in all layers that draw on this pool.
    pub fn block_bytes(&self, pool: Pool, shard: Shard, dtype: Dtype) -> u64 {
        let caching = self.layers.iter().map(|layer| &layer.attention).filter(|attention| {
            attention.borrows_from.is_none() && attention.is_windowed == (pool == Pool::Windowed)
        });
        let width: usize =
            caching.map(|attention| HeadShare::new(attention.heads, shard).heads.key_width()).sum();
        (2 * width * BLOCK_TOKENS * dtype.bytes()) as u64
    }
}

impl Layer {
    /// Every matrix of a layer has the hidden size as one of its sides.
    fn bytes_per_hidden(&self, shard: Shard, dtype: Dtype) -> u64 {
        let heads = HeadShare::new(self.attention.heads, shard).heads;
        let inputs =
            if self.attention.borrows_from.is_some() { heads.query_width() } else { heads.qkv_width() };
        let feeds = self.branches.iter().map(|branch| {
            let side = 3 * shard.of_feed(&branch.feed).len();
            match &branch.feed {
                Feed::Dense { .. } => side * dtype.bytes(),
                Feed::Experts(experts) if experts.storage == Storage::Mxfp4 => {
                    experts.count * (side / 2 + side / MXFP4_GROUP + dtype.bytes())
                }
                Feed::Experts(experts) => experts.count * (side + 1) * dtype.bytes(),
            }
        });
        ((inputs + heads.query_width()) * dtype.bytes() + feeds.sum::<usize>()) as u64
    }
}
