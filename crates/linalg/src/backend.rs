//! The `Backend` trait: the local BLAS and LAPACK operations that the distributed algorithms need, on a CPU
//! or a GPU.

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_core::Result;
use allfold_gpu_runtime::DeviceMessenger;

use crate::dense::{Dense, padded};
use crate::pivoting::Recursion;
use crate::ranges::pieces;
use crate::view::{Op, Operand, View, ViewMut};
use crate::{Cpu, Diag, GeneratedMatrix, GpuBackend, Scalar, Uplo};

/// Local linear algebra on one kind of memory. Calls run in order, and have completed when `finish` returns.
pub trait Backend {
    /// Whether matrices are in host memory, and each call has finished when it returns.
    const HOST: bool;

    /// The smallest inner dimension k at which products run at their full rate.
    fn kc(&self) -> usize;

    /// The order of a square product that is large enough to show the full rate.
    fn full_rate_order(&self) -> usize;

    /// The rank's CPU back end. It factors those panels of a matrix on a GPU that the GPU cannot.
    fn cpu(&self) -> &Cpu;

    /// This back end, if it is a GPU.
    fn as_gpu(&self) -> Option<&GpuBackend> {
        None
    }

    /// What sends and receives this back end's memory, unless that takes host staging.
    fn messenger(&self) -> Option<&DeviceMessenger> {
        self.as_gpu()?.messenger()
    }

    /// The name of the BLAS, for reports.
    fn name(&self) -> String;

    /// The bytes that each of a node's `local_ranks` can still allocate.
    fn free_bytes(&self, local_ranks: usize) -> u64 {
        allfold_sys::UsableMemory::now(local_ranks).per_rank()
    }

    /// A matrix of zeros.
    fn allocate<T: Scalar>(&self, rows: usize, cols: usize) -> Result<Dense<T>>;

    /// A zeroed column that both the host and [`Self::copy`] can address.
    fn host_staging<T: Scalar>(&self, len: usize) -> Result<Dense<T>>;

    /// A zeroed column that messages are packed into and unpacked from. It is device memory if there is a
    /// [`messenger`](Self::messenger).
    fn message_buffer<T: Scalar>(&self, len: usize) -> Result<Dense<T>> {
        if self.messenger().is_some() { self.allocate(len, 1) } else { self.host_staging(len) }
    }

    /// Waits for every earlier call, and returns the first failure among them. While it waits it calls
    /// `progress`, until that returns false.
    fn wait(&self, progress: Progress<'_>) -> Result<()>;

    /// As [`Self::wait`], with no communication to progress.
    fn finish(&self) -> Result<()> {
        self.wait(&mut || false)
    }

    /// Computes the product. If that occupies this thread, it calls `progress` about once a millisecond,
    /// until that returns false.
    fn gemm<T: Scalar>(&self, product: GemmArgs<'_, T>, progress: Progress<'_>);

    /// As [`Self::gemm`], for a rank's part of a distributed product. Only this may emulate FP64.
    fn local_product<T: Scalar>(
        &self,
        product: GemmArgs<'_, T>,
        _: Fp64,
        progress: Progress<'_>,
    ) -> LocalProduct {
        self.gemm(product, progress);
        LocalProduct::default()
    }

    /// As [`Self::gemm`], but on a GPU later calls and waits overtake it, until [`Self::join_background`].
    fn gemm_in_background<T: Scalar>(&self, product: GemmArgs<'_, T>, progress: Progress<'_>) {
        self.gemm(product, progress);
    }

    /// Orders later calls after the products in the background.
    fn join_background(&self) {}

    /// As [`Self::gemm`], except that a GPU rounds `f32` operands to bf16 for its tensor cores.
    fn gemm_reduced<T: Scalar>(&self, product: GemmArgs<'_, T>, progress: Progress<'_>) {
        self.gemm(product, progress);
    }

    /// Stores the transpose of `matrix`, rounded to `f32`.
    fn generate(&self, matrix: &GeneratedMatrix, transposed: ViewMut<'_, f32>) -> Result<()> {
        self.fill(transposed, |row, values| {
            values.iter_mut().zip(matrix.row(row)).for_each(|(value, new)| *value = new as f32)
        })
    }

    /// For each row of `matrix`, its product with `x` and the sum of its magnitudes.
    fn multiply_generated(&self, matrix: &GeneratedMatrix, x: &[f64]) -> Result<Vec<[f64; 2]>> {
        Ok(matrix.multiply(self.cpu(), x))
    }

    /// Copies the elements that lie in both a span of rows and a span of columns.
    fn copy<T: Scalar>(
        &self,
        from: Operand<'_, T>,
        to: ViewMut<'_, T>,
        spans: [&[Span]; 2],
        coeffs: AlphaBeta<T>,
    );

    /// C = beta C, without reading C if beta = 0.
    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T);

    /// LAPACK's `laswp` and then `trsm`, on a transposed matrix. Swaps column `j` with column `partners[j]`,
    /// for each `j` in turn. Then, given a unit lower triangular L, it replaces the first columns X by X L⁻ᵀ.
    fn laswp_trsm<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>);

    /// Replaces X by T⁻¹ X.
    fn trsm<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>);

    /// Replaces X by X T⁻¹. `uplo` is the triangle of T after its operation.
    fn trsm_right<T: Scalar>(&self, uplo: Uplo, diag: Diag, t: Operand<'_, T>, x: ViewMut<'_, T>);

    /// LAPACK's `getrf` on a tall panel that is wholly on this rank. It waits for the result. `pivots`
    /// receives the row that was swapped with each top row. Returns the first column whose pivot is zero.
    fn getrf_panel<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>>;

    /// Copies a whole matrix.
    fn assign<T: Scalar>(&self, from: Operand<'_, T>, to: ViewMut<'_, T>, coeffs: AlphaBeta<T>) {
        let [rows, cols] = from.shape().map(|len| [Span { from: 0, to: 0, len }]);
        self.copy(from, to, [&rows, &cols], coeffs);
    }

    /// The most elements of C for which [`gemmt`](Self::gemmt) is the fastest way to update a triangle.
    fn gemmt_len(&self) -> usize {
        0
    }

    /// Computes `product` in only the `rows` of each column, whose starts and ends never decrease.
    fn gemmt<T: Scalar>(&self, mut product: GemmArgs<'_, T>, rows: &[Range<usize>]) {
        let [_, _, k] = product.shape();
        for (col, rows) in rows.iter().enumerate() {
            self.gemm(product.part(rows.clone(), col..col + 1, 0..k), &mut || false);
        }
    }

    /// `to` = `from` + `beta` `to`, in only the `rows` of each column. Without `from`, it only scales them.
    fn assign_trapezoid<T: Scalar>(
        &self,
        from: Option<View<'_, T>>,
        mut to: ViewMut<'_, T>,
        rows: &[Range<usize>],
        beta: T,
    ) {
        for (col, rows) in rows.iter().enumerate() {
            let to = to.part(rows.clone(), col..col + 1);
            match from {
                Some(from) => self.assign(
                    from.part(rows.clone(), col..col + 1).into(),
                    to,
                    AlphaBeta { alpha: T::ONE, beta },
                ),
                None => self.scale(to, beta),
            }
        }
    }

    /// Computes each column of `matrix` from its index, on the CPU.
    fn fill<T: Scalar>(
        &self,
        mut matrix: ViewMut<'_, T>,
        column: impl Fn(usize, &mut [T]) + Sync,
    ) -> Result<()> {
        if Self::HOST {
            self.cpu().for_each_column(matrix, column);
            return Ok(());
        }
        let (rows, batch) = (matrix.rows(), matrix.cols().min((1 << 24) / matrix.rows().max(1)).max(1));
        let mut staging = self.host_staging(rows * batch)?;
        for cols in pieces(0..matrix.cols(), batch, 1) {
            let mut staged = staging.view_mut().take(rows, cols.len());
            self.cpu().for_each_column(staged.reborrow(), |col, values| column(cols.start + col, values));
            self.assign(staged.view().into(), matrix.part(0..rows, cols), AlphaBeta::REPLACE);
            self.finish()?;
        }
        Ok(())
    }

    /// The elements of `matrix`, column by column.
    fn read<T: Scalar>(&self, matrix: View<'_, T>) -> Result<Vec<T>> {
        let mut staging = self.host_staging(matrix.len())?;
        self.assign(matrix.into(), staging.view_mut().take(matrix.rows(), matrix.cols()), AlphaBeta::REPLACE);
        self.finish()?;
        Ok(staging.view().column(0).to_vec())
    }

    /// Times square `f64` products of order `n` for about `duration`.
    fn gemm_rates(&self, n: usize, duration: Duration) -> Result<Rates> {
        let (mut a, mut c) =
            (self.allocate::<f64>(padded::<f64>(n), n)?, self.allocate(padded::<f64>(n), n)?);
        // Random data: processors draw less power, and so run faster, on regular numbers.
        self.fill(a.view_mut(), |col, values| {
            for (value, key) in values.iter_mut().zip(col * n..) {
                *value = crate::sample::noise(key as u64);
            }
        })?;
        let a = a.view().part(0..n, 0..n);
        let mut round = || {
            let (start, c) = (Instant::now(), c.view_mut().into_part(0..n, 0..n));
            self.gemm(GemmArgs::new(a, a.with(Op::Transpose), c, AlphaBeta::ADD), &mut || false);
            self.finish().map(|()| start.elapsed())
        };
        let (mut best, mut total, mut rounds) = (round()?, Duration::ZERO, 0);
        while rounds == 0 || total < duration {
            let time = round()?;
            (best, total, rounds) = (best.min(time), total + time, rounds + 1);
        }
        let [best, mean] = [best, total / rounds].map(|time| 2.0 * (n as f64).powi(3) / time.as_secs_f64());
        Ok(Rates { best, mean })
    }
}

/// How a GPU may compute a product of `f64` or of its complex form.
#[derive(Clone, Copy, Debug)]
pub enum Fp64 {
    /// In FP64 arithmetic.
    Native,
    /// On int8 tensor cores, where that is faster and as accurate.
    Emulated {
        /// The most bytes of workspace.
        limit: Option<u64>,
    },
}

/// How local products went.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalProduct {
    /// Whether any part was emulated on int8 tensor cores.
    pub is_emulated: bool,
    /// The time for which the CPU copied host matrices for a GPU.
    pub staging: Duration,
}

/// Flop/s.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// The rate of the fastest product.
    pub best: f64,
    /// The mean rate of all products but the first.
    pub mean: f64,
}

/// A callback that progresses communication, and returns whether any is still pending.
pub(crate) type Progress<'a> = &'a mut dyn FnMut() -> bool;

/// The arguments of C = alpha A B + beta C. With beta = 0, C is not read.
#[derive(Debug)]
pub struct GemmArgs<'a, T> {
    pub(crate) a: Operand<'a, T>,
    pub(crate) b: Operand<'a, T>,
    pub(crate) c: ViewMut<'a, T>,
    pub(crate) coeffs: AlphaBeta<T>,
}

impl<'a, T: Scalar> GemmArgs<'a, T> {
    pub(crate) fn new(
        a: impl Into<Operand<'a, T>>,
        b: impl Into<Operand<'a, T>>,
        c: ViewMut<'a, T>,
        coeffs: AlphaBeta<T>,
    ) -> Self {
        let (a, b) = (a.into(), b.into());
        assert!(a.shape()[0] == c.rows() && b.shape() == [a.shape()[1], c.cols()], "shapes do not fit");
        Self { a, b, c, coeffs }
    }

    /// m, n and k.
    pub(crate) fn shape(&self) -> [usize; 3] {
        [self.c.rows(), self.c.cols(), self.a.shape()[1]]
    }

    /// A sub-product over ranges of m, n and k. Only a part that starts at k = 0 applies beta.
    pub(crate) fn part(&mut self, m: Range<usize>, n: Range<usize>, k: Range<usize>) -> GemmArgs<'_, T> {
        let coeffs = if k.start == 0 { self.coeffs } else { AlphaBeta { beta: T::ONE, ..self.coeffs } };
        let (a, b) = (self.a.part(m.clone(), k.clone()), self.b.part(k, n.clone()));
        GemmArgs { a, b, c: self.c.part(m, n), coeffs }
    }
}

/// The result is alpha times the new value plus beta times the old, which is not read if beta = 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AlphaBeta<T> {
    pub(crate) alpha: T,
    pub(crate) beta: T,
}

impl<T: Scalar> AlphaBeta<T> {
    pub(crate) const REPLACE: Self = Self { alpha: T::ONE, beta: T::ZERO };
    pub(crate) const ADD: Self = Self { alpha: T::ONE, beta: T::ONE };

    pub(crate) fn subtract() -> Self {
        Self { alpha: -T::ONE, beta: T::ONE }
    }
}

/// A run of consecutive rows or columns in a copy: its start in the source and in the target, and its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

impl Span {
    /// Appends this span to `spans`, as part of the last one if it continues that.
    pub(crate) fn push_onto(self, spans: &mut Vec<Self>) {
        match spans.last_mut() {
            Some(last) if last.from + last.len == self.from && last.to + last.len == self.to => {
                last.len += self.len;
            }
            _ => spans.push(self),
        }
    }
}

/// One of the two triangular factors of an LU factorisation, stored in one square matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// L: the part below the diagonal. Its diagonal is taken as ones.
    UnitLower,
    /// U: the diagonal and the part above.
    Upper,
}
