//! Level-3 BLAS and the Cholesky family, as blocked algorithms in which the output stays on its process grid.
//!
//! Each step takes a block of up to `kc` rows or columns, whatever the blocks of the layout are. It redistributes
//! tall panels into one of three layouts, and the rest is local `gemm` and `trsm`:
//!
//! | Layout of a panel | Elemental's name | For |
//! |---|---|---|
//! | [Aligned](Layout::aligned) with the output's rows, or with its columns | `[MC,*]`, `[MR,*]` | Updates, C += X Yᴴ |
//! | [Without copies](Layout::without_copies) | `[VC,*]` | Solves and products with a diagonal block |
//! | [Replicated](Layout::replicated), on the host | `[*,*]` | A diagonal block |
//!
//! Each algorithm is written for the left side or the lower triangle. The other cases are the same algorithm on
//! [`Oriented`] matrices, whose transposition happens in the redistributions.

mod cholesky;
mod diagonal;
mod oriented;
mod pivots;
mod products;
mod reduction;
mod routine;
mod solve;
mod step;
mod tridiagonal;
mod update;

use std::hash::Hash;
use std::ops::Range;

use allfold_coll::agree;
use allfold_core::{Result, ensure};

use self::oriented::Oriented;
pub use self::routine::{Outcome, Routine, TriangularOptions};
use self::step::Steps;
pub use self::tridiagonal::Tridiagonal;
use crate::dense::padded;
use crate::gemm::WorkspaceSize;
use crate::ranges::pieces;
use crate::{Backend, Diag, DistMatrix, Grid, Layout, Op, Scalar, Session, Uplo, View, ViewMut};

/// Whether a matrix equals its transpose or its adjoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Symmetry {
    /// Its transpose.
    Symmetric,
    /// Its adjoint. The imaginary parts of its diagonal are not read.
    Hermitian,
}

impl Symmetry {
    fn op(self) -> Op {
        if self == Self::Hermitian { Op::Adjoint } else { Op::Transpose }
    }
}

/// op(A), for a triangular A.
#[derive(Clone, Copy)]
pub struct Triangular<'m, 'a, T> {
    /// A. Its other triangle has no effect.
    pub matrix: &'m DistMatrix<View<'a, T>>,
    /// The triangle that is stored.
    pub uplo: Uplo,
    /// The operation.
    pub op: Op,
    /// Whether the diagonal is stored.
    pub diag: Diag,
}

/// What a blocked algorithm needs of its [`Steps`].
#[derive(Clone, Copy, Hash)]
struct Needs {
    /// The transposition by which matrices are [`Oriented`].
    flip: Op,
    /// The widest block.
    width: usize,
    /// The most panels in a step.
    panels: usize,
}

/// The widest block for a factorisation or a solve of order `n`. The share of the slow work on panels grows with
/// width / n, and that of the updates' memory traffic with 1 / width. So the best width grows as the root of n.
fn solve_width(n: usize, backend: &impl Backend) -> usize {
    (5 * n.isqrt() / 2).next_multiple_of(24).max(48).min(backend.kc())
}

/// `0..len` in blocks of at most `width`.
fn blocks(len: usize, width: usize) -> Vec<Range<usize>> {
    pieces(0..len, width, if width.is_multiple_of(8) { 8 } else { 1 }).collect()
}

/// Fails unless the matrix `name` has the shape `expected`.
fn check_shape(name: &str, [rows, cols]: [usize; 2], expected: [usize; 2]) -> Result<()> {
    let [height, width] = expected;
    ensure!(
        [rows, cols] == expected,
        InvalidArgument,
        "{name} is {rows} x {cols}, but must be {height} x {width}"
    );
    Ok(())
}

type Algorithm<'f, T, B, R> =
    &'f mut dyn FnMut(&mut Steps<'_, T, B>, DistMatrix<ViewMut<'_, T>>) -> Result<R>;

impl Session {
    /// Runs `algorithm` on `output`, or on a block-cyclic copy of it. First it fails on every rank unless all pass
    /// the same `call`, and their arguments are `checked`.
    fn run_blocked<T: Scalar, B: Backend, R>(
        &mut self,
        backend: &B,
        (call, checked): (impl Hash, Result<()>),
        needs: Needs,
        mut output: DistMatrix<ViewMut<'_, T>>,
        algorithm: Algorithm<'_, T, B, R>,
    ) -> Result<R> {
        let (ranks, rank) = (self.comm().size(), self.comm().rank());
        let layout = if output.layout.is_cyclic() {
            output.layout.clone()
        } else {
            Layout::block_cyclic(output.shape(), [64; 2], Grid::squarest(ranks))?
        };
        let memory = checked.and_then(|()| {
            output.layout.check_ranks(ranks)?;
            self.panel_memory::<T, B>(backend, memory_for::<T, B>(&layout, rank, ranks, needs))
        });
        let mut memory = self.confirm((call, &output.layout, T::TYPE, needs), memory)?;
        let mut steps = Steps::new(self, backend, needs.flip, memory.columns());
        let outcome = if layout == output.layout {
            algorithm(&mut steps, output)?
        } else {
            let mut buffer = agree(steps.session.comm(), backend.allocate(layout.local_len(rank), 1))?;
            let (mut copy, replace) =
                (DistMatrix::packed(layout, rank, &mut buffer.view_mut()), [T::ONE, T::ZERO]);
            steps.session.copy(backend, replace, (&output.view(), Op::None), copy.reborrow())?;
            let outcome = algorithm(&mut steps, copy.reborrow())?;
            steps.session.copy(backend, replace, (&copy.view(), Op::None), output.reborrow())?;
            outcome
        };
        agree(self.comm(), backend.finish())?;
        self.keep_panel_memory(memory);
        Ok(outcome)
    }
}

/// The elements that `rank` needs for the panels and the diagonal blocks of one step.
fn memory_for<T, B: Backend>(
    output: &Layout,
    rank: usize,
    ranks: usize,
    Needs { width, panels, .. }: Needs,
) -> WorkspaceSize<usize> {
    let aligned = output.blocks_of(rank).flat_map(|block| output.block_shape(block));
    let tallest = aligned.chain(output.shape().map(|len| len.div_ceil(ranks))).max().unwrap_or(0);
    // A panel may be stored in either orientation.
    let (panel, square) = (padded::<T>(tallest) * padded::<T>(width), padded::<T>(width) * width);
    WorkspaceSize {
        backend: panels * panel + 2 * square + update::scratch_len::<B>(),
        staging: step::HOST_BLOCKS * square,
    }
}
