//! Continuous batching: which sequences hold blocks, and which tokens go into the next step.

mod cache;
mod planning;
mod sequence;
mod table;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use weft_core::{TokenId, blocks::BlockHash};

use self::cache::BlockPool;
pub use self::{cache::CacheSize, planning::Output, sequence::Sequence};
use crate::{
    activity::{Occupancy, Totals},
    jobs::JobId,
};

pub type SequenceId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache: CacheSize,
    /// The most sequences that run at once.
    pub max_sequences: usize,
    /// The most sequences that wait. Beyond it, the one of least standing is shed.
    pub max_waiting: usize,
    /// The longest that a sequence waits for its first step before it is shed.
    pub queue_timeout: Duration,
    /// The most prompt tokens in a step. It bounds the pause that a long prompt gives running streams.
    pub prefill_chunk: usize,
    /// Drafts may fill a step up to so many tokens, which cost the device little more than one. 0 is for no drafts.
    pub cheap_tokens: usize,
}

pub struct Scheduler {
    limits: Limits,
    /// The full pool, and the windowed one if the model has windows.
    pools: Vec<BlockPool>,
    sequences: FxHashMap<SequenceId, Sequence>,
    running: Vec<SequenceId>,
    waiting: BTreeSet<(Instant, SequenceId)>,
    next_id: SequenceId,
    /// Whether the last step checked a draft.
    has_drafted: bool,
    totals: Totals,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let (sequences, running, waiting) = Default::default();
        let limits =
            Limits { prefill_chunk: limits.prefill_chunk.min(limits.cache.longest_chunk()), ..limits };
        Self {
            limits,
            pools: limits.cache.pools(),
            sequences,
            running,
            waiting,
            next_id: 0,
            has_drafted: false,
            totals: Totals::default(),
        }
    }

    pub fn add(&mut self, job: JobId, mut sequence: Sequence) -> SequenceId {
        sequence.job = job;
        let id = self.next_id;
        self.next_id += 1;
        if sequence.tables.is_empty() {
            self.waiting.insert((sequence.due(), id));
        } else {
            sequence.share_blocks(&mut self.pools);
            self.running.push(id);
        }
        self.sequences.insert(id, sequence);
        id
    }

    /// Adds a sequence that continues `parent` with `token`, on its blocks, and samples once.
    pub fn fork(&mut self, parent: SequenceId, token: TokenId) -> SequenceId {
        let mut child = self.sequences[&parent].clone();
        child.push(token);
        child.max_length = child.tokens.len() + 1;
        child.paused = false;
        self.add(child.job, child)
    }

    pub fn remove(&mut self, id: SequenceId) {
        let mut sequence = self.sequences.remove(&id).expect("a job removes its sequence once");
        if !self.waiting.remove(&(sequence.due(), id)) {
            self.running.retain(|&other| other != id);
            sequence.release_blocks(&mut self.pools);
        }
    }

    pub fn get(&self, id: SequenceId) -> &Sequence {
        &self.sequences[&id]
    }

    pub fn push(&mut self, id: SequenceId, token: TokenId) {
        self.get_mut(id).push(token);
    }

    /// Gives up the logits of all but the sequence's last token, since the tokens after them were forced.
    pub fn skip_to_last_output(&mut self, id: SequenceId) {
        let sequence = self.get_mut(id);
        sequence.next_output = sequence.next_output.max(sequence.tokens.len() - 1);
    }

    /// The most draft tokens that the next step could take.
    pub fn room_for_drafts(&self) -> usize {
        self.limits.cheap_tokens.saturating_sub(self.running.len())
    }

    /// Offers guesses at what follows the sequence's last token. Each that is planned gets an output of its own.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<TokenId>) {
        self.get_mut(id).draft = draft;
    }

    /// Whether the next step should be planned only once the last one's tokens are known.
    pub fn is_speculating(&self) -> bool {
        let has_draft = |id: &SequenceId| !self.get(*id).draft.is_empty() && !self.get(*id).paused;
        self.has_drafted || (self.room_for_drafts() > 0 && self.running.iter().any(has_draft))
    }

    /// Whether an output's logits hold. Those after a draft token do if it was chosen, and nothing was forced after it.
    /// That token then counts as computed.
    pub fn confirm(&mut self, output: Output) -> bool {
        let Some(guess) = output.after_draft else { return true };
        let sequence = self.get_mut(output.sequence);
        let holds =
            sequence.computed + 1 == output.predicts && sequence.tokens[sequence.computed..] == [guess];
        if holds {
            (sequence.computed, sequence.next_output) = (output.predicts, output.predicts);
            self.totals.accepted_tokens += 1;
        }
        holds
    }

    pub fn set_paused(&mut self, id: SequenceId, paused: bool) {
        self.get_mut(id).paused = paused;
    }

    /// The job to turn away, if the queue is over its limit. One that has begun to run is never shed.
    pub fn overflow(&self) -> Option<JobId> {
        if self.waiting.len() <= self.limits.max_waiting {
            return None;
        }
        self.unbegun().min_by_key(|sequence| sequence.standing()).map(|sequence| sequence.job)
    }

    /// The jobs that have waited too long to begin.
    pub fn overdue(&self, now: Instant) -> Vec<JobId> {
        self.unbegun()
            .filter(|one| now.duration_since(one.arrived) > self.limits.queue_timeout)
            .map(|one| one.job)
            .collect()
    }

    fn unbegun(&self) -> impl Iterator<Item = &Sequence> {
        self.waiting.iter().map(|&(_, id)| self.get(id)).filter(|sequence| sequence.cached_tokens.is_none())
    }

    pub fn take_cache_news(&mut self) -> Vec<(BlockHash, bool)> {
        self.pools[0].take_news()
    }

    pub fn available_blocks(&self) -> usize {
        self.pools.iter().map(BlockPool::available).sum()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Its blocks are those of the pool that is nearest to running out.
    pub fn occupancy(&self) -> Occupancy {
        let spare = |pool: &&BlockPool| (pool.available() << 16) / pool.capacity;
        let pool = self.pools.iter().rev().min_by_key(spare).expect("there is a full pool");
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            used_blocks: pool.capacity - pool.available(),
            cached_blocks: pool.evictable(),
            free_blocks: pool.available() - pool.evictable(),
        }
    }

    fn get_mut(&mut self, id: SequenceId) -> &mut Sequence {
        self.with_pools(id).0
    }

    fn with_pools(&mut self, id: SequenceId) -> (&mut Sequence, &mut [BlockPool]) {
        (self.sequences.get_mut(&id).expect("a job only names its live sequences"), &mut self.pools)
    }

    fn preempt(&mut self, id: SequenceId) {
        self.running.retain(|&other| other != id);
        let (sequence, pools) = self.with_pools(id);
        sequence.release_blocks(pools);
        sequence.timeline.note_preemption();
        let due = sequence.due();
        self.waiting.insert((due, id));
        self.totals.preemptions += 1;
        tracing::debug!(sequence = id, "preempted");
    }
}
