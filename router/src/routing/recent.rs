//! The blocks that were lately sent to one worker, as an estimate of what its cache holds.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use weft_core::blocks::BlockHash;

/// A least-recently-used set that, like the worker's cache, forgets a prompt from its end.
pub struct RecentBlocks {
    capacity: usize,
    used_at: FxHashMap<BlockHash, u64>,
    by_age: BTreeMap<u64, BlockHash>,
    clock: u64,
}

impl RecentBlocks {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used_at: FxHashMap::default(), by_age: BTreeMap::new(), clock: 0 }
    }

    pub fn longest_prefix(&self, hashes: &[BlockHash]) -> usize {
        hashes.partition_point(|hash| self.used_at.contains_key(hash))
    }

    pub fn touch(&mut self, hashes: &[BlockHash]) {
        for &hash in hashes.iter().rev() {
            self.clock += 1;
            if let Some(earlier) = self.used_at.insert(hash, self.clock) {
                self.by_age.remove(&earlier);
            }
            self.by_age.insert(self.clock, hash);
        }
        while self.used_at.len() > self.capacity
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.used_at.remove(&oldest);
        }
    }
}
