//! The P x Q process grid on which a matrix is factored.

use allfold_coll::{Communicator, raw};
use allfold_core::{Error, Result, ensure};

use crate::{Cyclic, Layout};

/// One rank's view of a process grid.
pub struct Grid {
    /// The ranks of the grid, in their original order. It carries panels and row swaps.
    comm: Communicator,
    /// This rank's process column, numbered by row. It carries the pivot search.
    pub(super) column: Communicator,
    shape: [usize; 2],
    column_major: bool,
}

impl Grid {
    /// Arranges the first P Q ranks in row-major or column-major order. The other ranks get `None`.
    /// Collective.
    pub fn new(comm: &Communicator, shape: [usize; 2], column_major: bool) -> Result<Option<Self>> {
        let ([p, q], size) = (shape, comm.size());
        let fits = (1..=size).contains(&p.saturating_mul(q));
        ensure!(fits, InvalidArgument, "a grid of {p} x {q} does not fit {size} ranks");
        let Some(comm) = raw::split(comm, (comm.rank() < p * q).then_some(0))? else { return Ok(None) };
        let col = Self::place(shape, column_major, comm.rank())[1];
        let column = raw::split(&comm, Some(col as u32))?.expect("this rank has a colour");
        Ok(Some(Self { comm, column, shape, column_major }))
    }

    /// The grid that is nearest a square and no taller than wide.
    pub fn squarest(ranks: usize) -> [usize; 2] {
        let p = (1..=ranks.isqrt()).rfind(|&p| ranks.is_multiple_of(p)).unwrap_or(1);
        [p, ranks / p]
    }

    /// The row and the column of `rank`.
    pub fn place([p, q]: [usize; 2], column_major: bool, rank: usize) -> [usize; 2] {
        if column_major { [rank % p, rank / p] } else { [rank / q, rank % q] }
    }

    /// The ranks of the grid.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Fails the grid's communicators with `cause`, so that the other ranks stop waiting.
    pub fn fail(&self, cause: &Error) {
        for comm in [&self.comm, &self.column] {
            raw::health(comm).fail(cause);
        }
    }

    /// P and Q.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// This rank's row and column.
    pub fn here(&self) -> [usize; 2] {
        Self::place(self.shape, self.column_major, self.comm.rank())
    }

    /// The layout in which each rank stores its part of a matrix with these `axes` transposed.
    pub(super) fn transposed_layout(&self, [rows, cols]: [Cyclic; 2]) -> Layout {
        Layout::cyclic([cols, rows], [self.shape[1], self.shape[0]], |[col, row]| self.rank_at(row, col))
    }

    pub(super) fn rank_at(&self, row: usize, col: usize) -> usize {
        if self.column_major { row + col * self.shape[0] } else { row * self.shape[1] + col }
    }
}
