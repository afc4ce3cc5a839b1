//! The ordinary way of generating: one sequence, whose tokens are sent as they come.

use std::sync::Arc;

use weft_core::request::Generation;

use super::{Outbox, Search, token_logprob};
use crate::{
    executor::{Sample, SampleRow},
    sampler::Sampler,
    scheduler::{Output, Scheduler, SequenceId},
};

pub(super) struct TokenStream {
    generation: Arc<Generation>,
    sequence: SequenceId,
    sampler: Sampler,
}

impl TokenStream {
    pub fn new(generation: Arc<Generation>, sequence: SequenceId, sampler: Sampler) -> Self {
        Self { generation, sequence, sampler }
    }
}

impl Search for TokenStream {
    fn row(&self, _: Output, scheduler: &Scheduler) -> SampleRow {
        self.sampler.row(scheduler.get(self.sequence).tokens())
    }

    fn accept(&mut self, output: Output, sample: Sample, scheduler: &mut Scheduler, outbox: &mut Outbox) {
        let Generation { prompt, ending, logprobs, .. } = &*self.generation;
        scheduler.push(self.sequence, sample.token);
        self.sampler.append(sample.token);
        self.sampler.learn(sample.surprise);

        outbox.event.tokens.push(sample.token);
        outbox.event.logprobs.extend(logprobs.map(|_| token_logprob(sample.chosen(), &sample.top)));
        outbox.event.mirostat_mu = self.sampler.mirostat_mu();
        if let Some(reason) = ending.reason(sample.token, output.predicts + 1 - prompt.len()) {
            outbox.finish(reason);
        }
    }

    fn set_paused(&self, paused: bool, scheduler: &mut Scheduler) {
        scheduler.set_paused(self.sequence, paused);
    }

    fn leave(&self, scheduler: &mut Scheduler) {
        scheduler.remove(self.sequence);
    }
}
