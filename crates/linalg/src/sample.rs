//! Matrices of random numbers, and a check of a product that is cheap beside computing it.

use allfold_base::{Complex, ReduceOp, Result};
use allfold_coll::Communicator;

use crate::Scalar;
use crate::backend::{Backend, Dense};
use crate::layout::{Layout, Spread};
use crate::view::{Op, View, ViewMut, pieces};

/// A number from -0.5 to 0.5 for each key: SplitMix64's finaliser.
pub(crate) fn noise(key: u64) -> f64 {
    let key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let key = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let key = (key ^ (key >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (key >> 11) as f64 / (1u64 << 53) as f64 - 0.5
}

/// One rank's part of a random matrix, whose elements do not depend on its layout.
pub struct Sample<T: 'static> {
    layout: Layout,
    rank: usize,
    elements: Dense<T>,
}

impl<T: Scalar> Sample<T> {
    /// Different seeds give different matrices.
    pub fn new(backend: &impl Backend, layout: Layout, rank: usize, seed: u64) -> Result<Self> {
        let mut sample = Self { elements: backend.allocate(layout.local_len(rank), 1)?, layout, rank };
        let Spread { layout, blocks } = sample.spread_mut();
        for (block, view) in blocks {
            let rows: Vec<u64> =
                (0..view.rows()).map(|row| layout.axes[0].global(block[0], row) as u64).collect();
            backend.fill(view, |col, values| {
                let first = (seed << 60) + (layout.axes[1].global(block[1], col) * layout.shape()[0]) as u64;
                let element = |row: &u64| T::from_f64(noise(first + row), noise(!(first + row)));
                values.iter_mut().zip(&rows).for_each(|(value, row)| *value = element(row));
            })?;
        }
        Ok(sample)
    }

    /// Lends the matrix for reading.
    pub fn spread(&self) -> Spread<View<'_, T>> {
        Spread::packed_view(self.layout.clone(), self.rank, self.elements.view())
    }

    /// Lends the matrix for writing.
    pub fn spread_mut(&mut self) -> Spread<ViewMut<'_, T>> {
        Spread::packed(self.layout.clone(), self.rank, &mut self.elements.view_mut())
    }

    /// op(self) x, in double precision and by plain loops. Collective.
    fn times(
        &self,
        comm: &Communicator,
        backend: &impl Backend,
        op: Op,
        x: &[Complex<f64>],
    ) -> Result<Vec<Complex<f64>>> {
        let mut y = vec![Complex::ZERO; op.orient(self.layout.shape())[0]];
        for (block, view) in self.spread().blocks {
            let [rows, cols]: [Vec<usize>; 2] = [0, 1].map(|side| {
                (0..self.layout.block_shape(block)[side])
                    .map(|local| self.layout.axes[side].global(block[side], local))
                    .collect()
            });
            for batch in
                pieces(0..cols.len(), (1 << 18) / rows.len().max(1) + 1, 1).filter(|_| !rows.is_empty())
            {
                let elements = backend.read(view.part(0..rows.len(), batch.clone()))?;
                for (column, &col) in elements.chunks(rows.len()).zip(&cols[batch]) {
                    for (&element, &row) in column.iter().zip(&rows) {
                        let [to, from] = op.orient([row, col]);
                        y[to] += if op == Op::Adjoint { element.conj() } else { element }.to_f64() * x[from];
                    }
                }
            }
        }
        comm.all_reduce_in_place(&mut y, ReduceOp::Sum)?;
        Ok(y)
    }

    /// Compares C x with op(A) (op(B) x) for a random x, where C is this matrix. Returns the difference as
    /// a multiple of what rounding explains; it is NaN if C holds one. Collective.
    pub fn error_as_product(
        &self,
        comm: &Communicator,
        backend: &impl Backend,
        [a, b]: [(&Self, Op); 2],
    ) -> Result<f64> {
        let x: Vec<_> = (1..=self.layout.shape()[1] as u64).map(|at| Complex::from(noise(at))).collect();
        let bx = b.0.times(comm, backend, b.1, &x)?;
        let (expected, got) = (a.0.times(comm, backend, a.1, &bx)?, self.times(comm, backend, Op::None, &x)?);
        let error =
            got.iter().zip(&expected).map(|(got, expected)| (got - expected).norm_sqr()).sum::<f64>().sqrt();
        // An element of the product has about the size sqrt(k) / 12, and errors add up like random steps.
        let [m, n, k] = [got.len(), x.len(), bx.len()].map(|len| len as f64);
        let epsilon = if size_of::<T::Real>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
        Ok(error / ((m * n * k).sqrt() * (epsilon * k.sqrt() + f64::EPSILON * n.sqrt())))
    }
}

#[cfg(test)]
mod tests {
    use allfold_coll::with_threads;

    use super::*;
    use crate::{Blas, Cpu, Session};

    #[test]
    fn one_wrong_element_or_nan_is_noticed() {
        let errors = with_threads(1, |comm| -> Result<Vec<f64>> {
            let cpu = Cpu::alone(Blas::Builtin, 1)?;
            let sample =
                |seed| Sample::<f64>::new(&cpu, Layout::block_cyclic([90, 90], [8, 8], [1, 1])?, 0, seed);
            let (a, b, mut c, mut session) = (sample(1)?, sample(2)?, sample(3)?, Session::new(comm, &cpu)?);
            session.gemm(
                &cpu,
                [1.0, 0.0],
                [(&a.spread(), Op::Transpose), (&b.spread(), Op::None)],
                c.spread_mut(),
            )?;
            let damaged = |damage: f64| {
                c.elements.view_mut().column(0)[777] += damage;
                c.error_as_product(session.comm(), &cpu, [(&a, Op::Transpose), (&b, Op::None)])
            };
            [0.0, 1e-9, f64::NAN].into_iter().map(damaged).collect()
        });
        let errors = errors.unwrap().remove(0).unwrap();
        assert!(errors[0] < 0.1 && errors[1] > 1.0 && errors[2].is_nan(), "{errors:?}");
    }
}
