//! Recursive LU factorisation (`getrf`) of a panel that is wholly on one GPU.

use std::ops::Range;

use allfold_core::{Result, ensure};

use super::GpuBackend;
use super::kernels::{LEAF, Leaf, MOST_THREADS, Permute, ROWS_PER_THREAD, TABLE_BYTES, ZERO_PIVOT};

use crate::Scalar;
use crate::backend::{AlphaBeta, Backend, GemmArgs, Progress, Triangle};
use crate::view::ViewMut;

/// The most columns in a panel.
const MAX_WIDTH: usize = 1 << 16;
/// Offsets in the scratch memory: after the tables come the row moves of the latest leaf, and then the
/// pivots.
const MOVES: usize = TABLE_BYTES;
const PIVOTS: usize = MOVES + 2 * LEAF * size_of::<[u32; 2]>();
pub(super) const SCRATCH_BYTES: usize = PIVOTS + MAX_WIDTH * size_of::<u32>();

pub(super) struct LeafGrid {
    pub blocks: usize,
    /// In each block.
    pub threads: usize,
}

impl GpuBackend {
    /// The launch configuration of a leaf. With one block for each multiprocessor, all are resident, also
    /// beside those of the other ranks on the GPU.
    pub(super) fn leaf_grid(&self, height: usize) -> LeafGrid {
        let threads = self.threads(MOST_THREADS);
        LeafGrid {
            blocks: height
                .div_ceil(threads)
                .min((self.properties.processors / self.sharers).max(1))
                .min(threads),
            threads,
        }
    }

    /// The most rows in a leaf.
    pub(super) fn tallest_leaf(&self) -> usize {
        let LeafGrid { blocks, threads } = self.leaf_grid(usize::MAX);
        blocks * threads * ROWS_PER_THREAD
    }

    /// The arguments that factor `cols` of a panel that is wholly on this GPU.
    pub(super) fn leaf<T: Scalar>(&self, panel: &ViewMut<'_, T>, cols: &Range<usize>) -> Leaf {
        Leaf {
            matrix: panel.at(cols.start, cols.start) as u64,
            stride: panel.stride(),
            tables: self.scratch(0),
            pivots: self.scratch(PIVOTS + cols.start * size_of::<u32>()),
            moves: self.scratch(MOVES),
            mailbox: 0,
            height: (panel.rows() - cols.start) as u32,
            width: cols.len() as u32,
            tag: self.tag.replace(self.tag.get().wrapping_add(cols.len() as u32)),
            threads: self.threads(MOST_THREADS) as u32,
            first_candidate: 0,
        }
    }

    fn scratch(&self, offset: usize) -> u64 {
        self.scratch.address() + offset as u64
    }

    /// See [`Backend::getrf_panel`].
    pub(super) fn factor_panel<T: Scalar>(
        &self,
        mut panel: ViewMut<'_, T>,
        pivots: &mut [u64],
        progress: Progress<'_>,
    ) -> Result<Option<usize>> {
        let (height, width) = (panel.rows(), panel.cols());
        let tallest = self.tallest_leaf();
        let fits = height <= tallest && width <= MAX_WIDTH;
        ensure!(
            fits,
            Unsupported,
            "this GPU factors panels of up to {tallest} x {MAX_WIDTH}, not {height} x {width}"
        );
        self.recurse(&mut panel, 0..width, &mut |panel, cols| self.enqueue(|| self.factor_leaf(panel, cols)));
        self.wait(progress)?;
        let mut words = vec![0u32; width];
        // SAFETY: both ranges have this length, and the copy is waited for.
        unsafe {
            self.stream.raw().copy(words.as_mut_ptr() as u64, self.scratch(PIVOTS), size_of_val(&*words))
        }?;
        self.finish()?;
        for (col, (pivot, word)) in pivots.iter_mut().zip(&words).enumerate() {
            *pivot = u64::from(word & !ZERO_PIVOT) + (col - col % LEAF) as u64;
        }
        Ok(words.iter().position(|word| word & ZERO_PIVOT != 0))
    }

    /// Factors `cols`, which start at a multiple of `LEAF`. `factor_leaf` does that for at most so many, and swaps
    /// the rows of the whole panel.
    pub(crate) fn recurse<T: Scalar>(
        &self,
        panel: &mut ViewMut<'_, T>,
        cols: Range<usize>,
        factor_leaf: &mut dyn FnMut(&mut ViewMut<'_, T>, Range<usize>),
    ) {
        if cols.len() <= LEAF {
            return factor_leaf(panel, cols);
        }
        let (half, height) = ((cols.len() / 2).next_multiple_of(LEAF), panel.rows());
        self.recurse(panel, cols.start..cols.start + half, factor_leaf);
        let (left, right) = panel.part(cols.start..height, cols.clone()).split_cols(half);
        let ((square, lower), (mut upper, rest)) = (left.split_rows(half), right.split_rows(half));
        self.trsm(Triangle::UnitLower, square.view().into(), upper.reborrow());
        self.gemm(GemmArgs::new(lower.view(), upper.view(), rest, AlphaBeta::subtract()), &mut || false);
        self.recurse(panel, cols.start + half..cols.end, factor_leaf);
    }

    fn factor_leaf<T: Scalar>(&self, panel: &ViewMut<'_, T>, cols: Range<usize>) -> Result<()> {
        let (leaf, blocks) = (self.leaf(panel, &cols), self.leaf_grid(panel.rows() - cols.start).blocks);
        let permute =
            Permute { matrix: panel.at(cols.start, 0) as u64, stride: leaf.stride, moves: leaf.moves };
        let (kernels, stream) = (self.kernels::<T>()?, self.stream.raw());
        // SAFETY: the panel is at least as tall as wide, and the results have room.
        unsafe {
            kernels.factor_leaf.launch(stream, blocks as u32, leaf.threads, &leaf)?;
            kernels.permute.launch(stream, panel.cols() as u32, 2 * leaf.width, &permute)
        }
    }
}
