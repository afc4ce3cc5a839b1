//! The real routing table and the real engines, on a simulated clock and executor.

use std::{
    cell::Cell,
    cmp::Reverse,
    collections::BinaryHeap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{FutureExt, StreamExt, stream::LocalBoxStream};
use weft_core::{
    blocks::{BLOCK_TOKENS, BlockHash},
    model::Tokenizer,
    request::{Generation, ModelLimits},
};
use weft_engine::{
    CacheSize, Compiler, Engine, Events, Limits, Submission,
    executor::{Executor, Sample, SampleRow, Samples, StepPlan},
};
use weft_proto::{
    internal::v1::{CacheEvent, RunRequest},
    v1::Ending,
};
use weft_router::{Policy, Prompt, Slot, Table, Ticket};

use crate::trace::{Arrival, Load};

const STEP_SECONDS: f64 = 0.010;
const STEP_TOKENS: usize = 8192;
const CACHE_TOKENS: usize = 2048 * 512;
/// How busy the prompts would keep the workers with no cache.
const UTILISATION: f64 = 0.8;

pub struct Outcome {
    pub hit_rate: f64,
    /// The busiest worker's computed tokens over the mean.
    pub imbalance: f64,
    pub first_token_p50: f64,
    pub first_token_p90: f64,
    pub decision_microseconds: f64,
}

/// Counts the tokens that are prompt and reply.
struct Counter(Rc<Cell<(usize, usize)>>);

struct Worker {
    engine: Engine,
    step_tokens: Rc<Cell<(usize, usize)>>,
    news: LocalBoxStream<'static, CacheEvent>,
    streams: Vec<Stream>,
    is_stepping: bool,
    computed: f64,
}

struct Stream {
    events: Events,
    ticket: Option<Ticket>,
    /// Until its first token.
    arrived: Option<f64>,
}

struct Simulation {
    table: Table,
    workers: Vec<Worker>,
    compiler: Compiler,
    grain: usize,
    /// A worker's real tokens a second.
    rate: f64,
    /// When each stepping worker is done, in microseconds.
    steps: BinaryHeap<Reverse<(u64, Slot)>>,
    first_tokens: Vec<f64>,
    prompt_tokens: usize,
    cached_tokens: usize,
    deciding: Duration,
}

impl Executor for Counter {
    fn forward(&mut self, plan: &StepPlan) -> Result<()> {
        let decodes = plan.chunks.iter().filter(|chunk| chunk.tokens.len() == 1).count();
        self.0.set((plan.tokens.len() - decodes, decodes));
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples> {
        Ok(Samples::Ready(vec![Ok(Sample::default()); rows.len()]))
    }
}

/// Plays the load on so many workers, each of which has the cache and the speed of `size` ordinary ones.
pub fn run(load: &Load, policy: Policy, workers: usize, size: usize) -> Result<Outcome> {
    let limits = Limits {
        cache: CacheSize::plain(size * CACHE_TOKENS / load.grain / BLOCK_TOKENS),
        cheap_tokens: 0,
        max_sequences: size * 256,
        max_waiting: usize::MAX,
        queue_timeout: Duration::MAX,
        prefill_chunk: size * STEP_TOKENS / load.grain,
    };
    let mut table = Table::new(policy);
    let worker = |_| {
        table.add();
        let step_tokens = Rc::<Cell<_>>::default();
        let engine = Engine::new(Box::new(Counter(step_tokens.clone())), limits);
        Worker {
            news: engine.feed().subscribe().boxed_local(),
            engine,
            step_tokens,
            streams: Vec::new(),
            is_stepping: false,
            computed: 0.0,
        }
    };
    let model = ModelLimits {
        vocab_size: u32::MAX as usize,
        context_length: CACHE_TOKENS / load.grain,
        eos_tokens: Vec::new(),
    };
    let mut simulation = Simulation {
        workers: (0..workers).map(worker).collect(),
        table,
        compiler: Compiler::new(Arc::new(Tokenizer::bytewise(&[])), model),
        grain: load.grain,
        rate: load.prompt_rate() * load.copies as f64 / workers as f64 / UTILISATION,
        steps: BinaryHeap::new(),
        first_tokens: Vec::new(),
        prompt_tokens: 0,
        cached_tokens: 0,
        deciding: Duration::ZERO,
    };
    for arrival in load.arrivals() {
        simulation.advance_to(arrival.seconds)?;
        simulation.arrive(&arrival)?;
    }
    simulation.advance_to(f64::INFINITY)?;
    Ok(simulation.outcome())
}

impl Simulation {
    fn arrive(&mut self, arrival: &Arrival) -> Result<()> {
        let (prompt, root, began) = (arrival.prompt(self.grain), BlockHash::root("", b""), Instant::now());
        let ticket = self.table.dispatch(&Prompt::new(root, &prompt), |_| true).expect("there are workers");
        self.deciding += began.elapsed();
        self.prompt_tokens += prompt.len();

        let ending = Ending { max_tokens: Some(arrival.reply_tokens(self.grain)), ..Ending::default() };
        let generation = Generation::parse(
            &RunRequest { prompt, ending: Some(ending), ..RunRequest::default() },
            self.compiler.model(),
        )?;
        let (submission, events) = Submission::new(generation, root, &self.compiler)?;
        let slot = ticket.slot;
        let worker = &mut self.workers[slot as usize];
        worker.engine.submit(submission);
        worker.streams.push(Stream { events, ticket: Some(ticket), arrived: Some(arrival.seconds) });
        if worker.is_stepping { Ok(()) } else { self.begin_step(slot, arrival.seconds) }
    }

    fn begin_step(&mut self, slot: Slot, now: f64) -> Result<()> {
        let worker = &mut self.workers[slot as usize];
        worker.is_stepping = worker.engine.step()?;
        while let Some(Some(event)) = worker.news.next().now_or_never() {
            self.table.apply(slot, &event);
        }
        if worker.is_stepping {
            let (prompt, reply) = worker.step_tokens.take();
            let tokens = ((prompt + reply) * self.grain) as f64;
            worker.computed += tokens;
            self.steps.push(Reverse((((now + STEP_SECONDS + tokens / self.rate) * 1e6) as u64, slot)));
        }
        Ok(())
    }

    /// A step's tokens reach the router when its time is up.
    fn advance_to(&mut self, seconds: f64) -> Result<()> {
        while let Some(&Reverse((end, slot))) =
            self.steps.peek().filter(|next| next.0.0 as f64 / 1e6 <= seconds)
        {
            self.steps.pop();
            let now = end as f64 / 1e6;
            self.workers[slot as usize].streams.retain_mut(|stream| {
                let Ok(Ok(event)) = stream.events.try_recv() else { return true };
                if let (Some(arrived), Some(ticket)) = (stream.arrived.take(), &mut stream.ticket) {
                    self.first_tokens.push(now - arrived);
                    self.cached_tokens += event.cached_tokens as usize;
                    self.table.begin_decoding(ticket);
                }
                stream
                    .ticket
                    .take_if(|_| event.finish_reason != 0)
                    .map(|ticket| self.table.release(ticket))
                    .is_none()
            });
            self.begin_step(slot, now)?;
        }
        Ok(())
    }

    fn outcome(mut self) -> Outcome {
        self.first_tokens.sort_by(f64::total_cmp);
        let (requests, computed) =
            (self.first_tokens.len(), self.workers.iter().map(|worker| worker.computed));
        Outcome {
            hit_rate: self.cached_tokens as f64 / self.prompt_tokens as f64,
            imbalance: computed.clone().fold(0.0, f64::max) * self.workers.len() as f64
                / computed.sum::<f64>(),
            first_token_p50: self.first_tokens[requests / 2],
            first_token_p90: self.first_tokens[requests * 9 / 10],
            decision_microseconds: self.deciding.as_secs_f64() * 1e6 / requests as f64,
        }
    }
}
