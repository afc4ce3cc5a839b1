//! Whether a model fits, and how large its KV cache can be.

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use weft_core::blocks::BLOCK_TOKENS;

use crate::{
    Dtype,
    model::ModelConfig,
    ops::cuda::{BUCKETS, FLASH_KEYS},
    parallel::Shard,
};

/// A CPU shares its memory with other programs, so the cache stays modest unless it is asked to grow.
const DEFAULT_HOST_CACHE: u64 = 4 << 30;
/// A model that leaves room for fewer tokens than this does not fit.
const FEWEST_TOKENS: usize = 1024;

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
pub fn gpu_workspace(config: &ModelConfig, dtype: Dtype) -> u64 {
    let heads = config.heads;
    let per_token =
        4 * config.hidden_size + heads.qkv_width() + 2 * heads.query_width() + 3 * config.intermediate_size;
    let activations = GPU_PREFILL_CHUNK * per_token + 2 * FLASH_KEYS * heads.key_width();
    let logits = (MOST_OUTPUTS + BUCKETS.iter().sum::<usize>()) * config.vocab_size;
    let sampler = MOST_OUTPUTS * config.vocab_size * 8;
    ((activations + logits) * dtype.bytes() + sampler) as u64 * 5 / 4 + GPU_LIBRARIES
}

pub struct Sizing<'a> {
    pub config: &'a ModelConfig,
    pub dtype: Dtype,
    pub room: Room,
}

impl Sizing<'_> {
    /// The blocks of a cache of the requested size, or of the size that suits the room.
    pub fn cache_blocks(&self, ranks: usize, requested: Option<u64>) -> Result<usize> {
        let (Room::Host(room) | Room::EachGpu(room)) = self.room;
        let (weights, block) = self.needs(ranks);
        if !self.fits(ranks) {
            let (weights, cache, room) =
                (HumanBytes(weights), HumanBytes(self.least_cache(block)), HumanBytes(room));
            let sizes =
                format!("its {} weights take {weights} and the smallest KV cache {cache}", self.dtype);
            let enough = (ranks..)
                .take_while(|&ranks| self.config.check_ranks(ranks).is_ok())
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
        // Kernels count cache slots in 32 bits.
        Ok(((bytes / block) as usize).min(i32::MAX as usize / BLOCK_TOKENS))
    }

    /// The bytes of the weights, and of one block.
    fn needs(&self, ranks: usize) -> (u64, u64) {
        let shards = Shard::all(ranks);
        let needs = shards.map(|shard| {
            (self.config.weight_bytes(shard, self.dtype), self.config.block_bytes(shard, self.dtype))
        });
        needs.fold((0, 0), |all, one| match self.room {
            Room::Host(_) => (all.0 + one.0, all.1 + one.1),
            Room::EachGpu(_) => (all.0.max(one.0), all.1.max(one.1)),
        })
    }

    fn least_cache(&self, block: u64) -> u64 {
        block * self.config.max_positions.min(FEWEST_TOKENS).div_ceil(BLOCK_TOKENS) as u64
    }

    fn fits(&self, ranks: usize) -> bool {
        let (Room::Host(room) | Room::EachGpu(room), (weights, block)) = (self.room, self.needs(ranks));
        weights + self.least_cache(block) <= room
    }
}
