//! ScaLAPACK's factorisations and solvers, once their arguments have been read. They report through `INFO`.

use std::ffi::CString;

use allfold_core::ReduceOp;
use allfold_linalg::{Diag, DistMatrix, Outcome, Routine, Scalar, Uplo, ViewMut};

use crate::Address;
use crate::application::find;
use crate::blacs::Grid;
use crate::call::Call;
use crate::comm_cache::all_agree;
use crate::descriptor::{ArgumentError, BadArgument, Matrix, Submatrix, short_form_number};
use crate::messages::say;
use crate::options::{DIAG, TRANS, UPLO};
use crate::size::{Profile, Size};

/// A matrix argument: its name, its sizes with their arguments' numbers, and the number of its descriptor.
type Operand<'a> = (&'a Submatrix, char, [(i64, i64); 2], i64);

/// The routines that replace one triangle of a square matrix.
#[derive(Clone, Copy)]
pub(crate) enum InPlace {
    Potrf,
    Potri,
    /// With its `DIAG` argument.
    Trtri(u8),
}

impl Call<'_> {
    /// Returns the grid, unless the call is over because it has been handed over or has a bad argument.
    ///
    /// ScaLAPACK takes only `is_aligned` operands, so any others stay with us however small they are. As in
    /// ScaLAPACK, an argument that is bad on one process ends the call on all.
    fn admit(
        &self,
        (size, is_aligned): (Size, bool),
        mut first_error: ArgumentError,
        operands: &[Operand<'_>],
        info: Address,
    ) -> Option<Grid> {
        let (context, descriptor) = (operands[0].0.context(), operands[0].3);
        if self.hand_over_if_small(context, size.kept_if(!is_aligned)) {
            return None;
        }
        let grid = self.blacs.grid(context);
        first_error.require(grid.is_some(), 100 * descriptor + 2, || {
            format!("this process is in no grid of context {context}")
        });
        if let Some(grid) = &grid {
            for &(matrix, name, sizes, descriptor) in operands {
                matrix.check(&mut first_error, grid, name, sizes, descriptor);
            }
        }
        let bad = first_error.into_first();
        if grid.is_some_and(|grid| all_agree(&grid, bad.is_none())) {
            // SAFETY: `info` points to an integer.
            unsafe { self.blacs.write(info, 0, 0) };
            return grid;
        }
        if !self.hand_over() {
            // Only a leading dimension may differ between processes.
            let elsewhere = || BadArgument {
                number: 100 * descriptor + 11,
                why: "another process has a bad argument".into(),
            };
            let BadArgument { number, why } = bad.unwrap_or_else(elsewhere);
            self.report(context, short_form_number(number), &why, info);
        }
        None
    }

    /// Sets `INFO` for the bad argument `number`, and calls `PXERBLA` if the program has one.
    fn report(&self, context: i64, number: i64, why: &str, info: Address) {
        say(format_args!("{}: argument {number} is bad: {why}", self.routine));
        let name = CString::new(self.routine).expect("the text is ours");
        // SAFETY: `info` points to an integer, and `pxerbla_` has this signature.
        unsafe {
            self.blacs.write(info, 0, -number);
            if let Some(handler) = find::<unsafe extern "C" fn(&i64, *const i8, &i64, usize)>(c"pxerbla_") {
                handler(&context, name.as_ptr().cast(), &number, self.routine.len());
            }
        }
    }

    /// Sets `INFO` to the number of the column at which a routine has failed, if it has.
    ///
    /// # Safety
    /// `info` must point to an integer.
    unsafe fn write_info(&self, info: Address, outcome: &Outcome) {
        // SAFETY: the caller vouches for it.
        unsafe { self.blacs.write(info, 0, outcome.failed_column.map_or(0, |column| column as i64 + 1)) };
    }

    /// `p?potrf`, `p?potri` and `p?trtri`.
    ///
    /// # Safety
    /// The descriptor must describe the data correctly, and `info` must point to an integer.
    pub(crate) unsafe fn in_place<T: Scalar>(
        &self,
        routine: InPlace,
        uplo: u8,
        n: i64,
        a: Matrix<T>,
        info: Address,
    ) {
        let mut first_error = ArgumentError::default();
        let uplo: Uplo = UPLO.read(uplo, 1, &mut first_error);
        let (diag, shift, profile) = match routine {
            InPlace::Potrf => (Diag::NonUnit, 0, Profile::POTRF),
            InPlace::Potri => (Diag::NonUnit, 0, Profile::POTRI),
            InPlace::Trtri(letter) => (DIAG.read(letter, 2, &mut first_error), 1, Profile::POTRF),
        };
        let (size, operand) =
            (Size::blocked::<T>([n; 3], profile), (&a.described, 'A', [(n, 2 + shift); 2], 6 + shift));
        let Some(grid) = self.admit((size, a.described.has_square_blocks()), first_error, &[operand], info)
        else {
            return;
        };
        // SAFETY: the descriptor was checked above, and the caller does not touch the data during the call.
        let a: DistMatrix<ViewMut<'_, T>> = unsafe { a.output([n as usize; 2], &grid) };
        let routine = match routine {
            InPlace::Potrf => Routine::Potrf(uplo),
            InPlace::Potri => Routine::Potri(uplo),
            InPlace::Trtri(_) => Routine::Trtri(uplo, diag),
        };
        self.run(&grid, |cached| {
            let outcome = self.compute(cached, (routine, size), &[], a)?;
            // SAFETY: `info` points to an integer.
            unsafe { self.write_info(info, &outcome) };
            Ok(())
        });
    }

    /// # Safety
    /// As for [`in_place`](Self::in_place).
    pub(crate) unsafe fn potrs<T: Scalar>(
        &self,
        uplo: u8,
        [n, count]: [i64; 2],
        [a, b]: [Matrix<T>; 2],
        info: Address,
    ) {
        let mut first_error = ArgumentError::default();
        let uplo = UPLO.read(uplo, 1, &mut first_error);
        let operands = [(&a.described, 'A', [(n, 2); 2], 7), (&b.described, 'B', [(n, 2), (count, 3)], 11)];
        let is_aligned =
            a.described.has_square_blocks() && a.described.is_aligned_with(&b.described, 0, self.blacs);
        let size = Size::blocked::<T>([n, count, n], Profile::SOLVE);
        let Some(grid) = self.admit((size, is_aligned), first_error, &operands, info) else { return };
        // SAFETY: the descriptors were checked above, and the caller does not touch the data during the call.
        let (a, b) =
            unsafe { (a.input([n as usize; 2], &grid), b.output([n as usize, count as usize], &grid)) };
        self.run_blocked(&grid, (Routine::Potrs(uplo), size), &[a], b);
    }

    /// `p?sygst` and `p?hegst`. `scale` is their output `SCALE`.
    ///
    /// # Safety
    /// As for [`in_place`](Self::in_place).
    pub(crate) unsafe fn hegst<T: Scalar>(
        &self,
        (problem, uplo): (i64, u8),
        n: i64,
        [a, b]: [Matrix<T>; 2],
        [scale, info]: [Address; 2],
    ) {
        let mut first_error = ArgumentError::default();
        first_error.require((1..=3).contains(&problem), 100, || {
            format!("IBTYPE is {problem}, but must be 1, 2 or 3")
        });
        let uplo = UPLO.read(uplo, 2, &mut first_error);
        let operands = [(&a.described, 'A', [(n, 3); 2], 7), (&b.described, 'B', [(n, 3); 2], 11)];
        let is_aligned = a.described.has_square_blocks()
            && (0..2).all(|side| a.described.is_aligned_with(&b.described, side, self.blacs));
        let size = Size::blocked::<T>([n; 3], Profile::HEGST);
        let Some(grid) = self.admit((size, is_aligned), first_error, &operands, info) else {
            return;
        };
        // SAFETY: `scale` points to a real number. The descriptors were checked above, and the caller does not
        // touch the data during the call.
        let (a, b) = unsafe {
            scale.cast::<T::Real>().write(T::Real::ONE);
            (a.output([n as usize; 2], &grid), b.input([n as usize; 2], &grid))
        };
        self.run_blocked(&grid, (Routine::Hegst { inverts: problem == 1, uplo }, size), &[b], a);
    }

    /// # Safety
    /// As for [`in_place`](Self::in_place). `pivots` must have an integer for each local row.
    pub(crate) unsafe fn getrf<T: Scalar>(
        &self,
        [m, n]: [i64; 2],
        a: Matrix<T>,
        [pivots, info]: [Address; 2],
    ) {
        let (size, operand) =
            (Size::blocked::<T>([m, n, m.min(n)], Profile::GETRF), (&a.described, 'A', [(m, 1), (n, 2)], 6));
        let Some(grid) =
            self.admit((size, a.described.has_square_blocks()), ArgumentError::default(), &[operand], info)
        else {
            return;
        };
        // SAFETY: the descriptor was checked above, and the caller does not touch the data during the call.
        // `pivots` has an integer for each local row, and `info` points to one.
        self.run(&grid, |cached| unsafe {
            let outcome =
                self.compute(cached, (Routine::Getrf, size), &[], a.output([m as usize, n as usize], &grid))?;
            for (local, row) in a.described.local_indices(0, &grid, outcome.pivots.len()) {
                self.blacs.write(pivots, local, a.described.start[0] + outcome.pivots[row] as i64);
            }
            self.write_info(info, &outcome);
            Ok(())
        });
    }

    /// # Safety
    /// As for [`getrf`](Self::getrf).
    pub(crate) unsafe fn getrs<T: Scalar>(
        &self,
        trans: u8,
        [n, count]: [i64; 2],
        [a, b]: [Matrix<T>; 2],
        [pivots, info]: [Address; 2],
    ) {
        let mut first_error = ArgumentError::default();
        let op = TRANS.read(trans, 1, &mut first_error);
        let operands = [(&a.described, 'A', [(n, 2); 2], 7), (&b.described, 'B', [(n, 2), (count, 3)], 12)];
        let is_aligned =
            a.described.has_square_blocks() && a.described.is_aligned_with(&b.described, 0, self.blacs);
        let size = Size::blocked::<T>([n, count, n], Profile::SOLVE);
        let Some(grid) = self.admit((size, is_aligned), first_error, &operands, info) else { return };
        self.run(&grid, |cached| {
            let mut all = vec![0; n as usize];
            for (local, row) in a.described.local_indices(0, &grid, all.len()) {
                // SAFETY: `pivots` has an integer for each local row.
                all[row] =
                    unsafe { self.blacs.read(pivots, local) }.wrapping_sub(a.described.start[0]) as u64;
            }
            cached.session.comm().all_reduce_in_place(&mut all, ReduceOp::Max)?;
            let all: Vec<usize> = all.into_iter().map(|pivot| pivot as usize).collect();
            // SAFETY: the descriptors were checked above, and the caller does not touch the data during the call.
            let (a, b) =
                unsafe { (a.input([n as usize; 2], &grid), b.output([n as usize, count as usize], &grid)) };
            self.compute(cached, (Routine::Getrs { op, pivots: &all }, size), &[a], b).map(drop)
        });
    }
}
