//! The collective for ranks on a CPU, or on one shared GPU. Each sums the parts in rank order, so all get
//! the same bits on every run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail, ensure};
use tch::{Device, Tensor};

use super::Collective;

/// Ranks mostly arrive within this of each other, which is less than it takes to sleep and wake.
const SPIN: Duration = Duration::from_micros(300);
const ABORT_POLL: Duration = Duration::from_millis(100);

pub struct InMemory {
    rank: usize,
    /// To and from every rank, this one included. A rank that panics drops its ends, which fails the others.
    outboxes: Vec<Sender<Tensor>>,
    inboxes: Vec<Receiver<Tensor>>,
    aborted: Arc<AtomicBool>,
}

impl InMemory {
    /// A link for each rank, and a function that makes all of them stop waiting.
    pub fn connect(ranks: usize) -> (Vec<Self>, impl Fn() + Send + Sync + 'static) {
        let aborted = Arc::new(AtomicBool::new(false));
        let link = |rank| Self { rank, outboxes: Vec::new(), inboxes: Vec::new(), aborted: aborted.clone() };
        let mut links: Vec<_> = (0..ranks).map(link).collect();
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let (outbox, inbox) = mpsc::channel();
            links[from].outboxes.push(outbox);
            links[to].inboxes.push(inbox);
        }
        (links, move || aborted.store(true, Relaxed))
    }

    /// Returns once every rank has called it.
    pub fn meet(&self) -> Result<()> {
        self.send(Tensor::new, self.outboxes.len())?;
        self.receive_all().map(drop)
    }

    /// Sends a message to each of the first ranks.
    fn send(&self, message: impl Fn() -> Tensor, ranks: usize) -> Result<()> {
        (0..ranks).try_for_each(|to| {
            self.outboxes[to].send(message()).map_err(|_| anyhow!("rank {to} has stopped"))
        })
    }

    fn send_copy(&self, tensor: &Tensor, ranks: usize) -> Result<()> {
        let copy = tensor.to_device_(Device::Cpu, tensor.kind(), false, true);
        self.send(|| copy.shallow_clone(), ranks)
    }

    fn receive_all(&self) -> Result<Vec<Tensor>> {
        (0..self.inboxes.len()).map(|from| self.receive(from)).collect()
    }

    fn receive(&self, from: usize) -> Result<Tensor> {
        let began = Instant::now();
        loop {
            let patience = if began.elapsed() < SPIN { Duration::ZERO } else { ABORT_POLL };
            match self.inboxes[from].recv_timeout(patience) {
                Ok(tensor) => return Ok(tensor),
                Err(RecvTimeoutError::Disconnected) => bail!("rank {from} has stopped"),
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
            }
            ensure!(!self.aborted.load(Relaxed), "gave up waiting for rank {from}");
        }
    }
}

impl Collective for InMemory {
    fn rank(&self) -> usize {
        self.rank
    }

    fn sum(&self, tensor: &Tensor) -> Result<()> {
        self.send_copy(tensor, self.outboxes.len())?;
        let sum = self.receive_all()?.into_iter().reduce(|sum, part| sum + part).expect("there is a rank");
        tensor.shallow_clone().copy_(&sum);
        Ok(())
    }

    fn gather(&self, matrix: &Tensor, _: &[usize]) -> Result<Option<Vec<Tensor>>> {
        self.send_copy(matrix, 1)?;
        (self.rank == 0).then(|| self.receive_all()).transpose()
    }
}
