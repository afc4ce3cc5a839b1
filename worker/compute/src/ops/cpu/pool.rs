//! Fork and join within a microsecond.
//!
//! A decode step is hundreds of operations of some ten microseconds each, so helpers spin between
//! operations, and sleep only when the engine is idle. The caller never waits for a helper that has not
//! started: if the system gives a helper's core to someone else, the others take its tasks.

use std::{
    marker::PhantomData,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// After so many spins a waiting thread offers its core to others at each further one.
const EAGER_SPINS: u32 = 200;
const IDLE_BEFORE_SLEEP: Duration = Duration::from_millis(2);

/// [`Board::state`] holds the number of helpers inside the job, this flag, and above it the job's number.
const OPEN: u64 = 1 << 16;
const HELPERS_INSIDE: u64 = OPEN - 1;
const NEXT_JOB: u64 = OPEN << 1;

pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<Thread>,
    /// There is one job at a time, so only one thread may hand jobs out.
    not_sync: PhantomData<std::cell::Cell<()>>,
}

struct Board {
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    /// For each thread, the next task of its own range. Neighbouring tasks read neighbouring memory.
    cursors: Vec<Cursor>,
    sleepers: AtomicUsize,
    helper_panicked: AtomicBool,
    dropped: AtomicBool,
}

#[repr(align(128))]
#[derive(Default)]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    /// `threads` counts the caller's.
    pub fn new(threads: usize) -> Self {
        let (state, job, sleepers, helper_panicked, dropped) = Default::default();
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let board = Arc::new(Board { state, job, cursors, sleepers, helper_panicked, dropped });
        let spawn = |seat| {
            let board = board.clone();
            let helper = thread::Builder::new().name("kernels".into()).spawn(move || board.help(seat));
            helper.expect("the system has room for a thread").thread().clone()
        };
        Self { helpers: (1..threads).map(spawn).collect(), board, not_sync: PhantomData }
    }

    pub fn threads(&self) -> usize {
        self.board.cursors.len()
    }

    /// Calls `run` once for each task, and returns when all are done.
    pub fn run(&self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let (board, job) = (&*self.board, Job { tasks, run: &run });
        for (seat, cursor) in board.cursors.iter().enumerate() {
            cursor.0.store(board.range(seat, tasks).start, Relaxed);
        }
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.state.fetch_add(NEXT_JOB | OPEN, SeqCst);
        if board.sleepers.load(SeqCst) > 0 {
            self.helpers.iter().for_each(Thread::unpark);
        }
        let closing = Closing(board);
        board.work(&job, 0);
        drop(closing);
        assert!(!board.helper_panicked.load(Relaxed), "a kernel panicked");
    }

    pub fn map<T: Send + Sync>(&self, tasks: usize, run: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<_> = (0..tasks).map(|_| OnceLock::new()).collect();
        self.run(tasks, |task| drop(results[task].set(run(task))));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.dropped.store(true, SeqCst);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

/// Keeps the job alive until every helper has left it, even if the caller's own task panics.
struct Closing<'a>(&'a Board);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while self.0.state.load(Acquire) & HELPERS_INSIDE != 0 {
            pause(&mut spins);
        }
    }
}

impl Board {
    fn range(&self, seat: usize, tasks: usize) -> Range<usize> {
        let start = |seat: usize| (seat * tasks).div_ceil(self.cursors.len());
        start(seat)..start(seat + 1)
    }

    /// Does the seat's own tasks, and then what is left of the others'.
    fn work(&self, job: &Job, seat: usize) {
        for seat in (seat..self.cursors.len()).chain(0..seat) {
            let end = self.range(seat, job.tasks).end;
            let claims = std::iter::repeat_with(|| self.cursors[seat].0.fetch_add(1, Relaxed));
            claims.take_while(|&task| task < end).for_each(job.run);
        }
    }

    fn help(&self, seat: usize) {
        let mut done = 0;
        while let Some(number) = self.enter_next_job(done) {
            // SAFETY: this helper entered while the job was open, and `Closing` waits for it to leave.
            let job = unsafe { &*self.job.load(Relaxed) };
            if panic::catch_unwind(AssertUnwindSafe(|| self.work(job, seat))).is_err() {
                self.helper_panicked.store(true, Relaxed);
            }
            self.state.fetch_sub(1, Release);
            done = number;
        }
    }

    /// Waits for an open job other than `done`, and returns its number. None once the pool is dropped.
    fn enter_next_job(&self, done: u64) -> Option<u64> {
        let is_new = |state: u64| state & OPEN != 0 && state / NEXT_JOB != done;
        let (mut spins, mut idle_since) = (0, None);
        while !self.dropped.load(Relaxed) {
            if let Ok(state) =
                self.state.fetch_update(Acquire, Relaxed, |state| is_new(state).then_some(state + 1))
            {
                return Some(state / NEXT_JOB);
            }
            pause(&mut spins);
            if spins > EAGER_SPINS
                && idle_since.get_or_insert_with(Instant::now).elapsed() > IDLE_BEFORE_SLEEP
            {
                self.sleepers.fetch_add(1, SeqCst);
                if !is_new(self.state.load(SeqCst)) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                (spins, idle_since) = (0, None);
            }
        }
        None
    }
}

fn pause(spins: &mut u32) {
    *spins = spins.saturating_add(1);
    if *spins <= EAGER_SPINS { std::hint::spin_loop() } else { thread::yield_now() }
}

/// A slice of which tasks write disjoint parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part` and `pointer`, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other task may use any of the range meanwhile.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        // SAFETY: `pointer` checks the range, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, length), length) }
    }

    /// The start of a range that lies in the slice.
    #[inline(always)]
    pub fn pointer(&self, start: usize, length: usize) -> *mut T {
        assert!(start + length <= self.length);
        self.start.wrapping_add(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_with_more_threads_than_cores() {
        let pool = Pool::new(5);
        for tasks in (0..40).cycle().take(4000) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_in_any_task_reaches_the_caller() {
        for failing in [0, 7] {
            let pool = Pool::new(2);
            assert!(
                panic::catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, failing))))
                    .is_err()
            );
        }
    }
}
