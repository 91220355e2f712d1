//! Applying a panel's row swaps to other columns, across a grid column.
//!
//! The swaps come down to two movements: the pivot rows go to every rank of the grid column, where they
//! become U, and the rows of the top square that they displace go to the places that they left. Each is
//! one round of messages. Columns go in chunks, and one chunk travels while the one before is worked on.

use std::collections::BTreeMap;
use std::ops::Range;

use allfold_base::Result;

use super::Geometry;
use crate::Scalar;
use crate::backend::{Backend, Blend, Span};
use crate::cpu::DEPTH;
use crate::dense::Dense;
use crate::post::{Mark, Post};
use crate::ranges::pieces;
use crate::view::{View, ViewMut};

/// Rows that travel together, packed in the order of the grid rows at their other end.
struct Bundle {
    /// Where each grid row's share lies.
    shares: Vec<Range<usize>>,
    /// From this rank's rows into the bundle.
    pack: Vec<Span>,
    /// From the bundle to where this rank needs them.
    unpack: Vec<Span>,
}

impl Bundle {
    /// Each move is a grid row, the place where this rank has the row, and the place where it needs it.
    fn new(mut moves: Vec<(usize, Option<usize>, Option<usize>)>, grid_rows: usize) -> Self {
        moves.sort_by_key(|&(grid_row, ..)| grid_row);
        let edge = |grid_row| moves.partition_point(|&(other, ..)| other < grid_row);
        let shares = (0..grid_rows).map(|grid_row| edge(grid_row)..edge(grid_row + 1)).collect();
        let (mut pack, mut unpack) = (Vec::new(), Vec::new());
        for (place, &(_, from, to)) in moves.iter().enumerate() {
            from.into_iter().for_each(|from| Span { from, to: place, len: 1 }.push_onto(&mut pack));
            to.into_iter().for_each(|to| Span { from: place, to, len: 1 }.push_onto(&mut unpack));
        }
        Self { shares, pack, unpack }
    }
}

/// The pivot rows and the displaced rows of one panel.
fn bundles(geometry: Geometry<'_>, panel: usize, pivots: &[usize]) -> [Bundle; 2] {
    let (Geometry { rows, row: mine, .. }, top) = (geometry, geometry.span(panel));
    // For each row that changes, the row whose contents it ends with.
    let mut origins = BTreeMap::new();
    for (row, &pivot) in top.clone().zip(pivots) {
        let displaced = origins.get(&row).copied().unwrap_or(row);
        let elected = origins.insert(pivot, displaced).unwrap_or(pivot);
        origins.insert(row, elected);
    }
    let place = |row: usize| (rows.class_of(row) == mine).then(|| rows.below(mine, row));
    let rising = origins
        .range(..top.end)
        .map(|(row, &from)| (rows.class_of(from), place(from), Some(row - top.start)));
    let sinking = origins.range(top.end..).map(|(&row, &from)| (rows.class_of(row), place(from), place(row)));
    [rising.collect(), sinking.collect()].map(|moves| Bundle::new(moves, rows.classes))
}

/// The rows of U for some columns, and those columns below the top square. Both are transposed.
pub(super) type Work<'w, T> = &'w mut dyn FnMut(View<'_, T>, ViewMut<'_, T>, &mut Post<'_>) -> Result<()>;

/// The buffers and the traffic of swaps.
pub(super) struct Swapper<'a, T: 'static, B> {
    post: Post<'a>,
    backend: &'a B,
    geometry: Geometry<'a>,
    /// The most columns in a chunk.
    chunk: usize,
    /// For two chunks, room for both bundles.
    mailboxes: [Dense<T>; 2],
    /// U, on the ranks whose matrix has no place for it.
    upper: Dense<T>,
}

/// The columns in a chunk when there are `width` in all. A single grid row needs no buffers.
///
/// Packing a chunk waits for a device. With only two, both are packed before its first product.
pub(super) fn chunk_width(grid_rows: usize, width: usize, host: bool) -> usize {
    let chunk = if host { (width / 8).clamp(DEPTH, 8 * DEPTH).min(width) } else { width.div_ceil(2) };
    if grid_rows == 1 { 0 } else { chunk.next_multiple_of(24) }
}

impl<'a, T: Scalar, B: Backend> Swapper<'a, T, B> {
    /// Prepares for matrices of up to `width` local columns.
    pub(super) fn new(backend: &'a B, geometry: Geometry<'a>, width: usize) -> Result<Self> {
        let chunk = chunk_width(geometry.rows.classes, width, B::HOST);
        let room = chunk * geometry.rows.block;
        let (mailboxes, upper) =
            ([backend.mailbox(2 * room)?, backend.mailbox(2 * room)?], backend.allocate(room, 1)?);
        Ok(Self { post: Post::new(geometry.grid.comm()), backend, geometry, chunk, mailboxes, upper })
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
        let (backend, geometry, width, height) = (self.backend, self.geometry, x.rows(), x.cols());
        let top = geometry.rows.places(geometry.row, geometry.span(panel));
        if width == 0 {
            return Ok(());
        }
        if geometry.rows.classes == 1 {
            let partners: Vec<usize> = pivots.iter().map(|pivot| pivot - top.start).collect();
            let mut x = x.into_part(0..width, top.start..height);
            backend.swap_and_solve(x.reborrow(), &partners, lower);
            let (upper, below) = x.split_cols(top.len());
            return work(upper.view(), below, &mut self.post);
        }
        let bundles = bundles(geometry, panel, pivots);
        let chunks: Vec<_> = pieces(0..width, self.chunk, 24).collect();
        let mut next = self.start(0, x.view().part(chunks[0].clone(), 0..height), panel, &bundles)?;
        for (index, cols) in chunks.iter().enumerate() {
            let arrival = next;
            if let Some(cols) = chunks.get(index + 1) {
                next = self.start(index + 1, x.view().part(cols.clone(), 0..height), panel, &bundles)?;
            }
            self.post.wait(arrival)?;
            let (mut x, all) = (x.part(cols.clone(), 0..height), [Span { from: 0, to: 0, len: cols.len() }]);
            let mut mailbox = self.mailboxes[index % 2].view_mut();
            let [risen, sunk] = [(); 2].map(|()| mailbox.take(cols.len(), pivots.len()).into_view());
            backend.copy(sunk.into(), x.reborrow(), [&all, &bundles[1].unpack], Blend::REPLACE);
            let (above, below) = x.split_cols(top.end);
            let mut upper = match top.is_empty() {
                true => self.upper.view_mut().take(cols.len(), pivots.len()),
                false => above.into_part(0..cols.len(), top.clone()),
            };
            backend.copy(risen.into(), upper.reborrow(), [&all, &bundles[0].unpack], Blend::REPLACE);
            backend.swap_and_solve(upper.reborrow(), &[], lower);
            work(upper.view(), below, &mut self.post)?;
        }
        Ok(())
    }

    /// Packs chunk `index`, and starts its messages.
    fn start(&mut self, index: usize, x: View<'_, T>, panel: usize, bundles: &[Bundle; 2]) -> Result<Mark> {
        let (geometry, width) = (self.geometry, x.rows());
        let (mine, top) = (geometry.row, geometry.owner(panel)[0]);
        let mut mailbox = self.mailboxes[index % 2].view_mut();
        let mut packed = [(); 2].map(|()| mailbox.take(width, geometry.span(panel).len()));
        for (bundle, packed) in bundles.iter().zip(&mut packed) {
            let spans = [&[Span { from: 0, to: 0, len: width }], &bundle.pack[..]];
            self.backend.copy(x.into(), packed.reborrow(), spans, Blend::REPLACE);
        }
        self.backend.finish()?;
        let grid_rows = geometry.rows.classes;
        for other in (1..grid_rows).map(|offset| (mine + offset) % grid_rows) {
            let peer = geometry.grid.rank_at(other, geometry.col);
            // A bundle, whose share of it, and whether that comes or goes.
            let messages = [(0, other, true), (0, mine, false)].into_iter();
            let displaced =
                [(other == top).then_some((1, mine, true)), (mine == top).then_some((1, other, false))];
            for (bundle, whose, comes) in messages.chain(displaced.into_iter().flatten()) {
                let share = packed[bundle].part(0..width, bundles[bundle].shares[whose].clone());
                // SAFETY: shares are disjoint, and `apply` waits for the mark before it uses the mailbox.
                unsafe {
                    match comes {
                        _ if share.cols() == 0 => {}
                        true => self.post.receive(&share, peer)?,
                        false => self.post.send(share.view(), peer, Mark::default())?,
                    }
                }
            }
        }
        Ok(self.post.mark())
    }
}
