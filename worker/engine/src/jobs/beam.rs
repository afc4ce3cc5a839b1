//! Beam search, by the rules of `transformers` with `early_stopping=False`.
//!
//! Each beam is a sequence that samples once. When all have their candidates, the best are forked from
//! their parents, whose blocks they share.

use std::sync::Arc;

use weft_core::request::{Beams, Generation};
use weft_proto::v1::{FinishReason, TokenLogprob};

use super::{Outbox, Search, token_logprob};
use crate::{
    executor::{Pick, Ranked, Sample, SampleFault, SampleRow},
    sampler::Sampler,
    scheduler::{Output, Scheduler, SequenceId},
};

pub(super) struct BeamSearch {
    generation: Arc<Generation>,
    settings: Beams,
    /// So many that `width` go on even if every beam's best candidates all end it.
    candidates_per_step: usize,
    running: Vec<Beam>,
    /// Best first, and at most `width`.
    finished: Vec<Finished>,
}

struct Beam {
    sequence: SequenceId,
    sampler: Sampler,
    total: f32,
    tokens: Vec<TokenLogprob>,
    /// Its result in this round, which it holds until its siblings have theirs.
    sample: Option<Sample>,
}

struct Finished {
    score: f32,
    tokens: Vec<TokenLogprob>,
    reason: FinishReason,
}

struct Candidate<'a> {
    parent: &'a Beam,
    next: Ranked,
    total: f32,
}

impl BeamSearch {
    pub fn new(generation: Arc<Generation>, settings: Beams, sequence: SequenceId, sampler: Sampler) -> Self {
        Self {
            candidates_per_step: (1 + generation.ending.final_tokens().count()).max(2) * settings.width,
            generation,
            settings,
            running: vec![Beam { sequence, sampler, total: 0.0, tokens: Vec::new(), sample: None }],
            finished: Vec::new(),
        }
    }

    fn index_of(&self, sequence: SequenceId) -> usize {
        self.running.iter().position(|beam| beam.sequence == sequence).expect("outputs are for running beams")
    }

    /// Replaces the running beams by their best continuations. False if the search is over.
    fn advance(&mut self, scheduler: &mut Scheduler) -> bool {
        let Beams { width, length_penalty } = self.settings;
        let parents = std::mem::take(&mut self.running);
        let length = parents[0].tokens.len() + 1;
        let score = |total: f32| total / (length as f32).powf(length_penalty);

        let mut candidates: Vec<_> = parents.iter().flat_map(|beam| beam.candidates(scheduler)).collect();
        candidates.sort_by(|a, b| b.total.total_cmp(&a.total));
        for (rank, candidate) in candidates.iter().take(self.candidates_per_step).enumerate() {
            match self.generation.ending.reason(candidate.next.token, length) {
                Some(reason) if rank < width => {
                    self.finished.push(Finished {
                        score: score(candidate.total),
                        tokens: candidate.tokens(),
                        reason,
                    });
                }
                None if self.running.len() < width => self.running.push(candidate.fork(scheduler)),
                _ => {}
            }
        }
        parents.iter().for_each(|beam| scheduler.remove(beam.sequence));
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(width);

        let to_beat = self.finished.get(width - 1).map_or(f32::NEG_INFINITY, |worst| worst.score);
        self.running.first().is_some_and(|best| score(best.total) > to_beat)
    }

    fn report(&mut self, outbox: &mut Outbox) {
        if self.finished.is_empty() {
            outbox.fail(SampleFault::NothingAllowed.message());
        }
        for beam in self.finished.drain(..) {
            outbox.event.tokens = beam.tokens.iter().map(|token| token.token_id).collect();
            outbox.event.logprobs = if self.generation.logprobs.is_some() { beam.tokens } else { Vec::new() };
            outbox.event.score = Some(beam.score.max(f32::MIN).into());
            outbox.finish(beam.reason);
        }
    }
}

impl Beam {
    fn candidates<'a>(&'a self, scheduler: &Scheduler) -> Vec<Candidate<'a>> {
        let terms = self.sampler.row(scheduler.get(self.sequence).tokens()).terms;
        let candidate = |&next: &Ranked| {
            let term = terms.iter().find(|term| term.token == next.token);
            let gain = term.map_or(next.logprob, |term| term.apply(next.logprob));
            Candidate { parent: self, next, total: self.total + gain }
        };
        self.sample.iter().flat_map(|sample| &sample.candidates).map(candidate).collect()
    }
}

impl Candidate<'_> {
    fn tokens(&self) -> Vec<TokenLogprob> {
        let top = self.parent.sample.as_ref().map_or(&[][..], |sample| &sample.top);
        self.parent.tokens.iter().cloned().chain([token_logprob(self.next, top)]).collect()
    }

    fn fork(&self, scheduler: &mut Scheduler) -> Beam {
        let mut sampler = self.parent.sampler.clone();
        sampler.append(self.next.token);
        // Beams move in step, so forced tokens come one at a time, through the mask.
        sampler.guide(Some(self.next.token), 0);
        let sequence = scheduler.fork(self.parent.sequence, self.next.token);
        Beam { sequence, sampler, total: self.total, tokens: self.tokens(), sample: None }
    }
}

impl Search for BeamSearch {
    fn row(&mut self, output: Output, scheduler: &Scheduler) -> SampleRow {
        let row =
            self.running[self.index_of(output.sequence)].sampler.row(scheduler.get(output.sequence).tokens());
        SampleRow { pick: Pick::Candidates(self.candidates_per_step), ..row }
    }

    fn accept(&mut self, output: Output, sample: Sample, scheduler: &mut Scheduler, outbox: &mut Outbox) {
        let index = self.index_of(output.sequence);
        self.running[index].sample = Some(sample);
        if self.running.iter().all(|beam| beam.sample.is_some()) && !self.advance(scheduler) {
            self.report(outbox);
        }
    }

    fn failure(&self, output: Output) -> Option<String> {
        self.running[self.index_of(output.sequence)].sampler.failure()
    }

    fn set_paused(&self, paused: bool, scheduler: &mut Scheduler) {
        // A beam that waits for its siblings is paused too, or its blocks might keep them from running.
        for beam in &self.running {
            scheduler.set_paused(beam.sequence, paused || beam.sample.is_some());
        }
    }

    fn leave(&self, scheduler: &mut Scheduler) {
        self.running.iter().for_each(|beam| scheduler.remove(beam.sequence));
    }
}
