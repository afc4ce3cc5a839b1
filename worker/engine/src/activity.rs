//! What the engine has been doing, as plain numbers. Telemetry reads them from other threads.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

/// An engine between two steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// The steps that ran the model.
    pub steps: u64,
    /// Indexed by [`Phase`].
    pub time: [Duration; Phase::ALL.len()],
    pub totals: Totals,
    pub occupancy: Occupancy,
}

/// What a scheduler has planned since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Tokens that the prefix cache supplied, and so were not computed.
    pub cached_tokens: u64,
    pub prefill_tokens: u64,
    pub decode_tokens: u64,
    pub drafted_tokens: u64,
    /// The drafted tokens that were then chosen, and saved a step.
    pub accepted_tokens: u64,
    pub preemptions: u64,
}

/// What a scheduler holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    pub running: usize,
    pub waiting: usize,
    /// Held by a sequence.
    pub used_blocks: usize,
    /// Held by none, but still findable.
    pub cached_blocks: usize,
    pub free_blocks: usize,
}

/// The parts of a step, as the engine's thread sees them.
#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Schedule,
    Forward,
    /// Waiting for a device that runs the forward pass and the sampler on its own.
    Wait,
    /// Making the sampler's rows: masks, biases and penalties.
    Mask,
    Sample,
    /// Taking the tokens in, and sending them.
    Output,
}

impl Phase {
    pub const ALL: [Self; 6] =
        [Self::Schedule, Self::Forward, Self::Wait, Self::Mask, Self::Sample, Self::Output];
}

/// Shares a step's time out among its phases, with one reading of the clock for each.
pub(crate) struct Stopwatch {
    last: Instant,
    pub time: [Duration; Phase::ALL.len()],
}

impl Stopwatch {
    pub fn new() -> Self {
        Self { last: Instant::now(), time: Default::default() }
    }

    /// Begins a step, and returns the time.
    pub fn start(&mut self) -> Instant {
        self.last = Instant::now();
        self.last
    }

    /// Ends a phase.
    pub fn lap(&mut self, phase: Phase) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.time[phase as usize] += self.last - began;
    }
}

/// One request's way through the engine.
#[derive(Debug, Default)]
pub struct Timeline {
    admitted: OnceLock<Instant>,
    prefilled: OnceLock<Instant>,
    preemptions: AtomicU32,
}

impl Timeline {
    /// When it first left the queue.
    pub fn admitted(&self) -> Option<Instant> {
        self.admitted.get().copied()
    }

    /// When the first row beyond its prompt came back.
    pub fn prefilled(&self) -> Option<Instant> {
        self.prefilled.get().copied()
    }

    pub fn preemptions(&self) -> u32 {
        self.preemptions.load(Ordering::Relaxed)
    }

    pub(crate) fn note_admission(&self) {
        self.admitted.get_or_init(Instant::now);
    }

    pub(crate) fn note_output(&self) {
        self.prefilled.get_or_init(Instant::now);
    }

    pub(crate) fn note_preemption(&self) {
        self.preemptions.fetch_add(1, Ordering::Relaxed);
    }
}
