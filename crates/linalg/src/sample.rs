//! Random test matrices, and Freivalds' check of a product, which is cheap beside computing it.

use allfold_coll::Communicator;
use allfold_core::{Complex, ReduceOp, Result};

use crate::backend::{AlphaBeta, Backend};
use crate::dense::Dense;
use crate::layout::{DistMatrix, Layout};
use crate::ranges::pieces;
use crate::view::{Op, View, ViewMut};
use crate::{Cpu, Scalar};

/// The most elements that the check looks at in one go.
const BATCH: usize = 1 << 23;

/// A number from -0.5 to 0.5 for each key: SplitMix64's finaliser.
pub(crate) fn noise(key: u64) -> f64 {
    let key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let key = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let key = (key ^ (key >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (key >> 11) as f64 / (1u64 << 53) as f64 - 0.5
}

/// op(A) x, perhaps with zeros after it, for a matrix in host memory.
fn times_vector<T: Scalar>(cpu: &Cpu, a: View<'_, T>, op: Op, x: &[Complex<f64>]) -> Vec<Complex<f64>> {
    let (len, strip) = (op.orient([a.rows(), a.cols()])[0], if op == Op::None { 128 } else { 1 });
    let mut y = vec![Complex::ZERO; len.next_multiple_of(strip)];
    cpu.for_each_column(ViewMut::new(&mut y, strip, len.div_ceil(strip), strip), |index, sums| {
        if op == Op::None {
            for (col, x) in x.iter().enumerate() {
                let elements = &a.column(col)[index * strip..];
                for (sum, element) in sums.iter_mut().zip(elements) {
                    *sum += element.to_f64() * x;
                }
            }
        } else {
            let taken = a.column(index).iter().map(|&it| if op == Op::Adjoint { it.conj() } else { it });
            sums[0] = taken.zip(x).map(|(element, x)| element.to_f64() * x).sum();
        }
    });
    y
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
        let DistMatrix { layout, blocks } = sample.matrix_mut();
        for (block, view) in blocks {
            let rows: Vec<u64> =
                (0..view.rows()).map(|row| layout.axes[0].global(block[0], row) as u64).collect();
            backend.fill(view, |col, values| {
                let first = (seed << 60) + (layout.axes[1].global(block[1], col) * layout.shape()[0]) as u64;
                let element = |row: &u64| T::from_f64(noise(first + row), noise(!(first + row)));
                for (value, row) in values.iter_mut().zip(&rows) {
                    *value = element(row);
                }
            })?;
        }
        Ok(sample)
    }

    /// Lends the matrix for reading.
    pub fn matrix(&self) -> DistMatrix<View<'_, T>> {
        DistMatrix::packed_view(self.layout.clone(), self.rank, self.elements.view())
    }

    /// Lends the matrix for writing.
    pub fn matrix_mut(&mut self) -> DistMatrix<ViewMut<'_, T>> {
        DistMatrix::packed(self.layout.clone(), self.rank, &mut self.elements.view_mut())
    }

    /// op(self) x, in double precision and with plain loops. Collective.
    fn times<B: Backend>(
        &self,
        comm: &Communicator,
        backend: &B,
        op: Op,
        x: &[Complex<f64>],
    ) -> Result<Vec<Complex<f64>>> {
        let mut y = vec![Complex::ZERO; op.orient(self.layout.shape())[0]];
        let mut staging = backend.host_staging::<T>(if B::HOST { 0 } else { BATCH })?;
        for (block, view) in self.matrix().blocks {
            let height = view.rows().clamp(1, BATCH);
            for rows in pieces(0..view.rows(), height, 1) {
                for cols in pieces(0..view.cols(), BATCH / height, 1) {
                    let mut part = view.part(rows.clone(), cols.clone());
                    if !B::HOST {
                        let mut staged = staging.view_mut().take(rows.len(), cols.len());
                        backend.assign(part.into(), staged.reborrow(), AlphaBeta::REPLACE);
                        backend.finish()?;
                        part = staged.into_view();
                    }
                    let [to, from] = op.orient([(0, rows.clone()), (1, cols)]).map(|(side, places)| {
                        places.map(move |place| self.layout.axes[side].global(block[side], place))
                    });
                    let x: Vec<_> = from.map(|index| x[index]).collect();
                    for (index, term) in to.zip(times_vector(backend.cpu(), part, op, &x)) {
                        y[index] += term;
                    }
                }
            }
        }
        comm.all_reduce_in_place(&mut y, ReduceOp::Sum)?;
        Ok(y)
    }

    /// Compares C x with op(A) (op(B) x) for a random x, where C is this matrix. Returns the difference as
    /// a multiple of the rounding error bound. It is NaN if C holds one. Collective.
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
        // An element of the product is about sqrt(k) / 12 in size, and rounding errors add up like a random
        // walk.
        let [m, n, k] = [got.len(), x.len(), bx.len()].map(|len| len as f64);
        let epsilon = if size_of::<T::Real>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
        Ok(error / ((m * n * k).sqrt() * (epsilon * k.sqrt() + f64::EPSILON * n.sqrt())))
    }
}

#[cfg(test)]
mod tests {
    use allfold_coll::with_threads;

    use super::*;
    use crate::{Blas, Session};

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
                [(&a.matrix(), Op::Transpose), (&b.matrix(), Op::None)],
                c.matrix_mut(),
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
