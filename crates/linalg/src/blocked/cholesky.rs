//! The Cholesky factorisation, and solves and inverses with its factor: `potrf`, `potrs`, `trtri` and `potri`.
//!
//! At each step the lower triangle is cut around the diagonal block 11:
//!
//! ```text
//! A00
//! A10 A11
//! A20 A21 A22
//! ```

use allfold_core::{ReduceOp, Result};

use super::diagonal::{cholesky, set_identity};
use super::{Needs, Oriented, Steps, Triangular, blocks, check_shape, solve_width};
use crate::backend::AlphaBeta;
use crate::{Backend, Diag, DistMatrix, Op, Scalar, Session, Side, Uplo, View, ViewMut};

impl<T: Scalar, B: Backend> Steps<'_, T, B> {
    /// The least `column` of any rank. Ranks with different processors might round differently. Collective.
    fn first_failure(&self, column: Option<usize>) -> Result<Option<usize>> {
        let mut first = [column.map_or(u64::MAX, |column| column as u64)];
        self.session.comm().all_reduce_in_place(&mut first, ReduceOp::Min)?;
        Ok((first[0] != u64::MAX).then_some(first[0] as usize))
    }
}

impl Session {
    /// Factors a Hermitian matrix in its triangle `uplo`, as L Lᴴ or Uᴴ U. If it is not positive definite, this
    /// stops and returns the first column whose pivot is not positive.
    pub fn potrf<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        uplo: Uplo,
        a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Option<usize>> {
        let n = a.shape()[0];
        let checked = check_shape("A", a.shape(), [n, n]);
        let needs = Needs { flip: Op::Adjoint, width: solve_width(n, backend), panels: 3 };
        self.run_blocked(backend, (("potrf", uplo), checked), needs, a, &mut |steps, a| {
            let mut a = Oriented::new(a, uplo == Uplo::Upper);
            for k in blocks(n, needs.width) {
                let (mut step, after) = (steps.step(), k.end..n);
                let stored = step.gather(&a.part(&k, &k))?;
                let mut l11 = step.symmetrised(stored.view());
                let failure = step.first_failure(cholesky(backend.cpu(), l11.reborrow()))?;
                step.scatter_lower(l11.view(), Diag::NonUnit, stored, a.part_mut(&k, &k))?;
                if let Some(column) = failure {
                    return Ok(Some(k.start + column));
                }
                // L21 = A21 L11⁻ᴴ, and A22 -= L21 L21ᴴ.
                let [for_rows, for_cols] = a.part(&after, &after).panel_layouts(k.len());
                let l11 = step.upload(l11.view())?;
                let nearest = if for_cols.copies == 1 { &for_cols } else { &for_rows };
                let mut l21 = step.fetch_once(&a.part(&after, &k), nearest)?;
                step.solve(&mut l21, Uplo::Upper, Diag::NonUnit, l11.with(Op::Adjoint));
                let (x, y) = (step.spread(&l21, for_rows)?, step.spread(&l21, for_cols)?);
                step.copy(&x, a.part_mut(&after, &k))?;
                step.update_lower(a.part_mut(&after, &after), [&x, &y], AlphaBeta::subtract());
            }
            Ok(None)
        })
    }

    /// Replaces B by A⁻¹ B, where `factor` is what [`potrf`](Self::potrf) has made of A.
    pub fn potrs<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        uplo: Uplo,
        factor: &DistMatrix<View<'_, T>>,
        mut b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        for op in if uplo == Uplo::Lower { [Op::None, Op::Adjoint] } else { [Op::Adjoint, Op::None] } {
            self.trsm(
                backend,
                Side::Left,
                T::ONE,
                Triangular { matrix: factor, uplo, op, diag: Diag::NonUnit },
                b.reborrow(),
            )?;
        }
        Ok(())
    }

    /// Inverts a triangular matrix. If its diagonal has a zero, this changes nothing, and returns that column.
    pub fn trtri<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        (uplo, diag): (Uplo, Diag),
        a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Option<usize>> {
        let n = a.shape()[0];
        let checked = check_shape("A", a.shape(), [n, n]);
        let needs = Needs { flip: Op::Transpose, width: solve_width(n * 3 / 4, backend), panels: 4 };
        self.run_blocked(backend, (("trtri", uplo, diag), checked), needs, a, &mut |steps, a| {
            let mut a = Oriented::new(a, uplo == Uplo::Upper);
            for k in blocks(if diag == Diag::Unit { 0 } else { n }, needs.width) {
                let mut block = steps.step().gather(&a.part(&k, &k))?;
                if let Some(column) = (0..k.len()).find(|&col| block.column(col)[col] == T::ZERO) {
                    return Ok(Some(k.start + column));
                }
            }
            for k in blocks(n, needs.width) {
                let (mut step, before, after) = (steps.step(), 0..k.start, k.end..n);
                let [for_rows, for_cols] = a.part(&after, &before).panel_layouts(k.len());
                let stored = step.gather(&a.part(&k, &k))?;
                let l11 = step.upload(stored.view())?;
                // A21 = -A21 L11⁻¹, and A20 += A21 A10.
                let mut a21 = step.fetch_once(&a.part(&after, &k), &for_rows)?;
                step.solve(&mut a21, Uplo::Lower, diag, l11.into());
                step.scale(Oriented::new(a21.reborrow(), false), -T::ONE);
                let x = step.spread(&a21, for_rows)?;
                step.copy(&x, a.part_mut(&after, &k))?;
                let mut a10 = step.fetch_once(&a.part(&k, &before).flipped(), &for_cols)?;
                let y = step.spread(&a10, for_cols)?;
                step.update(a.part_mut(&after, &before), [&x, &y], AlphaBeta::ADD);
                // A10 = L11⁻¹ A10, and A11 = L11⁻¹.
                step.solve(&mut a10, Uplo::Upper, diag, l11.with(Op::Transpose));
                step.store(&a10.view(), a.part_mut(&k, &before).flipped())?;
                let mut inverse = step.host_block(k.len());
                set_identity(inverse.reborrow());
                backend.cpu().trsm_right(Uplo::Lower, diag, stored.view().into(), inverse.reborrow());
                step.scatter_lower(inverse.view(), diag, stored, a.part_mut(&k, &k))?;
            }
            Ok(None)
        })
    }

    /// Replaces the factor from [`potrf`](Self::potrf) by that triangle of the matrix's inverse. The result is as
    /// for [`trtri`](Self::trtri).
    pub fn potri<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        uplo: Uplo,
        mut a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<Option<usize>> {
        match self.trtri(backend, (uplo, Diag::NonUnit), a.reborrow())? {
            None => self.lauum(backend, uplo, a).map(|()| None),
            singular => Ok(singular),
        }
    }

    /// Replaces L by the lower triangle of Lᴴ L, which is the sum of Wᴴ W over the row panels W = [L10 L11].
    fn lauum<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        uplo: Uplo,
        a: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let n = a.shape()[0];
        let needs = Needs { flip: Op::Adjoint, width: solve_width(n, backend), panels: 2 };
        self.run_blocked(backend, (("lauum", uplo), Ok(())), needs, a, &mut |steps, a| {
            let mut a = Oriented::new(a, uplo == Uplo::Upper);
            for k in blocks(n, needs.width) {
                let (mut step, before, so_far, width) = (steps.step(), 0..k.start, 0..k.end, 0..k.len());
                let [for_rows, for_cols] = a.part(&so_far, &so_far).panel_layouts(k.len());
                let l11 = step.gather_triangular(&a.part(&k, &k), Uplo::Lower, Diag::NonUnit)?;
                let mut w = Oriented::new(step.panel(for_rows), true);
                step.copy(&a.part(&k, &before), w.part_mut(&width, &before))?;
                step.store(&step.replicated(l11.view(), k.len()), w.part_mut(&width, &k))?;
                let y = step.spread(&w.stored, for_cols)?;
                step.scale(a.part_mut(&k, &before), T::ZERO);
                step.scale_lower(a.part_mut(&k, &k), T::ZERO);
                step.update_lower(
                    a.part_mut(&so_far, &so_far),
                    [&Oriented::new(w.stored.view(), false), &y],
                    AlphaBeta::ADD,
                );
            }
            steps.make_diagonal_real(a);
            Ok(())
        })
    }
}
