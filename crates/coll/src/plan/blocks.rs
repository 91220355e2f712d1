//! How a buffer is divided among the ranks.

use std::ops::Range;

/// One range of elements for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocks<'a> {
    /// This many elements each, in rank order.
    Even(usize),
    /// With a count and an offset for each rank. Only in an all-to-all may the blocks be out of order, or
    /// have gaps.
    Listed {
        /// By rank: elements in its block.
        counts: &'a [usize],
        /// By rank: the element at which its block starts.
        offsets: &'a [usize],
    },
}

impl Blocks<'_> {
    /// Elements in the block of `rank`.
    pub fn count(&self, rank: usize) -> usize {
        self.of(rank).len()
    }

    /// The block of `rank`.
    pub fn of(&self, rank: usize) -> Range<usize> {
        match *self {
            Self::Even(count) => rank * count..(rank + 1) * count,
            Self::Listed { counts, offsets } => offsets[rank]..offsets[rank] + counts[rank],
        }
    }

    /// The range that covers the blocks of consecutive `ranks`.
    pub(super) fn spanning(&self, ranks: Range<usize>) -> Range<usize> {
        self.of(ranks.start).start..self.of(ranks.end - 1).end
    }

    /// The ranks whose blocks have elements in `wanted`, each with those elements.
    pub(super) fn covering(&self, wanted: &Range<usize>, ranks: usize) -> Vec<(usize, Range<usize>)> {
        let first = match *self {
            Self::Even(count) => wanted.start / count.max(1),
            Self::Listed { offsets, .. } => offsets.partition_point(|&offset| offset <= wanted.start) - 1,
        };
        let touching = (first..ranks).take_while(|&rank| self.of(rank).start < wanted.end);
        touching
            .map(|rank| (rank, overlap(&self.of(rank), wanted)))
            .filter(|(_, run)| !run.is_empty())
            .collect()
    }
}

/// The intersection of two ranges.
pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Part `index` of `whole`, cut into `parts` that differ by at most one element.
pub(super) fn part(whole: &Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let (each, extra) = (whole.len() / parts, whole.len() % parts);
    let edge = |index: usize| whole.start + index * each + index.min(extra);
    edge(index)..edge(index + 1)
}
