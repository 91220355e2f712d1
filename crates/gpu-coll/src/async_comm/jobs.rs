//! A communicator's queue of host work that waits for other ranks: start-up, splits and window registration.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use allfold_core::sync::lock;
use allfold_core::{Context, Error, Result, error};

pub(super) type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// How far a call that has not failed got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It is complete, or it is part of an open group.
    Done,
    /// A background thread continues it.
    InProgress,
}

impl From<()> for Progress {
    #[inline]
    fn from((): ()) -> Self {
        Self::Done
    }
}

/// Jobs run one at a time, in the order in which they were added.
#[derive(Default)]
pub(super) struct AsyncJobs {
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    /// Whether a thread is running them.
    is_busy: bool,
    /// How many threads are in `wait`. Waking nobody would still cost a system call.
    waiters: usize,
    /// The error of the first that failed.
    failure: Option<Error>,
}

impl AsyncJobs {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.state().is_busy
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.state().failure.clone()
    }

    pub(super) fn forget_failure(&self) {
        self.state().failure = None;
    }

    /// Blocks until every job has run.
    pub(super) fn wait(&self) {
        let mut state = self.state();
        state.waiters += 1;
        state = self.emptied.wait_while(state, |state| state.is_busy).unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
    }

    /// Adds `job`, and starts a thread unless one is running the queue.
    pub(super) fn run_in_background(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = self.state();
        if !state.is_busy {
            let (jobs, thread) = (self.clone(), std::thread::Builder::new().name("allfold-start".into()));
            thread.spawn(move || jobs.run_all(jobs.state())).context("start a thread")?;
            state.is_busy = true;
        }
        state.waiting.push_back(job);
        Ok(())
    }

    /// Adds `job`, and runs the queue on this thread unless another is running it.
    pub(super) fn run_here(&self, job: Job) {
        let mut state = self.state();
        state.waiting.push_back(job);
        if !state.is_busy {
            state.is_busy = true;
            self.run_all(state);
        }
    }

    fn run_all<'a>(&'a self, mut state: MutexGuard<'a, State>) {
        while let Some(job) = state.waiting.pop_front() {
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| {
                Err(error!(Internal, "allfold has a bug, which it has described on stderr"))
            });
            state = self.state();
            if let Err(cause) = outcome {
                state.failure.get_or_insert(cause);
            }
        }
        state.is_busy = false;
        if state.waiters > 0 {
            self.emptied.notify_all();
        }
    }
}
