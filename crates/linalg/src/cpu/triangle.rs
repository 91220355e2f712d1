//! Triangular solves (`trsm`) on one thread. Recursion turns nearly all of the work into products.

use super::builtin;
use super::simd::Isa;
use crate::backend::{AlphaBeta, GemmArgs, Triangle};
use crate::view::{Operand, ViewMut};
use crate::{Diag, Scalar, Uplo};

/// The largest triangle that plain loops solve.
const LEAF: usize = 8;

/// C = C - A B with the embedded kernels, which need no set-up for narrow shapes.
pub(super) fn subtract<'a, T: Scalar>(
    isa: Isa,
    a: impl Into<Operand<'a, T>>,
    b: impl Into<Operand<'a, T>>,
    c: ViewMut<'a, T>,
) {
    builtin::gemm(isa, GemmArgs::new(a, b, c, AlphaBeta::subtract()), &mut || false);
}

/// y = y - factor x
#[inline(always)]
pub(super) fn subtract_multiple<T: Scalar>(y: &mut [T], factor: T, x: &[T]) {
    for (y, &x) in y.iter_mut().zip(x) {
        *y = *y - factor * x;
    }
}

/// X = T⁻¹ X
pub(super) fn solve_left<T: Scalar>(isa: Isa, triangle: Triangle, t: Operand<'_, T>, mut x: ViewMut<'_, T>) {
    let n = x.rows();
    if n <= LEAF {
        let mut rows = [[T::ZERO; LEAF]; LEAF];
        for (i, j) in (0..n).flat_map(|i| (0..n).map(move |j| (i, j))) {
            rows[i][j] = t.element(i, j);
        }
        for col in 0..x.cols() {
            let x = x.column(col);
            if triangle == Triangle::UnitLower {
                for i in 0..n {
                    x[i] = (0..i).fold(x[i], |sum, j| sum - rows[i][j] * x[j]);
                }
            } else {
                for i in (0..n).rev() {
                    x[i] = (i + 1..n).fold(x[i], |sum, j| sum - rows[i][j] * x[j]) / rows[i][i];
                }
            }
        }
        return;
    }
    let half = (n / 2).next_multiple_of(LEAF);
    let (top, bottom) = x.split_rows(half);
    let ((mut first, early), (mut second, late)) = match triangle {
        Triangle::UnitLower => ((top, 0..half), (bottom, half..n)),
        Triangle::Upper => ((bottom, half..n), (top, 0..half)),
    };
    solve_left(isa, triangle, t.part(early.clone(), early.clone()), first.reborrow());
    subtract(isa, t.part(late.clone(), early), first.view(), second.reborrow());
    solve_left(isa, triangle, t.part(late.clone(), late), second);
}

/// X = X T⁻¹. `uplo` is the triangle of T after its operation.
pub(super) fn solve_right<T: Scalar>(
    isa: Isa,
    (uplo, diag): (Uplo, Diag),
    t: Operand<'_, T>,
    mut x: ViewMut<'_, T>,
) {
    let n = x.cols();
    if n <= LEAF {
        return isa.run(
            #[inline(always)]
            || {
                for step in 0..n {
                    let (col, known) =
                        if uplo == Uplo::Upper { (step, 0..step) } else { (n - 1 - step, n - step..n) };
                    for j in known {
                        let (mut left, mut right) = x.reborrow().split_cols(col.max(j));
                        let (target, source) = if j < col {
                            (right.column(0), left.column(j))
                        } else {
                            (left.column(col), right.column(0))
                        };
                        subtract_multiple(target, t.element(j, col), source);
                    }
                    if diag == Diag::NonUnit {
                        divide(x.column(col), t.element(col, col));
                    }
                }
            },
        );
    }
    let half = (n / 2).next_multiple_of(LEAF);
    let (left, right) = x.split_cols(half);
    let ((mut first, early), (mut second, late)) = match uplo {
        Uplo::Upper => ((left, 0..half), (right, half..n)),
        Uplo::Lower => ((right, half..n), (left, 0..half)),
    };
    solve_right(isa, (uplo, diag), t.part(early.clone(), early.clone()), first.reborrow());
    subtract(isa, first.view(), t.part(early, late.clone()), second.reborrow());
    solve_right(isa, (uplo, diag), t.part(late.clone(), late), second);
}

/// y = y / divisor, by its reciprocal as in BLAS.
#[inline(always)]
fn divide<T: Scalar>(y: &mut [T], divisor: T) {
    let factor = divisor.reciprocal();
    for y in y {
        *y = *y * factor;
    }
}
