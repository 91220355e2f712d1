//! Triangular solves (`trsm`) on one thread. Recursion turns nearly all of the work into products.

use super::builtin;
use super::simd::Isa;
use crate::Scalar;
use crate::backend::{AlphaBeta, GemmArgs, Triangle};
use crate::view::{Op, Operand, View, ViewMut};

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
            let value = t.part(i..i + 1, j..j + 1).view.column(0)[0];
            rows[i][j] = if t.op == Op::Adjoint { value.conj() } else { value };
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

/// X = X L⁻ᵀ, for a unit lower triangular L.
pub(super) fn solve_right<T: Scalar>(isa: Isa, lower: View<'_, T>, mut x: ViewMut<'_, T>) {
    let n = x.cols();
    if n <= LEAF {
        return isa.run(
            #[inline(always)]
            || {
                for col in 1..n {
                    let (known, mut rest) = x.reborrow().split_cols(col);
                    for j in 0..col {
                        subtract_multiple(rest.column(0), lower.column(j)[col], known.view().column(j));
                    }
                }
            },
        );
    }
    let half = (n / 2).next_multiple_of(LEAF);
    let (mut left, mut right) = x.split_cols(half);
    solve_right(isa, lower.part(0..half, 0..half), left.reborrow());
    subtract(isa, left.view(), lower.part(half..n, 0..half).with(Op::Transpose), right.reborrow());
    solve_right(isa, lower.part(half..n, half..n), right);
}
