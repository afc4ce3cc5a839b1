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

use super::{cache::BlockPool, table::Table};
use crate::{activity::Timeline, executor::BlockCopy, jobs::JobId};

/// Each level of priority is worth this much time in the queue, so that low priority waits but never starves.
const HEAD_START: Duration = Duration::from_secs(30);

/// Everything but `tables`, `computed` and `published` survives preemption, which is why a preempted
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
    /// Guesses at the tokens after the last. They hold until a token is pushed.
    pub(super) draft: Vec<TokenId>,
    /// One for each pool while the sequence is running, and otherwise none.
    pub(super) tables: Vec<Table>,
    /// Positions `0..computed` are in the cache once the planned steps have run.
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
            draft: Vec::new(),
            tables: Vec::new(),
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
        self.draft.clear();
        let parent = self.hashes.last().copied().unwrap_or(self.root);
        self.hashes.extend(parent.chain(&self.tokens[self.hashes.len() * BLOCK_TOKENS..]));
    }

    /// The cached blocks that it could start from. Positions whose logits are wanted have to be computed.
    pub(super) fn cached_prefix(&self, pools: &[BlockPool]) -> Vec<Table> {
        let wanted = &self.hashes[..self.next_output / BLOCK_TOKENS];
        let prefix = pools.iter().fold(wanted, |prefix, pool| &prefix[..pool.longest_prefix(prefix)]);
        pools.iter().map(|pool| Table::found(prefix, pool)).collect()
    }

    /// Whether the pools have room for it to go on from that prefix.
    pub(super) fn fits(&self, prefix: &[Table], pools: &[BlockPool], chunk: usize) -> bool {
        prefix.iter().zip(pools).all(|(table, pool)| {
            let start = table.blocks.len() * BLOCK_TOKENS;
            table.cost(reach(start, self.tokens.len() - start, pool, chunk), pool) <= pool.available()
        })
    }

    /// Takes a cached prefix that [`Self::fits`], and new blocks for the other tokens.
    pub(super) fn take_blocks(&mut self, prefix: Vec<Table>, pools: &mut [BlockPool], chunk: usize) {
        self.timeline.note_admission();
        self.published = prefix[0].blocks.len();
        self.computed = self.published * BLOCK_TOKENS;
        self.cached_tokens.get_or_insert(self.computed);
        self.tables = prefix;
        self.share_blocks(pools);
        self.grow(pools, chunk, &mut Default::default()).expect("admission counted the blocks");
    }

    pub(super) fn share_blocks(&self, pools: &mut [BlockPool]) {
        self.tables.iter().zip(pools).for_each(|(table, pool)| pool.share(table.held()));
    }

    /// Gets blocks of its own for its pending tokens, and frees those behind the window. None if a pool runs out.
    ///
    /// A freed block may be written again in the same step, so this must come before its chunk is planned.
    pub(super) fn grow(
        &mut self,
        pools: &mut [BlockPool],
        chunk: usize,
        copies: &mut [Vec<BlockCopy>; 2],
    ) -> Option<()> {
        let (start, pending) = (self.computed, self.pending());
        if pending == 0 {
            return Some(());
        }
        for ((table, pool), copies) in self.tables.iter_mut().zip(pools).zip(copies) {
            table.free_behind(start, pool);
            table.own_block_of(start, pool, copies)?;
            table.cover(reach(start, pending, pool, chunk), pool)?;
        }
        Some(())
    }

    /// Cuts the draft to `limit` tokens, and drops it if there are no blocks to spare for it.
    pub(super) fn fit_draft(&mut self, limit: usize, pools: &mut [BlockPool]) {
        self.draft.truncate(limit);
        let end = self.tokens.len() + self.draft.len();
        if self.awaits_token()
            || self.tables.iter_mut().zip(pools).any(|(table, pool)| table.cover(end, pool).is_none())
        {
            self.draft.clear();
        }
    }

    /// Offers the blocks that are full, or that a planned step fills, to the prefix cache.
    pub(super) fn publish(&mut self, pools: &mut [BlockPool]) {
        let full = self.hashes.len().min(self.computed / BLOCK_TOKENS);
        for (table, pool) in self.tables.iter().zip(pools) {
            for index in (self.published..full).filter(|&index| table.holds(index)) {
                pool.publish(
                    table.blocks[index],
                    self.hashes[index],
                    pool.window.is_none() && is_landmark(index),
                );
            }
        }
        self.published = full;
    }

    pub(super) fn release_blocks(&mut self, pools: &mut [BlockPool]) {
        self.publish(pools);
        self.tables.drain(..).zip(pools).for_each(|(table, pool)| pool.release(table.held()));
        (self.published, self.computed) = (0, 0);
    }
}

/// How many tokens a table must cover. The full pool holds a whole prompt at once, and the windowed one a chunk.
fn reach(start: usize, pending: usize, pool: &BlockPool, chunk: usize) -> usize {
    start + if pool.window.is_some() { pending.min(chunk) } else { pending }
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
