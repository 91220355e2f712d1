//! The vector and matrix-vector operations of the tridiagonal reduction.
//!
//! `dot` and `subtract_multiple` add in a fixed order and never fuse a multiply with an add. So ranks that repeat
//! a computation with them get the same bits, even on different processors.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{float32x4_t, float64x2_t};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::ops::Range;
use std::sync::Mutex;

use allfold_core::sync::lock;
use bytemuck::{cast_slice, cast_slice_mut};

use super::simd::{Isa, Vector};
use super::triangle::subtract_multiple;
use super::{COPY_GRAIN, Cpu};
use crate::{Scalar, View};
use allfold_core::prefetch;

/// Independent partial sums, which the compiler keeps in vector registers.
const LANES: usize = 16;
/// The columns that share one pass over the vectors.
const GROUP: usize = 4;

#[inline(always)]
fn total<T: Scalar>(terms: &[T]) -> T {
    terms.iter().fold(T::ZERO, |sum, &term| sum + term)
}

/// y += A `factors` for these `columns` of a real A. Returns Aᵀ x.
///
/// # Safety
/// The CPU must have the instruction set of `V`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
unsafe fn kernel<V: Vector, const N: usize>(
    columns: [&[V::Real]; N],
    factors: [V::Real; N],
    x: &[V::Real],
    y: &mut [V::Real],
) -> [V::Real; N] {
    assert!(y.len() == x.len() && columns.iter().all(|column| column.len() == x.len()));
    let (whole, mut totals) = (x.len() / V::LANES * V::LANES, [V::Real::ZERO; N]);
    // SAFETY: all slices have `whole` elements, and `lanes` holds the widest register.
    unsafe {
        let mut sums = [V::splat(V::Real::ZERO); N];
        for at in (0..whole).step_by(V::LANES) {
            let (x, mut new) = (V::load(x.as_ptr().add(at)), V::load(y.as_ptr().add(at)));
            for col in 0..N {
                prefetch::to_l1(columns[col].as_ptr().wrapping_add(at + 256 / size_of::<V::Real>()));
                let a = V::load(columns[col].as_ptr().add(at));
                (new, sums[col]) = (new.add_product(a, V::splat(factors[col])), sums[col].add_product(a, x));
            }
            new.store(y.as_mut_ptr().add(at));
        }
        for col in 0..N {
            let mut lanes = [V::Real::ZERO; 16];
            sums[col].store(lanes.as_mut_ptr());
            totals[col] = total(&lanes[..V::LANES]);
        }
    }
    for at in whole..x.len() {
        for col in 0..N {
            (y[at], totals[col]) =
                (y[at] + columns[col][at] * factors[col], totals[col] + columns[col][at] * x[at]);
        }
    }
    totals
}

/// A rank's part of a triangle, without the diagonal.
pub(crate) struct Trapezoid<'a, T> {
    pub matrix: View<'a, T>,
    /// The rows of each column that belong to it.
    pub rows: &'a [Range<usize>],
}

/// One thread's part of a real pass over a [`Trapezoid`]: `by_rows` += A `of_cols`, and `by_cols` += Aᵀ `of_rows`.
struct Pass<'a, R> {
    of_rows: &'a [R],
    of_cols: &'a [R],
    by_rows: &'a mut [R],
    by_cols: &'a mut [R],
}

impl<T: Scalar> Trapezoid<'_, T> {
    /// Does the work of the columns `cols`, which are at most `GROUP`. A complex column counts as a real one of
    /// twice the length.
    ///
    /// # Safety
    /// The CPU must have the instruction set of `V`.
    unsafe fn multiply<V: Vector>(&self, cols: Range<usize>, pass: Pass<'_, T::Real>) {
        let (of_rows, of_cols) =
            (cast_slice::<_, V::Real>(pass.of_rows), cast_slice::<_, V::Real>(pass.of_cols));
        let (by_rows, by_cols) =
            (cast_slice_mut::<_, V::Real>(pass.by_rows), cast_slice_mut::<_, V::Real>(pass.by_cols));
        let real_rows = |col: usize| self.rows[col].start * T::PARTS..self.rows[col].end * T::PARTS;
        let column =
            |col, rows: &Range<usize>| &cast_slice::<_, V::Real>(self.matrix.column(col))[rows.clone()];
        let mut common = cols
            .clone()
            .map(real_rows)
            .fold(0..usize::MAX, |common, rows| common.start.max(rows.start)..common.end.min(rows.end));
        // SAFETY: the caller vouches for the instruction set.
        unsafe {
            V::outlined(
                #[inline(always)]
                || {
                    if cols.len() == GROUP && !common.is_empty() {
                        let group: [usize; GROUP] = std::array::from_fn(|index| cols.start + index);
                        let (columns, factors) =
                            (group.map(|col| column(col, &common)), group.map(|col| of_cols[col]));
                        let sums = kernel::<V, GROUP>(
                            columns,
                            factors,
                            &of_rows[common.clone()],
                            &mut by_rows[common.clone()],
                        );
                        by_cols[cols.clone()].copy_from_slice(&sums);
                    } else {
                        common = 0..0;
                    }
                    for col in cols {
                        let rows = real_rows(col);
                        for rest in [rows.start..common.start, common.end.max(rows.start)..rows.end] {
                            if !rest.is_empty() {
                                let [sum] = kernel::<V, 1>(
                                    [column(col, &rest)],
                                    [of_cols[col]],
                                    &of_rows[rest.clone()],
                                    &mut by_rows[rest],
                                );
                                by_cols[col] = by_cols[col] + sum;
                            }
                        }
                    }
                },
            );
        }
    }

    fn multiply_with(&self, isa: Isa, cols: Range<usize>, pass: Pass<'_, T::Real>) {
        // SAFETY: an `Isa` value exists only if the CPU has its instructions.
        unsafe {
            match (isa, size_of::<T::Real>()) {
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, 4) => self.multiply::<__m512>(cols, pass),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, _) => self.multiply::<__m512d>(cols, pass),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, 4) => self.multiply::<__m256>(cols, pass),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, _) => self.multiply::<__m256d>(cols, pass),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, 4) => self.multiply::<float32x4_t>(cols, pass),
                #[cfg(target_arch = "aarch64")]
                (Isa::Neon, _) => self.multiply::<float64x2_t>(cols, pass),
                (Isa::Portable, 4) => self.multiply::<f32>(cols, pass),
                (Isa::Portable, _) => self.multiply::<f64>(cols, pass),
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
                x_rest.iter().zip(y_rest).fold(total(&sums), |sum, (&x, &y)| sum + x.conj() * y)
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
        let (groups, isa, [of_rows, of_cols]) = (a.rows.len().div_ceil(GROUP), self.isa, x);
        let threads = (a.matrix.len() / 2 / COPY_GRAIN).clamp(1, self.threads());
        // A complex product is two real passes, which give its real and its imaginary part.
        let units = &[T::ONE, T::from_f64(0.0, 1.0)][..T::PARTS];
        let rotated =
            Vec::from_iter(units.iter().map(|unit| Vec::from_iter(of_rows.iter().map(|&x| x * unit.conj()))));
        let parts =
            Vec::from_iter((0..T::PARTS).map(|part| Vec::from_iter(of_cols.iter().map(|x| x.parts()[part]))));
        let zeros = || vec![(vec![T::ZERO; of_rows.len()], vec![T::Real::ZERO; of_cols.len()]); T::PARTS];
        let shares: Vec<_> = (0..threads).map(|_| Mutex::new(zeros())).collect();
        let work = |thread: usize| {
            let mut sums = lock(&shares[thread]);
            for turn in (thread..groups).step_by(threads) {
                let first = GROUP * if is_backward { groups - 1 - turn } else { turn };
                for (part, (by_rows, by_cols)) in sums.iter_mut().enumerate() {
                    let pass = Pass {
                        of_rows: cast_slice(&rotated[part]),
                        of_cols: &parts[part],
                        by_rows: cast_slice_mut(by_rows),
                        by_cols,
                    };
                    a.multiply_with(isa, first..a.rows.len().min(first + GROUP), pass);
                }
            }
        };
        self.pool.run(threads, || work(0), &work);
        let [mut by_rows, mut by_cols] = x.map(|x| vec![T::ZERO; x.len()]);
        for share in &shares {
            for ((of_rows, of_cols), &unit) in lock(share).iter().zip(units) {
                self.subtract_multiple(&mut by_rows, -unit, of_rows);
                for (sum, part) in by_cols.iter_mut().zip(of_cols) {
                    *sum = *sum + unit * T::from_f64(part.to_f64().re, 0.0);
                }
            }
        }
        [by_rows, by_cols]
    }
}
