//! Triangular solves (`trsm`), and the form of a triangular operation that they share with `trmm`.

use std::hash::Hash;
use std::ops::Range;

use allfold_core::Result;

use super::{Needs, Oriented, Triangular, blocks, check_shape, solve_width};
use crate::backend::AlphaBeta;
use crate::{Backend, Diag, DistMatrix, Op, Scalar, Session, Side, Uplo, View, ViewMut};

/// An operation with T on the left of B. For the right side both are flipped: B T is (Tᴴ Bᴴ)ᴴ.
pub(super) struct OnTheLeft<'a, T> {
    pub t: Oriented<View<'a, T>>,
    /// The triangle of `t`.
    pub uplo: Uplo,
    diag: Diag,
    side: Side,
    pub flip: Op,
    pub alpha: T,
    /// Of B, after any flip.
    pub shape: [usize; 2],
}

impl<'a, T: Scalar> Triangular<'_, 'a, T> {
    /// The operation on a B of this `shape`, and an error if A does not fit that.
    pub(super) fn on_the_left(
        &self,
        side: Side,
        alpha: T,
        shape: [usize; 2],
    ) -> (OnTheLeft<'a, T>, Result<()>) {
        let flip = if self.op == Op::Adjoint { Op::Adjoint } else { Op::Transpose };
        let (alpha, shape) =
            if side == Side::Right { (flip.apply(alpha), flip.orient(shape)) } else { (alpha, shape) };
        let is_flipped = (self.op != Op::None) != (side == Side::Right);
        let (t, uplo) = (Oriented::new(self.matrix.clone(), is_flipped), self.uplo.transposed_if(is_flipped));
        let checked = check_shape("A", t.shape(), [shape[0]; 2]);
        (OnTheLeft { t, uplo, diag: self.diag, side, flip, alpha, shape }, checked)
    }
}

impl<T: Scalar> OnTheLeft<'_, T> {
    /// What all ranks must agree on.
    pub(super) fn call(&self, name: &'static str) -> impl Hash + use<T> {
        (name, self.uplo, self.diag, self.side, self.t.is_flipped, self.alpha == T::ZERO)
    }

    /// The diagonal blocks in the order of substitution, each with the rows that it updates.
    pub(super) fn blocks_in_solve_order(&self, width: usize) -> Vec<(Range<usize>, Range<usize>)> {
        let (order, blocks) = (self.shape[0], blocks(self.shape[0], width).into_iter());
        match self.uplo {
            Uplo::Lower => blocks.map(|k| (k.clone(), k.end..order)).collect(),
            Uplo::Upper => blocks.rev().map(|k| (k.clone(), 0..k.start)).collect(),
        }
    }
}

impl Session {
    /// B = alpha op(A)⁻¹ B, or alpha B op(A)⁻¹ on the right side.
    pub fn trsm<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        side: Side,
        alpha: T,
        a: Triangular<'_, '_, T>,
        b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let (left, checked) = a.on_the_left(side, alpha, b.shape());
        let [m, n] = left.shape;
        let needs = Needs { flip: left.flip, width: solve_width(m + m / 2, backend), panels: 3 };
        self.run_blocked(backend, (left.call("trsm"), checked), needs, b, &mut |steps, b| {
            let (mut b, cols) = (Oriented::new(b, side == Side::Right), 0..n);
            steps.scale(b.part_mut(&(0..m), &cols), left.alpha);
            if left.alpha == T::ZERO {
                return Ok(());
            }
            for (k, others) in left.blocks_in_solve_order(needs.width) {
                let mut step = steps.step();
                let [for_rows, for_cols] = b.part(&others, &cols).panel_layouts(k.len());
                let diagonal = step.gather(&left.t.part(&k, &k))?;
                let diagonal = step.upload(diagonal.view())?;
                // X₁ = T₁₁⁻¹ B₁ is solved as X₁ᴴ = B₁ᴴ T₁₁⁻ᴴ.
                let mut solved = step.fetch_once(&b.part(&k, &cols).flipped(), &for_cols)?;
                step.solve(&mut solved, left.uplo.transposed_if(true), a.diag, diagonal.with(left.flip));
                let y = step.spread(&solved, for_cols)?;
                step.copy(&y, b.part_mut(&k, &cols).flipped())?;
                let x = step.operand(&left.t.part(&others, &k), for_rows)?;
                step.update(b.part_mut(&others, &cols), [&x, &y], AlphaBeta::subtract());
            }
            Ok(())
        })
    }
}
