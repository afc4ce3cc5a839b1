//! The ordinary way of generating: one sequence, whose tokens are sent as they come.

use std::sync::Arc;

use weft_core::{TokenId, request::Generation};
use weft_proto::v1::{FinishReason, TokenLogprob};

use super::{Outbox, Search, drafter::Drafter, token_logprob};
use crate::{
    executor::{Sample, SampleRow},
    sampler::Sampler,
    scheduler::{Output, Scheduler, SequenceId},
};

/// Even a long repeat rarely goes on for more.
const LONGEST_DRAFT: usize = 7;

pub(super) struct TokenStream {
    generation: Arc<Generation>,
    sequence: SequenceId,
    sampler: Sampler,
    /// A chosen token and the forced ones after it. They are sent together, so that no resume lands
    /// among them, and so wait here while their logprobs are computed.
    run: Vec<TokenId>,
    run_logprobs: Vec<TokenLogprob>,
    /// Set if the run's last token ends the reply.
    ending: Option<FinishReason>,
    drafter: Drafter,
    /// The sampler and the tokens as they will be if the draft is right so far.
    lookahead: Option<(Sampler, Vec<TokenId>)>,
}

impl TokenStream {
    pub fn new(
        generation: Arc<Generation>,
        sequence: SequenceId,
        sampler: Sampler,
        scheduler: &mut Scheduler,
    ) -> Self {
        let (run, run_logprobs, ending, drafter, lookahead) = Default::default();
        let mut stream =
            Self { generation, sequence, sampler, run, run_logprobs, ending, drafter, lookahead };
        stream.extend(None, scheduler);
        stream
    }

    fn generated(&self, scheduler: &Scheduler) -> usize {
        scheduler.get(self.sequence).tokens().len() - self.generation.prompt.len()
    }

    /// Appends a chosen token, if there is one, and those that are then forced.
    fn extend(&mut self, chosen: Option<TokenId>, scheduler: &mut Scheduler) {
        if chosen.is_some_and(|token| !self.append(token, scheduler)) {
            return;
        }
        let room = self.generation.ending.max_tokens - self.generated(scheduler);
        for token in self.sampler.guide(chosen, room) {
            if !self.append(token, scheduler) {
                break;
            }
        }
        let is_scoring = chosen.is_none() && self.generation.scoring.is_some();
        if self.generation.logprobs.is_none() && !is_scoring {
            scheduler.skip_to_last_output(self.sequence);
        }
    }

    /// False if the token ends the reply.
    fn append(&mut self, token: TokenId, scheduler: &mut Scheduler) -> bool {
        scheduler.push(self.sequence, token);
        self.sampler.append(token);
        self.run.push(token);
        self.ending = self.generation.ending.reason(token, self.generated(scheduler));
        self.ending.is_none()
    }

    /// Mirostat goes without drafts, since each of its rows depends on the result of the one before.
    fn propose(&mut self, scheduler: &mut Scheduler) {
        let unplanned = (self.generation.ending.max_tokens - self.generated(scheduler)).saturating_sub(1);
        let limit = scheduler.room_for_drafts().min(unplanned).min(LONGEST_DRAFT);
        if limit > 0 && self.ending.is_none() && self.generation.sampling.mirostat.is_none() {
            let mut draft = self.drafter.draft(scheduler.get(self.sequence).tokens(), limit);
            let ends = |token: &TokenId| self.generation.ending.final_tokens().any(|last| last == *token);
            draft.truncate(draft.iter().position(ends).unwrap_or(limit));
            scheduler.propose(self.sequence, draft);
        }
    }

    /// The very row that would follow `guess` if it were chosen, so that a draft never changes the output.
    fn row_after(&mut self, guess: TokenId, predicts: usize, tokens: &[TokenId]) -> SampleRow {
        if predicts == tokens.len() + 1 {
            self.lookahead = Some((self.sampler.clone(), tokens.to_vec()));
        }
        let Some((sampler, history)) = &mut self.lookahead else { return SampleRow::UNUSED };
        sampler.append(guess);
        history.push(guess);
        if sampler.guide(Some(guess), 1).is_empty() {
            return sampler.row(history);
        }
        // With a forced token in between, the scheduler will confirm neither this row nor a later one.
        self.lookahead = None;
        SampleRow::UNUSED
    }

    fn send_run(&mut self, outbox: &mut Outbox) {
        if self.generation.logprobs.is_some() && self.run_logprobs.len() < self.run.len() {
            return;
        }
        outbox.event.tokens.append(&mut self.run);
        outbox.event.logprobs.append(&mut self.run_logprobs);
        outbox.event.mirostat_mu = self.sampler.mirostat_mu();
        if let Some(reason) = self.ending {
            outbox.finish(reason);
        }
    }
}

impl Search for TokenStream {
    fn row(&mut self, output: Output, scheduler: &Scheduler) -> SampleRow {
        let tokens = scheduler.get(self.sequence).tokens();
        if let Some(guess) = output.after_draft {
            return self.row_after(guess, output.predicts, tokens);
        }
        match tokens.get(output.predicts) {
            Some(&forced) => SampleRow::given(forced, self.generation.logprobs),
            None if self.ending.is_some() => SampleRow::UNUSED,
            None => self.sampler.row(tokens),
        }
    }

    fn accept(&mut self, output: Output, sample: Sample, scheduler: &mut Scheduler, outbox: &mut Outbox) {
        self.run_logprobs
            .extend(self.generation.logprobs.map(|_| token_logprob(sample.chosen(), &sample.top)));
        let was_chosen =
            output.predicts == scheduler.get(self.sequence).tokens().len() && self.ending.is_none();
        if was_chosen {
            self.sampler.learn(sample.surprise);
            self.extend(Some(sample.token), scheduler);
            self.propose(scheduler);
        }
        self.send_run(outbox);
    }

    fn failure(&self, _: Output) -> Option<String> {
        self.sampler.failure()
    }

    fn set_paused(&self, paused: bool, scheduler: &mut Scheduler) {
        scheduler.set_paused(self.sequence, paused);
    }

    fn leave(&self, scheduler: &mut Scheduler) {
        scheduler.remove(self.sequence);
    }
}
