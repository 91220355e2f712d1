//! Work that waits for other ranks on the host: start-up, splits, windows.
//!
//! One thread may ask for it on behalf of several ranks, in a group, so each communicator's tasks get
//! a thread of their own. For a non-blocking communicator nobody waits for that thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use allfold_base::{Context, Error, Result, ensure};

use super::handle::Handle;
use super::report::{Progress, panicked};

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// What is asked of one communicator.
pub(crate) struct Task {
    pub handle: &'static Handle,
    pub work: Work,
}

/// A communicator's unfinished tasks.
#[derive(Default)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    emptied: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    /// Whether a thread is serving them.
    busy: bool,
    /// Of the first that failed.
    failure: Option<Error>,
}

impl Backlog {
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
    // An earlier failure must not pass for theirs. If it was fatal, the health goes on saying so.
    handles.iter().for_each(|handle| handle.backlog.state().failure = None);
    tasks.into_iter().try_for_each(|task| task.handle.backlog.add(task.work))?;
    if !blocking {
        return Ok(Progress::Started);
    }
    handles.iter().for_each(|handle| handle.backlog.wait());
    handles.iter().find_map(|handle| handle.backlog.failure()).map_or(Ok(Progress::Done), Err)
}
