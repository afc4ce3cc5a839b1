//! The routing decision.

use std::sync::Arc;

use weft_core::{
    TokenId,
    blocks::{BLOCK_TOKENS, BlockHash, is_landmark},
};
use weft_proto::internal::v1::CacheEvent;

use super::index::Index;

/// An uncached token weighs more than a queued one, since computing it also slows everyone else.
const RECOMPUTE_WEIGHT: usize = 8;
/// What a decoding stream adds to a worker's load, in prompt tokens.
const STREAM_LOAD: usize = 64;

/// A worker's place in a [`Table`]. It is used again after the worker is removed.
pub type Slot = u32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// The least queued work plus the weighted cost of the tokens that the worker has not cached.
    #[default]
    Prefix,
    /// The least queued work.
    LeastLoaded,
    /// Each worker in turn.
    RoundRobin,
}

/// A prompt as routing sees it.
#[derive(Clone)]
pub struct Prompt {
    tokens: usize,
    /// Each landmark block, and the tokens up to its end.
    landmarks: Arc<[(BlockHash, usize)]>,
}

/// A stream's share of a worker's load. It must go back to [`Table::release`].
pub struct Ticket {
    pub slot: Slot,
    generation: u64,
    /// Until the first token: the prompt, whose blocks count as the worker's already, and its uncached tokens.
    arriving: Option<(Prompt, usize)>,
}

pub struct Table {
    policy: Policy,
    workers: Vec<Option<WorkerLoad>>,
    index: Index,
    generations: u64,
    dispatches: u64,
}

struct WorkerLoad {
    /// Tells this worker from others that have had its slot.
    generation: u64,
    load: usize,
    last_dispatch: u64,
}

impl Prompt {
    pub fn new(root: BlockHash, tokens: &[TokenId]) -> Self {
        let landmarks = root.chain(tokens).enumerate().filter(|&(index, _)| is_landmark(index));
        Self {
            tokens: tokens.len(),
            landmarks: landmarks.map(|(index, hash)| (hash, (index + 1) * BLOCK_TOKENS)).collect(),
        }
    }
}

impl Ticket {
    /// How many of the prompt's tokens the worker is expected to have cached. Zero once it has been read.
    pub fn predicted_tokens(&self) -> usize {
        self.arriving.as_ref().map_or(0, |(prompt, uncached)| prompt.tokens - uncached)
    }
}

impl Table {
    pub fn new(policy: Policy) -> Self {
        Self { policy, workers: Vec::new(), index: Index::default(), generations: 0, dispatches: 0 }
    }

    /// Adds a worker with an empty cache and no load.
    pub fn add(&mut self) -> Slot {
        let slot = self.workers.iter().position(Option::is_none).unwrap_or_else(|| {
            self.workers.push(None);
            self.workers.len() - 1
        });
        self.generations += 1;
        self.workers[slot] = Some(WorkerLoad { generation: self.generations, load: 0, last_dispatch: 0 });
        slot as Slot
    }

    pub fn remove(&mut self, slot: Slot) {
        self.workers[slot as usize] = None;
        self.index.forget(slot, false);
    }

    pub fn apply(&mut self, slot: Slot, event: &CacheEvent) {
        if event.is_snapshot {
            self.index.forget(slot, true);
        }
        BlockHash::list(&event.added).for_each(|hash| self.index.set_reported(hash, slot, true));
        BlockHash::list(&event.removed).for_each(|hash| self.index.set_reported(hash, slot, false));
    }

    /// Picks among the eligible workers. The prompt's blocks and load count at once, so a burst sees itself.
    pub fn dispatch(&mut self, prompt: &Prompt, is_eligible: impl Fn(Slot) -> bool) -> Option<Ticket> {
        let cached = self.index.cached_tokens(&prompt.landmarks, self.workers.len());
        let cost = |slot: usize, worker: &WorkerLoad| match self.policy {
            Policy::Prefix => worker.load + RECOMPUTE_WEIGHT * (prompt.tokens - cached[slot]),
            Policy::LeastLoaded => worker.load,
            Policy::RoundRobin => 0,
        };
        let workers =
            self.workers.iter().enumerate().filter_map(|(slot, worker)| Some((slot, worker.as_ref()?)));
        let eligible = workers.filter(|&(slot, _)| is_eligible(slot as Slot));
        let (slot, _) = eligible.min_by_key(|&(slot, worker)| (cost(slot, worker), worker.last_dispatch))?;

        self.dispatches += 1;
        let (worker, uncached) = (self.workers[slot].as_mut()?, prompt.tokens - cached[slot]);
        (worker.load, worker.last_dispatch) = (worker.load + STREAM_LOAD + uncached, self.dispatches);
        prompt.landmarks.iter().for_each(|&(hash, _)| self.index.add_arriving(hash, slot as Slot, 1));
        Some(Ticket {
            slot: slot as Slot,
            generation: worker.generation,
            arriving: Some((prompt.clone(), uncached)),
        })
    }

    /// A ticket for another stream on the same worker and prompt.
    pub fn sibling(&mut self, ticket: &Ticket) -> Ticket {
        if let Some(load) = self.load_of(ticket) {
            *load += STREAM_LOAD;
        }
        Ticket { slot: ticket.slot, generation: ticket.generation, arriving: None }
    }

    /// Notes that the prompt is computed. From here on the worker's own reports say what it holds.
    pub fn begin_decoding(&mut self, ticket: &mut Ticket) {
        if let (Some((prompt, uncached)), Some(load)) = (ticket.arriving.take(), self.load_of(ticket)) {
            *load -= uncached;
            prompt.landmarks.iter().for_each(|&(hash, _)| self.index.add_arriving(hash, ticket.slot, -1));
        }
    }

    pub fn release(&mut self, mut ticket: Ticket) {
        self.begin_decoding(&mut ticket);
        if let Some(load) = self.load_of(&ticket) {
            *load -= STREAM_LOAD;
        }
    }

    fn load_of(&mut self, ticket: &Ticket) -> Option<&mut usize> {
        let worker = self.workers[ticket.slot as usize].as_mut()?;
        (worker.generation == ticket.generation).then_some(&mut worker.load)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(workers: usize) -> Table {
        let mut table = Table::new(Policy::Prefix);
        (0..workers).for_each(|_| _ = table.add());
        table
    }

    fn prompt(topic: TokenId, tokens: usize) -> Prompt {
        Prompt::new(BlockHash::root("", b""), &vec![topic; tokens])
    }

    fn report(table: &mut Table, slot: Slot, prompt: &Prompt) {
        let added = prompt.landmarks.iter().flat_map(|(hash, _)| hash.to_bytes()).collect();
        table.apply(slot, &CacheEvent { added, ..CacheEvent::default() });
    }

    fn dispatch(table: &mut Table, prompt: &Prompt) -> Ticket {
        table.dispatch(prompt, |_| true).unwrap()
    }

    fn loads(table: &Table) -> Vec<usize> {
        table.workers.iter().flatten().map(|worker| worker.load).collect()
    }

    #[test]
    fn the_longest_reported_prefix_wins_and_is_known_to_a_sixteenth() {
        let mut table = table(4);
        for (slot, tokens) in [(0, 100), (1, 7000), (2, 3000)] {
            report(&mut table, slot, &prompt(7, tokens));
        }
        assert_eq!(table.index.cached_tokens(&prompt(7, 8000).landmarks, 4), [96, 6912, 2944, 0]);
        assert_eq!(dispatch(&mut table, &prompt(7, 8000)).slot, 1);
    }

    #[test]
    fn a_snapshot_replaces_what_was_reported_but_not_what_is_arriving() {
        let mut table = table(1);
        report(&mut table, 0, &prompt(1, 32));
        dispatch(&mut table, &prompt(2, 32));
        table.apply(0, &CacheEvent { is_snapshot: true, ..CacheEvent::default() });
        assert_eq!(
            [1, 2].map(|topic| table.index.cached_tokens(&prompt(topic, 32).landmarks, 1)[0]),
            [0, 32]
        );
    }

    #[test]
    fn of_two_light_workers_the_one_with_the_prefix_is_chosen() {
        let mut table = table(3);
        [0, 2].into_iter().for_each(|slot| report(&mut table, slot, &prompt(7, 500)));
        table.dispatch(&prompt(1, 100_000), |slot| slot == 0).unwrap();
        table.dispatch(&prompt(2, 100), |slot| slot == 2).unwrap();
        assert_eq!(dispatch(&mut table, &prompt(7, 500)).slot, 2);
    }

    #[test]
    fn a_burst_with_one_prefix_spills_over_and_aborts_leave_nothing_behind() {
        let mut table = table(4);
        let tickets: Vec<_> = (0..200).map(|_| dispatch(&mut table, &prompt(7, 165))).collect();
        assert!(loads(&table).iter().all(|&load| load > 30 * STREAM_LOAD), "{:?}", loads(&table));
        tickets.into_iter().for_each(|ticket| table.release(ticket));
        assert_eq!(
            (loads(&table), table.index.cached_tokens(&prompt(7, 165).landmarks, 4)),
            (vec![0; 4], vec![0; 4])
        );
    }

    #[test]
    fn a_restarted_worker_has_no_cache_no_load_and_an_even_share() {
        let mut table = table(3);
        report(&mut table, 1, &prompt(7, 500));
        let from_before = dispatch(&mut table, &prompt(7, 500));
        table.remove(1);
        assert_eq!(table.add(), from_before.slot);
        table.release(from_before);
        assert_eq!(
            (loads(&table), table.index.cached_tokens(&prompt(7, 500).landmarks, 3)),
            (vec![0; 3], vec![0; 3])
        );

        (0..30).for_each(|topic| drop(dispatch(&mut table, &prompt(topic + 100, 36))));
        assert_eq!(loads(&table), [10 * (STREAM_LOAD + 36); 3]);
    }
}
