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

/// One rank's best row for a pivot.
#[derive(Clone, Copy)]
struct Candidate {
    /// The global index.
    row: usize,
    magnitude: f64,
}

impl Candidate {
    /// What a rank with no rows offers. It loses even to a column of NaN, whose magnitude is -1.
    const NONE: Self = Self { row: 0, magnitude: -2.0 };

    fn beats(self, other: Self) -> bool {
        self.magnitude > other.magnitude || (self.magnitude == other.magnitude && self.row < other.row)
    }
}

impl DistributedPivot<'_, '_> {
    /// Returns the best candidate of the process column, and leaves that row's elements in `row`.
    fn reduce_candidates<T: Scalar>(&self, own: Candidate, row: &mut [T]) -> Result<Candidate> {
        let column = &self.dist.grid.column;
        let mut all = vec![[0.0; 2]; column.size()];
        column.all_gather(&[own.row as f64, own.magnitude], all.as_flattened_mut())?;
        let candidates = all.into_iter().map(|[row, magnitude]| Candidate { row: row as usize, magnitude });
        let winner = candidates
            .reduce(|best, next| if next.beats(best) { next } else { best })
            .expect("this rank took part");
        column.broadcast(row, self.dist.rows.coord_of(winner.row))?;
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
        let candidate =
            candidate.map_or(Candidate::NONE, |(at, magnitude)| Candidate { row: in_matrix(at), magnitude });
        let mut pivot = top.start + column;
        if let Ok(singular) = self.outcome {
            match self.reduce_candidates(candidate, row) {
                Ok(winner) => {
                    pivot = winner.row;
                    if winner.magnitude == 0.0 && singular.is_none() {
                        self.outcome = Ok(Some(column));
                    }
                }
                Err(cause) => self.outcome = Err(cause),
            }
        }
        self.pivots[column] = pivot as u64;
        if top.contains(&pivot) {
            return Some(pivot - top.start);
        }
        (rows.coord_of(pivot) == mine).then(|| top.len() + rows.count_below(mine, pivot) - first_below)
    }
}
