//! Forward and back substitution, with the triangle left where it is.
//!
//! Each rank has partial sums for its rows of the right-hand sides. A grid column that has solved a
//! block first updates the rows that the next Q - 1 blocks need and passes those sums on, so the grid
//! columns do the bulk of their updates at the same time.

use std::ops::Range;

use allfold_base::Result;

use super::Geometry;
use crate::Scalar;
use crate::agreement::agree;
use crate::backend::{Backend, Blend, Product, Triangle};
use crate::post::{Mark, Post};
use crate::view::{Op, View, ViewMut};

/// Solves with one triangle of the transposed matrix `store`.
///
/// `sums` has a column for each local row. A block of the right-hand sides starts
/// in the grid column of its own diagonal block, or in that of the block solved first; all else is zero.
/// Each block of the solution ends on the rank of its diagonal block, and again all else is zero.
pub(super) fn substitute<T: Scalar, B: Backend>(
    backend: &B,
    geometry: Geometry<'_>,
    triangle: Triangle,
    store: View<'_, T>,
    mut sums: ViewMut<'_, T>,
) -> Result<()> {
    let Geometry { grid, rows, cols, row, col } = geometry;
    let (count, forward, ahead) = (sums.rows(), triangle == Triangle::UnitLower, cols.classes - 1);
    // The last block may be empty: it is the one that holds a column added to the matrix.
    let last = rows.len / rows.block;
    let block_at = |step: usize| if forward { step } else { last - step };
    // This rank's rows in the blocks of `steps`.
    let rows_of = |steps: Range<usize>| {
        let [start, end] = [steps.start, steps.end].map(|step| step.min(last + 1));
        let blocks = if forward { start..end } else { last + 1 - end..last + 1 - start };
        rows.places(row, geometry.span(blocks.start).start..geometry.span(blocks.end).start)
    };
    let widest = (ahead.div_ceil(rows.classes) * rows.block).min(sums.cols());
    let buffers = backend.mailbox(count * (rows.block + 2 * widest));
    let buffers = buffers.and_then(|mailbox| Ok((mailbox, backend.allocate(count * rows.block, 1)?)));
    let (mut mailbox, mut resident) = agree(grid.comm(), buffers)?;
    let mut post = Post::new(grid.comm());
    for step in (0..=last).filter(|&step| geometry.owner(block_at(step))[1] == col) {
        let (block, mut room) = (block_at(step), mailbox.view_mut());
        let (span, diagonal) = (geometry.span(block), geometry.owner(block)[0]);
        let neighbour = |step: usize| grid.rank_at(row, geometry.owner(block_at(step))[1]);
        let (arriving, leaving) = (rows_of(step..step + ahead), rows_of(step + 1..step + 1 + ahead));
        let (mut solved, mut shared) =
            (resident.view_mut().take(span.len(), count), room.take(span.len(), count));
        let [inbox, mut outbox] = [&arriving, &leaving].map(|rows| room.take(count, rows.len()));
        post.drain()?;
        backend.finish()?;
        if step > 0 && !arriving.is_empty() {
            // SAFETY: the wait follows at once.
            unsafe { post.receive(&inbox, neighbour(step - 1)) }?;
            post.drain()?;
            backend.assign(inbox.view().into(), sums.part(0..count, arriving), Blend::ADD);
        }
        let stored = cols.places(col, span.clone());
        if row == diagonal {
            let mut own = sums.part(0..count, rows_of(step..step + 1));
            let square = store.part(stored.clone(), rows_of(step..step + 1)).with(Op::Transpose);
            backend.assign(own.view().with(Op::Transpose), solved.reborrow(), Blend::REPLACE);
            backend.solve(triangle, square, solved.reborrow());
            backend.assign(solved.view().with(Op::Transpose), own.reborrow(), Blend::REPLACE);
            backend.assign(solved.view().into(), shared.reborrow(), Blend::REPLACE);
            backend.finish()?;
        }
        grid.column.broadcast(shared.elements(), diagonal)?;
        if row != diagonal {
            backend.assign(shared.view().into(), solved.reborrow(), Blend::REPLACE);
        }
        let subtract = |sums: &mut ViewMut<'_, T>, rows: Range<usize>, post: &mut Post<'_>| {
            let (a, b) = (solved.view().with(Op::Transpose), store.part(stored.clone(), rows.clone()));
            backend
                .gemm(Product::new(a, b, sums.part(0..count, rows), Blend::subtract()), &mut || post.poll());
        };
        if !leaving.is_empty() {
            subtract(&mut sums, leaving.clone(), &mut post);
            let passed = sums.part(0..count, leaving);
            backend.assign(passed.view().into(), outbox.reborrow(), Blend::REPLACE);
            backend.scale(passed, T::ZERO);
            backend.finish()?;
            // SAFETY: the next step, or the end, waits before the mailbox is used again.
            unsafe { post.send(outbox.view(), neighbour(step + 1), Mark::default()) }?;
        }
        subtract(&mut sums, rows_of(step + 1 + ahead..last + 1), &mut post);
    }
    post.drain()?;
    backend.finish()
}
