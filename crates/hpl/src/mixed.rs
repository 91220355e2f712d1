//! One run of HPL-MxP: LU in low precision, and then GMRES in FP64 with the factors as its preconditioner.
//!
//! Only an `f32` copy of the matrix is stored. Each product with the FP64 matrix generates that again.

use std::time::{Instant, SystemTime};

use allfold_core::{ReduceOp, Result};
use allfold_linalg::{Backend, GeneratedMatrix, Grid, System};

use crate::generator::Generator;
use crate::residual::{Norms, largest};
use crate::{Case, Outcome, gmres};

/// The rules' limit on the scaled residual.
const THRESHOLD: f64 = 16.0;
/// The unit roundoff of the operands of a GPU's products.
const BF16_ROUNDING: f64 = 1.0 / 256.0;

/// The diagonal of HPL-MxP's matrix. All other elements are uniform between -0.5 and 0.5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Diagonal {
    /// The root of N. LU needs no pivoting, but the diagonal alone is a poor preconditioner.
    #[default]
    SqrtN,
    /// The sum of the row's other magnitudes. Even a wrong LU leads to the solution.
    Dominant,
}

/// What a run of HPL-MxP gives besides its score.
#[derive(Clone, Copy, Debug)]
pub struct Refinement {
    /// Of GMRES.
    pub iterations: usize,
    /// The slowest rank's time to factor.
    pub lu_seconds: f64,
    /// ‖b - A (L U)⁻¹ b‖ / ‖b‖, and the most that the precision of the factors explains.
    pub(crate) factor_error: [f64; 2],
}

/// A x = b, of which a rank generates its part of A.
struct Equations<'a, B> {
    backend: &'a B,
    grid: &'a Grid,
    matrix: GeneratedMatrix,
    /// The global indices of this rank's rows and columns.
    indices: [Vec<usize>; 2],
    b: Vec<f64>,
    norm_of_a: f64,
}

impl<'a, B: Backend> Equations<'a, B> {
    /// Collective.
    fn new(case: &Case, diagonal: Diagonal, backend: &'a B, grid: &'a Grid) -> Result<Self> {
        let (n, axes) = (case.n, case.shape().axes(case.grid));
        let indices @ [rows, cols] =
            &[0, 1].map(|side| Vec::from_iter(axes[side].indices(grid.here()[side])));
        let with_diagonal = |values: &[f64]| {
            let row = |&row: &usize| (row, cols.binary_search(&row).ok().map(|col| (col, values[row])));
            Generator::new(n, cols.iter().copied()).into_mxp(rows.iter().map(row))
        };
        let rhs = Generator::new(n, n..=n).into_mxp((0..n).map(|row| (row, None)));
        let (b, zeros) = ((0..n).flat_map(|row| rhs.row(row)).collect(), vec![0.0; n]);
        let mut equations = Self {
            backend,
            grid,
            matrix: with_diagonal(&zeros),
            indices: indices.clone(),
            b,
            norm_of_a: 0.0,
        };
        let off_diagonal = equations.row_sums(&zeros, 1)?;
        let values = match diagonal {
            Diagonal::Dominant if n > 1 => off_diagonal.clone(),
            _ => vec![(n as f64).sqrt(); n],
        };
        equations.norm_of_a = largest(values.iter().zip(off_diagonal).map(|(value, others)| value + others));
        equations.matrix = with_diagonal(&values);
        Ok(equations)
    }

    /// For each row of A, its product with `x` (`which` 0) or the sum of its magnitudes. Collective.
    fn row_sums(&self, x: &[f64], which: usize) -> Result<Vec<f64>> {
        let [rows, cols] = &self.indices;
        let own =
            self.backend.multiply_generated(&self.matrix, &Vec::from_iter(cols.iter().map(|&col| x[col])))?;
        let mut sums = vec![0.0; x.len()];
        for (&row, own) in rows.iter().zip(own) {
            sums[row] = own[which];
        }
        self.grid.comm().all_reduce_in_place(&mut sums, ReduceOp::Sum).map(|()| sums)
    }

    fn norms(&self, x: &[f64], residual: impl Iterator<Item = f64>) -> Norms {
        let [x, b] = [x, &self.b].map(|vector| largest(vector.iter().copied()));
        Norms { error: largest(residual), a: self.norm_of_a, x, b }
    }

    /// Measures a solution by a product with A. Collective.
    fn check(&self, x: &[f64]) -> Result<Norms> {
        Ok(self.norms(x, self.row_sums(x, 0)?.into_iter().zip(&self.b).map(|(product, b)| b - product)))
    }

    /// (L U)⁻¹ `vector`. Collective.
    fn precondition(&self, factors: &System<f32>, vector: &[f64]) -> Result<Vec<f64>> {
        let rounded = Vec::from_iter(vector.iter().map(|&value| value as f32));
        Ok(factors.solve_unpivoted(self.backend, self.grid, &rounded)?.into_iter().map(f64::from).collect())
    }
}

impl Case {
    /// As [`Case::run`]. For tests, `damage` gets the factors before they are used.
    pub(crate) fn run_mixed<B: Backend>(
        &self,
        (backend, grid): (&B, &Grid),
        (diagonal, threshold): (Diagonal, f64),
        progress: &mut dyn FnMut(f64),
        damage: &dyn Fn(&mut System<f32>),
    ) -> Result<Outcome> {
        let equations = Equations::new(self, diagonal, backend, grid)?;
        let mut factors = System::new(backend, grid, self.shape())?;
        backend.generate(&equations.matrix, factors.transposed_mut(grid))?;
        grid.comm().barrier()?;
        progress(0.0);
        let (start, clock) = (SystemTime::now(), Instant::now());
        let mut times = factors
            .factor(backend, grid, self.tuning(), &mut |columns| progress(self.share_done(columns)))?;
        let lu_time = clock.elapsed();
        damage(&mut factors);

        // The margin covers the difference between GMRES's own residual and the one that is checked.
        let goal = if threshold > 0.0 { threshold.min(THRESHOLD) } else { THRESHOLD } / 2.0;
        let is_solved = |x: &[f64], residual: &[f64]| {
            equations.norms(x, residual.iter().copied()).residual(self.n) < goal
        };
        let mut precondition = |vector: &[f64]| equations.precondition(&factors, vector);
        let solution =
            gmres::solve(&equations.b, &mut |x| equations.row_sums(x, 0), &mut precondition, is_solved)?;
        times.substitution = clock.elapsed() - lu_time;
        let mut seconds = [lu_time + times.substitution, lu_time].map(|time| time.as_secs_f64());
        grid.comm().all_reduce_in_place(&mut seconds, ReduceOp::Max)?;

        // GMRES repairs much, so the factors have a check of their own.
        let alone = equations.check(&precondition(&equations.b)?)?;
        let of_sums = f64::from(f32::EPSILON) * (self.n as f64).sqrt();
        let allowed = 8.0 * if B::HOST { of_sums } else { of_sums.max(BF16_ROUNDING) };
        let factor_error = if self.n == 0 { 0.0 } else { alone.error / alone.b };
        let norms = (threshold > 0.0).then(|| equations.check(&solution.x)).transpose()?;
        let passed = solution.has_converged
            && factor_error <= allowed
            && norms.is_none_or(|norms| norms.residual(self.n) < threshold);
        let refinement = Refinement {
            iterations: solution.iterations,
            lu_seconds: seconds[1],
            factor_error: [factor_error, allowed],
        };
        Ok(Outcome {
            case: *self,
            start,
            seconds: seconds[0],
            times,
            norms,
            refinement: Some(refinement),
            passed,
        })
    }
}

#[cfg(test)]
mod tests {
    use allfold_coll::with_threads;
    use allfold_linalg::{Blas, Cpu};
    use proptest::prelude::*;

    use super::*;
    use crate::{Benchmark, Input};

    /// Rank 0's outcome, after `damage` has seen each row of its factors.
    fn solve(case: Case, damage: fn(usize, &mut [f32])) -> Outcome {
        let Benchmark::Mxp(diagonal) = case.benchmark else { panic!("{case:?}") };
        let ranks = with_threads(case.grid[0] * case.grid[1], |comm| {
            let (grid, cpu) =
                (Grid::new(&comm, case.grid, case.column_major)?.unwrap(), Cpu::alone(Blas::Builtin, 1)?);
            case.run_mixed((&cpu, &grid), (diagonal, 16.0), &mut |_| (), &|factors| {
                let mut rows = factors.transposed_mut(&grid);
                (0..rows.cols()).filter(|_| comm.rank() == 0).for_each(|row| damage(row, rows.column(row)));
            })
        });
        ranks.unwrap().swap_remove(0).unwrap()
    }

    fn case(n: usize, nb: usize, grid: [usize; 2], diagonal: Diagonal) -> Case {
        Input { benchmark: Benchmark::Mxp(diagonal), ..Input::new(n, nb, grid) }.cases(grid).next().unwrap()
    }

    #[test]
    fn the_matrix_is_rochpl_mxps_without_its_scale() {
        let (n, mut state) = (5, 42u64);
        let matrix = Generator::new(n, 0..=n).into_mxp((0..n).map(|row| (row, None)));
        for (col, row) in (0..=n).flat_map(|col| (0..n).map(move |row| (col, row))) {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            assert_eq!(matrix.row(row).nth(col), Some(state as i64 as f64 / 18446744073709551616.0));
        }
    }

    #[test]
    fn a_corrupted_factor_fails() {
        let damages: [fn(usize, &mut [f32]); 3] = [
            |row, values| values[70] += if row == 3 { 0.1 } else { 0.0 },
            |row, values| values[3] += if row == 70 { 0.01 } else { 0.0 },
            |row, values| values[5] += if row == 9 { f32::NAN } else { 0.0 },
        ];
        for damage in damages {
            assert!(!solve(case(300, 16, [2, 2], Diagonal::SqrtN), damage).passed);
        }
    }

    #[test]
    fn the_default_matrix_needs_its_factors_more_than_the_dominant_one() {
        let only_diagonal = |row: usize, values: &mut [f32]| {
            (0..values.len()).filter(|&col| col != row).for_each(|col| values[col] = 0.0)
        };
        let iterations =
            |diagonal| solve(case(1000, 64, [1, 1], diagonal), only_diagonal).refinement.unwrap().iterations;
        let (hard, easy) = (iterations(Diagonal::SqrtN), iterations(Diagonal::Dominant));
        assert!(hard >= 2 * easy, "{hard} and {easy}");
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(100))]

        #[test]
        fn any_grid_passes_in_a_few_iterations(
            n in 0..200usize, nb in 1..40usize, grid in [1..4usize, 1..4], column_major: bool, bcast in 0..6usize, is_dominant: bool,
        ) {
            let diagonal = if is_dominant { Diagonal::Dominant } else { Diagonal::SqrtN };
            let outcome = solve(Case { column_major, bcast, ..case(n, nb, grid, diagonal) }, |_, _| ());
            prop_assert!(outcome.passed && outcome.refinement.unwrap().iterations <= 3, "{outcome:?}");
        }
    }
}
