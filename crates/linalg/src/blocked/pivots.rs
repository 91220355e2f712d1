//! Solves with LU factors that are in the caller's layout: `laswp` and `getrs`.

use allfold_core::{Result, ensure};

use super::{Triangular, check_shape};
use crate::ranges::pieces;
use crate::{Backend, Diag, DistMatrix, Layout, Op, Scalar, Session, Side, Uplo, View, ViewMut};

/// The most columns of B that one rank swaps the rows of at a time.
const COLUMNS: usize = 128;

/// The swaps that undo `pivots`, in the same form: each row in turn is swapped with a later one.
fn inverse(pivots: &[usize]) -> Vec<usize> {
    // For each row, the one whose contents it has after the swaps; and the reverse.
    let mut origins: Vec<usize> = (0..pivots.len()).collect();
    for (row, &pivot) in pivots.iter().enumerate() {
        origins.swap(row, pivot);
    }
    let mut places = vec![0; pivots.len()];
    for (place, &origin) in origins.iter().enumerate() {
        places[origin] = place;
    }
    let undo = |row: usize| {
        let place = places[row];
        places[origins[row]] = place;
        origins.swap(row, place);
        place
    };
    (0..pivots.len()).map(undo).collect()
}

impl Session {
    /// Swaps each row of B in turn with the row that `pivots` names.
    fn laswp<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        pivots: &[usize],
        mut b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let ([rows, cols], ranks, rank) = (b.shape(), self.comm().size(), self.comm().rank());
        let mut buffer = self.confirm(("laswp", pivots), backend.allocate(cols.min(COLUMNS) * rows, 1))?;
        for batch in pieces(0..cols, COLUMNS * ranks, 1) {
            // Transposed, so that a swap moves consecutive memory.
            let mut whole =
                DistMatrix::packed(Layout::by_rows([batch.len(), rows], ranks), rank, &mut buffer.view_mut());
            let b = b.reborrow().into_part([0..rows, batch]);
            self.copy(backend, [T::ONE, T::ZERO], (&b.view(), Op::Transpose), whole.reborrow())?;
            for (_, block) in &mut whole.blocks {
                backend.laswp_trsm(block.reborrow(), pivots, None);
            }
            self.copy(backend, [T::ONE, T::ZERO], (&whole.view(), Op::Transpose), b)?;
        }
        Ok(())
    }

    /// Replaces B by op(A)⁻¹ B, where `factors` and `pivots` are what [`getrf`](Self::getrf) has made of A.
    pub fn getrs<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        op: Op,
        (factors, pivots): (&DistMatrix<View<'_, T>>, &[usize]),
        mut b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let n = pivots.len();
        let check = || {
            ensure!(
                pivots.iter().all(|&pivot| pivot < n),
                InvalidArgument,
                "a pivot is not a row of the matrix"
            );
            check_shape("A", factors.shape(), [n, n]).and(check_shape("B", b.shape(), [n, b.shape()[1]]))
        };
        self.confirm(("getrs", op), check())?;
        let mut triangles = [(Uplo::Lower, Diag::Unit), (Uplo::Upper, Diag::NonUnit)];
        if op == Op::None {
            self.laswp(backend, pivots, b.reborrow())?;
        } else {
            triangles.reverse();
        }
        for (uplo, diag) in triangles {
            self.trsm(
                backend,
                Side::Left,
                T::ONE,
                Triangular { matrix: factors, uplo, op, diag },
                b.reborrow(),
            )?;
        }
        if op == Op::None { Ok(()) } else { self.laswp(backend, &inverse(pivots), b) }
    }
}
