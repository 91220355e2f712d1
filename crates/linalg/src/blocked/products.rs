//! Products with a symmetric, Hermitian or triangular matrix: `symm`, `syrk`, `syr2k`, `trmm` and their
//! Hermitian forms.

use allfold_core::Result;

use super::{Needs, Oriented, Symmetry, Triangular, blocks, check_shape};
use crate::backend::AlphaBeta;
use crate::{Backend, DistMatrix, Scalar, Session, Side, Uplo, View, ViewMut};

/// A diagonal block of `trmm` is multiplied in strips of this many rows, which skip most of its zeros.
const STRIP: usize = 96;

impl Session {
    /// C = alpha A B + beta C, or alpha B A + beta C on the right side. Only the triangle `uplo` of A is used.
    pub fn symm<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        (symmetry, side, uplo): (Symmetry, Side, Uplo),
        [alpha, beta]: [T; 2],
        [a, b]: [&DistMatrix<View<'_, T>>; 2],
        c: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        // On the right side, Cᴴ = alphaᴴ A Bᴴ + betaᴴ Cᴴ.
        let (flip, is_right) = (symmetry.op(), side == Side::Right);
        let [alpha, beta] = [alpha, beta].map(|scalar| if is_right { flip.apply(scalar) } else { scalar });
        let (a, b) = (Oriented::new(a.clone(), uplo == Uplo::Upper), Oriented::new(b.clone(), is_right));
        let [m, n] = b.shape();
        let checked = check_shape("A", a.shape(), [m, m]).and(check_shape("C", c.shape(), b.stored.shape()));
        let needs = Needs { flip, width: backend.kc().min(m.max(1)), panels: 2 };
        let call = ("symm", side, uplo, alpha == T::ZERO);
        self.run_blocked(backend, (call, checked), needs, c, &mut |steps, c| {
            let (mut c, rows, cols) = (Oriented::new(c, is_right), 0..m, 0..n);
            if alpha == T::ZERO {
                steps.scale(c, beta);
                return Ok(());
            }
            for k in blocks(m, needs.width) {
                let (mut step, before, after, width) = (steps.step(), 0..k.start, k.end..m, 0..k.len());
                let [for_rows, for_cols] = c.panel_layouts(k.len());
                // These columns of A are a row of its stored triangle, a diagonal block, and a column.
                let mut x = Oriented::new(step.panel(for_rows), false);
                step.copy(&a.part(&k, &before).flipped(), x.part_mut(&before, &width))?;
                let stored = step.gather(&a.part(&k, &k))?;
                let diagonal = step.symmetrised(stored.view());
                step.store(&step.replicated(diagonal.view(), k.len()), x.part_mut(&k, &width))?;
                step.copy(&a.part(&after, &k), x.part_mut(&after, &width))?;
                let y = step.operand(&b.part(&k, &cols).flipped(), for_cols)?;
                let coeffs = AlphaBeta { alpha, beta: if k.start == 0 { beta } else { T::ONE } };
                step.update(c.part_mut(&rows, &cols), [&x.part(&rows, &width), &y], coeffs);
            }
            Ok(())
        })
    }

    /// With one factor, C = alpha A Aᴴ + beta C. With two, C = alpha A Bᴴ + alphaᴴ B Aᴴ + beta C. Here ᴴ is the
    /// operation of `symmetry`, which `is_transposed` also applies to the factors first. Only the triangle
    /// `uplo` of C is used.
    pub fn syrk<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        (symmetry, uplo, is_transposed): (Symmetry, Uplo, bool),
        [alpha, beta]: [T; 2],
        (a, b): (&DistMatrix<View<'_, T>>, Option<&DistMatrix<View<'_, T>>>),
        c: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let (a, flip) = (Oriented::new(a.clone(), is_transposed), symmetry.op());
        let b = b.map(|b| Oriented::new(b.clone(), is_transposed));
        let [n, depth] = a.shape();
        let checked = b.as_ref().map_or(Ok(()), |b| check_shape("B", b.stored.shape(), a.stored.shape()));
        let checked = checked.and(check_shape("C", c.shape(), [n, n]));
        let needs = Needs { flip, width: backend.kc().min(depth.max(1)), panels: 2 };
        let call = ("syrk", uplo, is_transposed, depth, b.is_some(), alpha == T::ZERO);
        let terms = match &b {
            Some(b) => vec![(&a, b, alpha), (b, &a, flip.apply(alpha))],
            None => vec![(&a, &a, alpha)],
        };
        self.run_blocked(backend, (call, checked), needs, c, &mut |steps, c| {
            let (mut c, all, mut beta) = (Oriented::new(c, uplo == Uplo::Upper), 0..n, beta);
            steps.make_diagonal_real(c.part_mut(&all, &all));
            if alpha == T::ZERO || depth == 0 {
                steps.scale_lower(c, beta);
                return Ok(());
            }
            for k in blocks(depth, needs.width) {
                for &(left, right, alpha) in &terms {
                    let (mut step, [for_rows, for_cols]) = (steps.step(), c.panel_layouts(k.len()));
                    let x = step.operand(&left.part(&all, &k), for_rows)?;
                    // If a rank has all rows of X, the second panel of `syrk` needs no messages.
                    let source = if b.is_none() { x.clone() } else { right.part(&all, &k) };
                    let y = step.operand(&source, for_cols)?;
                    let coeffs = AlphaBeta { alpha, beta: std::mem::replace(&mut beta, T::ONE) };
                    step.update_lower(c.part_mut(&all, &all), [&x, &y], coeffs);
                }
            }
            steps.make_diagonal_real(c);
            Ok(())
        })
    }

    /// B = alpha op(A) B, or alpha B op(A) on the right side.
    pub fn trmm<T: Scalar, B: Backend>(
        &mut self,
        backend: &B,
        side: Side,
        alpha: T,
        a: Triangular<'_, '_, T>,
        b: DistMatrix<ViewMut<'_, T>>,
    ) -> Result<()> {
        let (left, checked) = a.on_the_left(side, alpha, b.shape());
        let [m, n] = left.shape;
        let needs = Needs { flip: left.flip, width: backend.kc().min(m.max(1)), panels: 2 };
        self.run_blocked(backend, (left.call("trmm"), checked), needs, b, &mut |steps, b| {
            let (mut b, cols, alpha) = (Oriented::new(b, side == Side::Right), 0..n, left.alpha);
            if alpha == T::ZERO {
                steps.scale(b, T::ZERO);
                return Ok(());
            }
            // A block of B is replaced only after all blocks that depend on it.
            for (k, others) in left.blocks_in_solve_order(needs.width).into_iter().rev() {
                let mut step = steps.step();
                let [for_rows, for_cols] = b.part(&others, &cols).panel_layouts(k.len());
                // It is a copy, since these rows of B are about to be replaced.
                let y = step.fetch(&b.part(&k, &cols), for_cols.transposed())?;
                let y = Oriented::new(y.view(), true);
                {
                    let mut step = step.step();
                    let x = step.operand(&left.t.part(&others, &k), for_rows)?;
                    step.update(b.part_mut(&others, &cols), [&x, &y], AlphaBeta { alpha, beta: T::ONE });
                }
                let (mut b, diagonal) =
                    (b.part_mut(&k, &cols), step.gather_triangular(&left.t.part(&k, &k), left.uplo, a.diag)?);
                let [for_rows, _] = b.panel_layouts(k.len());
                let x =
                    step.operand(&Oriented::new(step.replicated(diagonal.view(), k.len()), false), for_rows)?;
                for strip in blocks(k.len(), STRIP) {
                    let inner = if left.uplo == Uplo::Lower { 0..strip.end } else { strip.start..k.len() };
                    let (x, y) = (x.part(&strip, &inner), y.part(&cols, &inner));
                    step.update(b.part_mut(&strip, &cols), [&x, &y], AlphaBeta { alpha, beta: T::ZERO });
                }
            }
            Ok(())
        })
    }
}
