//! Forward and back substitution, with the triangular matrix stationary.
//!
//! Each rank has partial sums for its rows of the right-hand sides. A process column that has solved a block
//! first updates the rows that the next Q - 1 blocks need, and sends those sums on. So the process columns do
//! the bulk of their updates in parallel.

use std::ops::Range;

use allfold_coll::agree;
use allfold_core::Result;

use super::Distribution;
use crate::Scalar;
use crate::backend::{AlphaBeta, Backend, GemmArgs, Triangle};
use crate::requests::{Fence, RequestQueue};
use crate::view::{Op, View, ViewMut};

/// Solves with one triangle of the transposed matrix `store`.
///
/// `sums` has a column for each local row. On entry, a block of the right-hand sides is in the process column
/// of its own diagonal block, or in that of the block that is solved first. On return, each block of the
/// solution is on the rank of its diagonal block. All other elements are zero, both times.
pub(super) fn substitute<T: Scalar, B: Backend>(
    backend: &B,
    dist: Distribution<'_>,
    triangle: Triangle,
    store: View<'_, T>,
    mut sums: ViewMut<'_, T>,
) -> Result<()> {
    let Distribution { grid, rows, cols, row, col } = dist;
    let (count, forward, ahead) = (sums.rows(), triangle == Triangle::UnitLower, cols.nprocs - 1);
    // The last block may be empty: it is the one that holds a column added to the matrix.
    let last = rows.len / rows.block;
    let block_at = |step: usize| if forward { step } else { last - step };
    // This rank's rows in the blocks of `steps`.
    let rows_of = |steps: Range<usize>| {
        let [start, end] = [steps.start, steps.end].map(|step| step.min(last + 1));
        let blocks = if forward { start..end } else { last + 1 - end..last + 1 - start };
        rows.local_range(row, dist.span(blocks.start).start..dist.span(blocks.end).start)
    };
    let widest = (ahead.div_ceil(rows.nprocs) * rows.block).min(sums.cols());
    let buffers = backend.host_staging(count * (rows.block + 2 * widest));
    let buffers = buffers.and_then(|staging| Ok((staging, backend.allocate(count * rows.block, 1)?)));
    let (mut staging, mut resident) = agree(grid.comm(), buffers)?;
    let mut requests = RequestQueue::on_host(grid.comm());
    for step in (0..=last).filter(|&step| dist.owner(block_at(step))[1] == col) {
        let (block, mut buffer) = (block_at(step), staging.view_mut());
        let (span, diagonal) = (dist.span(block), dist.owner(block)[0]);
        let neighbour = |step: usize| grid.rank_at(row, dist.owner(block_at(step))[1]);
        let (arriving, leaving) = (rows_of(step..step + ahead), rows_of(step + 1..step + 1 + ahead));
        let (mut solved, mut shared) =
            (resident.view_mut().take(span.len(), count), buffer.take(span.len(), count));
        let [inbox, mut outbox] = [&arriving, &leaving].map(|rows| buffer.take(count, rows.len()));
        requests.drain()?;
        backend.finish()?;
        if step > 0 && !arriving.is_empty() {
            // SAFETY: `inbox` is host memory, and the next line waits for the receive.
            unsafe { requests.receive(&inbox, neighbour(step - 1)) }?;
            requests.drain()?;
            backend.assign(inbox.view().into(), sums.part(0..count, arriving), AlphaBeta::ADD);
        }
        let stored = cols.local_range(col, span.clone());
        if row == diagonal {
            let mut own = sums.part(0..count, rows_of(step..step + 1));
            let square = store.part(stored.clone(), rows_of(step..step + 1)).with(Op::Transpose);
            backend.assign(own.view().with(Op::Transpose), solved.reborrow(), AlphaBeta::REPLACE);
            backend.trsm(triangle, square, solved.reborrow());
            backend.assign(solved.view().with(Op::Transpose), own.reborrow(), AlphaBeta::REPLACE);
            backend.assign(solved.view().into(), shared.reborrow(), AlphaBeta::REPLACE);
            backend.finish()?;
        }
        grid.column.broadcast(shared.elements(), diagonal)?;
        if row != diagonal {
            backend.assign(shared.view().into(), solved.reborrow(), AlphaBeta::REPLACE);
        }
        let subtract = |sums: &mut ViewMut<'_, T>, rows: Range<usize>, requests: &mut RequestQueue<'_>| {
            let (a, b) = (solved.view().with(Op::Transpose), store.part(stored.clone(), rows.clone()));
            backend.gemm(GemmArgs::new(a, b, sums.part(0..count, rows), AlphaBeta::subtract()), &mut || {
                requests.poll()
            });
        };
        if !leaving.is_empty() {
            subtract(&mut sums, leaving.clone(), &mut requests);
            let passed = sums.part(0..count, leaving);
            backend.assign(passed.view().into(), outbox.reborrow(), AlphaBeta::REPLACE);
            backend.scale(passed, T::ZERO);
            backend.finish()?;
            // SAFETY: `outbox` is host memory. The next step, or the end, waits for the send before it is
            // reused.
            unsafe { requests.send(outbox.view(), neighbour(step + 1), Fence::default()) }?;
        }
        subtract(&mut sums, rows_of(step + 1 + ahead..last + 1), &mut requests);
    }
    requests.drain()?;
    backend.finish()
}
