//! The local updates C = alpha X Yᴴ + beta C, of a whole matrix or of its lower triangle.

use std::ops::Range;

use super::{Oriented, Steps};
use crate::backend::{AlphaBeta, GemmArgs};
use crate::layout::{Axis, Block};
use crate::view::Operand;
use crate::{Backend, Op, Scalar, Uplo, View, ViewMut};

/// A part of a triangle with at most this many local elements is computed whole, into scratch memory.
/// On a GPU each part costs a few launches.
pub(super) const fn scratch_len<B: Backend>() -> usize {
    if B::HOST || cfg!(test) { 72 * 72 } else { 1024 * 1024 }
}

/// This rank's block of a square matrix, and its triangle as stored.
struct LocalTriangle<'a> {
    axes: &'a [Axis; 2],
    block: Block,
    uplo: Uplo,
}

impl LocalTriangle<'_> {
    /// The local rows (`side` 0) or columns of the global `range`.
    fn local(&self, side: usize, range: &Range<usize>) -> Range<usize> {
        self.axes[side].local_range(self.block[side], range.clone())
    }

    /// For each local column of the global `range`, which of the range's local rows are in the triangle.
    fn trapezoid(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let first = self.local(0, range).start;
        let rows_of = |col| {
            let diagonal = self.axes[1].global(self.block[1], col);
            let rows = self.local(
                0,
                &if self.uplo == Uplo::Lower { diagonal..range.end } else { range.start..diagonal + 1 },
            );
            rows.start - first..rows.end - first
        };
        self.local(1, range).map(rows_of).collect()
    }
}

/// The local operands of a product into the stored matrix.
struct Product<'a, T> {
    x: Operand<'a, T>,
    /// Already flipped.
    y: Operand<'a, T>,
    coeffs: AlphaBeta<T>,
}

impl<T: Scalar, B: Backend> Steps<'_, T, B> {
    /// The product that updates the stored block of a matrix. Flipped, alpha X Yᴴ is alphaᴴ Y Xᴴ.
    fn product<'a>(
        &self,
        is_flipped: bool,
        panels: [&Oriented<View<'a, T>>; 2],
        coeffs: AlphaBeta<T>,
    ) -> Product<'a, T> {
        let local = |panel: &Oriented<View<'a, T>>, flips: bool| {
            panel.stored.blocks[0].1.with(if panel.is_flipped == flips { Op::None } else { self.flip })
        };
        let [alpha, beta] = [coeffs.alpha, coeffs.beta]
            .map(|scalar| if is_flipped { self.flip.apply(scalar) } else { scalar });
        let [x, y] = if is_flipped { [panels[1], panels[0]] } else { panels };
        Product { x: local(x, false), y: local(y, true), coeffs: AlphaBeta { alpha, beta } }
    }

    /// Computes these `rows` and `cols` of a product into `c`.
    fn multiply(
        &self,
        product: &Product<'_, T>,
        [rows, cols]: [Range<usize>; 2],
        c: ViewMut<'_, T>,
        beta: T,
    ) {
        let (width, coeffs) = (0..product.x.shape()[1], AlphaBeta { beta, ..product.coeffs });
        if !rows.is_empty() && !cols.is_empty() {
            let (x, y) = (product.x.part(rows, width.clone()), product.y.part(width, cols));
            self.backend.gemm(GemmArgs::new(x, y, c, coeffs), &mut || false);
        }
    }

    /// C = alpha X Yᴴ + beta C. The `panels` X and Y have the [layouts](Oriented::panel_layouts) for C.
    pub(super) fn update(
        &self,
        c: Oriented<ViewMut<'_, T>>,
        panels: [&Oriented<View<'_, T>>; 2],
        coeffs: AlphaBeta<T>,
    ) {
        for (_, block) in c.stored.blocks {
            let product = self.product(c.is_flipped, panels, coeffs);
            self.multiply(&product, [0..block.rows(), 0..block.cols()], block, product.coeffs.beta);
        }
    }

    /// As [`update`](Self::update), for only the lower triangle of a square C.
    pub(super) fn update_lower(
        &mut self,
        c: Oriented<ViewMut<'_, T>>,
        panels: [&Oriented<View<'_, T>>; 2],
        coeffs: AlphaBeta<T>,
    ) {
        let (order, uplo) = (c.shape()[0], Uplo::Lower.transposed_if(c.is_flipped));
        let mut step = self.step();
        let mut scratch = step.local_column(scratch_len::<B>());
        for (block, mut local) in c.stored.blocks {
            let triangle = LocalTriangle { axes: &c.stored.layout.axes, block, uplo };
            step.update_range(
                &triangle,
                0..order,
                &step.product(c.is_flipped, panels, coeffs),
                &mut local,
                &mut scratch,
            );
        }
    }

    /// Updates the triangle of the global rows and columns `range`: a rectangle, and two smaller triangles.
    fn update_range(
        &self,
        triangle: &LocalTriangle<'_>,
        range: Range<usize>,
        product: &Product<'_, T>,
        c: &mut ViewMut<'_, T>,
        scratch: &mut ViewMut<'_, T>,
    ) {
        let (rows, cols, beta) = (triangle.local(0, &range), triangle.local(1, &range), product.coeffs.beta);
        if rows.len() * cols.len() <= self.backend.gemmt_len() {
            let width = 0..product.x.shape()[1];
            let (x, y) = (product.x.part(rows.clone(), width.clone()), product.y.part(width, cols.clone()));
            return self
                .backend
                .gemmt(GemmArgs::new(x, y, c.part(rows, cols), product.coeffs), &triangle.trapezoid(&range));
        }
        if rows.len() * cols.len() <= scratch_len::<B>() {
            let mut whole = scratch.reborrow().take(rows.len(), cols.len());
            self.multiply(product, [rows.clone(), cols.clone()], whole.reborrow(), T::ZERO);
            return self.backend.assign_trapezoid(
                Some(whole.view()),
                c.part(rows, cols),
                &triangle.trapezoid(&range),
                beta,
            );
        }
        // The cut suits the kernels' tiles.
        let middle = range.start + (range.len() / 2).next_multiple_of(48).min(range.len() - 1);
        let (early, late) = (range.start..middle, middle..range.end);
        let (rows, cols) = if triangle.uplo == Uplo::Lower { (&late, &early) } else { (&early, &late) };
        let (rows, cols) = (triangle.local(0, rows), triangle.local(1, cols));
        self.update_range(triangle, early, product, c, scratch);
        self.multiply(product, [rows.clone(), cols.clone()], c.part(rows, cols), beta);
        self.update_range(triangle, late, product, c, scratch);
    }

    /// Multiplies the lower triangle of a square C by `beta`, which is real if C is Hermitian.
    pub(super) fn scale_lower(&self, c: Oriented<ViewMut<'_, T>>, beta: T) {
        let (all, uplo) = (0..c.shape()[0], Uplo::Lower.transposed_if(c.is_flipped));
        for (block, local) in c.stored.blocks {
            let triangle = LocalTriangle { axes: &c.stored.layout.axes, block, uplo };
            self.backend.assign_trapezoid(None, local, &triangle.trapezoid(&all), beta);
        }
    }

    /// Sets the imaginary parts of a Hermitian matrix's diagonal to zero.
    pub(super) fn make_diagonal_real(&self, c: Oriented<ViewMut<'_, T>>) {
        if T::PARTS == 1 || self.flip != Op::Adjoint {
            return;
        }
        let axes = &c.stored.layout.axes;
        for (block, local) in c.stored.blocks {
            let mut index = 0;
            while index < axes[0].len() {
                let [rows, cols] = axes.each_ref().map(|axis| axis.run(index));
                let len = rows.len.min(cols.len);
                if [rows.coord, cols.coord] == block {
                    // SAFETY: these are the second halves of `len` elements along a diagonal of `local`, which is
                    // borrowed exclusively.
                    let imaginary = unsafe {
                        let first = local.at(rows.local, cols.local).cast::<T::Real>().add(1);
                        ViewMut::from_raw(first, 1, len, 2 * (local.stride() + 1))
                    };
                    self.backend.scale(imaginary, T::Real::ZERO);
                }
                index += len;
            }
        }
    }
}
