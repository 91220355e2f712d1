//! The GPU stream of a call.

use std::ffi::c_void;

use allfold::{BorrowedStream, Gpu};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// A `cudaStream_t` or a `hipStream_t`. 0 is the default stream.
#[derive(Clone, Copy)]
pub(crate) struct StreamHandle(pub usize);

impl StreamHandle {
    pub(crate) fn on(self, gpu: &Gpu) -> BorrowedStream<'static> {
        // SAFETY: as in every Python GPU library, a program that passes a stream vouches for it during the call.
        unsafe { BorrowedStream::from_raw(gpu, self.0 as *mut c_void) }
    }
}

/// A call's `stream` argument. It is looked at only if the call turns out to involve a GPU.
pub(crate) struct StreamArgument<'a, 'py> {
    given: Option<&'a Bound<'py, PyAny>>,
    handle: Option<StreamHandle>,
}

impl<'a, 'py> StreamArgument<'a, 'py> {
    pub(crate) fn new(given: Option<&'a Bound<'py, PyAny>>) -> Self {
        Self { given, handle: None }
    }

    /// The given stream, or else the current one on `gpu` in the library of the call's first GPU array.
    pub(crate) fn resolve(
        &mut self,
        py: Python<'py>,
        gpu: usize,
        array: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<StreamHandle> {
        static HANDLE_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if let Some(handle) = self.handle {
            return Ok(handle);
        }
        let handle =
            HANDLE_OF.import(py, "allfold._streams", "handle_of")?.call1((self.given, gpu, array))?;
        Ok(*self.handle.insert(StreamHandle(handle.extract()?)))
    }
}
