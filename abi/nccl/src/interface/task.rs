//! Host work that waits for other ranks: start-up, splits and window registration.
//!
//! In a group, one thread may ask for such work on behalf of several ranks, so each communicator's tasks run
//! on a thread of their own. For a non-blocking communicator, nobody waits for that thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use allfold_core::{Context, Error, Result, ensure};

use super::handle::Handle;
use super::report::{Progress, panicked};

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// One piece of work for one communicator.
pub(crate) struct Task {
    pub handle: &'static Handle,
    pub work: Work,
}

/// A communicator's queue of unfinished work, and the thread that runs it.
#[derive(Default)]
pub(crate) struct AsyncJobs {
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    /// Whether a thread is running them.
    busy: bool,
    /// The error of the first that failed.
    failure: Option<Error>,
}

impl AsyncJobs {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.state().busy
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.state().failure.clone()
    }

    pub(crate) fn wait(&self) {
        drop(self.emptied.wait_while(self.state(), |state| state.busy));
    }

    fn add(&'static self, work: Work) -> Result<()> {
        let mut state = self.state();
        if !state.busy {
            std::thread::Builder::new()
                .name("allfold-start".into())
                .spawn(|| self.serve())
                .context("start a thread")?;
            state.busy = true;
        }
        state.waiting.push_back(work);
        Ok(())
    }

    fn serve(&self) {
        let mut state = self.state();
        while let Some(work) = state.waiting.pop_front() {
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()));
            state = self.state();
            state.failure = state.failure.take().or(outcome.err());
        }
        state.busy = false;
        self.emptied.notify_all();
    }
}

/// Runs `tasks`, and waits for them if their communicators block.
pub(crate) fn run(tasks: Vec<Task>) -> Result<Progress> {
    let handles: Vec<_> = tasks.iter().map(|task| task.handle).collect();
    let blocking = handles.iter().all(|handle| handle.config.blocking);
    let alike = handles.iter().all(|handle| handle.config.blocking == blocking);
    ensure!(alike, InvalidUsage, "blocking and non-blocking communicators cannot share a group");
    // An earlier failure must not be reported as theirs. If it was fatal, the communicator's health still
    // reports it.
    handles.iter().for_each(|handle| handle.jobs.state().failure = None);
    tasks.into_iter().try_for_each(|task| task.handle.jobs.add(task.work))?;
    if !blocking {
        return Ok(Progress::Started);
    }
    handles.iter().for_each(|handle| handle.jobs.wait());
    handles.iter().find_map(|handle| handle.jobs.failure()).map_or(Ok(Progress::Done), Err)
}
