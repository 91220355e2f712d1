//! The pivot search across a process column. The greatest magnitude wins, and the first row among equals.

use allfold_core::Result;

use super::Distribution;
use crate::Scalar;
use crate::pivoting::PivotSearch;
use crate::requests::RequestQueue;

/// The pivot searches of one panel that spans several ranks.
pub(super) struct DistributedPivot<'a, 'p> {
    pub(super) dist: Distribution<'a>,
    /// The panel's number.
    pub(super) panel: usize,
    /// Earlier panels may still be in flight, and need progress.
    pub(super) requests: &'a mut RequestQueue<'p>,
    /// The global pivot row of each column.
    pub(super) pivots: &'a mut [u64],
    /// The first column whose pivot is zero. After an error, the remaining columns keep their own rows,
    /// without communication.
    pub(super) outcome: Result<Option<usize>>,
}

impl DistributedPivot<'_, '_> {
    /// Finds the best candidate of the process column. Returns its global row and its magnitude, and leaves
    /// that row's elements in `row`.
    fn reduce_candidates<T: Scalar>(&self, candidate: [f64; 2], row: &mut [T]) -> Result<[f64; 2]> {
        let column = &self.dist.grid.column;
        let mut candidates = vec![[0.0; 2]; column.size()];
        column.all_gather(&candidate, candidates.as_flattened_mut())?;
        let better = |best: [f64; 2], next: [f64; 2]| {
            if next[1] > best[1] || (next[1] == best[1] && next[0] < best[0]) { next } else { best }
        };
        let winner = candidates.into_iter().reduce(better).expect("this rank took part");
        column.broadcast(row, self.dist.rows.coord_of(winner[0] as usize))?;
        Ok(winner)
    }
}

impl<T: Scalar> PivotSearch<T> for DistributedPivot<'_, '_> {
    fn owns_top(&self) -> bool {
        self.dist.owner(self.panel)[0] == self.dist.row
    }

    fn is_distributed(&self) -> bool {
        true
    }

    fn choose(&mut self, column: usize, candidate: Option<(usize, f64)>, row: &mut [T]) -> Option<usize> {
        if column.is_multiple_of(8) {
            self.requests.poll();
        }
        let Distribution { rows, row: mine, .. } = self.dist;
        let top = self.dist.span(self.panel);
        let first_below = rows.count_below(mine, top.end);
        let in_matrix = |at: usize| match at.checked_sub(top.len()) {
            Some(below) => rows.global(mine, first_below + below),
            None => top.start + at,
        };
        // A rank with no rows offers -2, which loses even to a column of NaN, whose magnitude is -1.
        let candidate = candidate.map_or([0.0, -2.0], |(at, magnitude)| [in_matrix(at) as f64, magnitude]);
        let mut pivot = top.start + column;
        self.outcome = self.outcome.clone().and_then(|singular| {
            let [winner, magnitude] = self.reduce_candidates(candidate, row)?;
            pivot = winner as usize;
            Ok(singular.or((magnitude == 0.0).then_some(column)))
        });
        self.pivots[column] = pivot as u64;
        if top.contains(&pivot) {
            return Some(pivot - top.start);
        }
        (rows.coord_of(pivot) == mine).then(|| top.len() + rows.count_below(mine, pivot) - first_below)
    }
}
