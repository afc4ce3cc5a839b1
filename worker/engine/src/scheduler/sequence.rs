//! One growing list of tokens, and how much of it the KV cache holds.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant},
};

use weft_core::{
    TokenId,
    blocks::{BLOCK_TOKENS, BlockHash, is_landmark},
    request::Priority,
};

use super::cache::BlockPool;
use crate::{activity::Timeline, executor::BlockId, jobs::JobId};

/// Each level of priority is worth this much time in the queue, so that low priority waits but never starves.
const HEAD_START: Duration = Duration::from_secs(30);

/// Everything but `blocks`, `computed` and `published` survives preemption, which is why a preempted
/// sequence resumes by the same path as a new one begins.
#[derive(Clone)]
pub struct Sequence {
    pub(super) job: JobId,
    pub(super) priority: Priority,
    pub(super) arrived: Instant,
    pub(super) tokens: Vec<TokenId>,
    /// No token is sampled beyond this length.
    pub(super) max_length: usize,
    /// The first position whose logits are wanted and not yet planned. All later ones are wanted too.
    pub(super) next_output: usize,
    /// The sampler row of the latest planned output.
    pub(super) latest_row: usize,
    /// How many tokens the prefix cache supplied at the first admission.
    pub(super) cached_tokens: Option<usize>,
    /// A paused sequence is not planned, and is the first to lose its blocks.
    pub(super) paused: bool,
    /// Beams share their request's.
    pub timeline: Arc<Timeline>,
    root: BlockHash,
    hashes: Vec<BlockHash>,
    /// Empty unless the sequence is running.
    pub(super) blocks: Vec<BlockId>,
    /// Positions `0..computed` are in `blocks` once the planned steps have run.
    pub(super) computed: usize,
    /// Blocks `0..published` were offered to the prefix cache.
    published: usize,
}

impl Sequence {
    /// A sequence that wants logits for the positions from `first_output` on.
    pub fn new(
        tokens: Vec<TokenId>,
        first_output: usize,
        max_length: usize,
        root: BlockHash,
        priority: Priority,
        arrived: Instant,
    ) -> Self {
        Self {
            job: 0,
            priority,
            arrived,
            hashes: root.chain(&tokens).collect(),
            tokens,
            max_length,
            next_output: first_output,
            latest_row: 0,
            cached_tokens: None,
            paused: false,
            timeline: Arc::default(),
            root,
            blocks: Vec::new(),
            computed: 0,
            published: 0,
        }
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens.unwrap_or(0)
    }

    /// Keeps a resumed stream from being shed, since its client already has part of a reply.
    pub fn mark_begun(&mut self) {
        self.cached_tokens.get_or_insert(0);
    }

    /// The order of admission.
    pub(super) fn due(&self) -> Instant {
        self.arrived + HEAD_START * (Priority::Critical as u32 - self.priority as u32)
    }

    /// The order of preemption and shedding: the least goes first.
    pub(super) fn standing(&self) -> (bool, Priority, Reverse<Instant>) {
        (!self.paused, self.priority, Reverse(self.arrived))
    }

    /// Whether the next token is being sampled and has not reached the host.
    pub(super) fn awaits_token(&self) -> bool {
        self.next_output >= self.tokens.len()
    }

    /// How many tokens a running sequence could compute now, counting one that is still on the device.
    pub(super) fn pending(&self) -> usize {
        match (self.paused, self.awaits_token()) {
            (true, _) => 0,
            (false, true) => usize::from(self.tokens.len() + 1 < self.max_length),
            (false, false) => self.tokens.len() - self.computed,
        }
    }

    pub(super) fn push(&mut self, token: TokenId) {
        self.tokens.push(token);
        let parent = self.hashes.last().copied().unwrap_or(self.root);
        self.hashes.extend(parent.chain(&self.tokens[self.hashes.len() * BLOCK_TOKENS..]));
    }

    /// The cached blocks that it could start from. Positions whose logits are wanted have to be computed.
    pub(super) fn cached_prefix(&self, pool: &BlockPool) -> Vec<BlockId> {
        pool.find(&self.hashes[..self.next_output / BLOCK_TOKENS])
    }

    /// Takes the cached prefix, and new blocks for the other tokens. The caller has made sure of the room.
    pub(super) fn take_blocks(&mut self, prefix: Vec<BlockId>, pool: &mut BlockPool) {
        self.timeline.note_admission();
        pool.share(&prefix);
        (self.published, self.computed) = (prefix.len(), prefix.len() * BLOCK_TOKENS);
        self.cached_tokens.get_or_insert(self.computed);
        self.blocks = prefix;
        let needed = self.tokens.len().div_ceil(BLOCK_TOKENS);
        self.blocks.resize_with(needed, || pool.allocate().expect("admission counted the blocks"));
    }

    /// Offers the blocks that are full, or that a planned step fills, to the prefix cache.
    pub(super) fn publish(&mut self, pool: &mut BlockPool) {
        let full = self.hashes.len().min(self.computed / BLOCK_TOKENS);
        for index in self.published..full {
            pool.publish(self.blocks[index], self.hashes[index], is_landmark(index));
        }
        self.published = full;
    }

    pub(super) fn release_blocks(&mut self, pool: &mut BlockPool) {
        self.publish(pool);
        pool.release(&std::mem::take(&mut self.blocks));
        (self.published, self.computed) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn low_priority_is_overtaken_only_for_a_while() {
        let start = Instant::now();
        let due = |priority, seconds| {
            Sequence::new(
                vec![0],
                0,
                2,
                BlockHash::root("", b""),
                priority,
                start + Duration::from_secs(seconds),
            )
            .due()
        };
        assert!(due(Priority::Critical, 89) < due(Priority::Low, 0));
        assert!(due(Priority::Low, 0) < due(Priority::Critical, 91));
    }
}
