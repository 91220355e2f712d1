//! Distributed `laswp`: applies a panel's row swaps to other columns, across a process column.
//!
//! The swaps reduce to two moves, each one round of messages. The pivot rows go to every rank of the process
//! column, where they become U. The rows of the top square that they displace go to where the pivot rows
//! were. Columns are pipelined in chunks: one chunk is in flight while the previous one is updated.
//!
//! On CPUs the process column also divides the triangular solve that makes U. Each rank gets the pivot rows of only a
//! *block* of the chunk's columns, solves that, and all-gathers it in a second round.

use std::collections::BTreeMap;
use std::ops::Range;

use allfold_core::Result;
use allfold_gpu_runtime::Direction;

use super::unpivoted::solve_right;
use super::{Distribution, Method};
use crate::backend::{AlphaBeta, Backend, Span};
use crate::cpu::KC;
use crate::dense::Dense;
use crate::ranges::{pieces, share};
use crate::requests::{Fence, RequestQueue};
use crate::view::{View, ViewMut};
use crate::{Diag, Op, Scalar};

/// Chunks and their blocks have multiples of this many columns, which is whole tiles of the embedded kernels.
const UNIT: usize = 24;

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
    /// Staging for both batches of rows, for each chunk in flight.
    stagings: Vec<Dense<T>>,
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
    if grid_rows == 1 { 0 } else { chunk.next_multiple_of(UNIT) }
}

/// How many chunks are in flight or being updated at once.
pub(super) fn chunks_in_flight(host: bool) -> usize {
    if host { 3 } else { 2 }
}

/// The columns of a chunk, and how they are divided.
struct Chunk {
    index: usize,
    cols: Range<usize>,
    /// Within the chunk: the columns that each process row solves, or a single block that all of them solve.
    blocks: Vec<Range<usize>>,
    /// Covers its latest round of messages.
    arrival: Fence,
}

impl Chunk {
    fn block_of(&self, grid_row: usize) -> usize {
        grid_row % self.blocks.len()
    }

    /// Its parts of the `stagings`: each block's pivot rows, and the displaced rows. A panel has `rows` of each.
    fn buffers<'s, T: Scalar>(
        &self,
        stagings: &'s mut [Dense<T>],
        rows: usize,
    ) -> (Vec<ViewMut<'s, T>>, ViewMut<'s, T>) {
        let mut staging = stagings[self.index % stagings.len()].view_mut();
        (
            self.blocks.iter().map(|block| staging.take(block.len(), rows)).collect(),
            staging.take(self.cols.len(), rows),
        )
    }
}

/// A copy of all `len` indices.
fn all(len: usize) -> [Span; 1] {
    [Span { from: 0, to: 0, len }]
}

impl<'a, T: Scalar, B: Backend> Swapper<'a, T, B> {
    /// Prepares for matrices of up to `width` local columns.
    pub(super) fn new(backend: &'a B, dist: Distribution<'a>, method: Method, width: usize) -> Result<Self> {
        let chunk = chunk_width(dist.rows.nprocs, width, B::HOST);
        let room = chunk * dist.rows.block;
        let stagings = (0..chunks_in_flight(B::HOST))
            .map(|_| backend.message_buffer(2 * room))
            .collect::<Result<_>>()?;
        let upper = backend.allocate(room, if B::HOST { 1 } else { 2 })?;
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
        let divided_by = lower.filter(|_| B::HOST);
        let solvers = if divided_by.is_some() { dist.rows.nprocs } else { 1 };
        let chunk = |(index, cols): (usize, Range<usize>)| {
            let edge = |units: usize| cols.len().min(units * UNIT);
            let units = (0..solvers).map(|solver| share(cols.len().div_ceil(UNIT), solvers, solver));
            let blocks = units.map(|units| edge(units.start)..edge(units.end)).collect();
            Chunk { index, cols, blocks, arrival: Fence::default() }
        };
        let mut chunks: Vec<Chunk> = pieces(0..width, self.chunk, UNIT).enumerate().map(chunk).collect();
        // In each turn, one chunk starts each round of messages, and the oldest is updated.
        let rounds = if divided_by.is_some() { 2 } else { 1 };
        for turn in 0..chunks.len() + rounds {
            if let Some(chunk) = chunks.get_mut(turn) {
                chunk.arrival = self.start(chunk, x.view(), panel, &batches)?;
            }
            if let Some((lower, chunk)) =
                divided_by.zip(turn.checked_sub(1).and_then(|index| chunks.get_mut(index)))
            {
                chunk.arrival = self.solve_block(chunk, lower, &batches[0])?;
            }
            let Some(chunk) = turn.checked_sub(rounds).map(|index| &chunks[index]) else { continue };
            self.requests.wait(chunk.arrival)?;
            let (mut x, len) = (x.part(chunk.cols.clone(), 0..height), chunk.cols.len());
            let (blocks, displaced_rows) = chunk.buffers(&mut self.stagings, pivots.len());
            backend.copy(
                displaced_rows.view().into(),
                x.reborrow(),
                [&all(len), &batches[1].unpack],
                AlphaBeta::REPLACE,
            );
            let (above, below) = x.split_cols(top.end);
            let mut upper = if top.is_empty() {
                let (room, slot) = (self.upper.view_mut(), if B::HOST { 0 } else { chunk.index });
                let room_len = room.rows();
                room.into_part(0..room_len, slot..slot + 1).take(len, pivots.len())
            } else {
                above.into_part(0..len, top.clone())
            };
            if divided_by.is_some() {
                for (block, cols) in blocks.iter().zip(&chunk.blocks) {
                    backend.assign(
                        block.view().into(),
                        upper.part(cols.clone(), 0..pivots.len()),
                        AlphaBeta::REPLACE,
                    );
                }
            } else {
                backend.copy(
                    blocks[0].view().into(),
                    upper.reborrow(),
                    [&all(len), &batches[0].unpack],
                    AlphaBeta::REPLACE,
                );
                swap_and_solve(backend, self.method, upper.reborrow(), &[], lower);
            }
            work(upper.view(), below, &mut self.requests)?;
        }
        Ok(())
    }

    /// Turns this rank's block of the `pivot_rows` into U, and starts the all-gather of the blocks.
    fn solve_block(&mut self, chunk: &Chunk, lower: View<'_, T>, pivot_rows: &RowBatch) -> Result<Fence> {
        self.requests.wait(chunk.arrival)?;
        let (backend, dist, rows) = (self.backend, self.dist, lower.cols());
        let (mut blocks, _) = chunk.buffers(&mut self.stagings, rows);
        let own = &mut blocks[dist.row];
        let mut solved = self.upper.view_mut().take(own.rows(), rows);
        backend.copy(
            own.view().into(),
            solved.reborrow(),
            [&all(own.rows()), &pivot_rows.unpack],
            AlphaBeta::REPLACE,
        );
        swap_and_solve(backend, self.method, solved.reborrow(), &[], Some(lower));
        backend.assign(solved.view().into(), own.reborrow(), AlphaBeta::REPLACE);
        for other in other_rows(dist) {
            // SAFETY: the blocks are disjoint, and `apply` waits for the fence before it uses them.
            unsafe {
                post(
                    &mut self.requests,
                    Direction::Receive,
                    &blocks[other],
                    dist.grid.rank_at(other, dist.col),
                )?;
                post(
                    &mut self.requests,
                    Direction::Send,
                    &blocks[dist.row],
                    dist.grid.rank_at(other, dist.col),
                )?;
            }
        }
        Ok(self.requests.fence())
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

    /// Packs a chunk of `x`, and starts its first round of messages.
    fn start(
        &mut self,
        chunk: &Chunk,
        x: View<'_, T>,
        panel: usize,
        [pivots, displaced]: &[RowBatch; 2],
    ) -> Result<Fence> {
        let (backend, dist, x) = (self.backend, self.dist, x.part(chunk.cols.clone(), 0..x.cols()));
        let (mine, top) = (dist.row, dist.owner(panel)[0]);
        let (mut blocks, mut displaced_rows) = chunk.buffers(&mut self.stagings, dist.span(panel).len());
        for (block, cols) in blocks.iter_mut().zip(&chunk.blocks) {
            let cols = [Span { from: cols.start, to: 0, len: cols.len() }];
            backend.copy(x.into(), block.reborrow(), [&cols, &pivots.pack], AlphaBeta::REPLACE);
        }
        backend.copy(
            x.into(),
            displaced_rows.reborrow(),
            [&all(x.rows()), &displaced.pack],
            AlphaBeta::REPLACE,
        );
        backend.finish()?;
        for other in other_rows(dist) {
            let mut post_share = |direction, packed: &mut ViewMut<'_, T>, share: &Range<usize>| {
                let share = packed.part(0..packed.rows(), share.clone());
                // SAFETY: the shares are disjoint, and `apply` waits for the fence before it uses them.
                unsafe { post(&mut self.requests, direction, &share, dist.grid.rank_at(other, dist.col)) }
            };
            post_share(Direction::Receive, &mut blocks[chunk.block_of(mine)], &pivots.shares[other])?;
            post_share(Direction::Send, &mut blocks[chunk.block_of(other)], &pivots.shares[mine])?;
            if other == top {
                post_share(Direction::Receive, &mut displaced_rows, &displaced.shares[mine])?;
            } else if mine == top {
                post_share(Direction::Send, &mut displaced_rows, &displaced.shares[other])?;
            }
        }
        Ok(self.requests.fence())
    }
}

/// The other process rows, starting after this rank's.
fn other_rows(dist: Distribution<'_>) -> impl Iterator<Item = usize> + use<> {
    (dist.row + 1..dist.rows.nprocs).chain(0..dist.row)
}

/// Sends or receives `buffer`, unless it is empty.
///
/// # Safety
/// Nothing else touches it until the queue has been waited for.
unsafe fn post<T: Scalar>(
    requests: &mut RequestQueue<'_>,
    direction: Direction,
    buffer: &ViewMut<'_, T>,
    peer: usize,
) -> Result<()> {
    // SAFETY: the caller leaves the buffer to the message.
    unsafe {
        match direction {
            _ if buffer.rows() == 0 || buffer.cols() == 0 => Ok(()),
            Direction::Receive => requests.receive(buffer, peer),
            Direction::Send => requests.send(buffer.view(), peer, Fence::default()),
        }
    }
}
