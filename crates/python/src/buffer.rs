//! Python's buffer protocol. PyO3's own wrapper refuses the buffers of ctypes, which have no strides.

use std::ffi::{CStr, c_char};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::array::Order;

/// An exported buffer. It is boxed, since an exporter may point into the structure itself.
pub(crate) struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: the structure does not change after the export, and is released with the GIL.
unsafe impl Send for Buffer {}
// SAFETY: a shared borrow only reads the structure.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is live, and the thread holds the GIL.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    /// Accepts read-only and strided buffers too, so that the caller can say what is wrong with them.
    pub(crate) fn get(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is live, the thread holds the GIL, and the structure never moves.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub(crate) fn address(&self) -> usize {
        self.0.buf as usize
    }

    pub(crate) fn item_size(&self) -> usize {
        self.0.itemsize as usize
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.0.len as usize / self.item_size().max(1)
    }

    pub(crate) fn format(&self) -> &CStr {
        if self.0.format.is_null() {
            return c"B";
        }
        // SAFETY: the exporter keeps the string until the release.
        unsafe { CStr::from_ptr(self.0.format) }
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.0.readonly == 0
    }

    pub(crate) fn is_contiguous(&self, order: Order) -> bool {
        let letter = if order == Order::C { b'C' } else { b'F' };
        // SAFETY: the function only reads the structure, which has been filled.
        unsafe { ffi::PyBuffer_IsContiguous(&*self.0, letter as c_char) != 0 }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer has been exported, and is released once, with the GIL.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}
