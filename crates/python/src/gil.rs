//! Calling allfold without the global interpreter lock (GIL), and ending its waits on Ctrl-C.

use std::cell::RefCell;
use std::ops::Deref;

use allfold::ErrorKind;
use pyo3::prelude::*;

use crate::error::to_exception;

// What Python code has raised inside this thread's current call, such as a signal handler's KeyboardInterrupt.
thread_local!(static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) });

/// Runs `call` without the GIL. While it waits, Python's signal handlers run, and an exception of theirs ends it.
#[inline]
pub(crate) fn without_gil<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> allfold::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| allfold::with_interrupt_check(|| run_signal_handlers().is_err(), call));
    match RAISED.take() {
        Some(exception) => Err(exception),
        None => outcome.map_err(|cause| to_exception(py, &cause)),
    }
}

/// Runs Python code from inside [`without_gil`], which then raises any exception of that code's.
pub(crate) fn call_back<T>(code: impl FnOnce(Python<'_>) -> PyResult<T>) -> allfold::Result<T> {
    let aborted = || allfold::Error::new(ErrorKind::Aborted, "Python has raised an exception");
    Python::try_attach(code).ok_or_else(aborted)?.map_err(|exception| {
        RAISED.set(Some(exception));
        aborted()
    })
}

/// Fails if a handler raises. Python runs them only on its main thread.
pub(crate) fn run_signal_handlers() -> allfold::Result<()> {
    call_back(|py| py.check_signals())
}

/// A value that is dropped without the GIL. Dropping a handle can wait for the network, for a GPU, or for a
/// thread that needs the GIL to run signal handlers.
pub(crate) struct DropWithoutGil<T: Send>(Option<T>);

impl<T: Send> DropWithoutGil<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DropWithoutGil<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for DropWithoutGil<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        // If the interpreter is shutting down, the value is dropped with the closure.
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
