//! The engine's thread, and the watch kept on it.

use std::{
    num::{NonZeroU64, NonZeroUsize},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use weft_core::{blocks::BLOCK_TOKENS, cluster::Capacity};

use crate::{Activity, CacheFeed, CacheSize, Engine, Limits, Submission, executor::Executor};

/// How often an engine whose jobs are all paused looks whether a reader has caught up.
const PAUSED_POLL: Duration = Duration::from_millis(5);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub struct EngineOptions {
    /// The most sequences that a worker runs at once.
    #[arg(long, value_name = "N", default_value_t = Self::default().max_sequences)]
    pub max_sequences: NonZeroUsize,
    /// The most sequences that wait at a worker. Beyond it, the lowest priority is refused.
    #[arg(long, value_name = "N", default_value_t = Self::default().max_waiting)]
    pub max_waiting: NonZeroUsize,
    /// A request that has not begun after waiting this long is refused.
    #[arg(long, value_name = "SECONDS", default_value_t = Self::default().queue_timeout)]
    pub queue_timeout: NonZeroU64,
    /// The most prompt tokens in one step [default: 256 on a CPU, 8192 on a GPU]
    #[arg(long, value_name = "TOKENS")]
    pub prefill_chunk: Option<NonZeroUsize>,
    /// A worker whose step takes longer than this is taken to be stuck, and exits.
    #[arg(long, value_name = "SECONDS", default_value_t = Self::default().step_timeout)]
    pub step_timeout: NonZeroU64,
    /// Makes no guesses from a request's own text. They only save steps, and change no reproducible reply.
    #[arg(long)]
    pub no_speculation: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            max_sequences: const { NonZeroUsize::new(256).unwrap() },
            max_waiting: const { NonZeroUsize::new(2048).unwrap() },
            queue_timeout: const { NonZeroU64::new(300).unwrap() },
            prefill_chunk: None,
            no_speculation: false,
            step_timeout: const { NonZeroU64::new(300).unwrap() },
        }
    }
}

pub struct LoadedModel {
    pub executor: Box<dyn Executor>,
    pub cache: CacheSize,
    /// The longest sequence that the model is made for.
    pub max_positions: usize,
    /// How many prompt tokens a step should have on this device.
    pub prefill_chunk: usize,
    /// Up to so many tokens, a step costs this device little more than one does.
    pub cheap_tokens: usize,
    /// Makes ranks that wait for each other give up. It is called from another thread.
    pub abort: Box<dyn Fn() + Send + Sync>,
}

/// What the engine's thread shows of itself.
#[derive(Default)]
pub(crate) struct Pulse {
    step_began: Option<Instant>,
    /// As of the end of the last step.
    pub activity: Activity,
}

/// A running engine. Its thread ends when this and every clone of `inbox` are dropped.
pub(crate) struct EngineThread {
    pub inbox: mpsc::Sender<Submission>,
    pub capacity: Capacity,
    pub feed: CacheFeed,
    pub pulse: Arc<Mutex<Pulse>>,
    step_timeout: Duration,
    abort: Box<dyn Fn() + Send + Sync>,
    ended: oneshot::Receiver<Result<()>>,
}

impl EngineThread {
    /// Loads the model on the thread that will run it, since a device's streams belong to a thread.
    pub async fn spawn(
        load: impl FnOnce() -> Result<LoadedModel> + Send + 'static,
        options: EngineOptions,
    ) -> Result<Self> {
        let (report_start, started) = oneshot::channel();
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            let LoadedModel { executor, cache, max_positions, prefill_chunk, cheap_tokens, abort } =
                match load() {
                    Ok(model) => model,
                    Err(error) => return drop(report_start.send(Err(error))),
                };
            let limits = Limits {
                cache,
                cheap_tokens: if options.no_speculation { 0 } else { cheap_tokens },
                max_sequences: options.max_sequences.get(),
                max_waiting: options.max_waiting.get(),
                queue_timeout: Duration::from_secs(options.queue_timeout.get()),
                prefill_chunk: options.prefill_chunk.map_or(prefill_chunk, NonZeroUsize::get),
            };
            let (inbox, submissions) = mpsc::channel();
            let (report_end, ended) = oneshot::channel();
            let (engine, pulse) = (Engine::new(executor, limits), Arc::default());
            let _ = report_start.send(Ok(Self {
                inbox,
                feed: engine.feed().clone(),
                capacity: Capacity {
                    cache_blocks: cache.blocks,
                    context_length: max_positions.min(cache.blocks * BLOCK_TOKENS),
                },
                pulse: Arc::clone(&pulse),
                step_timeout: Duration::from_secs(options.step_timeout.get()),
                abort,
                ended,
            }));
            let _ = report_end.send(run(engine, &submissions, &pulse));
        })?;
        started.await.context("loading the model panicked")?
    }

    /// Waits until the thread has ended and freed the model, which it does once no inbox is left.
    pub async fn stop(self) -> Result<()> {
        drop(self.inbox);
        let ended = tokio::time::timeout(self.step_timeout, self.ended).await;
        ended.context("the engine did not stop within --step-timeout")?.context("the engine panicked")?
    }

    /// Waits until the engine fails, panics or is stuck in a step. An idle engine is healthy.
    pub async fn failure(&mut self) -> anyhow::Error {
        let error = loop {
            match tokio::time::timeout(WATCH_INTERVAL, &mut self.ended).await {
                Ok(Ok(Err(error))) => break error,
                Ok(_) => break anyhow!("the engine panicked"),
                Err(_)
                    if self
                        .pulse
                        .lock()
                        .step_began
                        .is_some_and(|began| began.elapsed() > self.step_timeout) =>
                {
                    break anyhow!("a step took longer than --step-timeout ({:?})", self.step_timeout);
                }
                Err(_) => {}
            }
        };
        (self.abort)();
        error
    }
}

/// A busy engine looks between any two steps, and `recv_timeout` would read the clock twice each time.
fn receive(
    inbox: &mpsc::Receiver<Submission>,
    patience: Duration,
) -> Result<Submission, mpsc::RecvTimeoutError> {
    if !patience.is_zero() {
        return inbox.recv_timeout(patience);
    }
    inbox.try_recv().map_err(|error| match error {
        mpsc::TryRecvError::Empty => mpsc::RecvTimeoutError::Timeout,
        mpsc::TryRecvError::Disconnected => mpsc::RecvTimeoutError::Disconnected,
    })
}

fn run(mut engine: Engine, inbox: &mpsc::Receiver<Submission>, pulse: &Mutex<Pulse>) -> Result<()> {
    let mut patience = Duration::ZERO;
    loop {
        match receive(inbox, patience) {
            Ok(first) => [first].into_iter().chain(inbox.try_iter()).for_each(|one| engine.submit(one)),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
        }
        pulse.lock().step_began = Some(Instant::now());
        let worked = engine.step()?;
        *pulse.lock() = Pulse { step_began: None, activity: engine.activity() };
        patience = match (worked, engine.has_jobs()) {
            (true, _) => Duration::ZERO,
            (false, true) => PAUSED_POLL,
            (false, false) => Duration::MAX,
        };
    }
}
