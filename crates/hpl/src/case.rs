//! One run: generate, factor, solve, check.

use std::time::{Instant, SystemTime};

use allfold_core::{ReduceOp, Result};
use allfold_linalg::{
    Backend, BcastTopology, Broadcast, Grid, Method, RankBytes, Recursion, Shape, System, Times, Tuning,
    Variant,
};

use crate::generator::Generator;
use crate::residual::Norms;
use crate::{Benchmark, Refinement};

/// One combination of an input's lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    /// Which benchmark it is of.
    pub benchmark: Benchmark,
    /// The order of the matrix.
    pub n: usize,
    /// The block size.
    pub nb: usize,
    /// P and Q.
    pub grid: [usize; 2],
    pub(crate) column_major: bool,
    pub(crate) depth: usize,
    pub(crate) bcast: usize,
    pub(crate) rfact: Variant,
    pub(crate) pfact: Variant,
    pub(crate) nbmin: usize,
    pub(crate) ndiv: usize,
}

/// What a run gave.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What was run.
    pub case: Case,
    /// When the clock started.
    pub(crate) start: SystemTime,
    /// The slowest rank's time to factor and solve.
    pub seconds: f64,
    /// Where this rank's time went.
    pub times: Times,
    /// `None` if checking is off.
    pub(crate) norms: Option<Norms>,
    /// For HPL-MxP.
    pub refinement: Option<Refinement>,
    /// False if a check failed.
    pub passed: bool,
}

/// The result of the residual check.
struct Verdict {
    /// `None` if checking is off.
    norms: Option<Norms>,
    passed: bool,
}

impl Outcome {
    /// The score.
    pub fn gflops(&self) -> f64 {
        self.case.flops() / self.seconds / 1e9
    }

    /// For HPL-MxP, the score without the time of the refinement.
    pub fn lu_gflops(&self) -> Option<f64> {
        self.refinement.map(|refinement| self.case.flops() / refinement.lu_seconds / 1e9)
    }

    /// The scaled residual, unless checking is off.
    pub fn residual(&self) -> Option<f64> {
        self.norms.map(|norms| norms.residual(self.case.n))
    }
}

impl Case {
    /// The operations that a run is credited with.
    pub fn flops(&self) -> f64 {
        let n = self.n as f64;
        (2.0 / 3.0 * n + 1.5) * n * n
    }

    /// The reference's name for the variant, such as `WR11C2R4`, or rocHPL-MxP's, such as `WR1`.
    pub fn code(&self) -> String {
        let Self { depth, bcast, ndiv, nbmin, .. } = self;
        let [rfact, pfact] = [self.rfact, self.pfact].map(|variant| ['L', 'C', 'R'][variant as usize]);
        let order = if self.column_major { 'C' } else { 'R' };
        match self.benchmark {
            Benchmark::Hpl => format!("W{order}{depth}{bcast}{rfact}{ndiv}{pfact}{nbmin}"),
            Benchmark::Mxp(_) => format!("W{order}{bcast}"),
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape { n: self.n, block: self.nb, augmented: self.benchmark == Benchmark::Hpl }
    }

    /// The memory of the rank at `place`.
    pub(crate) fn bytes(&self, place: [usize; 2], on_host: bool) -> RankBytes {
        match self.benchmark {
            Benchmark::Hpl => self.shape().bytes::<f64>(self.grid, place, &self.tuning(), on_host),
            Benchmark::Mxp(_) => self.shape().bytes::<f32>(self.grid, place, &self.tuning(), on_host),
        }
    }

    /// The fraction of the operations that is done once so many `columns` are factored.
    pub(crate) fn share_done(&self, columns: usize) -> f64 {
        1.0 - (1.0 - columns as f64 / self.n as f64).powi(3)
    }

    pub(crate) fn tuning(&self) -> Tuning {
        let topology = [BcastTopology::Ring, BcastTopology::TwoRings, BcastTopology::Long][self.bcast / 2];
        let is_mixed = self.benchmark != Benchmark::Hpl;
        Tuning {
            method: if is_mixed { Method::MixedPrecision } else { Method::Pivoted },
            depth: self.depth,
            broadcast: Broadcast { topology, is_modified: self.bcast % 2 == 1 },
            recursion: Recursion { rfact: self.rfact, ndiv: self.ndiv, pfact: self.pfact, nbmin: self.nbmin },
            keeps_lower: is_mixed,
        }
    }

    fn generate(&self, backend: &impl Backend, grid: &Grid) -> Result<System<f64>> {
        let mut system = System::new(backend, grid, self.shape())?;
        let ([rows, cols], [row, col]) = (self.shape().axes(self.grid), grid.here());
        let generator = Generator::new(self.n, cols.indices(col));
        backend.fill(system.transposed_mut(grid), |local, values| {
            for (value, new) in values.iter_mut().zip(generator.row(rows.global(row, local))) {
                *value = new;
            }
        })?;
        Ok(system)
    }

    /// Runs the case, telling `progress` the fraction of the operations done. Collective.
    pub(crate) fn run(
        &self,
        backend: &impl Backend,
        grid: &Grid,
        threshold: f64,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Outcome> {
        if let Benchmark::Mxp(diagonal) = self.benchmark {
            return self.run_mixed((backend, grid), (diagonal, threshold), progress, &|_| ());
        }
        let mut system = self.generate(backend, grid)?;
        grid.comm().barrier()?;
        progress(0.0);
        let (start, clock) = (SystemTime::now(), Instant::now());
        let mut times =
            system.factor(backend, grid, self.tuning(), &mut |columns| progress(self.share_done(columns)))?;
        let x = system.solution(backend, grid, &mut times)?;
        let mut seconds = [clock.elapsed().as_secs_f64()];
        grid.comm().all_reduce_in_place(&mut seconds, ReduceOp::Max)?;
        drop(system);
        let Verdict { norms, passed } = self.check_residual(backend, grid, threshold, &x)?;
        Ok(Outcome { case: *self, start, seconds: seconds[0], times, norms, refinement: None, passed })
    }

    fn check_residual(
        &self,
        backend: &impl Backend,
        grid: &Grid,
        threshold: f64,
        x: &[f64],
    ) -> Result<Verdict> {
        let norms = (threshold > 0.0).then(|| Norms::of(backend.cpu(), grid, self.shape(), x)).transpose()?;
        Ok(Verdict { norms, passed: norms.is_none_or(|norms| norms.residual(self.n) < threshold) })
    }
}

#[cfg(test)]
mod tests {
    use allfold_coll::with_threads;
    use allfold_linalg::{Blas, Cpu};
    use proptest::prelude::*;

    use super::*;
    use crate::Input;

    /// Rank 0's solution and verdict, after `damage` has seen its first stored row of the factors.
    fn solve(case: Case, threads: usize, damage: fn(&mut [f64])) -> (Vec<f64>, bool) {
        let ranks = with_threads(case.grid[0] * case.grid[1], |comm| {
            let grid = Grid::new(&comm, case.grid, case.column_major)?.unwrap();
            let cpu = Cpu::alone(Blas::Builtin, threads)?;
            let mut system = case.generate(&cpu, &grid)?;
            let mut times = system.factor(&cpu, &grid, case.tuning(), &mut |_| ())?;
            if comm.rank() == 0 && case.n > 0 {
                damage(system.transposed_mut(&grid).column(0));
            }
            let x = system.solution(&cpu, &grid, &mut times)?;
            let passed = case.check_residual(&cpu, &grid, 16.0, &x)?.passed;
            Ok((x, passed))
        });
        ranks.unwrap().into_iter().collect::<Result<Vec<_>>>().unwrap().swap_remove(0)
    }

    fn case(n: usize, nb: usize, grid: [usize; 2]) -> Case {
        Input::new(n, nb, grid).cases(grid).next().unwrap()
    }

    #[test]
    fn the_solution_agrees_across_grids() {
        let (expected, _) = solve(case(1300, 1300, [1, 1]), 1, |_| ());
        for (grid, nb, threads) in
            [([1, 1], 96, 3), ([2, 1], 50, 2), ([1, 3], 65, 1), ([2, 3], 32, 1), ([3, 2], 7, 1)]
        {
            let (x, passed) = solve(case(1300, nb, grid), threads, |_| ());
            assert!(
                passed && x.iter().zip(&expected).all(|(x, expected)| (x - expected).abs() < 1e-9),
                "{grid:?}"
            );
        }
    }

    #[test]
    fn a_corrupted_factor_fails_the_check() {
        assert!(!solve(case(200, 16, [2, 2]), 1, |row| row[5] += 1e-7).1);
        assert!(!solve(case(200, 16, [2, 2]), 1, |row| row[5] = f64::NAN).1);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(150))]

        #[test]
        fn every_variant_passes(
            n in 0..90usize, nb in 1..20usize, grid in [1..4usize, 1..7], column_major: bool, depth in 0..4usize,
            bcast in 0..6usize, facts in [0..3usize, 0..3], nbmin in 1..6usize, ndiv in 2..5usize,
        ) {
            let [rfact, pfact] = facts.map(|code| [Variant::Left, Variant::Crout, Variant::Right][code]);
            let case = Case { benchmark: Benchmark::Hpl, n, nb, grid, column_major, depth, bcast, rfact, pfact, nbmin, ndiv };
            prop_assert!(solve(case, 1, |_| ()).1);
        }
    }
}
