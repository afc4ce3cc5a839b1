//! Continuous batching: which sequences hold blocks, and which tokens go into the next step.

mod cache;
mod planning;
mod sequence;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use weft_core::{TokenId, blocks::BlockHash};

use self::cache::BlockPool;
pub use self::{planning::Output, sequence::Sequence};
use crate::{
    activity::{Occupancy, Totals},
    jobs::JobId,
};

pub type SequenceId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache_blocks: usize,
    /// The most sequences that run at once.
    pub max_sequences: usize,
    /// The most sequences that wait. Beyond it, the one of least standing is shed.
    pub max_waiting: usize,
    /// The longest that a sequence waits for its first step before it is shed.
    pub queue_timeout: Duration,
    /// The most prompt tokens in a step. It bounds the pause that a long prompt gives running streams.
    pub prefill_chunk: usize,
}

pub struct Scheduler {
    limits: Limits,
    pool: BlockPool,
    sequences: FxHashMap<SequenceId, Sequence>,
    running: Vec<SequenceId>,
    waiting: BTreeSet<(Instant, SequenceId)>,
    next_id: SequenceId,
    totals: Totals,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        let (sequences, running, waiting) = Default::default();
        let pool = BlockPool::new(limits.cache_blocks);
        Self { limits, pool, sequences, running, waiting, next_id: 0, totals: Totals::default() }
    }

    pub fn add(&mut self, job: JobId, mut sequence: Sequence) -> SequenceId {
        sequence.job = job;
        let id = self.next_id;
        self.next_id += 1;
        if sequence.blocks.is_empty() {
            self.waiting.insert((sequence.due(), id));
        } else {
            self.pool.share(&sequence.blocks);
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
            sequence.release_blocks(&mut self.pool);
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
        self.pool.take_news()
    }

    pub fn available_blocks(&self) -> usize {
        self.pool.available()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            used_blocks: self.limits.cache_blocks - self.pool.available(),
            cached_blocks: self.pool.evictable(),
            free_blocks: self.pool.available() - self.pool.evictable(),
        }
    }

    fn get_mut(&mut self, id: SequenceId) -> &mut Sequence {
        self.with_pool(id).0
    }

    fn with_pool(&mut self, id: SequenceId) -> (&mut Sequence, &mut BlockPool) {
        (self.sequences.get_mut(&id).expect("a job only names its live sequences"), &mut self.pool)
    }

    fn preempt(&mut self, id: SequenceId) {
        self.running.retain(|&other| other != id);
        let (sequence, pool) = self.with_pool(id);
        sequence.release_blocks(pool);
        sequence.timeline.note_preemption();
        let due = sequence.due();
        self.waiting.insert((due, id));
        self.totals.preemptions += 1;
        tracing::debug!(sequence = id, "preempted");
    }
}
