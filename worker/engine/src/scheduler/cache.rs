//! Who holds which block of the KV cache, and which blocks can be found again by their hash.
//!
//! A block is in one of three states: held by sequences, evictable (unheld, but still findable) or empty.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_core::blocks::{BLOCK_TOKENS, BlockHash, Pool};

use crate::executor::BlockId;

/// How many blocks a model's cache has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    /// In the full pool.
    pub blocks: usize,
    /// How far windowed layers see, if there are any.
    pub window: Option<usize>,
    /// At least as many as `blocks`, or else enough for a window and three more.
    pub windowed_blocks: usize,
}

impl CacheSize {
    /// For a model without windows.
    pub const fn plain(blocks: usize) -> Self {
        Self { blocks, window: None, windowed_blocks: 0 }
    }

    pub fn blocks_in(self, pool: Pool) -> usize {
        match pool {
            Pool::Full => self.blocks,
            Pool::Windowed => self.windowed_blocks,
        }
    }

    /// The most tokens of one sequence that surely fit beside their window. Each end may waste part of a block.
    pub(super) fn longest_chunk(self) -> usize {
        let is_tight = self.windowed_blocks < self.blocks;
        self.window
            .filter(|_| is_tight)
            .map_or(usize::MAX, |window| (self.windowed_blocks - 2) * BLOCK_TOKENS - window)
    }

    pub(super) fn pools(self) -> Vec<BlockPool> {
        let windowed = self.window.map(|window| BlockPool::new(self.windowed_blocks, Some(window)));
        [BlockPool::new(self.blocks, None)].into_iter().chain(windowed).collect()
    }
}

pub struct BlockPool {
    /// How far the layers that use it see.
    pub window: Option<usize>,
    pub capacity: usize,
    /// The blocks that were ever used. The rest of the cache has not been touched, and costs no memory.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    /// By the time of release, so that the first is the least recently used.
    evictable: BTreeMap<u64, BlockId>,
    by_hash: FxHashMap<BlockHash, BlockId>,
    clock: u64,
    /// Landmarks that came or went since routers were last told.
    touched: Vec<BlockHash>,
}

#[derive(Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    is_landmark: bool,
    released_at: u64,
}

impl BlockPool {
    fn new(capacity: usize, window: Option<usize>) -> Self {
        let (blocks, empty, evictable, by_hash) = Default::default();
        Self { window, capacity, blocks, empty, evictable, by_hash, clock: 0, touched: Vec::new() }
    }

    /// How many blocks no sequence holds.
    pub fn available(&self) -> usize {
        self.capacity - self.blocks.len() + self.empty.len() + self.evictable.len()
    }

    /// How many of those can still be found.
    pub fn evictable(&self) -> usize {
        self.evictable.len()
    }

    pub fn allocate(&mut self) -> Option<BlockId> {
        let id = self.empty.pop().or_else(|| self.untouched()).or_else(|| self.evict())?;
        self.blocks[id as usize].holders = 1;
        Some(id)
    }

    fn untouched(&mut self) -> Option<BlockId> {
        (self.blocks.len() < self.capacity).then(|| {
            self.blocks.push(Block::default());
            self.blocks.len() as BlockId - 1
        })
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first()?;
        let hash = self.blocks[id as usize].hash.take().expect("only findable blocks are evictable");
        self.by_hash.remove(&hash);
        self.touched.extend(self.blocks[id as usize].is_landmark.then_some(hash));
        Some(id)
    }

    /// The blocks that hold the longest cached prefix of `hashes`.
    pub fn find(&self, hashes: &[BlockHash]) -> Vec<BlockId> {
        hashes.iter().map_while(|hash| self.by_hash.get(hash).copied()).collect()
    }

    /// The length of the longest prefix of `hashes` from which a sequence could go on.
    pub fn longest_prefix(&self, hashes: &[BlockHash]) -> usize {
        let (mut longest, mut found_since) = (0, 0);
        for (hash, length) in hashes.iter().zip(1..) {
            if !self.by_hash.contains_key(hash) {
                found_since = length;
            }
            if found_since <= super::table::first_block(length * BLOCK_TOKENS, self) {
                longest = length;
            } else if self.window.is_none() {
                break;
            }
        }
        longest
    }

    pub fn holders(&self, id: BlockId) -> u32 {
        self.blocks[id as usize].holders
    }

    pub fn share(&mut self, ids: &[BlockId]) {
        for &id in ids {
            let block = &mut self.blocks[id as usize];
            if block.holders == 0 {
                self.evictable.remove(&block.released_at);
            }
            block.holders += 1;
        }
    }

    /// Makes a full block findable, unless another with the same content already is.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash, is_landmark: bool) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            let block = &mut self.blocks[id as usize];
            (block.hash, block.is_landmark) = (Some(hash), is_landmark);
            self.touched.extend(is_landmark.then_some(hash));
        }
    }

    /// The landmarks that came or went since the last call, each with whether it is held now.
    pub fn take_news(&mut self) -> Vec<(BlockHash, bool)> {
        self.touched.drain(..).map(|hash| (hash, self.by_hash.contains_key(&hash))).collect()
    }

    /// Lets go of a sequence's blocks from the last, so that a prefix outlives what follows it.
    pub fn release(&mut self, ids: &[BlockId]) {
        for &id in ids.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.hash.is_some() {
                self.clock += 1;
                block.released_at = self.clock;
                self.evictable.insert(self.clock, id);
            } else {
                self.empty.push(id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_leaf_goes_first() {
        let mut pool = BlockPool::new(4, None);
        let mut cache = |revision| {
            let hashes: Vec<_> = BlockHash::root(revision, b"").chain(&[0; 32]).collect();
            let ids: Vec<_> = hashes.iter().map(|_| pool.allocate().unwrap()).collect();
            ids.iter().zip(&hashes).for_each(|(&id, &hash)| pool.publish(id, hash, true));
            pool.release(&ids);
            hashes
        };
        let (first, second) = (cache("a"), cache("b"));
        let used_again = pool.find(&first);
        pool.share(&used_again);
        pool.release(&used_again);

        pool.allocate().unwrap();
        assert_eq!((pool.find(&first).len(), pool.find(&second).len(), pool.available()), (2, 1, 3));
    }
}
