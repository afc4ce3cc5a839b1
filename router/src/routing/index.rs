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
    is_reported: bool,
    /// How many requests are bringing the block there.
    arriving: u32,
}

impl Index {
    pub fn set_reported(&mut self, hash: BlockHash, slot: Slot, is_reported: bool) {
        self.change(hash, slot, |holder| holder.is_reported = is_reported);
    }

    pub fn add_arriving(&mut self, hash: BlockHash, slot: Slot, requests: i32) {
        self.change(hash, slot, |holder| holder.arriving = holder.arriving.saturating_add_signed(requests));
    }

    fn change(&mut self, hash: BlockHash, slot: Slot, change: impl FnOnce(&mut Holder)) {
        let holders = self.holders.entry(hash).or_insert_with(|| Vec::with_capacity(1));
        let at = holders.binary_search_by_key(&slot, |holder| holder.slot).unwrap_or_else(|at| {
            holders.insert(at, Holder { slot, is_reported: false, arriving: 0 });
            at
        });
        change(&mut holders[at]);
        if !holders[at].is_reported && holders[at].arriving == 0 {
            holders.remove(at);
        }
        if holders.is_empty() {
            self.holders.remove(&hash);
        }
    }

    /// Forgets what a worker has reported, and unless it stays, what is on its way there too.
    pub fn forget(&mut self, slot: Slot, stays: bool) {
        self.holders.retain(|_, holders| {
            holders.retain_mut(|holder| {
                holder.is_reported &= holder.slot != slot;
                holder.slot != slot || (stays && holder.arriving > 0)
            });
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
