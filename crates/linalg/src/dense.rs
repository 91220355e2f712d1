//! Matrices that own their memory, on any back end.

use std::any::Any;

use allfold_core::{Result, error};

use crate::Scalar;
use crate::view::{View, ViewMut};

/// A matrix that owns its memory.
pub struct Dense<T: 'static> {
    /// Points into `_memory`. It is only ever reborrowed, so the `'static` does not escape.
    view: ViewMut<'static, T>,
    _memory: Box<dyn Any + Send + Sync>,
}

impl<T: Scalar> Dense<T> {
    /// # Safety
    /// `view` must stay valid until `memory` is dropped.
    pub(crate) unsafe fn new(view: ViewMut<'static, T>, memory: impl Any + Send + Sync) -> Self {
        Self { view, _memory: Box::new(memory) }
    }

    /// The size of a matrix in bytes. Fails on overflow.
    pub(crate) fn bytes(rows: usize, cols: usize) -> Result<usize> {
        let bytes = rows.checked_mul(cols).and_then(|elements| elements.checked_mul(size_of::<T>()));
        bytes.ok_or_else(|| error!(OutOfMemory, "cannot allocate {rows} x {cols}"))
    }

    /// Lends the matrix for reading.
    pub(crate) fn view(&self) -> View<'_, T> {
        self.view.view()
    }

    /// Lends the matrix for writing.
    pub(crate) fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.view.reborrow()
    }
}

/// The leading dimension for `rows` elements: an odd number of cache lines, so that a row does not map to a
/// few cache sets.
pub(crate) fn padded<T>(rows: usize) -> usize {
    let line = 64 / size_of::<T>();
    (rows.div_ceil(line) | 1) * line
}
