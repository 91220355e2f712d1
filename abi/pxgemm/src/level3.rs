//! The rest of level-3 PBLAS, once its arguments have been read.

use allfold_linalg::{Op, Routine, Scalar, Side, Symmetry, TriangularOptions};

use crate::call::Call;
use crate::descriptor::{ArgumentError, Matrix};
use crate::options::{Choices, DIAG, SIDE, TRANS, UPLO};
use crate::size::{Profile, Size};

impl Call<'_> {
    /// `p?symm` and `p?hemm`.
    ///
    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn symm<T: Scalar>(
        &self,
        symmetry: Symmetry,
        [side, uplo]: [u8; 2],
        [m, n]: [i64; 2],
        scalars: [T; 2],
        [a, b, c]: [Matrix<T>; 3],
    ) {
        let mut first_error = ArgumentError::default();
        let (side, uplo) = (SIDE.read(side, 1, &mut first_error), UPLO.read(uplo, 2, &mut first_error));
        let order = if side == Side::Left { (m, 3) } else { (n, 4) };
        let size = Size::blocked::<T>([m, n, order.0], Profile::SYMM);
        if self.hand_over_if_small(a.described.context(), size) {
            return;
        }
        let grid = self.check_arguments(&a.described, 9, first_error, |first_error, grid| {
            a.described.check(first_error, grid, 'A', [order; 2], 9);
            b.described.check(first_error, grid, 'B', [(m, 3), (n, 4)], 13);
            c.described.check(first_error, grid, 'C', [(m, 3), (n, 4)], 18);
        });
        let Some(grid) = grid.filter(|_| m > 0 && n > 0 && scalars != [T::ZERO, T::ONE]) else { return };
        let (shape, square) = ([m as usize, n as usize], [order.0 as usize; 2]);
        // SAFETY: the descriptors were checked above, and the caller does not touch the data during the call.
        let (a, b, c) = unsafe { (a.input(square, &grid), b.input(shape, &grid), c.output(shape, &grid)) };
        self.run_blocked(&grid, (Routine::Symm { symmetry, side, uplo, scalars }, size), &[a, b], c);
    }

    /// `p?syrk` and `p?herk`, or with `b`, `p?syr2k` and `p?her2k`.
    ///
    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn syrk<T: Scalar>(
        &self,
        symmetry: Symmetry,
        [uplo, trans]: [u8; 2],
        [n, k]: [i64; 2],
        scalars: [T; 2],
        (a, b, c): (Matrix<T>, Option<Matrix<T>>, Matrix<T>),
    ) {
        let allowed = match (T::PARTS, symmetry) {
            (1, _) => TRANS,
            (_, Symmetry::Symmetric) => Choices("TRANS", &[(b'N', Op::None), (b'T', Op::Transpose)]),
            (_, Symmetry::Hermitian) => Choices("TRANS", &[(b'N', Op::None), (b'C', Op::Adjoint)]),
        };
        let mut first_error = ArgumentError::default();
        let (uplo, op) = (UPLO.read(uplo, 1, &mut first_error), allowed.read(trans, 2, &mut first_error));
        let size = Size::blocked::<T>([n, n, k], if b.is_some() { Profile::SYR2K } else { Profile::SYRK });
        if self.hand_over_if_small(a.described.context(), size) {
            return;
        }
        let grid = self.check_arguments(&a.described, 9, first_error, |first_error, grid| {
            a.described.check(first_error, grid, 'A', op.orient([(n, 3), (k, 4)]), 9);
            if let Some(b) = &b {
                b.described.check(first_error, grid, 'B', op.orient([(n, 3), (k, 4)]), 13);
            }
            c.described.check(first_error, grid, 'C', [(n, 3); 2], if b.is_some() { 18 } else { 14 });
        });
        let changes_nothing = n == 0 || (scalars[1] == T::ONE && (k == 0 || scalars[0] == T::ZERO));
        let Some(grid) = grid.filter(|_| !changes_nothing) else { return };
        let (shape, square) = (op.orient([n as usize, k as usize]), [n as usize; 2]);
        // SAFETY: the descriptors were checked above, and the caller does not touch the data during the call.
        let (a, b, c) =
            unsafe { (a.input(shape, &grid), b.map(|b| b.input(shape, &grid)), c.output(square, &grid)) };
        let routine = Routine::Syrk { symmetry, uplo, is_transposed: op != Op::None, scalars };
        self.run_blocked(&grid, (routine, size), &Vec::from_iter([a].into_iter().chain(b)), c);
    }

    /// `p?trsm` if it `solves`, and otherwise `p?trmm`.
    ///
    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn triangular<T: Scalar>(
        &self,
        solves: bool,
        [side, uplo, trans, diag]: [u8; 4],
        [m, n]: [i64; 2],
        alpha: T,
        [a, b]: [Matrix<T>; 2],
    ) {
        let mut first_error = ArgumentError::default();
        let (side, uplo) = (SIDE.read(side, 1, &mut first_error), UPLO.read(uplo, 2, &mut first_error));
        let (op, diag) = (TRANS.read(trans, 3, &mut first_error), DIAG.read(diag, 4, &mut first_error));
        let order = if side == Side::Left { (m, 5) } else { (n, 6) };
        let size = Size::blocked::<T>([m, n, order.0], if solves { Profile::TRSM } else { Profile::TRMM });
        if self.hand_over_if_small(a.described.context(), size) {
            return;
        }
        let grid = self.check_arguments(&a.described, 11, first_error, |first_error, grid| {
            a.described.check(first_error, grid, 'A', [order; 2], 11);
            b.described.check(first_error, grid, 'B', [(m, 5), (n, 6)], 15);
        });
        let Some(grid) = grid.filter(|_| m > 0 && n > 0) else { return };
        // SAFETY: the descriptors were checked above, and the caller does not touch the data during the call.
        let (a, b) =
            unsafe { (a.input([order.0 as usize; 2], &grid), b.output([m as usize, n as usize], &grid)) };
        let options = TriangularOptions { side, uplo, op, diag, alpha };
        let routine = if solves { Routine::Trsm(options) } else { Routine::Trmm(options) };
        self.run_blocked(&grid, (routine, size), &[a], b);
    }
}
