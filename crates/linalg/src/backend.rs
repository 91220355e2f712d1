//! What the distributed algorithms ask of the processor that holds their matrices.

use std::ops::Range;
use std::time::{Duration, Instant};

use allfold_base::Result;

use crate::dense::{Dense, padded};
use crate::pivoting::Recursion;
use crate::ranges::pieces;
use crate::view::{Op, Operand, View, ViewMut};
use crate::{Cpu, Scalar};

/// Local linear algebra on one kind of memory. Calls take effect in order, at the latest in `finish`.
pub trait Backend {
    /// Whether matrices are in host memory, and each call has finished when it returns.
    const HOST: bool;

    /// The least depth at which products run at their full rate.
    fn depth(&self) -> usize;

    /// The order of a square product that is large enough to show the full rate.
    fn full_rate_order(&self) -> usize;

    /// The rank's cores. They factor the panels that ranks share, whichever processor holds the matrix.
    fn cpu(&self) -> &Cpu;

    /// What does the products, for reports.
    fn name(&self) -> String;

    /// The bytes that each of a node's `local_ranks` can still take.
    fn free_bytes(&self, local_ranks: usize) -> u64 {
        allfold_host::UsableMemory::now(local_ranks).per_rank()
    }

    /// A matrix of zeros.
    fn allocate<T: Scalar>(&self, rows: usize, cols: usize) -> Result<Dense<T>>;

    /// A column of zeros that both the host and [`Self::copy`] can address. Messages go through these.
    fn mailbox<T: Scalar>(&self, len: usize) -> Result<Dense<T>>;

    /// Waits for every earlier call, and returns the first failure among them. Meanwhile it calls
    /// `progress`, until the answer is that nothing is pending.
    fn wait(&self, progress: Progress<'_>) -> Result<()>;

    /// As [`Self::wait`], with nothing else to do.
    fn finish(&self) -> Result<()> {
        self.wait(&mut || false)
    }

    /// Computes the product. If that occupies this thread, it calls `progress` every millisecond or so,
    /// until the answer is that nothing is pending.
    fn gemm<T: Scalar>(&self, product: Product<'_, T>, progress: Progress<'_>);

    /// Copies the crossings of the spans of rows and of columns.
    fn copy<T: Scalar>(&self, from: Operand<'_, T>, to: ViewMut<'_, T>, spans: [&[Span]; 2], blend: Blend<T>);

    /// C = beta C, without reading C if beta = 0.
    fn scale<T: Scalar>(&self, c: ViewMut<'_, T>, beta: T);

    /// Swaps column `j` with column `partners[j]`, for each `j` in turn; then, given the unit lower
    /// triangular L, replaces the first columns X by X L⁻ᵀ.
    fn swap_and_solve<T: Scalar>(&self, x: ViewMut<'_, T>, partners: &[usize], lower: Option<View<'_, T>>);

    /// Replaces X by T⁻¹ X.
    fn solve<T: Scalar>(&self, triangle: Triangle, t: Operand<'_, T>, x: ViewMut<'_, T>);

    /// Factors a tall panel that no other rank has a part of, and waits for that. Gives the row that
    /// was swapped with each of the first, and returns the first column whose pivot is zero.
    fn factor<T: Scalar>(
        &self,
        panel: ViewMut<'_, T>,
        how: Recursion,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>>;

    /// Copies a whole matrix.
    fn assign<T: Scalar>(&self, from: Operand<'_, T>, to: ViewMut<'_, T>, blend: Blend<T>) {
        let [rows, cols] = from.shape().map(|len| [Span { from: 0, to: 0, len }]);
        self.copy(from, to, [&rows, &cols], blend);
    }

    /// Has the cores compute each column of `matrix`, given its index.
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
        let mut mailbox = self.mailbox(rows * batch)?;
        for cols in pieces(0..matrix.cols(), batch, 1) {
            let mut staged = mailbox.view_mut().take(rows, cols.len());
            self.cpu().for_each_column(staged.reborrow(), |col, values| column(cols.start + col, values));
            self.assign(staged.view().into(), matrix.part(0..rows, cols), Blend::REPLACE);
            self.finish()?;
        }
        Ok(())
    }

    /// The elements of `matrix`, column by column.
    fn read<T: Scalar>(&self, matrix: View<'_, T>) -> Result<Vec<T>> {
        let mut mailbox = self.mailbox(matrix.len())?;
        self.assign(matrix.into(), mailbox.view_mut().take(matrix.rows(), matrix.cols()), Blend::REPLACE);
        self.finish()?;
        Ok(mailbox.view().column(0).to_vec())
    }

    /// Times square `f64` products of order `n` for about `duration`.
    fn gemm_rates(&self, n: usize, duration: Duration) -> Result<Rates> {
        let (mut a, mut c) =
            (self.allocate::<f64>(padded::<f64>(n), n)?, self.allocate(padded::<f64>(n), n)?);
        // Processors draw less power, and so run faster, on regular numbers.
        self.fill(a.view_mut(), |col, values| {
            values
                .iter_mut()
                .zip(col * n..)
                .for_each(|(value, key)| *value = crate::sample::noise(key as u64));
        })?;
        let a = a.view().part(0..n, 0..n);
        let mut round = || {
            let (start, c) = (Instant::now(), c.view_mut().into_part(0..n, 0..n));
            self.gemm(Product::new(a, a.with(Op::Transpose), c, Blend::ADD), &mut || false);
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

/// Flops a second.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Of the fastest product.
    pub best: f64,
    /// Of all but the first.
    pub mean: f64,
}

/// Drives communication, and tells whether any is still pending.
pub(crate) type Progress<'a> = &'a mut dyn FnMut() -> bool;

/// C = alpha A B + beta C. With beta = 0, C is not read.
#[derive(Debug)]
pub struct Product<'a, T> {
    pub(crate) a: Operand<'a, T>,
    pub(crate) b: Operand<'a, T>,
    pub(crate) c: ViewMut<'a, T>,
    pub(crate) blend: Blend<T>,
}

impl<'a, T: Scalar> Product<'a, T> {
    pub(crate) fn new(
        a: impl Into<Operand<'a, T>>,
        b: impl Into<Operand<'a, T>>,
        c: ViewMut<'a, T>,
        blend: Blend<T>,
    ) -> Self {
        let (a, b) = (a.into(), b.into());
        assert!(a.shape()[0] == c.rows() && b.shape() == [a.shape()[1], c.cols()], "shapes do not fit");
        Self { a, b, c, blend }
    }

    /// m, n and k.
    pub(crate) fn shape(&self) -> [usize; 3] {
        [self.c.rows(), self.c.cols(), self.a.shape()[1]]
    }

    /// One box of the work. Only a box that starts at k = 0 applies beta.
    pub(crate) fn part(&mut self, m: Range<usize>, n: Range<usize>, k: Range<usize>) -> Product<'_, T> {
        let blend = if k.start == 0 { self.blend } else { Blend { beta: T::ONE, ..self.blend } };
        let (a, b) = (self.a.part(m.clone(), k.clone()), self.b.part(k, n.clone()));
        Product { a, b, c: self.c.part(m, n), blend }
    }
}

/// The result is alpha times the new value plus beta times the old, which is not read if beta = 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blend<T> {
    pub(crate) alpha: T,
    pub(crate) beta: T,
}

impl<T: Scalar> Blend<T> {
    pub(crate) const REPLACE: Self = Self { alpha: T::ONE, beta: T::ZERO };
    pub(crate) const ADD: Self = Self { alpha: T::ONE, beta: T::ONE };

    pub(crate) fn subtract() -> Self {
        Self { alpha: -T::ONE, beta: T::ONE }
    }
}

/// Consecutive rows or columns, and where a copy puts them.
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

/// One of the two factors that an LU factorisation leaves in a square.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    /// Below the diagonal, which counts as ones.
    UnitLower,
    /// The diagonal and above.
    Upper,
}
