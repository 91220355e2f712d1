//! `p?gemm` and `p?tran`, once their arguments have been read.

use allfold_linalg::{Backend, Op, Plan, Scalar};

use crate::blacs::{Grid, report_bad_argument};
use crate::call::Call;
use crate::comm_cache::{CachedComm, Members};
use crate::descriptor::{ArgumentError, BadArgument, Matrix, Submatrix};
use crate::options::{Choices, TRANS};
use crate::settings::Settings;
use crate::size::Size;

impl Call<'_> {
    /// Checks the arguments, and returns the grid of the matrix whose descriptor is argument number
    /// `argument`. If there is a `first_error` after `check`, it is reported and there is no grid.
    pub(crate) fn check_arguments(
        &self,
        first: &Submatrix,
        argument: i64,
        mut first_error: ArgumentError,
        check: impl FnOnce(&mut ArgumentError, &Grid),
    ) -> Option<Grid> {
        let context = first.context();
        let grid = self.blacs.grid(context).inspect(|grid| check(&mut first_error, grid));
        first_error.require(grid.is_some(), 100 * argument + 2, || {
            format!("this process is in no grid of context {context}")
        });
        let Some(BadArgument { number, why }) = first_error.into_first() else { return grid };
        report_bad_argument(context, self.routine, number, &why);
        None
    }

    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn gemm<T: Scalar>(
        &self,
        letters: [u8; 2],
        [m, n, k]: [i64; 3],
        scalars: [T; 2],
        [a, b, c]: [Matrix<T>; 3],
    ) {
        let (settings, size) = (Settings::get(self.routine), Size::product::<T>([m, n, k]));
        if self.hand_over_if_small(a.described.context(), size.kept_if(settings.insists_on_gpu))
            || ((m.min(n).min(k) as u64) < settings.threshold && self.hand_over())
        {
            return;
        }
        let mut first_error = ArgumentError::default();
        let op_a = Choices("TRANSA", TRANS.1).read(letters[0], 1, &mut first_error);
        let op_b = Choices("TRANSB", TRANS.1).read(letters[1], 2, &mut first_error);
        let Some(grid) = self.check_arguments(&a.described, 10, first_error, |first_error, grid| {
            a.described.check(first_error, grid, 'A', op_a.orient([(m, 3), (k, 5)]), 10);
            b.described.check(first_error, grid, 'B', op_b.orient([(k, 5), (n, 4)]), 14);
            c.described.check(first_error, grid, 'C', [(m, 3), (n, 4)], 19);
        }) else {
            return;
        };
        let shape @ [m, n, k] = [m, n, k].map(|size| size as usize);
        if m == 0 || n == 0 || (scalars[1] == T::ONE && (k == 0 || scalars[0] == T::ZERO)) {
            return;
        }
        let ([of_a, of_b], routine) = ([op_a.orient([m, k]), op_b.orient([k, n])], self.routine);
        self.run(&grid, |CachedComm { session, cpu, .. }| {
            // SAFETY: the descriptors were checked above and describe the data, which the caller does not
            // touch during the call.
            let (a, b, c) = unsafe { (a.input(of_a, &grid), b.input(of_b, &grid), c.output([m, n], &grid)) };
            cpu.prepare(session.comm(), Some(shape))?;
            let report = session.gemm(cpu, scalars, [(&a, op_a), (&b, op_b)], c)?;
            if cpu.streams() {
                self.note_gpu(report.work.is_emulated);
            }
            if grid.rank() == 0
                && let Some(plan) = report.plan
            {
                let (plan, blas) = (describe(&plan), cpu.name());
                allfold_core::debug!(target: "allfold", "{routine} of {shape:?}: {plan}; computed by {blas}");
            }
            Ok(())
        });
    }

    /// C = alpha op(A) + beta C, where C is m x n.
    ///
    /// # Safety
    /// The descriptors must describe the data correctly.
    pub(crate) unsafe fn transpose<T: Scalar>(
        &self,
        op: Op,
        [m, n]: [i64; 2],
        scalars: [T; 2],
        [a, c]: [Matrix<T>; 2],
    ) {
        if self.hand_over_if_small(a.described.context(), Size::transposition([m, n])) {
            return;
        }
        let grid = self.check_arguments(&a.described, 7, ArgumentError::default(), |first_error, grid| {
            a.described.check(first_error, grid, 'A', [(n, 2), (m, 1)], 7);
            c.described.check(first_error, grid, 'C', [(m, 1), (n, 2)], 12);
        });
        let Some(grid) = grid else { return };
        if m == 0 || n == 0 || scalars == [T::ZERO, T::ONE] {
            return;
        }
        let [m, n] = [m as usize, n as usize];
        // SAFETY: the descriptors were checked above and describe the data, which the caller does not touch
        // during the call.
        self.run(&grid, |cached| unsafe {
            cached.session.copy(&cached.cpu, scalars, (&a.input([n, m], &grid), op), c.output([m, n], &grid))
        });
    }
}

/// "grid [1, 2, 1], steps [1, 1, 4], C stationary".
fn describe(plan: &Plan) -> String {
    let stationary = plan.stationary().map(|matrix| format!(", {matrix} stationary")).unwrap_or_default();
    format!("grid {:?}, steps {:?}{stationary}", plan.grid(), plan.steps())
}
