//! Whether a model fits, and how large its KV cache can be.

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use weft_core::{
    blocks::{BLOCK_TOKENS, Pool},
    model::architecture::{Architecture, Feed},
};
use weft_engine::CacheSize;

use crate::{
    Dtype,
    ops::cuda::{BUCKETS, FLASH_KEYS},
    parallel::Shard,
};

/// A CPU shares its memory with other programs, so the cache stays modest unless it is asked to grow.
const DEFAULT_HOST_CACHE: u64 = 4 << 30;
/// A model that leaves room for fewer tokens than this does not fit.
const FEWEST_TOKENS: usize = 1024;

/// Windowed layers get one block for so many of the others. Only the end of a long sequence needs theirs.
const FULL_BLOCKS_PER_WINDOWED: u64 = 4;

/// Enough rows for a GPU's matrix products to be at full speed.
pub const GPU_PREFILL_CHUNK: usize = 8192;
/// The rows of logits in a step that scores prompts beside a full batch of decodes.
const MOST_OUTPUTS: usize = 512;
/// For the workspaces of cuBLAS and NCCL, and for kernels, which the driver loads on first use.
const GPU_LIBRARIES: u64 = 1 << 30;

/// The memory that a worker may use.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    /// So many bytes for all ranks together.
    Host(u64),
    /// So many bytes for each rank, on a GPU of its own.
    EachGpu(u64),
}

/// The memory that this process could still get, within its container's limit.
pub fn available_on_host() -> Result<u64> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()))?;
    // A container's free memory leaves out its page cache, which the system would give up.
    let limit =
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(limit))
}

/// What a step needs on a GPU besides weights and cache, and a quarter more for the allocator's gaps.
pub fn gpu_workspace(model: &Architecture, dtype: Dtype) -> u64 {
    let heads = model.layers.iter().map(|layer| layer.attention.heads);
    let (attention, keys) = heads.fold((0, 0), |(most, keys), heads| {
        (most.max(heads.qkv_width() + 2 * heads.query_width()), keys.max(heads.key_width()))
    });
    let feeds = model.feeds().map(|feed| match feed {
        Feed::Dense { width, .. } => 3 * width,
        Feed::Experts(experts) => experts.chosen * (3 * experts.width + 2 * model.hidden_size),
    });
    let layer_embeddings = model.layers.len() * model.layer_embedding_size.unwrap_or(0);
    let per_token = 4 * model.hidden_size + attention + feeds.max().unwrap_or(0) + layer_embeddings;
    let activations = GPU_PREFILL_CHUNK * per_token + 2 * FLASH_KEYS * keys;
    let logits = (MOST_OUTPUTS + BUCKETS.iter().sum::<usize>()) * model.vocab_size;
    let sampler = MOST_OUTPUTS * model.vocab_size * 8;
    ((activations + logits) * dtype.bytes() + sampler) as u64 * 5 / 4 + GPU_LIBRARIES
}

pub struct Sizing<'a> {
    pub model: &'a Architecture,
    pub dtype: Dtype,
    pub room: Room,
}

impl Sizing<'_> {
    /// A cache of the requested size, or of the size that suits the room.
    pub fn cache(&self, ranks: usize, requested: Option<u64>) -> Result<CacheSize> {
        let (Room::Host(room) | Room::EachGpu(room)) = self.room;
        let [weights, full, windowed] = self.needs(ranks);
        let block = full + windowed;
        if !self.fits(ranks) {
            let (weights, cache, room) =
                (HumanBytes(weights), HumanBytes(self.least_cache(block)), HumanBytes(room));
            let sizes =
                format!("its {} weights take {weights} and the smallest KV cache {cache}", self.dtype);
            let enough = (ranks..)
                .take_while(|&ranks| self.model.check_ranks(ranks).is_ok())
                .find(|&ranks| self.fits(ranks));
            match (self.room, enough) {
                (Room::Host(_), _) => {
                    bail!("the model does not fit in memory: {sizes}, and {room} is available")
                }
                (_, Some(enough)) => bail!(
                    "the model does not fit: on each GPU {sizes}, and {room} is available; --tp {enough} would fit"
                ),
                (_, None) => {
                    bail!("the model does not fit at any --tp: on each GPU {sizes}, and {room} is available")
                }
            }
        }
        let left = room - weights;
        let bytes = requested.unwrap_or(match self.room {
            Room::Host(_) => DEFAULT_HOST_CACHE.min(left / 2).max(self.least_cache(block)),
            Room::EachGpu(_) => left,
        });
        let asked = HumanBytes(bytes);
        ensure!(
            bytes <= left,
            "--kv-cache {asked} does not fit in memory: {} is left beside {} of weights",
            HumanBytes(left),
            HumanBytes(weights)
        );
        ensure!(
            bytes >= block,
            "--kv-cache {asked} is less than one block of {BLOCK_TOKENS} tokens ({})",
            HumanBytes(block)
        );
        Ok(self.divide(bytes, full, windowed))
    }

    /// Divides the cache between the pools, whose blocks have these sizes.
    fn divide(&self, bytes: u64, full: u64, windowed: u64) -> CacheSize {
        // Kernels count cache slots in 32 bits.
        let count = |blocks: u64| (blocks as usize).min(i32::MAX as usize / BLOCK_TOKENS);
        let equal = bytes / (full + windowed);
        let Some(tokens) = self.model.window else { return CacheSize::plain(count(equal)) };
        let one_sequence = ((tokens + FEWEST_TOKENS) / BLOCK_TOKENS) as u64;
        let (blocks, windowed_blocks) = if equal < one_sequence {
            (equal, equal)
        } else {
            let windowed_blocks = (bytes / (FULL_BLOCKS_PER_WINDOWED * full + windowed)).max(one_sequence);
            // If all layers are windowed, the full pool takes no memory, and need only be large enough to name prefixes.
            let costless = (self.model.max_positions.div_ceil(BLOCK_TOKENS) as u64)
                .max(FULL_BLOCKS_PER_WINDOWED * equal);
            ((bytes - windowed_blocks * windowed).checked_div(full).unwrap_or(costless), windowed_blocks)
        };
        CacheSize { blocks: count(blocks), window: Some(tokens), windowed_blocks: count(windowed_blocks) }
    }

    /// The bytes of the weights, of one block of the full pool, and of one of the windowed pool.
    fn needs(&self, ranks: usize) -> [u64; 3] {
        let total = |bytes: &dyn Fn(Shard) -> u64| match self.room {
            Room::Host(_) => Shard::all(ranks).map(bytes).sum(),
            Room::EachGpu(_) => Shard::all(ranks).map(bytes).max().unwrap_or(0),
        };
        let [full, windowed] =
            Pool::ALL.map(|pool| total(&|shard| self.model.block_bytes(pool, shard, self.dtype)));
        [total(&|shard| self.model.weight_bytes(shard, self.dtype)), full, windowed]
    }

    fn least_cache(&self, block: u64) -> u64 {
        block * self.model.max_positions.min(FEWEST_TOKENS).div_ceil(BLOCK_TOKENS) as u64
    }

    fn fits(&self, ranks: usize) -> bool {
        let (Room::Host(room) | Room::EachGpu(room), [weights, full, windowed]) =
            (self.room, self.needs(ranks));
        weights + self.least_cache(full + windowed) <= room
    }
}
