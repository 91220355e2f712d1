//! The local steps of LU without pivoting, in which large products have reduced precision.

use allfold_core::Result;

use crate::backend::{AlphaBeta, Backend, GemmArgs, Triangle};
use crate::view::{Operand, ViewMut};
use crate::{Diag, Scalar, Uplo};

/// A GPU solves with triangles of up to this order in full precision.
const SOLVE_LEAF: usize = if cfg!(test) { 8 } else { 256 };
/// A GPU has the host factor squares of up to this order, and the host uses plain loops for a sixteenth of it.
pub(super) const FACTOR_LEAF: usize = if cfg!(test) { 16 } else { 128 };

/// Cuts `0..len` in two, at a multiple of `unit` if it is longer.
fn half(len: usize, unit: usize) -> usize {
    len.div_ceil(unit) / 2 * unit
}

/// X = X U⁻¹, for an upper triangular U. On a GPU, recursion turns most of it into reduced products.
pub(super) fn solve_right<T: Scalar, B: Backend>(
    backend: &B,
    diag: Diag,
    u: Operand<'_, T>,
    x: ViewMut<'_, T>,
) {
    let order = x.cols();
    if B::HOST || order <= SOLVE_LEAF {
        return backend.trsm_right(Uplo::Upper, diag, u, x);
    }
    let half = half(order, SOLVE_LEAF);
    let (mut left, mut right) = x.split_cols(half);
    solve_right(backend, diag, u.part(0..half, 0..half), left.reborrow());
    let update =
        GemmArgs::new(left.view(), u.part(0..half, half..order), right.reborrow(), AlphaBeta::subtract());
    backend.gemm_reduced(update, &mut || false);
    solve_right(backend, diag, u.part(half..order, half..order), right);
}

/// Factors a square matrix in full precision, and returns the first column whose pivot is zero. A GPU needs a
/// column of host `staging` that holds a square of order [`FACTOR_LEAF`].
pub(super) fn factor_square<T: Scalar, B: Backend>(
    backend: &B,
    mut a: ViewMut<'_, T>,
    mut staging: ViewMut<'_, T>,
) -> Result<Option<usize>> {
    let (order, leaf) = (a.cols(), if B::HOST { FACTOR_LEAF / 16 } else { FACTOR_LEAF });
    if order <= leaf && B::HOST {
        return Ok(factor_by_columns(a));
    }
    if order <= leaf {
        let mut copy = staging.take(order, order);
        backend.assign(a.view().into(), copy.reborrow(), AlphaBeta::REPLACE);
        backend.finish()?;
        let zero = factor_square(backend.cpu(), copy.reborrow(), staging)?;
        backend.assign(copy.view().into(), a, AlphaBeta::REPLACE);
        return Ok(zero);
    }
    let half = half(order, leaf);
    let (left, right) = a.reborrow().split_cols(half);
    let ((mut a11, mut a21), (mut a12, mut a22)) = (left.split_rows(half), right.split_rows(half));
    let early = factor_square(backend, a11.reborrow(), staging.reborrow())?;
    backend.trsm_right(Uplo::Upper, Diag::NonUnit, a11.view().into(), a21.reborrow());
    backend.trsm(Triangle::UnitLower, a11.view().into(), a12.reborrow());
    backend.gemm(GemmArgs::new(a21.view(), a12.view(), a22.reborrow(), AlphaBeta::subtract()), &mut || false);
    let late = factor_square(backend, a22, staging)?;
    Ok(early.or(late.map(|column| half + column)))
}

fn factor_by_columns<T: Scalar>(mut a: ViewMut<'_, T>) -> Option<usize> {
    let mut zero = None;
    for col in 0..a.cols() {
        let (mut left, mut right) = a.reborrow().split_cols(col + 1);
        let (pivot, below) = left.column(col)[col..].split_first_mut().expect("the matrix is square");
        zero = zero.or((*pivot == T::ZERO).then_some(col));
        below.iter_mut().for_each(|element| *element = *element / *pivot);
        for later in 0..right.cols() {
            let (&mut factor, rest) =
                right.column(later)[col..].split_first_mut().expect("the matrix is square");
            rest.iter_mut()
                .zip(&*below)
                .for_each(|(element, &multiplier)| *element = *element - multiplier * factor);
        }
    }
    zero
}
