//! Jobs: what a request makes of its rows of logits, and what it sends to its reader.

mod beam;
mod drafter;
mod stream;

use std::{sync::Arc, time::Instant};

use tokio::sync::mpsc;
use tonic::Status;
use weft_core::{
    blocks::BlockHash,
    request::{FieldError, Generation},
};
use weft_proto::{
    internal::v1::RunEvent,
    v1::{FinishReason, TokenLogprob},
};

use self::{beam::BeamSearch, stream::TokenStream};
use crate::{
    activity::Timeline,
    executor::{Ranked, Sample, SampleRow, Sampled},
    guide::Compiler,
    sampler::Sampler,
    scheduler::{Output, Scheduler, Sequence},
};

pub type JobId = u64;

/// A job's events, as its reader sees them. Dropping it cancels the job.
pub type Events = mpsc::Receiver<Result<RunEvent, Status>>;

/// A job pauses when its reader is this many events behind.
const MAX_BACKLOG: usize = 128;
/// Room for what a job can still send after it should pause: the steps in flight, or all its beams.
const BACKLOG_RESERVE: usize = 64;

/// A request with all that can be prepared away from the engine's thread.
pub struct Submission {
    generation: Arc<Generation>,
    sampler: Sampler,
    sequence: Sequence,
    sender: mpsc::Sender<Result<RunEvent, Status>>,
}

pub struct Job {
    generation: Arc<Generation>,
    search: Box<dyn Search>,
    /// The row after the prompt, for a job that generates nothing.
    closing_row: SampleRow,
    outbox: Outbox,
}

/// A way of generating tokens.
trait Search {
    /// The row that predicts a token beyond the prompt.
    fn row(&mut self, output: Output, scheduler: &Scheduler) -> SampleRow;
    /// Takes that row's result.
    fn accept(&mut self, output: Output, sample: Sample, scheduler: &mut Scheduler, outbox: &mut Outbox);
    /// Why that row allowed no token, if its constraint has failed.
    fn failure(&self, output: Output) -> Option<String>;
    fn set_paused(&self, paused: bool, scheduler: &mut Scheduler);
    /// Removes its sequences.
    fn leave(&self, scheduler: &mut Scheduler);
}

/// Gathers what a step adds into one event.
struct Outbox {
    sender: mpsc::Sender<Result<RunEvent, Status>>,
    event: RunEvent,
    cached_tokens: usize,
    finished: bool,
}

impl Submission {
    pub fn new(
        generation: Generation,
        root: BlockHash,
        compiler: &Compiler,
    ) -> Result<(Self, Events), FieldError> {
        let Generation { prompt, progress, ending, scoring, sampling, priority, .. } = &generation;
        let tokens = [prompt.as_slice(), &progress.generated].concat();
        let unscored = scoring.filter(|_| progress.generated.is_empty());
        let first_output = unscored.map_or(tokens.len(), |scoring| scoring.first_token) - 1;
        // A beam samples once and is then forked.
        let max_length = prompt.len() + if sampling.beams.is_some() { 1 } else { ending.max_tokens };
        let mut sequence = Sequence::new(tokens, first_output, max_length, root, *priority, Instant::now());
        if !progress.generated.is_empty() {
            sequence.mark_begun();
        }
        let generation = Arc::new(generation);
        let sampler = Sampler::new(generation.clone(), compiler)?;
        let (sender, events) = mpsc::channel(MAX_BACKLOG + BACKLOG_RESERVE);
        Ok((Self { generation, sampler, sequence, sender }, events))
    }

    pub fn timeline(&self) -> Arc<Timeline> {
        self.sequence.timeline.clone()
    }
}

impl Job {
    pub fn start(id: JobId, submission: Submission, scheduler: &mut Scheduler) -> Self {
        let Submission { generation, sampler, sequence, sender } = submission;
        let sequence = scheduler.add(id, sequence);
        let closing_row = sampler.continuations_row();
        let search: Box<dyn Search> = match generation.sampling.beams {
            Some(beams) => Box::new(BeamSearch::new(generation.clone(), beams, sequence, sampler)),
            None => Box::new(TokenStream::new(generation.clone(), sequence, sampler, scheduler)),
        };
        let outbox = Outbox { sender, event: RunEvent::default(), cached_tokens: 0, finished: false };
        Self { generation, search, closing_row, outbox }
    }

    pub fn row(&mut self, output: Output, scheduler: &Scheduler) -> SampleRow {
        let Generation { prompt, scoring, ending, .. } = &*self.generation;
        match prompt.get(output.predicts) {
            Some(&token) => SampleRow::given(token, scoring.map(|scoring| scoring.alternatives)),
            None if ending.max_tokens == 0 => self.closing_row.clone(),
            None => self.search.row(output, scheduler),
        }
    }

    pub fn accept(&mut self, output: Output, sampled: Sampled, scheduler: &mut Scheduler) {
        if self.outbox.finished || !scheduler.confirm(output) {
            return;
        }
        let sequence = scheduler.get(output.sequence);
        self.outbox.cached_tokens = sequence.cached_tokens();
        if output.predicts >= self.generation.prompt.len() {
            sequence.timeline.note_output();
        }
        match sampled {
            Err(fault) => {
                self.outbox.fail(&self.search.failure(output).unwrap_or_else(|| fault.message().into()))
            }
            Ok(sample) if output.predicts < self.generation.prompt.len() => {
                self.outbox.event.prompt_logprobs.push(token_logprob(sample.chosen(), &sample.top));
            }
            Ok(sample) if self.generation.ending.max_tokens == 0 => {
                let continuations = sample.candidates.iter().map(|&ranked| token_logprob(ranked, &[]));
                self.outbox.event.prompt_logprobs.extend(continuations);
                self.outbox.finish(FinishReason::Length);
            }
            Ok(sample) => self.search.accept(output, sample, scheduler, &mut self.outbox),
        }
    }

    /// Sends what the step added, and pauses the job while its reader is behind. False once it is over.
    pub fn tend(&mut self, scheduler: &mut Scheduler) -> bool {
        self.outbox.flush();
        if self.outbox.finished || self.outbox.sender.is_closed() {
            self.search.leave(scheduler);
            return false;
        }
        self.search.set_paused(self.outbox.sender.capacity() <= BACKLOG_RESERVE, scheduler);
        true
    }

    pub fn refuse(self, status: Status, scheduler: &mut Scheduler) {
        self.search.leave(scheduler);
        self.outbox.send(Err(status));
    }
}

impl Outbox {
    fn finish(&mut self, reason: FinishReason) {
        self.event.set_finish_reason(reason);
        self.finished = true;
        self.flush();
    }

    fn fail(&mut self, message: &str) {
        self.event.error = Some(message.into());
        self.finish(FinishReason::Error);
    }

    fn flush(&mut self) {
        if self.event != RunEvent::default() {
            let event =
                RunEvent { cached_tokens: self.cached_tokens as u32, ..std::mem::take(&mut self.event) };
            self.send(Ok(event));
        }
    }

    fn send(&self, event: Result<RunEvent, Status>) {
        // A closed channel is a reader that has left, which `tend` notices.
        let is_full = matches!(self.sender.try_send(event), Err(mpsc::error::TrySendError::Full(_)));
        assert!(!is_full, "a job pauses before its channel fills");
    }
}

impl Sample {
    fn chosen(&self) -> Ranked {
        Ranked { token: self.token, logprob: self.logprob }
    }
}

/// What OpenAI reports for a token of no probability, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

fn token_logprob(chosen: Ranked, top: &[Ranked]) -> TokenLogprob {
    TokenLogprob {
        token_id: chosen.token,
        token: Vec::new(),
        logprob: chosen.logprob.max(LOWEST_LOGPROB),
        top: top.iter().map(|&ranked| token_logprob(ranked, &[])).collect(),
    }
}
