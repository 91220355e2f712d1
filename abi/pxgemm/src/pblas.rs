//! `p?gemm` and `p?tran`, once their arguments have been read.

use allfold_base::Result;
use allfold_linalg::{Backend, Op, Plan, Scalar};

use crate::blacs::{Blacs, Grid, refuse};
use crate::descriptor::{Described, Matrix, Verdict};
use crate::settings::Settings;
use crate::team::{self, Members, Team};

/// One call of one routine.
pub(crate) struct Call<'a> {
    /// In capitals, as PBLAS reports it.
    pub routine: &'static str,
    pub blacs: &'static Blacs,
    /// Makes the same call of ScaLAPACK's routine, and tells whether the program has that.
    pub original: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    /// The grid of the matrix whose descriptor is argument number `argument`, unless `check` finds fault.
    fn admit(
        &self,
        first: &Described,
        argument: i64,
        check: impl FnOnce(&mut Verdict, &Grid),
    ) -> Option<Grid> {
        let (context, mut verdict) = (first.context(), Verdict::default());
        let grid = self.blacs.grid(context).inspect(|grid| check(&mut verdict, grid));
        verdict.require(grid.is_some(), 100 * argument + 2, || {
            format!("this process is in no grid of context {context}")
        });
        let Some((position, why)) = verdict.fault() else { return grid };
        refuse(context, self.routine, position, &why);
        None
    }

    /// Runs `work` on the team of `grid`, or hands the call to ScaLAPACK if there can be none.
    pub(crate) fn run(&self, grid: &Grid, work: impl FnOnce(&mut Team) -> Result<()>) {
        if let Err(cause) = team::with(grid, self.routine, work) {
            team::hand_over(grid, self.routine, &cause, self.original);
        }
    }

    /// # Safety
    /// The descriptors are true of the data.
    pub(crate) unsafe fn gemm<T: Scalar>(
        &self,
        letters: [u8; 2],
        [m, n, k]: [i64; 3],
        scalars: [T; 2],
        [a, b, c]: [Matrix<T>; 3],
    ) {
        if (m.min(n).min(k) as u64) < Settings::get(self.routine).threshold && (self.original)() {
            return;
        }
        let ops = letters.map(Op::from_letter);
        let [op_a, op_b] = ops.map(|op| op.unwrap_or(Op::Transpose));
        let Some(grid) = self.admit(&a.described, 10, |verdict, grid| {
            for (number, name) in [(1, 'A'), (2, 'B')] {
                let why = || {
                    format!("TRANS{name} is '{}', but must be N, T or C", letters[number - 1].escape_ascii())
                };
                verdict.require(ops[number - 1].is_some(), 100 * number as i64, why);
            }
            a.described.check(verdict, grid, 'A', op_a.orient([(m, 3), (k, 5)]), 10);
            b.described.check(verdict, grid, 'B', op_b.orient([(k, 5), (n, 4)]), 14);
            c.described.check(verdict, grid, 'C', [(m, 3), (n, 4)], 19);
        }) else {
            return;
        };
        let shape @ [m, n, k] = [m, n, k].map(|size| size as usize);
        if m == 0 || n == 0 || (scalars[1] == T::ONE && (k == 0 || scalars[0] == T::ZERO)) {
            return;
        }
        let ([of_a, of_b], routine) = ([op_a.orient([m, k]), op_b.orient([k, n])], self.routine);
        self.run(&grid, |Team { session, cpu }| {
            // SAFETY: the caller's promise, and the checks above.
            let (a, b, c) = unsafe { (a.input(of_a, &grid), b.input(of_b, &grid), c.output([m, n], &grid)) };
            cpu.prepare(session.comm(), Some(shape))?;
            let report = session.gemm(cpu, scalars, [(&a, op_a), (&b, op_b)], c)?;
            if let Some(plan) = report.plan.filter(|_| grid.rank() == 0) {
                allfold_base::debug!(target: "allfold", "{routine} of {shape:?} in {}, by {}", division(&plan), cpu.name());
            }
            Ok(())
        });
    }

    /// C = alpha op(A) + beta C, where C is m x n.
    ///
    /// # Safety
    /// The descriptors are true of the data.
    pub(crate) unsafe fn transpose<T: Scalar>(
        &self,
        op: Op,
        [m, n]: [i64; 2],
        scalars: [T; 2],
        [a, c]: [Matrix<T>; 2],
    ) {
        let grid = self.admit(&a.described, 7, |verdict, grid| {
            a.described.check(verdict, grid, 'A', [(n, 2), (m, 1)], 7);
            c.described.check(verdict, grid, 'C', [(m, 1), (n, 2)], 12);
        });
        let Some(grid) = grid.filter(|_| m > 0 && n > 0 && scalars != [T::ZERO, T::ONE]) else { return };
        let [m, n] = [m as usize, n as usize];
        // SAFETY: the caller's promise, and the checks above.
        self.run(&grid, |team| unsafe {
            team.session.copy(&team.cpu, scalars, (&a.input([n, m], &grid), op), c.output([m, n], &grid))
        });
    }
}

fn division(plan: &Plan) -> String {
    let stays = plan.follows().map(|matrix| format!(", where {matrix} lies")).unwrap_or_default();
    format!("{:?} parts and {:?} steps{stays}", plan.grid(), plan.steps())
}
