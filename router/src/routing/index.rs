//! Which workers hold which landmark blocks.

use rustc_hash::FxHashMap;
use weft_core::blocks::BlockHash;

use super::Slot;

#[derive(Default)]
pub struct Index {
    /// Sorted by slot.
    holders: FxHashMap<BlockHash, Vec<Holder>>,
}

struct Holder {
    slot: Slot,
    /// One if the worker has reported the block, and one for each request that is bringing it there.
    claims: u32,
}

impl Index {
    pub fn claim(&mut self, hash: BlockHash, slot: Slot) {
        let holders = self.holders.entry(hash).or_insert_with(|| Vec::with_capacity(1));
        match holders.binary_search_by_key(&slot, |holder| holder.slot) {
            Ok(at) => holders[at].claims += 1,
            Err(at) => holders.insert(at, Holder { slot, claims: 1 }),
        }
    }

    pub fn release(&mut self, hash: BlockHash, slot: Slot) {
        let Some(holders) = self.holders.get_mut(&hash) else { return };
        let Ok(at) = holders.binary_search_by_key(&slot, |holder| holder.slot) else { return };
        holders[at].claims -= 1;
        if holders[at].claims == 0 {
            holders.remove(at);
        }
        if holders.is_empty() {
            self.holders.remove(&hash);
        }
    }

    pub fn forget(&mut self, slot: Slot) {
        self.holders.retain(|_, holders| {
            holders.retain(|holder| holder.slot != slot);
            !holders.is_empty()
        });
    }

    /// For each slot, how many tokens of the prompt it has.
    ///
    /// Who holds a block holds those before it. So going from the end, a list of holders that is no longer
    /// than the last has nobody new, and a prefix that a thousand workers share is read once.
    pub fn cached_tokens(&self, landmarks: &[(BlockHash, usize)], slots: usize) -> Vec<usize> {
        let (mut cached, mut known) = (vec![0; slots], 0);
        for (hash, tokens) in landmarks.iter().rev() {
            let Some(holders) = self.holders.get(hash).filter(|holders| holders.len() > known) else {
                continue;
            };
            known = holders.len();
            for holder in holders {
                let cached = &mut cached[holder.slot as usize];
                *cached = (*cached).max(*tokens);
            }
        }
        cached
    }
}
