//! The executor: rank 0 on the engine's thread, and a thread for each other rank.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow, ensure};
use weft_core::{blocks::Pool, model::architecture::Architecture};
use weft_engine::{
    CacheSize,
    executor::{Executor, SampleRow, Samples, StepPlan},
};

use super::{Collective, Rank, Shard};
use crate::{
    model::{Checkpoint, Transformer},
    ops::Ops,
};

/// What every rank loads from.
pub struct Blueprint {
    pub checkpoint: Checkpoint,
    pub model: Architecture,
    pub cache: CacheSize,
}

/// Makes a rank's operations and its link to the others, on the thread that will use them.
pub type Seat<O> = Box<dyn FnOnce() -> Result<(O, Box<dyn Collective>)> + Send>;

pub struct Group<O: Ops> {
    leader: LoadedRank<O>,
    followers: Vec<Follower>,
    logits: Option<O::Rows>,
    abort: Arc<Abort>,
}

/// Ends a group from any thread: ranks that wait for each other give up, and no more samples come out.
pub struct Abort {
    raised: AtomicBool,
    free_ranks: Box<dyn Fn() + Send + Sync>,
}

impl Abort {
    pub fn new(free_ranks: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { raised: false.into(), free_ranks: Box::new(free_ranks) })
    }

    pub fn raise(&self) {
        self.raised.store(true, SeqCst);
        (self.free_ranks)();
    }
}

struct LoadedRank<O: Ops> {
    rank: Rank<O>,
    model: Transformer<O>,
}

struct Follower {
    plans: mpsc::Sender<Arc<StepPlan>>,
    thread: JoinHandle<Result<()>>,
}

impl<O: Ops + 'static> Group<O> {
    /// Loads all ranks at once. If one fails after it has begun to run, `abort` frees the others.
    pub fn load(blueprint: Blueprint, seats: Vec<Seat<O>>, abort: Arc<Abort>) -> Result<Self> {
        let blueprint = Arc::new(blueprint);
        let mut seats = Shard::all(seats.len()).zip(seats);
        let (leader_shard, leader_seat) = seats.next().context("a group needs a rank")?;
        let mut loading = Vec::new();
        for (shard, seat) in seats {
            let (blueprint, abort) = (blueprint.clone(), AbortOnDrop(abort.clone()));
            let (plans, inbox) = mpsc::channel::<Arc<StepPlan>>();
            let (report_loaded, loaded) = mpsc::channel();
            let thread = thread::Builder::new().name(format!("rank {}", shard.rank)).spawn(move || {
                let mut rank = LoadedRank::load(blueprint, shard, seat)?;
                let _abort = abort;
                report_loaded.send(())?;
                let served = inbox.iter().try_for_each(|plan| rank.forward(&plan).map(drop));
                // Rank 0 may only learn that this one has stopped.
                served.inspect_err(|error| tracing::error!("rank {} failed: {error:#}", shard.rank))
            })?;
            loading.push((Follower { plans, thread }, loaded));
        }
        let leader = LoadedRank::load(blueprint, leader_shard, leader_seat)?;
        let wait = |(follower, loaded): (Follower, mpsc::Receiver<()>)| match loaded.recv() {
            Ok(()) => Ok(follower),
            Err(_) => Err(follower.cause_of_death()),
        };
        let followers = loading.into_iter().map(wait).collect::<Result<_>>()?;
        Ok(Self { leader, followers, logits: None, abort })
    }
}

/// However a follower's thread ends, no other rank is left waiting for it.
struct AbortOnDrop(Arc<Abort>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.raise();
    }
}

impl Follower {
    fn cause_of_death(self) -> anyhow::Error {
        let name = self.thread.thread().name().unwrap_or_default().to_owned();
        match self.thread.join() {
            Ok(Err(error)) => error,
            _ => anyhow!("{name} panicked"),
        }
    }
}

impl<O: Ops> LoadedRank<O> {
    /// Takes the blueprint by value, so that the checkpoint is closed once the last rank has loaded.
    fn load(blueprint: Arc<Blueprint>, shard: Shard, seat: Seat<O>) -> Result<Self> {
        let (ops, collective) = seat()?;
        let rank = Rank { ops, shard, collective: (shard.ranks > 1).then_some(collective) };
        let mut model = Transformer::load(&rank, &blueprint.checkpoint, &blueprint.model, blueprint.cache)?;
        rank.ops.prepare(&mut |batch| model.forward(&rank, batch))?;
        Ok(Self { rank, model })
    }

    fn forward(&mut self, plan: &StepPlan) -> Result<Option<O::Rows>> {
        let Self { rank, model } = self;
        for (pool, copies) in Pool::ALL.into_iter().zip(&plan.copies).filter(|(_, copies)| !copies.is_empty())
        {
            model.copy_blocks(&rank.ops, pool, copies);
        }
        rank.ops.step(plan, rank.collective.as_deref(), &mut |batch| model.forward(rank, batch))
    }
}

impl<O: Ops + 'static> Executor for Group<O> {
    fn forward(&mut self, plan: &StepPlan) -> Result<()> {
        if !self.followers.is_empty() {
            let shared = Arc::new(plan.clone());
            if let Some(dead) =
                self.followers.iter().position(|follower| follower.plans.send(shared.clone()).is_err())
            {
                return Err(self.followers.remove(dead).cause_of_death());
            }
        }
        self.logits = None;
        self.logits = self.leader.forward(plan)?;
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples> {
        let logits = self.logits.as_ref().context("the step had no outputs")?;
        let abort = self.abort.clone();
        // An aborted collective lets a GPU's stream run on, with sums that lack a rank.
        let vouch = move |samples| {
            ensure!(!abort.raised.load(SeqCst), "a rank stopped during the step");
            Ok(samples)
        };
        Ok(match self.leader.rank.ops.sample(logits, rows)? {
            Samples::Ready(samples) => Samples::Ready(vouch(samples)?),
            Samples::Pending(wait) => Samples::Pending(Box::new(move || vouch(wait()?))),
        })
    }
}
