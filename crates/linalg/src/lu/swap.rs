//! Distributed `laswp`: applies a panel's row swaps to other columns, across a process column.
//!
//! The swaps reduce to two moves, each one round of messages. The pivot rows go to every rank of the process
//! column, where they become U. The rows of the top square that they displace go to where the pivot rows
//! were. Columns are pipelined in chunks: one chunk is in flight while the previous one is updated.

use std::collections::BTreeMap;
use std::ops::Range;

use allfold_core::Result;

use super::unpivoted::solve_right;
use super::{Distribution, Method};
use crate::backend::{AlphaBeta, Backend, Span};
use crate::cpu::KC;
use crate::dense::Dense;
use crate::ranges::pieces;
use crate::requests::{Fence, RequestQueue};
use crate::view::{View, ViewMut};
use crate::{Diag, Op, Scalar};

/// Rows that are sent together, packed in the order of the process rows at their other end.
struct RowBatch {
    /// The range that belongs to each process row.
    shares: Vec<Range<usize>>,
    /// The copy from this rank's rows into the batch.
    pack: Vec<Span>,
    /// The copy from the batch to where this rank needs the rows.
    unpack: Vec<Span>,
}

impl RowBatch {
    /// Each move is a process row, the local index where this rank has the row, and the local index where it
    /// needs it.
    fn new(mut moves: Vec<(usize, Option<usize>, Option<usize>)>, grid_rows: usize) -> Self {
        moves.sort_by_key(|&(grid_row, ..)| grid_row);
        let edge = |grid_row| moves.partition_point(|&(other, ..)| other < grid_row);
        let shares = (0..grid_rows).map(|grid_row| edge(grid_row)..edge(grid_row + 1)).collect();
        let (mut pack, mut unpack) = (Vec::new(), Vec::new());
        for (place, &(_, from, to)) in moves.iter().enumerate() {
            if let Some(from) = from {
                Span { from, to: place, len: 1 }.push_onto(&mut pack);
            }
            if let Some(to) = to {
                Span { from: place, to, len: 1 }.push_onto(&mut unpack);
            }
        }
        Self { shares, pack, unpack }
    }
}

/// The pivot rows and the displaced rows of one panel.
fn batches(dist: Distribution<'_>, panel: usize, pivots: &[usize]) -> [RowBatch; 2] {
    let (Distribution { rows, row: mine, .. }, top) = (dist, dist.span(panel));
    // For each row that changes, the row whose contents it ends with.
    let mut origins = BTreeMap::new();
    for (row, &pivot) in top.clone().zip(pivots) {
        let displaced = origins.get(&row).copied().unwrap_or(row);
        let chosen = origins.insert(pivot, displaced).unwrap_or(pivot);
        origins.insert(row, chosen);
    }
    let place = |row: usize| (rows.coord_of(row) == mine).then(|| rows.count_below(mine, row));
    let pivot_rows = origins
        .range(..top.end)
        .map(|(row, &from)| (rows.coord_of(from), place(from), Some(row - top.start)));
    let displaced_rows =
        origins.range(top.end..).map(|(&row, &from)| (rows.coord_of(row), place(from), place(row)));
    [pivot_rows.collect(), displaced_rows.collect()].map(|moves| RowBatch::new(moves, rows.nprocs))
}

/// The update of one chunk. It receives the chunk's rows of U and its rows below the top square, both
/// transposed.
pub(super) type Work<'w, T> =
    &'w mut dyn FnMut(View<'_, T>, ViewMut<'_, T>, &mut RequestQueue<'_>) -> Result<()>;

/// [`Backend::laswp_trsm`], or the solve alone if the `method` has no swaps.
fn swap_and_solve<T: Scalar>(
    backend: &impl Backend,
    method: Method,
    x: ViewMut<'_, T>,
    partners: &[usize],
    lower: Option<View<'_, T>>,
) {
    match (method, lower, x.rows()) {
        (Method::MixedPrecision, Some(lower), rows) => {
            solve_right(backend, Diag::Unit, lower.with(Op::Transpose), x.into_part(0..rows, 0..lower.cols()))
        }
        _ => backend.laswp_trsm(x, partners, lower),
    }
}

/// The buffers and the requests of row swaps.
pub(super) struct Swapper<'a, T: 'static, B> {
    requests: RequestQueue<'a>,
    backend: &'a B,
    dist: Distribution<'a>,
    method: Method,
    /// The most columns in a chunk.
    chunk: usize,
    /// Staging for both batches of rows, for each of two chunks.
    stagings: [Dense<T>; 2],
    /// U, on the ranks whose matrix has no place for it. A GPU has room for both chunks, since the first's product
    /// may still be running.
    upper: Dense<T>,
}

/// The columns in a chunk, out of `width` in all. A single process row needs no buffers.
///
/// Packing a chunk synchronises with a GPU. So a GPU gets two chunks, and both are packed before its first
/// product.
pub(super) fn chunk_width(grid_rows: usize, width: usize, host: bool) -> usize {
    let chunk = if host { (width / 4).clamp(KC, 8 * KC).min(width) } else { width.div_ceil(2) };
    if grid_rows == 1 { 0 } else { chunk.next_multiple_of(24) }
}

impl<'a, T: Scalar, B: Backend> Swapper<'a, T, B> {
    /// Prepares for matrices of up to `width` local columns.
    pub(super) fn new(backend: &'a B, dist: Distribution<'a>, method: Method, width: usize) -> Result<Self> {
        let chunk = chunk_width(dist.rows.nprocs, width, B::HOST);
        let room = chunk * dist.rows.block;
        let (stagings, upper) = (
            [backend.message_buffer(2 * room)?, backend.message_buffer(2 * room)?],
            backend.allocate(room, if B::HOST { 1 } else { 2 })?,
        );
        Ok(Self {
            requests: RequestQueue::new(dist.grid.comm(), backend),
            backend,
            dist,
            method,
            chunk,
            stagings,
            upper,
        })
    }

    /// Swaps the rows of the transposed matrix `x` as `pivots` say. Given the panel's top square, it
    /// also turns the pivot rows into U. It hands each finished chunk to `work`.
    pub(super) fn apply(
        &mut self,
        mut x: ViewMut<'_, T>,
        (panel, pivots): (usize, &[usize]),
        lower: Option<View<'_, T>>,
        work: Work<'_, T>,
    ) -> Result<()> {
        let (backend, dist, width, height) = (self.backend, self.dist, x.rows(), x.cols());
        let top = dist.rows.local_range(dist.row, dist.span(panel));
        if width == 0 {
            return Ok(());
        }
        if dist.rows.nprocs == 1 {
            let partners: Vec<usize> = pivots.iter().map(|pivot| pivot - top.start).collect();
            let mut x = x.into_part(0..width, top.start..height);
            swap_and_solve(backend, self.method, x.reborrow(), &partners, lower);
            let (upper, below) = x.split_cols(top.len());
            return work(upper.view(), below, &mut self.requests);
        }
        let batches = batches(dist, panel, pivots);
        let chunks: Vec<_> = pieces(0..width, self.chunk, 24).collect();
        let mut next = self.start(0, x.view().part(chunks[0].clone(), 0..height), panel, &batches)?;
        for (index, cols) in chunks.iter().enumerate() {
            let arrival = next;
            if let Some(cols) = chunks.get(index + 1) {
                next = self.start(index + 1, x.view().part(cols.clone(), 0..height), panel, &batches)?;
            }
            self.requests.wait(arrival)?;
            let (mut x, all) = (x.part(cols.clone(), 0..height), [Span { from: 0, to: 0, len: cols.len() }]);
            let mut staging = self.stagings[index % 2].view_mut();
            let [pivot_rows, displaced_rows] =
                [(); 2].map(|()| staging.take(cols.len(), pivots.len()).into_view());
            backend.copy(displaced_rows.into(), x.reborrow(), [&all, &batches[1].unpack], AlphaBeta::REPLACE);
            let (above, below) = x.split_cols(top.end);
            let mut upper = if top.is_empty() {
                let (room, slot) = (self.upper.view_mut(), if B::HOST { 0 } else { index });
                let len = room.rows();
                room.into_part(0..len, slot..slot + 1).take(cols.len(), pivots.len())
            } else {
                above.into_part(0..cols.len(), top.clone())
            };
            backend.copy(pivot_rows.into(), upper.reborrow(), [&all, &batches[0].unpack], AlphaBeta::REPLACE);
            swap_and_solve(backend, self.method, upper.reborrow(), &[], lower);
            work(upper.view(), below, &mut self.requests)?;
        }
        Ok(())
    }

    /// Sends the top square of a panel from the process row `owner` to the others, down a binomial tree. `buffer`
    /// is for messages, and has room for it.
    pub(super) fn broadcast_top(
        &mut self,
        mut top: ViewMut<'_, T>,
        owner: usize,
        buffer: &mut Dense<T>,
    ) -> Result<()> {
        let (backend, dist, ranks) = (self.backend, self.dist, self.dist.rows.nprocs);
        let (own, mut packed) =
            ((dist.row + ranks - owner) % ranks, buffer.view_mut().take(top.rows(), top.cols()));
        let peer = |offset: usize| dist.grid.rank_at((owner + offset) % ranks, dist.col);
        if own == 0 {
            backend.assign(top.view().into(), packed.reborrow(), AlphaBeta::REPLACE);
        }
        backend.finish()?;
        let first_gap = (own + 1).next_power_of_two();
        // SAFETY: nothing else touches the buffer before the queue has been drained.
        unsafe {
            if own > 0 {
                self.requests.receive(&packed, peer(own - first_gap / 2))?;
            }
            let gaps = std::iter::successors(Some(first_gap), |gap| Some(2 * gap));
            for gap in gaps.take_while(|gap| own + gap < ranks) {
                self.requests.send(packed.view(), peer(own + gap), self.requests.fence())?;
            }
        }
        self.requests.drain()?;
        if own > 0 {
            backend.assign(packed.view().into(), top.reborrow(), AlphaBeta::REPLACE);
        }
        Ok(())
    }

    /// Packs chunk `index`, and starts its messages.
    fn start(
        &mut self,
        index: usize,
        x: View<'_, T>,
        panel: usize,
        batches: &[RowBatch; 2],
    ) -> Result<Fence> {
        let (dist, width) = (self.dist, x.rows());
        let (mine, top) = (dist.row, dist.owner(panel)[0]);
        let mut staging = self.stagings[index % 2].view_mut();
        let mut packed = [(); 2].map(|()| staging.take(width, dist.span(panel).len()));
        for (batch, packed) in batches.iter().zip(&mut packed) {
            let spans = [&[Span { from: 0, to: 0, len: width }], &batch.pack[..]];
            self.backend.copy(x.into(), packed.reborrow(), spans, AlphaBeta::REPLACE);
        }
        self.backend.finish()?;
        let grid_rows = dist.rows.nprocs;
        for other in (1..grid_rows).map(|offset| (mine + offset) % grid_rows) {
            let peer = dist.grid.rank_at(other, dist.col);
            // Each message is a batch, the process row whose share of it is sent, and whether this rank
            // receives it.
            let messages = [(0, other, true), (0, mine, false)].into_iter();
            let displaced =
                [(other == top).then_some((1, mine, true)), (mine == top).then_some((1, other, false))];
            for (batch, whose, receives) in messages.chain(displaced.into_iter().flatten()) {
                let share = packed[batch].part(0..width, batches[batch].shares[whose].clone());
                if share.cols() == 0 {
                    continue;
                }
                // SAFETY: the shares are disjoint, and `apply` waits for the fence before it uses
                // them.
                unsafe {
                    if receives {
                        self.requests.receive(&share, peer)?;
                    } else {
                        self.requests.send(share.view(), peer, Fence::default())?;
                    }
                }
            }
        }
        Ok(self.requests.fence())
    }
}
