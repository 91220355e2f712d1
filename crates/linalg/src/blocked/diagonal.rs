//! Diagonal blocks. Every rank has a copy on the host, and does the same small computation with it.

use allfold_core::Result;

use super::{Oriented, Steps};
use crate::backend::{AlphaBeta, GemmArgs};
use crate::view::Operand;
use crate::{Backend, Cpu, Diag, Op, Scalar, Uplo, View, ViewMut};

impl<'s, T: Scalar, B: Backend> Steps<'s, T, B> {
    /// A copy of the square `block`, as it is stored. Collective.
    pub(super) fn gather(&mut self, block: &Oriented<View<'_, T>>) -> Result<ViewMut<'s, T>> {
        let order = block.shape()[0];
        let mut copy = self.host_block(order);
        let target = Oriented::new(self.replicated(copy.reborrow(), order), false);
        self.copy(block, target).map(|()| copy)
    }

    /// A copy of a triangular `block`, with its zeros and its diagonal filled in. Collective.
    pub(super) fn gather_triangular(
        &mut self,
        block: &Oriented<View<'_, T>>,
        uplo: Uplo,
        diag: Diag,
    ) -> Result<ViewMut<'s, T>> {
        let mut copy = self.gather(block)?;
        for col in 0..copy.cols() {
            let column = copy.column(col);
            let (above, rest) = column.split_at_mut(col);
            if uplo == Uplo::Lower { above } else { &mut rest[1..] }.fill(T::ZERO);
            if diag == Diag::Unit {
                column[col] = T::ONE;
            }
        }
        Ok(copy)
    }

    /// The whole symmetric or Hermitian block whose lower triangle `stored` has.
    pub(super) fn symmetrised(&mut self, stored: View<'_, T>) -> ViewMut<'s, T> {
        let mut whole = self.host_block(stored.cols());
        self.backend.cpu().assign(stored.with(self.flip), whole.reborrow(), AlphaBeta::REPLACE);
        copy_lower(stored, whole.reborrow(), Diag::NonUnit);
        if self.flip == Op::Adjoint {
            make_diagonal_real(whole.reborrow());
        }
        whole
    }

    /// Writes the lower triangle of `new` to `block`. `old` is what [`gather`](Self::gather) gave for it, so the
    /// other elements get their own bits back. Collective, but it sends no messages.
    pub(super) fn scatter_lower(
        &mut self,
        new: View<'_, T>,
        diag: Diag,
        mut old: ViewMut<'_, T>,
        block: Oriented<ViewMut<'_, T>>,
    ) -> Result<()> {
        copy_lower(new, old.reborrow(), diag);
        self.store(&self.replicated(old.view(), old.cols()), block)
    }

    /// A new block on the host with A B.
    pub(super) fn host_product(&mut self, a: Operand<'_, T>, b: View<'_, T>) -> ViewMut<'s, T> {
        let mut product = self.host_block(b.cols());
        self.backend.cpu().gemm(GemmArgs::new(a, b, product.reborrow(), AlphaBeta::REPLACE), &mut || false);
        product
    }
}

/// Copies the part below the diagonal, and the diagonal unless that is `Unit`.
fn copy_lower<T: Scalar>(from: View<'_, T>, mut to: ViewMut<'_, T>, diag: Diag) {
    for col in 0..from.cols() {
        let first = col + usize::from(diag == Diag::Unit);
        to.column(col)[first..].copy_from_slice(&from.column(col)[first..]);
    }
}

pub(super) fn make_diagonal_real<T: Scalar>(mut block: ViewMut<'_, T>) {
    for col in 0..block.cols() {
        let element = &mut block.column(col)[col];
        *element = T::from_f64(element.to_f64().re, 0.0);
    }
}

pub(super) fn set_identity<T: Scalar>(mut block: ViewMut<'_, T>) {
    for col in 0..block.cols() {
        block.column(col).fill(T::ZERO);
        block.column(col)[col] = T::ONE;
    }
}

/// LAPACK's `potrf` for the lower triangle. It leaves anything in the upper one. Returns the first column whose
/// pivot is not positive.
pub(super) fn cholesky<T: Scalar>(cpu: &Cpu, mut a: ViewMut<'_, T>) -> Option<usize> {
    let order = a.cols();
    if order <= 16 {
        for col in 0..order {
            let (mut left, mut right) = a.reborrow().split_cols(col + 1);
            let column = left.column(col);
            let pivot = column[col].to_f64().re;
            if pivot <= 0.0 || pivot.is_nan() {
                return Some(col);
            }
            column[col] = T::from_f64(pivot.sqrt(), 0.0);
            for element in &mut column[col + 1..] {
                *element = *element * T::from_f64(pivot.sqrt().recip(), 0.0);
            }
            for later in col + 1..order {
                for (element, &factor) in right.column(later - col - 1).iter_mut().zip(&*column).skip(later) {
                    *element = *element - factor * column[later].conj();
                }
            }
        }
        return None;
    }
    let half = (order / 2).next_multiple_of(8);
    let (left, right) = a.split_cols(half);
    let ((mut a11, mut a21), (_, mut a22)) = (left.split_rows(half), right.split_rows(half));
    if let Some(column) = cholesky(cpu, a11.reborrow()) {
        return Some(column);
    }
    cpu.trsm_right(Uplo::Upper, Diag::NonUnit, a11.view().with(Op::Adjoint), a21.reborrow());
    let update =
        GemmArgs::new(a21.view(), a21.view().with(Op::Adjoint), a22.reborrow(), AlphaBeta::subtract());
    cpu.gemm(update, &mut || false);
    cholesky(cpu, a22).map(|column| half + column)
}
