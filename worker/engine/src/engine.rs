//! The step loop.

use anyhow::Result;
use rustc_hash::FxHashMap;
use tonic::Status;

use crate::{
    CacheFeed,
    activity::{Activity, Phase, Stopwatch},
    executor::{Executor, SampleRow, Samples},
    jobs::{Job, JobId, Submission},
    scheduler::{Limits, Output, Scheduler},
};

pub struct Engine {
    executor: Box<dyn Executor>,
    scheduler: Scheduler,
    jobs: FxHashMap<JobId, Job>,
    next_job: JobId,
    feed: CacheFeed,
    /// The last step's samples, while the device is still computing them.
    in_flight: Option<(Vec<Output>, Samples)>,
    steps: u64,
    stopwatch: Stopwatch,
}

impl Engine {
    pub fn new(executor: Box<dyn Executor>, limits: Limits) -> Self {
        Self {
            executor,
            scheduler: Scheduler::new(limits),
            jobs: FxHashMap::default(),
            next_job: 0,
            feed: CacheFeed::default(),
            in_flight: None,
            steps: 0,
            stopwatch: Stopwatch::new(),
        }
    }

    pub fn submit(&mut self, submission: Submission) {
        self.jobs.insert(self.next_job, Job::start(self.next_job, submission, &mut self.scheduler));
        self.next_job += 1;
        if let Some(job) = self.scheduler.overflow() {
            self.shed(job, "the worker's queue is full; try again");
        }
    }

    fn shed(&mut self, job: JobId, reason: &str) {
        if let Some(job) = self.jobs.remove(&job) {
            job.refuse(Status::resource_exhausted(reason), &mut self.scheduler);
        }
    }

    pub fn feed(&self) -> &CacheFeed {
        &self.feed
    }

    /// Runs one step, and returns whether there was anything to do.
    pub fn step(&mut self) -> Result<bool> {
        let now = self.stopwatch.start();
        let had_samples = self.in_flight.is_some();
        if self.scheduler.is_speculating() {
            self.commit()?;
        }
        self.tend_jobs();
        for job in self.scheduler.overdue(now) {
            self.shed(job, "the request waited too long for its turn; try again");
        }
        let (plan, outputs) = self.scheduler.plan();
        // Before the step runs, so that the news reaches a router ahead of the step's tokens.
        self.feed.publish(self.scheduler.take_cache_news());
        let has_work = !plan.tokens.is_empty();
        self.stopwatch.lap(Phase::Schedule);
        if has_work {
            self.executor.forward(&plan)?;
            self.steps += 1;
            self.stopwatch.lap(Phase::Forward);
        }
        // The rows depend on the previous tokens, so those are awaited here, while the device is busy.
        self.commit()?;
        if !outputs.is_empty() {
            let rows: Vec<_> = outputs.iter().map(|&output| self.row(output)).collect();
            self.stopwatch.lap(Phase::Mask);
            let samples = self.executor.sample(&rows)?;
            self.stopwatch.lap(Phase::Sample);
            let is_ready = matches!(samples, Samples::Ready(_));
            self.in_flight = Some((outputs, samples));
            if is_ready {
                self.commit()?;
            }
        }
        Ok(has_work || had_samples)
    }

    fn row(&mut self, output: Output) -> SampleRow {
        self.jobs.get_mut(&output.job).map_or(SampleRow::UNUSED, |job| job.row(output, &self.scheduler))
    }

    fn commit(&mut self) -> Result<()> {
        let Some((outputs, samples)) = self.in_flight.take() else { return Ok(()) };
        let is_pending = matches!(samples, Samples::Pending(_));
        let samples = samples.wait()?;
        if is_pending {
            self.stopwatch.lap(Phase::Wait);
        }
        for (output, sampled) in outputs.into_iter().zip(samples) {
            if let Some(job) = self.jobs.get_mut(&output.job) {
                job.accept(output, sampled, &mut self.scheduler);
            }
        }
        self.tend_jobs();
        self.stopwatch.lap(Phase::Output);
        Ok(())
    }

    fn tend_jobs(&mut self) {
        self.jobs.retain(|_, job| job.tend(&mut self.scheduler));
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// How many blocks no sequence holds.
    pub fn available_blocks(&self) -> usize {
        self.scheduler.available_blocks()
    }

    pub fn activity(&self) -> Activity {
        let (totals, occupancy) = (self.scheduler.totals(), self.scheduler.occupancy());
        Activity { steps: self.steps, time: self.stopwatch.time, totals, occupancy }
    }
}
