//! The options of a panel factorisation, and the interface of its pivot search.

use crate::Scalar;
use crate::backend::Progress;

/// The order in which a factorisation applies its updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Left-looking: as late as possible.
    Left,
    /// Crout: to a column and its row, just when they are factored.
    Crout,
    /// Right-looking: as early as possible.
    Right,
}

/// How a panel is factored recursively. The fields have the names of their lines in HPL.dat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recursion {
    /// The variant that is applied between sub-panels.
    pub rfact: Variant,
    /// The number of sub-panels at each level of the recursion. It is at least 2.
    pub ndiv: usize,
    /// The variant that is applied between the columns of a sub-panel that is not divided further.
    pub pfact: Variant,
    /// The width at which the recursion stops. It is at least 1.
    pub nbmin: usize,
}

/// Chooses each pivot among the ranks that share a panel. Each of them has a copy of the panel's top square.
pub(crate) trait PivotSearch<T: Scalar> {
    /// Whether this rank's candidates include the rows of the top square.
    fn owns_top(&self) -> bool;

    /// Whether other ranks take part. If so, `choose` needs the elements of the candidate's row.
    fn is_distributed(&self) -> bool;

    /// Chooses the pivot of `column`.
    ///
    /// `candidate` is this rank's best row of the panel, with its magnitude. In a distributed search, `row`
    /// holds that row's elements. Returns the pivot row if it is in this rank's panel. Otherwise it leaves
    /// the pivot row's elements in `row`.
    fn choose(&mut self, column: usize, candidate: Option<(usize, f64)>, row: &mut [T]) -> Option<usize>;
}

/// The pivot search of a panel that is wholly on one rank.
pub(crate) struct LocalPivot<'a> {
    pub(crate) pivots: &'a mut [u64],
    pub(crate) singular: Option<usize>,
    pub(crate) progress: Progress<'a>,
}

impl<T: Scalar> PivotSearch<T> for LocalPivot<'_> {
    fn owns_top(&self) -> bool {
        true
    }

    fn is_distributed(&self) -> bool {
        false
    }

    fn choose(&mut self, column: usize, candidate: Option<(usize, f64)>, _: &mut [T]) -> Option<usize> {
        if column.is_multiple_of(8) {
            (self.progress)();
        }
        let (row, magnitude) = candidate?;
        self.pivots[column] = row as u64;
        if magnitude == 0.0 && self.singular.is_none() {
            self.singular = Some(column);
        }
        Some(row)
    }
}
