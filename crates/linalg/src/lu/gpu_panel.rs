//! A panel that spans a process column, on the GPUs. The pivots are those of partial pivoting, as on the CPU.
//!
//! The recursion is that of a panel on one GPU. Within a leaf, only the candidates' elements in the leaf's columns
//! pass between the ranks. The whole pivot rows follow after it, in one all-gather.

use std::collections::BTreeMap;
use std::ops::Range;

use allfold_core::Result;

use super::Distribution;
use super::pivot_search::Candidate;
use crate::backend::{AlphaBeta, Backend, Span};
use crate::dense::Dense;
use crate::requests::RequestQueue;
use crate::view::{Op, ViewMut};
use crate::{GpuBackend, Scalar};

/// The factorisation of one panel.
pub(super) struct GpuPanel<'a, 'p, T: 'static> {
    pub(super) gpu: &'a GpuBackend,
    pub(super) dist: Distribution<'a>,
    /// The panel's number.
    pub(super) panel: usize,
    /// Earlier panels may still be in flight, and need progress.
    pub(super) requests: &'a mut RequestQueue<'p>,
    /// Host staging for twice the rows of a leaf.
    pub(super) staging: &'a mut Dense<T>,
    /// The global pivot row of each column.
    pub(super) pivots: &'a mut [u64],
}

impl<T: Scalar> GpuPanel<'_, '_, T> {
    /// Factors `matrix`, whose top square is the same on all ranks. Returns the first column whose pivot is zero.
    pub(super) fn factor(mut self, mut matrix: ViewMut<'_, T>) -> Result<Option<usize>> {
        let (gpu, width, mut outcome) = (self.gpu, matrix.cols(), Ok(None));
        gpu.recurse(&mut matrix, 0..width, &mut |matrix, cols| {
            if let Ok(earlier) = outcome {
                outcome = self.factor_leaf(matrix, cols).map(|singular| earlier.or(singular));
            }
        });
        outcome
    }

    fn factor_leaf(&mut self, matrix: &mut ViewMut<'_, T>, cols: Range<usize>) -> Result<Option<usize>> {
        let (dist, panel) = (self.dist, self.panel);
        let first_candidate = if dist.owner(panel)[0] == dist.row { 0 } else { matrix.cols() };
        let (mut winners, mut outcome) = (Vec::new(), Ok(()));
        self.requests.poll();
        self.gpu.factor_shared_leaf(matrix, cols.clone(), first_candidate, &mut |candidate, row| {
            let in_matrix = |(at, magnitude)| Candidate { row: dist.row_in_matrix(panel, at), magnitude };
            let own = candidate.map_or(Candidate::NONE, in_matrix);
            // After an error the kernel still needs its answers, to end.
            if outcome.is_ok() {
                outcome = dist.reduce_candidates(own, row).map(|winner| winners.push(winner));
            }
            outcome.is_ok()
                && candidate.is_some()
                && winners.last().is_some_and(|winner| winner.row == own.row)
        })?;
        outcome?;
        let rows: Vec<usize> = winners.iter().map(|winner| winner.row).collect();
        let displaced = self.note_swaps(cols.start, &rows);
        self.move_rows(matrix, cols.start, &rows, &displaced)?;
        Ok(winners.iter().position(|winner| winner.magnitude == 0.0).map(|col| cols.start + col))
    }

    /// Records the swaps that bring `rows` to the diagonal, from column `first` on. Returns the rows of the panel
    /// that they displace from there, each with its new place, if that is on this rank.
    fn note_swaps(&mut self, first: usize, rows: &[usize]) -> Vec<Span> {
        let start = self.dist.span(self.panel).start;
        // For each place that has changed, the row that is in it.
        let mut origins = BTreeMap::new();
        for (col, &row) in (first..).zip(rows) {
            let place = origins.iter().find(|(_, origin)| **origin == row).map_or(row, |(&place, _)| place);
            let displaced = origins.get(&(start + col)).copied().unwrap_or(start + col);
            origins.insert(place, displaced);
            origins.insert(start + col, row);
            self.pivots[col] = place as u64;
        }
        let to_span = |(&place, &origin): (&usize, &usize)| {
            Some(Span { from: origin - start, to: self.dist.row_in_panel(self.panel, place)?, len: 1 })
        };
        origins.range(start + first + rows.len()..).filter_map(to_span).collect()
    }

    /// Brings the pivot `rows` from their ranks to the diagonal, after moving the `displaced` rows out of the way.
    fn move_rows(
        &mut self,
        matrix: &mut ViewMut<'_, T>,
        first: usize,
        rows: &[usize],
        displaced: &[Span],
    ) -> Result<()> {
        let (gpu, dist, width) = (self.gpu, self.dist, matrix.cols());
        let all = [Span { from: 0, to: 0, len: width }];
        // The rows are gathered in the order of the process rows, each as a column.
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|&index| dist.rows.coord_of(rows[index]));
        let (mut counts, mut pack, mut unpack) = (vec![0; dist.rows.nprocs], Vec::new(), Vec::new());
        for (place, &index) in order.iter().enumerate() {
            let owner = dist.rows.coord_of(rows[index]);
            counts[owner] += width;
            unpack.push(Span { from: place, to: first + index, len: 1 });
            if owner == dist.row {
                let from = dist.row_in_panel(self.panel, rows[index]).expect("this rank has its own rows");
                pack.push(Span { from, to: pack.len(), len: 1 });
            }
        }
        let mut staging = self.staging.view_mut();
        let (mut own, mut gathered) = (staging.take(width, pack.len()), staging.take(width, rows.len()));
        gpu.copy(matrix.view().with(Op::Transpose), own.reborrow(), [&all, &pack], AlphaBeta::REPLACE);
        let (diagonal, below) = matrix.reborrow().split_rows(first + rows.len());
        let displaced: Vec<Span> =
            displaced.iter().map(|&span| Span { to: span.to - diagonal.rows(), ..span }).collect();
        gpu.copy(diagonal.view().into(), below, [&displaced, &all], AlphaBeta::REPLACE);
        gpu.finish()?;
        dist.grid.column.all_gather_v(own.elements(), gathered.elements(), &counts)?;
        gpu.copy(gathered.view().with(Op::Transpose), diagonal, [&unpack, &all], AlphaBeta::REPLACE);
        Ok(())
    }
}
