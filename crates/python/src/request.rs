//! Non-blocking calls that are under way.

use std::sync::Arc;
use std::time::Duration;

use allfold::StreamEvent;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::Array;
use crate::communicator::Handles;
use crate::gil::{run_signal_handlers, without_gil};

/// The requests that were dropped before they were complete.
///
/// Dropping one does not wait, since a rank that unwinds from an exception would then hang. But its arrays
/// must stay alive, so it is kept until a later non-blocking call finds it complete.
static ABANDONED: Mutex<Vec<State>> = Mutex::new(Vec::new());

/// What has to happen for a request to be complete.
pub(crate) enum Completion {
    OnHost(Vec<allfold::Request>),
    OnGpu(StreamEvent, Arc<Handles>),
}

impl Completion {
    fn test(&mut self) -> allfold::Result<bool> {
        match self {
            Self::OnHost(requests) => {
                for request in requests {
                    if !request.test()? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::OnGpu(event, handles) => Ok(event.is_complete()? && handles.check_gpu().map(|()| true)?),
        }
    }

    pub(crate) fn wait(self) -> allfold::Result<()> {
        match self {
            Self::OnHost(requests) => requests.into_iter().try_for_each(|request| request.wait().map(drop)),
            Self::OnGpu(event, handles) => handles.wait_for(&event),
        }
    }
}

#[derive(Default)]
struct State {
    /// `None` once the call is over. It is dropped before the arrays.
    completion: Option<Completion>,
    failure: Option<allfold::Error>,
    arrays: Vec<Array>,
}

impl State {
    fn outcome(&self) -> allfold::Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn test(&mut self) -> allfold::Result<bool> {
        if let Some(completion) = &mut self.completion {
            match completion.test() {
                Ok(false) => return Ok(false),
                over => (self.completion, self.failure) = (None, over.err()),
            }
        }
        self.outcome().map(|()| true)
    }

    fn wait(&mut self) -> allfold::Result<()> {
        if let Some(completion) = self.completion.take() {
            self.failure = completion.wait().err();
        }
        self.outcome()
    }
}

/// A non-blocking call, like an MPI_Request. It keeps the call's arrays alive until it is complete.
///
/// On the host, the call makes progress while any thread of the process is inside allfold. Wait for every
/// request: one that is dropped goes on, but may not complete before the process exits.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Request {
    /// A thread that holds the GIL never blocks on it.
    state: Mutex<State>,
}

impl Request {
    pub(crate) fn new(completion: Completion, arrays: Vec<Array>) -> Self {
        Self { state: Mutex::new(State { completion: Some(completion), failure: None, arrays }) }
    }

    /// Frees the abandoned requests that are over. A failure stays with the communicator.
    pub(crate) fn free_abandoned(py: Python<'_>) -> PyResult<()> {
        let mut states = std::mem::take(&mut *ABANDONED.lock());
        if states.is_empty() {
            return Ok(());
        }
        let tested = without_gil(py, || {
            for state in &mut states {
                let _ = state.test();
            }
            Ok(())
        });
        states.retain(|state| state.completion.is_some());
        ABANDONED.lock().append(&mut states);
        tested
    }

    fn release_arrays_if_over(&self) {
        let state = self.state.try_lock().filter(|state| state.completion.is_none());
        drop(state.map(|mut state| std::mem::take(&mut state.arrays)));
    }
}

#[pymethods]
impl Request {
    /// Makes progress once, and returns whether the call is complete. Raises its error if it has failed.
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        // If the lock is taken, another thread is making the progress.
        let outcome = without_gil(py, || self.state.try_lock().map_or(Ok(false), |mut state| state.test()));
        self.release_arrays_if_over();
        outcome
    }

    /// Waits until the call is complete, on the GPU too. Raises its error if it has failed.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let outcome = without_gil(py, || {
            loop {
                match self.state.try_lock_for(Duration::from_millis(100)) {
                    Some(mut state) => return state.wait(),
                    None => run_signal_handlers()?,
                }
            }
        });
        self.release_arrays_if_over();
        outcome
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = std::mem::take(self.state.get_mut());
        if state.completion.is_some() {
            ABANDONED.lock().push(state);
        }
    }
}
