//! Borrowed column-major matrices.
//!
//! A view may point into any back end's memory, so only a back end looks at its elements.

use std::marker::PhantomData;
use std::ops::Range;

use crate::Scalar;

/// The operation on an operand: BLAS's `trans` argument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// As it is: BLAS's `N`.
    #[default]
    None,
    /// Transposed: `T`.
    Transpose,
    /// Transposed and conjugated: `C`.
    Adjoint,
}

impl Op {
    /// The operation that a BLAS letter names, in either case.
    pub fn from_letter(letter: u8) -> Option<Self> {
        [Self::None, Self::Transpose, Self::Adjoint]
            .into_iter()
            .find(|op| op.letter() == letter.to_ascii_uppercase())
    }

    /// BLAS's letter for it.
    pub fn letter(self) -> u8 {
        b"NTC"[self as usize]
    }

    /// What it does to a single number.
    #[inline(always)]
    pub(crate) fn apply<T: Scalar>(self, value: T) -> T {
        if self == Self::Adjoint { value.conj() } else { value }
    }

    /// Turns a (row, column) pair of op(X) into that of X, or back.
    pub fn orient<V>(self, [row, col]: [V; 2]) -> [V; 2] {
        if self == Self::None { [row, col] } else { [col, row] }
    }
}

/// A matrix that is read. Column `j` is the `rows` elements from `start + j * stride`.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    start: *const T,
    rows: usize,
    cols: usize,
    /// The leading dimension: at least `rows`, and at least 1.
    stride: usize,
    borrow: PhantomData<&'a T>,
}

/// A matrix that is written.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    view: View<'a, T>,
    /// The index of column 0 within the allocation, which decides the NUMA node of each column.
    origin: usize,
    borrow: PhantomData<&'a mut T>,
}

// SAFETY: a view is a shared borrow of its elements.
unsafe impl<T: Sync> Send for View<'_, T> {}
// SAFETY: a view is a shared borrow of its elements, and gives no mutable access.
unsafe impl<T: Sync> Sync for View<'_, T> {}

impl<'a, T: Copy> View<'a, T> {
    /// Views foreign memory.
    ///
    /// # Safety
    /// The elements must be valid, and written by nobody, for `'a`.
    pub unsafe fn from_raw(start: *const T, rows: usize, cols: usize, stride: usize) -> Self {
        assert!(stride >= rows || cols <= 1, "columns overlap");
        Self { start, rows, cols, stride: stride.max(rows).max(1), borrow: PhantomData }
    }

    /// Views the start of `data`, which must be long enough.
    pub(crate) fn new(data: &'a [T], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(extent(rows, cols, stride).is_some_and(|extent| extent <= data.len()));
        // SAFETY: the elements lie within `data`.
        unsafe { Self::from_raw(data.as_ptr(), rows, cols, stride) }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    pub(crate) fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// Whether the columns follow one another without gaps.
    pub(crate) fn is_packed(&self) -> bool {
        self.stride == self.rows || self.cols <= 1 || self.rows == 0
    }

    /// The address of an element.
    #[inline(always)]
    pub(crate) fn at(&self, row: usize, col: usize) -> *const T {
        self.start.wrapping_add(row + col * self.stride)
    }

    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(cols.start <= cols.end && cols.end <= self.cols);
        Self { start: self.at(rows.start, cols.start), rows: rows.len(), cols: cols.len(), ..self }
    }

    /// Takes a packed matrix from the front of this single column, like a bump allocator.
    pub(crate) fn take(&mut self, rows: usize, cols: usize) -> Self {
        assert!(self.cols == 1 && rows * cols <= self.rows, "the workspace is too small");
        let taken = Self { rows, cols, stride: rows.max(1), ..*self };
        *self = self.part(rows * cols..self.rows, 0..1);
        taken
    }

    /// The start of this single column, as a matrix whose columns are `stride` apart.
    pub(crate) fn with_stride(self, rows: usize, cols: usize, stride: usize) -> Self {
        assert!(
            self.cols == 1
                && stride >= rows
                && extent(rows, cols, stride).is_some_and(|extent| extent <= self.rows)
        );
        Self { rows, cols, stride: stride.max(1), ..self }
    }

    pub(crate) fn with(self, op: Op) -> Operand<'a, T> {
        Operand { view: self, op }
    }

    /// A column of a view of host memory.
    #[inline(always)]
    pub(crate) fn column(&self, col: usize) -> &'a [T] {
        assert!(col < self.cols);
        // SAFETY: the column is within the view. An empty one may have a null start.
        if self.rows == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.at(0, col), self.rows) } }
    }
}

impl<'a, T: Copy> ViewMut<'a, T> {
    /// Views foreign memory.
    ///
    /// # Safety
    /// The elements must be valid, and used by nobody else, for `'a`.
    pub unsafe fn from_raw(start: *mut T, rows: usize, cols: usize, stride: usize) -> Self {
        // SAFETY: the elements are valid and exclusively borrowed for `'a`, so nobody else writes them.
        Self { view: unsafe { View::from_raw(start, rows, cols, stride) }, origin: 0, borrow: PhantomData }
    }

    /// Views the start of `data`, which must be long enough.
    pub fn new(data: &'a mut [T], rows: usize, cols: usize, stride: usize) -> Self {
        assert!(extent(rows, cols, stride).is_some_and(|extent| extent <= data.len()));
        // SAFETY: the elements lie within `data`.
        unsafe { Self::from_raw(data.as_mut_ptr(), rows, cols, stride) }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.view.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.view.cols
    }

    pub(crate) fn stride(&self) -> usize {
        self.view.stride
    }

    pub(crate) fn origin(&self) -> usize {
        self.origin
    }

    #[inline(always)]
    pub(crate) fn at(&self, row: usize, col: usize) -> *mut T {
        self.view.at(row, col).cast_mut()
    }

    /// Lends the matrix for reading.
    pub(crate) fn view(&self) -> View<'_, T> {
        self.view
    }

    pub(crate) fn into_view(self) -> View<'a, T> {
        self.view
    }

    pub(crate) fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut { ..*self }
    }

    /// A part that the borrow checker does not track.
    ///
    /// # Safety
    /// While the part is in use, its elements must be reached in no other way.
    #[inline]
    pub(crate) unsafe fn alias(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { origin: self.origin + cols.start, view: self.view.part(rows, cols), borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn into_part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        // SAFETY: `self` is consumed, so the part is the only view of its elements.
        unsafe { self.alias(rows, cols) }
    }

    #[inline]
    pub(crate) fn part(&mut self, rows: Range<usize>, cols: Range<usize>) -> ViewMut<'_, T> {
        self.reborrow().into_part(rows, cols)
    }

    pub(crate) fn split_cols(self, at: usize) -> (Self, Self) {
        // SAFETY: the parts are disjoint, and `self` is consumed.
        unsafe { (self.alias(0..self.rows(), 0..at), self.alias(0..self.rows(), at..self.cols())) }
    }

    pub(crate) fn split_rows(self, at: usize) -> (Self, Self) {
        // SAFETY: the parts are disjoint, and `self` is consumed.
        unsafe { (self.alias(0..at, 0..self.cols()), self.alias(at..self.rows(), 0..self.cols())) }
    }

    /// Takes a packed matrix from the front of this single column, like a bump allocator.
    pub(crate) fn take(&mut self, rows: usize, cols: usize) -> Self {
        Self { view: self.view.take(rows, cols), origin: 0, borrow: PhantomData }
    }

    /// As [`View::with_stride`].
    pub(crate) fn with_stride(self, rows: usize, cols: usize, stride: usize) -> Self {
        Self { view: self.view.with_stride(rows, cols, stride), ..self }
    }

    /// All elements of a packed view of host memory.
    pub(crate) fn elements(&mut self) -> &mut [T] {
        assert!(self.view.is_packed());
        if self.view.len() == 0 {
            return &mut [];
        }
        // SAFETY: the elements are contiguous, and the view is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.at(0, 0), self.view.len()) }
    }

    /// A column of a view of host memory.
    #[inline(always)]
    pub fn column(&mut self, col: usize) -> &mut [T] {
        assert!(col < self.cols());
        if self.rows() == 0 {
            return &mut [];
        }
        // SAFETY: the column is within the view, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.at(0, col), self.rows()) }
    }
}

/// Elements from the first of a matrix to its last, unless that overflows.
pub(crate) fn extent(rows: usize, cols: usize, stride: usize) -> Option<usize> {
    if rows == 0 || cols == 0 { Some(0) } else { (cols - 1).checked_mul(stride)?.checked_add(rows) }
}

/// op(X). Its rows and columns are those after the operation.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a, T> {
    pub(crate) view: View<'a, T>,
    pub(crate) op: Op,
}

impl<'a, T: Copy> From<View<'a, T>> for Operand<'a, T> {
    fn from(view: View<'a, T>) -> Self {
        view.with(Op::None)
    }
}

impl<T: Copy> Operand<'_, T> {
    #[inline]
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.op.orient([self.view.rows, self.view.cols])
    }

    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let [rows, cols] = self.op.orient([rows, cols]);
        self.view.part(rows, cols).with(self.op)
    }
}

impl<T: Scalar> Operand<'_, T> {
    /// An element of a view of host memory.
    #[inline(always)]
    pub(crate) fn element(&self, row: usize, col: usize) -> T {
        let [row, col] = self.op.orient([row, col]);
        self.op.apply(self.view.column(col)[row])
    }
}
