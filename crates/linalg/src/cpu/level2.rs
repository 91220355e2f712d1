//! The vector and matrix-vector operations of the tridiagonal reduction.
//!
//! They add in a fixed order and never fuse a multiply with an add, so every processor gives the same bits.

use std::ops::Range;
use std::sync::Mutex;

use allfold_core::sync::lock;

use super::triangle::subtract_multiple;
use super::{COPY_GRAIN, Cpu};
use crate::{Scalar, View};

/// Independent partial sums, which the compiler keeps in vector registers.
const LANES: usize = 8;
/// The columns that share one pass over the vectors.
const GROUP: usize = 4;

#[inline(always)]
fn total<T: Scalar>(lanes: [T; LANES]) -> T {
    lanes.into_iter().fold(T::ZERO, |sum, lane| sum + lane)
}

/// y += A `factors` for these `columns` of A. Returns Aᴴ x.
#[inline(always)]
fn both_products<T: Scalar, const N: usize>(
    columns: [&[T]; N],
    factors: [T; N],
    x: &[T],
    y: &mut [T],
) -> [T; N] {
    let ((xs, x_rest), (ys, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks_mut::<LANES>());
    let (columns, mut sums) =
        (columns.map(|column| column[..x.len()].as_chunks::<LANES>()), [[T::ZERO; LANES]; N]);
    for (at, (x, y)) in xs.iter().zip(ys).enumerate() {
        let (x, mut new) = (*x, *y);
        for col in 0..N {
            let a = columns[col].0[at];
            new = std::array::from_fn(|lane| new[lane] + a[lane] * factors[col]);
            sums[col] = std::array::from_fn(|lane| sums[col][lane] + a[lane].conj() * x[lane]);
        }
        *y = new;
    }
    let mut sums = sums.map(total);
    for (at, (&x, y)) in x_rest.iter().zip(y_rest).enumerate() {
        for col in 0..N {
            let a = columns[col].1[at];
            (*y, sums[col]) = (*y + a * factors[col], sums[col] + a.conj() * x);
        }
    }
    sums
}

/// A rank's part of a triangle, without the diagonal.
pub(crate) struct Trapezoid<'a, T> {
    pub matrix: View<'a, T>,
    /// The rows of each column that belong to it.
    pub rows: &'a [Range<usize>],
}

impl<T: Scalar> Trapezoid<'_, T> {
    /// Does the work of the columns `cols`, which are at most `GROUP`.
    #[inline(always)]
    fn multiply(&self, cols: Range<usize>, [of_rows, of_cols]: [&[T]; 2], [by_rows, by_cols]: [&mut [T]; 2]) {
        let ranges = &self.rows[cols.clone()];
        let mut common = ranges
            .iter()
            .fold(0..usize::MAX, |common, rows| common.start.max(rows.start)..common.end.min(rows.end));
        if cols.len() == GROUP && !common.is_empty() {
            let group: [usize; GROUP] = std::array::from_fn(|index| cols.start + index);
            let columns = group.map(|col| &self.matrix.column(col)[common.clone()]);
            let sums = both_products(
                columns,
                group.map(|col| of_cols[col]),
                &of_rows[common.clone()],
                &mut by_rows[common.clone()],
            );
            by_cols[cols.clone()].copy_from_slice(&sums);
        } else {
            common = 0..0;
        }
        for (col, rows) in cols.zip(ranges) {
            for rest in [rows.start..common.start, common.end.max(rows.start)..rows.end] {
                if !rest.is_empty() {
                    let column = &self.matrix.column(col)[rest.clone()];
                    let [sum] =
                        both_products([column], [of_cols[col]], &of_rows[rest.clone()], &mut by_rows[rest]);
                    by_cols[col] = by_cols[col] + sum;
                }
            }
        }
    }
}

impl Cpu {
    /// xᴴ y
    pub(crate) fn dot<T: Scalar>(&self, x: &[T], y: &[T]) -> T {
        self.isa.run(
            #[inline(always)]
            || {
                let ((xs, x_rest), (ys, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
                let mut sums = [T::ZERO; LANES];
                for (x, y) in xs.iter().zip(ys) {
                    sums = std::array::from_fn(|lane| sums[lane] + x[lane].conj() * y[lane]);
                }
                x_rest.iter().zip(y_rest).fold(total(sums), |sum, (&x, &y)| sum + x.conj() * y)
            },
        )
    }

    /// y = y - factor x
    pub(crate) fn subtract_multiple<T: Scalar>(&self, y: &mut [T], factor: T, x: &[T]) {
        self.isa.run(
            #[inline(always)]
            || subtract_multiple(y, factor, x),
        );
    }

    /// The core of `hemv`: returns A `x[1]` and Aᴴ `x[0]`, from one pass over A. Passes in alternating directions
    /// find the end of the last one in the cache.
    pub(crate) fn both_products<T: Scalar>(
        &self,
        a: &Trapezoid<'_, T>,
        x: [&[T]; 2],
        is_backward: bool,
    ) -> [Vec<T>; 2] {
        let (groups, isa) = (a.rows.len().div_ceil(GROUP), self.isa);
        let threads = (a.matrix.len() / 2 / COPY_GRAIN).clamp(1, self.threads());
        let zeros = || x.map(|x| vec![T::ZERO; x.len()]);
        let shares: Vec<_> = (0..threads).map(|_| Mutex::new(zeros())).collect();
        let work = |thread: usize| {
            let [by_rows, by_cols] = &mut *lock(&shares[thread]);
            isa.run(
                #[inline(always)]
                || {
                    for turn in (thread..groups).step_by(threads) {
                        let first = GROUP * if is_backward { groups - 1 - turn } else { turn };
                        a.multiply(first..a.rows.len().min(first + GROUP), x, [by_rows, by_cols]);
                    }
                },
            );
        };
        self.pool.run(threads, || work(0), &work);
        let add = |mut sums: [Vec<T>; 2], share: [Vec<T>; 2]| {
            sums.iter_mut()
                .zip(&share)
                .for_each(|(sums, share)| self.subtract_multiple(sums, -T::ONE, share));
            sums
        };
        shares.iter().map(|share| std::mem::take(&mut *lock(share))).reduce(add).expect("there is a thread")
    }
}
