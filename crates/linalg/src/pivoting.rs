//! How a back end is told to factor a panel, and how it learns each pivot.

use crate::Scalar;
use crate::backend::Progress;

/// The order in which a factorisation applies its updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// As late as possible.
    Left,
    /// To a column and its row, just when they are factored.
    Crout,
    /// As early as possible.
    Right,
}

/// How a panel is factored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recursion {
    /// Between the parts of a panel: HPL's RFACT.
    pub outer: Variant,
    /// Parts into which each level divides: NDIV, at least 2.
    pub parts: usize,
    /// Between the columns of a part that is not divided further: PFACT.
    pub inner: Variant,
    /// The widest such part: NBMIN, at least 1.
    pub narrowest: usize,
}

/// Chooses each pivot among the ranks that share a panel. Each has a copy of its top square.
pub(crate) trait Election<T: Scalar> {
    /// Whether this rank nominates rows of the top square too.
    fn owns_top(&self) -> bool;

    /// Whether there are other ranks, which must be shown the nominee's row.
    fn is_contested(&self) -> bool;

    /// Takes this rank's nominee for a column, as its row in the panel and its magnitude, and in a
    /// contest its elements in `row`. Returns the winner's row if it is in this rank's panel, and
    /// otherwise leaves the winner's elements in `row`.
    fn elect(&mut self, column: usize, nominee: Option<(usize, f64)>, row: &mut [T]) -> Option<usize>;
}

/// The elections of a panel that one rank has to itself.
pub(crate) struct Unopposed<'a> {
    pub(crate) pivots: &'a mut [u64],
    pub(crate) singular: Option<usize>,
    pub(crate) progress: Progress<'a>,
}

impl<T: Scalar> Election<T> for Unopposed<'_> {
    fn owns_top(&self) -> bool {
        true
    }

    fn is_contested(&self) -> bool {
        false
    }

    fn elect(&mut self, column: usize, nominee: Option<(usize, f64)>, _: &mut [T]) -> Option<usize> {
        if column.is_multiple_of(8) {
            (self.progress)();
        }
        let (row, magnitude) = nominee?;
        self.pivots[column] = row as u64;
        self.singular = self.singular.or((magnitude == 0.0).then_some(column));
        Some(row)
    }
}
