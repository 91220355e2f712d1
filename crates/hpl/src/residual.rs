//! The residual check of the reference HPL. The matrix is generated again for it.

use allfold_core::{ReduceOp, Result};
use allfold_linalg::{Cpu, Grid, Shape, ViewMut};

use crate::generator::Generator;

/// Infinity norms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norms {
    /// Of A x - b.
    pub(crate) error: f64,
    /// Of A.
    pub(crate) a: f64,
    /// Of x.
    pub(crate) x: f64,
    /// Of b.
    pub(crate) b: f64,
}

/// Unlike `f64::max`, this keeps a NaN.
pub(crate) fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).fold(0.0, |best, next| if next > best || next.is_nan() { next } else { best })
}

impl Norms {
    /// Measures the solution `x`. Collective.
    pub(crate) fn of(cpu: &Cpu, grid: &Grid, shape: Shape, x: &[f64]) -> Result<Self> {
        let ([rows, cols], [row, col]) =
            (Shape { augmented: false, ..shape }.axes(grid.shape()), grid.here());
        let generator = Generator::new(shape.n, cols.indices(col));
        let factors: Vec<f64> = cols.indices(col).map(|index| x[index]).collect();
        // For each row, its product with x and the sum of its magnitudes.
        let mut mine = vec![[0.0; 2]; rows.indices(row).len()];
        let count = mine.len();
        cpu.for_each_column(ViewMut::new(mine.as_flattened_mut(), 2, count, 2), |local, sums| {
            let terms = generator.row(rows.global(row, local)).zip(&factors);
            sums.copy_from_slice(&terms.fold([0.0; 2], |[ax, norm], (a, x)| [ax + a * x, norm + a.abs()]));
        });
        let mut sums = vec![[0.0; 2]; shape.n];
        for (index, partial) in rows.indices(row).zip(mine) {
            sums[index] = partial;
        }
        grid.comm().all_reduce_in_place(sums.as_flattened_mut(), ReduceOp::Sum)?;
        let rhs = Generator::new(shape.n, shape.n..=shape.n);
        let b: Vec<f64> = (0..shape.n).flat_map(|index| rhs.row(index)).collect();
        Ok(Self {
            error: largest(sums.iter().zip(&b).map(|([ax, _], b)| ax - b)),
            a: largest(sums.iter().map(|[_, norm]| *norm)),
            x: largest(x.iter().copied()),
            b: largest(b.into_iter()),
        })
    }

    /// The scaled residual of a system of order `n`.
    pub(crate) fn residual(&self, n: usize) -> f64 {
        if n == 0 { 0.0 } else { self.error / (f64::EPSILON / 2.0 * (self.a * self.x + self.b) * n as f64) }
    }
}
