//! The pivot search across a process column. The greatest magnitude wins, and the first row among equals.

use allfold_core::Result;

use super::Distribution;
use crate::Scalar;
use crate::pivoting::PivotSearch;
use crate::requests::RequestQueue;

/// Up to this many bytes from all ranks together, each sends its candidate's row with the candidate. That saves
/// a second exchange.
const GATHERED_ROWS_BYTES: usize = 32 << 10;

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
pub(super) struct Candidate {
    /// The global index.
    pub row: usize,
    pub magnitude: f64,
}

impl Candidate {
    /// What a rank with no rows offers. It loses even to a column of NaN, whose magnitude is -1.
    pub(super) const NONE: Self = Self { row: 0, magnitude: -2.0 };

    fn beats(self, other: Self) -> bool {
        self.magnitude > other.magnitude || (self.magnitude == other.magnitude && self.row < other.row)
    }
}

impl Distribution<'_> {
    /// Returns the best candidate of the process column, and leaves that row's elements in `row`.
    pub(super) fn reduce_candidates<T: Scalar>(&self, own: Candidate, row: &mut [T]) -> Result<Candidate> {
        let column = &self.grid.column;
        let has_rows = column.size() * size_of_val(row) <= GATHERED_ROWS_BYTES;
        let header = [own.row as f64, own.magnitude];
        let elements = if has_rows { bytemuck::cast_slice(row) } else { &[] };
        let message: Vec<u8> = [bytemuck::bytes_of(&header), elements].concat();
        let mut all = vec![0; column.size() * message.len()];
        column.all_gather(&message, &mut all)?;
        let decode = |message| {
            let (header, elements) = <[u8]>::split_at(message, size_of_val(&header));
            let [row, magnitude]: [f64; 2] = bytemuck::pod_read_unaligned(header);
            (Candidate { row: row as usize, magnitude }, elements)
        };
        let candidates = all.chunks(message.len()).map(decode);
        let best = candidates.reduce(|best, next| if next.0.beats(best.0) { next } else { best });
        let (winner, elements) = best.expect("this rank took part");
        if has_rows {
            bytemuck::cast_slice_mut(row).copy_from_slice(elements);
        } else {
            column.broadcast(row, self.rows.coord_of(winner.row))?;
        }
        Ok(winner)
    }

    /// The global index of row `at` of this rank's copy of `panel`.
    pub(super) fn row_in_matrix(&self, panel: usize, at: usize) -> usize {
        let top = self.span(panel);
        match at.checked_sub(top.len()) {
            Some(below) => self.rows.global(self.row, self.rows.count_below(self.row, top.end) + below),
            None => top.start + at,
        }
    }

    /// The inverse of [`row_in_matrix`](Self::row_in_matrix), if this rank's copy has the row.
    pub(super) fn row_in_panel(&self, panel: usize, row: usize) -> Option<usize> {
        let top = self.span(panel);
        if top.contains(&row) {
            return Some(row - top.start);
        }
        let below = || self.rows.count_below(self.row, row) - self.rows.count_below(self.row, top.end);
        (self.rows.coord_of(row) == self.row).then(|| top.len() + below())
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
        let (dist, panel) = (self.dist, self.panel);
        let in_matrix = |(at, magnitude)| Candidate { row: dist.row_in_matrix(panel, at), magnitude };
        let candidate = candidate.map_or(Candidate::NONE, in_matrix);
        let mut pivot = dist.span(panel).start + column;
        if let Ok(singular) = self.outcome {
            match dist.reduce_candidates(candidate, row) {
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
        dist.row_in_panel(panel, pivot)
    }
}
