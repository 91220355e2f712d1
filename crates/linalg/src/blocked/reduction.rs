//! The reduction of a generalised Hermitian eigenproblem to a standard one: `sygst` and `hegst`.
//!
//! These are the variants whose work is all in updates, so that no step solves with more than a diagonal block
//! (variant 4 in Poulson, van de Geijn and Bennighof, FLAME Working Note 56). The blocks are named as in
//! [`cholesky`](super::cholesky).

use std::ops::Range;

use allfold_core::Result;

use super::diagonal::make_diagonal_real;
use super::step::Panel;
use super::{Needs, Oriented, Steps, blocks, check_shape, solve_width};
use crate::backend::AlphaBeta;
use crate::{Backend, Diag, DistMatrix, Op, Scalar, Session, Uplo, View, ViewMut};

impl Session {
    /// Replaces the triangle `uplo` of a Hermitian A by that of L⁻¹ A L⁻ᴴ if `inverts`, and otherwise of Lᴴ A L.
    /// `factor` is L, or Lᴴ for the upper triangle.
    pub fn hegst<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        (inverts, uplo): (bool, Uplo),
        a: DistMatrix<ViewMut<'_, T>>,
        factor: &DistMatrix<View<'_, T>>,
    ) -> Result<()> {
        let (n, l) = (a.shape()[0], Oriented::new(factor.clone(), uplo == Uplo::Upper));
        let checked = check_shape("A", a.shape(), [n, n]).and(check_shape("B", l.shape(), [n, n]));
        let needs = Needs { flip: Op::Adjoint, width: solve_width(n, backend), panels: 7 };
        self.run_blocked(backend, (("hegst", inverts, uplo), checked), needs, a, &mut |steps, a| {
            let mut a = Oriented::new(a, uplo == Uplo::Upper);
            for k in blocks(n, needs.width) {
                let mut step = steps.step();
                if inverts {
                    step.invert_both_sides(&mut a, &l, k)
                } else {
                    step.multiply_both_sides(&mut a, &l, k)
                }?;
            }
            Ok(())
        })
    }
}

impl<T: Scalar, B: Backend> Steps<'_, T, B> {
    /// C += alpha (X Lᴴ + L Xᴴ) in the lower triangle, with X = `x` + alpha Y / 2. It leaves `x` + alpha Y in `x`.
    fn update_with_halves(
        &mut self,
        mut c: Oriented<ViewMut<'_, T>>,
        alpha: T,
        (x, y): (&mut Panel<'_, T>, &Panel<'_, T>),
        l: &Panel<'_, T>,
    ) -> Result<()> {
        let (half, all) = (alpha * T::from_f64(0.5, 0.0), 0..c.shape()[0]);
        self.add(x, half, y);
        for [left, right] in [[&*x, l], [l, &*x]] {
            let (mut step, [for_rows, for_cols]) = (self.step(), c.panel_layouts(l.shape()[1]));
            let (left, right) = (step.spread(left, for_rows)?, step.spread(right, for_cols)?);
            step.update_lower(c.part_mut(&all, &all), [&left, &right], AlphaBeta { alpha, beta: T::ONE });
        }
        self.add(x, half, y);
        Ok(())
    }

    /// One step of L⁻¹ A L⁻ᴴ.
    fn invert_both_sides(
        &mut self,
        a: &mut Oriented<ViewMut<'_, T>>,
        l: &Oriented<View<'_, T>>,
        k: Range<usize>,
    ) -> Result<()> {
        let (before, after, cpu) = (0..k.start, k.end..a.shape()[0], self.backend.cpu());
        // A11 = L11⁻¹ A11 L11⁻ᴴ, which is (A11 L11⁻ᴴ)ᴴ L11⁻ᴴ.
        let (l11, stored) = (self.gather(&l.part(&k, &k))?, self.gather(&a.part(&k, &k))?);
        let (mut once, mut a11) = (self.symmetrised(stored.view()), self.host_block(k.len()));
        cpu.trsm_right(Uplo::Upper, Diag::NonUnit, l11.view().with(Op::Adjoint), once.reborrow());
        cpu.assign(once.view().with(Op::Adjoint), a11.reborrow(), AlphaBeta::REPLACE);
        cpu.trsm_right(Uplo::Upper, Diag::NonUnit, l11.view().with(Op::Adjoint), a11.reborrow());
        let a11 = self.symmetrised(a11.view());
        self.scatter_lower(a11.view(), Diag::NonUnit, stored, a.part_mut(&k, &k))?;
        let (l11, a11) = (self.upload(l11.view())?.with(Op::Adjoint), self.upload(a11.view())?);

        // A10 = L11⁻¹ A10, and A20 -= L21 A10.
        let [for_rows, for_cols] = a.part(&after, &before).panel_layouts(k.len());
        let [_, trailing_cols] = a.part(&after, &after).panel_layouts(k.len());
        let nearest = if trailing_cols.copies == 1 { &trailing_cols } else { &for_rows };
        let (l21, mut a21) =
            (self.fetch_once(&l.part(&after, &k), nearest)?, self.fetch_once(&a.part(&after, &k), nearest)?);
        {
            let mut step = self.step();
            let mut a10 = step.fetch_once(&a.part(&k, &before).flipped(), &for_cols)?;
            step.solve(&mut a10, Uplo::Upper, Diag::NonUnit, l11);
            let (x, y) = (step.spread(&l21, for_rows)?, step.spread(&a10, for_cols)?);
            step.copy(&y, a.part_mut(&k, &before).flipped())?;
            step.update(a.part_mut(&after, &before), [&x, &y], AlphaBeta::subtract());
        }

        // A21 = A21 L11⁻ᴴ - L21 A11, with the update of A22 halfway.
        self.solve(&mut a21, Uplo::Upper, Diag::NonUnit, l11);
        let y21 = self.times(&l21, a11);
        self.update_with_halves(a.part_mut(&after, &after), -T::ONE, (&mut a21, &y21), &l21)?;
        self.store(&a21.view(), a.part_mut(&after, &k))
    }

    /// One step of Lᴴ A L.
    fn multiply_both_sides(
        &mut self,
        a: &mut Oriented<ViewMut<'_, T>>,
        l: &Oriented<View<'_, T>>,
        k: Range<usize>,
    ) -> Result<()> {
        let (before, after) = (0..k.start, k.end..a.shape()[0]);
        // A11 = L11ᴴ A11 L11. The rest of the step needs the old A11.
        let l11 = self.gather_triangular(&l.part(&k, &k), Uplo::Lower, Diag::NonUnit)?;
        let stored = self.gather(&a.part(&k, &k))?;
        let a11 = self.symmetrised(stored.view());
        let once = self.host_product(a11.view().into(), l11.view());
        let mut twice = self.host_product(l11.view().with(Op::Adjoint), once.view());
        make_diagonal_real(twice.reborrow());
        self.scatter_lower(twice.view(), Diag::NonUnit, stored, a.part_mut(&k, &k))?;
        let (l11, a11) = (self.upload(l11.view())?, self.upload(a11.view())?);

        // A10 = L11ᴴ (A10 + A11 L10), with the update of A00 halfway.
        let [for_rows, for_cols] = a.part(&after, &before).panel_layouts(k.len());
        let l10 = self.fetch_once(&l.part(&k, &before).flipped(), &for_cols)?;
        let mut a10 = self.fetch_once(&a.part(&k, &before).flipped(), &for_cols)?;
        let y10 = self.times(&l10, a11);
        self.update_with_halves(a.part_mut(&before, &before), T::ONE, (&mut a10, &y10), &l10)?;
        self.make_diagonal_real(a.part_mut(&before, &before));
        {
            let mut step = self.step();
            let product = step.times(&a10, l11);
            step.store(&product.view(), a.part_mut(&k, &before).flipped())?;
        }

        // A20 += A21 L10, and A21 = A21 L11.
        let a21 = self.fetch_once(&a.part(&after, &k), &for_rows)?;
        let (x, y) = (self.spread(&a21, for_rows)?, self.spread(&l10, for_cols)?);
        self.update(a.part_mut(&after, &before), [&x, &y], AlphaBeta::ADD);
        let product = self.times(&a21, l11);
        self.store(&product.view(), a.part_mut(&after, &k))
    }
}
