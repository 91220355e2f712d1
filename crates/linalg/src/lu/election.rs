//! Partial pivoting across a grid column: the greatest magnitude wins, and the first row among equals.

use allfold_base::Result;

use super::Geometry;
use crate::Scalar;
use crate::pivoting::Election;
use crate::post::Post;

/// The elections of one panel.
pub(super) struct Ballot<'a, 'p> {
    pub(super) geometry: Geometry<'a>,
    /// The panel's number.
    pub(super) panel: usize,
    /// Earlier panels may still be leaving this rank.
    pub(super) post: &'a mut Post<'p>,
    /// The row of the matrix that each column elected.
    pub(super) pivots: &'a mut [u64],
    /// The first column whose pivot is zero. After a failure the remaining columns keep their own rows,
    /// and nobody is asked.
    pub(super) outcome: Result<Option<usize>>,
}

impl Ballot<'_, '_> {
    /// Returns the winner's row in the matrix and its magnitude, and leaves its elements in `row`.
    fn contest<T: Scalar>(&self, nominee: [f64; 2], row: &mut [T]) -> Result<[f64; 2]> {
        let column = &self.geometry.grid.column;
        let mut nominees = vec![[0.0; 2]; column.size()];
        column.all_gather(&nominee, nominees.as_flattened_mut())?;
        let better = |best: [f64; 2], next: [f64; 2]| {
            if next[1] > best[1] || (next[1] == best[1] && next[0] < best[0]) { next } else { best }
        };
        let winner = nominees.into_iter().reduce(better).expect("this rank took part");
        column.broadcast(row, self.geometry.rows.class_of(winner[0] as usize))?;
        Ok(winner)
    }
}

impl<T: Scalar> Election<T> for Ballot<'_, '_> {
    fn owns_top(&self) -> bool {
        self.geometry.owner(self.panel)[0] == self.geometry.row
    }

    fn is_contested(&self) -> bool {
        true
    }

    fn elect(&mut self, column: usize, nominee: Option<(usize, f64)>, row: &mut [T]) -> Option<usize> {
        if column.is_multiple_of(8) {
            self.post.poll();
        }
        let Geometry { rows, row: mine, .. } = self.geometry;
        let top = self.geometry.span(self.panel);
        let first_below = rows.below(mine, top.end);
        let in_matrix = |at: usize| match at.checked_sub(top.len()) {
            Some(below) => rows.global(mine, first_below + below),
            None => top.start + at,
        };
        // Even a column of NaN, whose magnitude is -1, beats a rank with no rows.
        let nominee = nominee.map_or([0.0, -2.0], |(at, magnitude)| [in_matrix(at) as f64, magnitude]);
        let mut pivot = top.start + column;
        self.outcome = self.outcome.clone().and_then(|singular| {
            let [winner, magnitude] = self.contest(nominee, row)?;
            pivot = winner as usize;
            Ok(singular.or((magnitude == 0.0).then_some(column)))
        });
        self.pivots[column] = pivot as u64;
        if top.contains(&pivot) {
            return Some(pivot - top.start);
        }
        (rows.class_of(pivot) == mine).then(|| top.len() + rows.below(mine, pivot) - first_below)
    }
}
