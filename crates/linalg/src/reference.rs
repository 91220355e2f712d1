//! The reference implementation for tests: whole matrices and textbook loops.

use crate::Scalar;
use crate::view::{Op, View, ViewMut};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RefMatrix<T> {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) data: Vec<T>,
}

impl<T: Scalar> RefMatrix<T> {
    pub(crate) fn from_fn([rows, cols]: [usize; 2], mut value: impl FnMut(usize, usize) -> T) -> Self {
        Self { rows, cols, data: (0..rows * cols).map(|at| value(at % rows, at / rows)).collect() }
    }

    pub(crate) fn random(shape: [usize; 2], seed: u64) -> Self {
        let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut next = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 11) as f64 / (1u64 << 53) as f64 - 0.5
        };
        Self::from_fn(shape, |_, _| T::from_f64(next(), next()))
    }

    pub(crate) fn nan(shape: [usize; 2]) -> Self {
        Self::from_fn(shape, |_, _| T::from_f64(f64::NAN, f64::NAN))
    }

    pub(crate) fn get(&self, row: usize, col: usize) -> T {
        self.data[row + col * self.rows]
    }

    pub(crate) fn view(&self) -> View<'_, T> {
        View::new(&self.data, self.rows, self.cols, self.rows)
    }

    pub(crate) fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(&mut self.data, self.rows, self.cols, self.rows)
    }

    pub(crate) fn op(&self, op: Op) -> Self {
        Self::from_fn(op.orient([self.rows, self.cols]), |row, col| {
            let [row, col] = op.orient([row, col]);
            if op == Op::Adjoint { self.get(row, col).conj() } else { self.get(row, col) }
        })
    }

    pub(crate) fn times(&self, other: &Self) -> Self {
        Self::from_fn([self.rows, other.cols], |row, col| {
            (0..self.cols).fold(T::ZERO, |sum, at| sum + self.get(row, at) * other.get(at, col))
        })
    }

    /// alpha self + beta old
    pub(crate) fn axpby(&self, alpha: T, beta: T, old: &Self) -> Self {
        let kept = |row, col| if beta == T::ZERO { T::ZERO } else { beta * old.get(row, col) };
        Self::from_fn([self.rows, self.cols], |row, col| alpha * self.get(row, col) + kept(row, col))
    }

    #[track_caller]
    pub(crate) fn assert_near(&self, expected: &Self, terms: usize) {
        assert_eq!((self.rows, self.cols), (expected.rows, expected.cols));
        for (&got, &expected) in self.data.iter().zip(&expected.data) {
            assert_near(got, expected, terms);
        }
    }
}

/// Allows the rounding of a sum of `terms` small numbers. Fails on NaN.
#[track_caller]
pub(crate) fn assert_near<T: Scalar>(got: T, expected: T, terms: usize) {
    let epsilon = if size_of::<T::Real>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
    let error = (got - expected).to_f64().norm();
    assert!(error <= 8.0 * epsilon * (terms + 2) as f64, "got {got:?}, expected {expected:?}");
}
