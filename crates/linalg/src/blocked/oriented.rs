//! A stored matrix, seen as it is or flipped. A flip is a transposition or an adjoint, and is the same for all
//! matrices of an algorithm. Below it is written ᴴ.

use std::ops::Range;

use crate::{DistMatrix, Layout, View, ViewMut};

#[derive(Clone)]
pub(super) struct Oriented<V> {
    pub stored: DistMatrix<V>,
    pub is_flipped: bool,
}

impl<V> Oriented<V> {
    pub(super) fn new(stored: DistMatrix<V>, is_flipped: bool) -> Self {
        Self { stored, is_flipped }
    }

    #[must_use]
    pub(super) fn flipped(self) -> Self {
        Self { is_flipped: !self.is_flipped, ..self }
    }

    /// Turns a (row, column) pair into that of the stored matrix, or back.
    fn orient<U>(&self, [row, col]: [U; 2]) -> [U; 2] {
        if self.is_flipped { [col, row] } else { [row, col] }
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.orient(self.stored.shape())
    }

    /// The layouts of the panels X and Y, of `width` columns, in an update X Yᴴ of this matrix.
    pub(super) fn panel_layouts(&self, width: usize) -> [Layout; 2] {
        self.orient([0, 1]).map(|side| self.stored.layout.aligned(side, width))
    }
}

impl<T: Copy> Oriented<View<'_, T>> {
    pub(super) fn part(&self, rows: &Range<usize>, cols: &Range<usize>) -> Self {
        Self::new(self.stored.part(self.orient([rows.clone(), cols.clone()])), self.is_flipped)
    }
}

impl<T: Copy> Oriented<ViewMut<'_, T>> {
    /// Lends a submatrix for reading.
    pub(super) fn part(&self, rows: &Range<usize>, cols: &Range<usize>) -> Oriented<View<'_, T>> {
        Oriented::new(self.stored.view(), self.is_flipped).part(rows, cols)
    }

    /// Lends a submatrix for writing.
    pub(super) fn part_mut(&mut self, rows: &Range<usize>, cols: &Range<usize>) -> Oriented<ViewMut<'_, T>> {
        let ranges = self.orient([rows.clone(), cols.clone()]);
        Oriented::new(self.stored.reborrow().into_part(ranges), self.is_flipped)
    }
}
