//! The distribution of one dimension of a matrix.
//!
//! Each index belongs to a *coordinate*: a process row or column of a block-cyclic layout, a block row or
//! column of a general one, or a part of a product's partition.

use std::ops::Range;
use std::sync::Arc;

use crate::ranges::share;

/// A block-cyclic distribution of one dimension, as in ScaLAPACK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cyclic {
    /// How many indices there are.
    pub len: usize,
    /// The length of the first block, at least 1.
    pub first: usize,
    /// The length of the others, at least 1.
    pub block: usize,
    /// How many processes the blocks are distributed over.
    pub nprocs: usize,
    /// The coordinate of the first block: ScaLAPACK's `RSRC` or `CSRC`.
    pub source: usize,
}

/// Indices that are consecutive both globally and locally.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) coord: usize,
    /// The local index of the first.
    pub(crate) local: usize,
    pub(crate) len: usize,
}

impl Cyclic {
    /// Equal blocks, the first at coordinate 0.
    pub fn new(len: usize, block: usize, nprocs: usize) -> Self {
        let block = block.min(len).max(1);
        Self { len, first: block, block, nprocs, source: 0 }
    }

    /// The number of the block that holds `index`, and the index at which that block ends.
    fn block_of(&self, index: usize) -> (usize, usize) {
        let number = index.checked_sub(self.first).map_or(0, |past| past / self.block + 1);
        (number, self.first + number * self.block)
    }

    /// The coordinate that holds `index`: ScaLAPACK's `indxg2p`.
    pub(crate) fn coord_of(&self, index: usize) -> usize {
        (self.block_of(index).0 + self.source) % self.nprocs
    }

    /// How many indices below `index` belong to `coord`: ScaLAPACK's `numroc`.
    pub fn count_below(&self, coord: usize, index: usize) -> usize {
        let (turn, (number, end)) = (self.turn(coord), self.block_of(index));
        if number == 0 {
            return if turn == 0 { index } else { 0 };
        }
        let whole = (number + self.nprocs - 1 - turn) / self.nprocs * self.block;
        let partial = if number % self.nprocs == turn { index + self.block - end } else { 0 };
        if turn == 0 { whole - self.block + self.first + partial } else { whole + partial }
    }

    /// The global index of local index `local` at `coord`: ScaLAPACK's `indxl2g`.
    pub fn global(&self, coord: usize, local: usize) -> usize {
        // Count as if the first block, whose length differs, were not there.
        let (round, past) = match self.turn(coord) {
            0 if local < self.first => return local,
            0 => (self.nprocs - 1, local - self.first),
            turn => (turn - 1, local),
        };
        self.first + (past / self.block * self.nprocs + round) * self.block + past % self.block
    }

    /// The global indices of `coord`, in order.
    pub fn indices(&self, coord: usize) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        let this = *self;
        (0..self.count_below(coord, self.len)).map(move |local| this.global(coord, local))
    }

    /// The local indices at `coord` of the global `range`.
    pub(crate) fn local_range(&self, coord: usize, range: Range<usize>) -> Range<usize> {
        self.count_below(coord, range.start)..self.count_below(coord, range.end)
    }

    /// The distribution of `range` alone, renumbered from 0.
    #[must_use]
    pub fn part(&self, range: Range<usize>) -> Self {
        let first = self.block_of(range.start).1 - range.start;
        Self { len: range.len(), first, source: self.coord_of(range.start), ..*self }
    }

    fn turn(&self, coord: usize) -> usize {
        (coord + self.nprocs - self.source) % self.nprocs
    }
}

/// A distribution of `0..len` over coordinates. Each coordinate keeps its indices in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Axis {
    Cyclic(Cyclic),
    /// Coordinate `i` has `cuts[i]..cuts[i + 1]`. The cuts start at 0 and never decrease.
    Cuts(Arc<[usize]>),
}

impl Axis {
    /// All indices at one coordinate.
    pub(crate) fn whole(len: usize) -> Self {
        Self::Cyclic(Cyclic::new(len, len, 1))
    }

    /// `outer` nearly equal ranges, each cut again into `inner`.
    pub(crate) fn even(len: usize, outer: usize, inner: usize) -> Self {
        let cuts = (0..outer * inner).map(|coord| {
            let range = share(len, outer, coord / inner);
            range.start + share(range.len(), inner, coord % inner).start
        });
        Self::Cuts(cuts.chain([len]).collect())
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.len,
            Self::Cuts(cuts) => cuts[cuts.len() - 1],
        }
    }

    pub(crate) fn nprocs(&self) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.nprocs,
            Self::Cuts(cuts) => cuts.len() - 1,
        }
    }

    pub(crate) fn local_len(&self, coord: usize) -> usize {
        self.local_range(coord, 0..self.len()).end
    }

    /// See [`Cyclic::local_range`].
    pub(crate) fn local_range(&self, coord: usize, range: Range<usize>) -> Range<usize> {
        match self {
            Self::Cyclic(cyclic) => cyclic.local_range(coord, range),
            Self::Cuts(cuts) => {
                let place = |index: usize| index.clamp(cuts[coord], cuts[coord + 1]) - cuts[coord];
                place(range.start)..place(range.end)
            }
        }
    }

    pub(crate) fn global(&self, coord: usize, local: usize) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.global(coord, local),
            Self::Cuts(cuts) => cuts[coord] + local,
        }
    }

    /// The longest run that starts at `index`.
    pub(crate) fn run(&self, index: usize) -> Run {
        match self {
            Self::Cyclic(cyclic) if cyclic.nprocs == 1 => {
                Run { coord: 0, local: index, len: cyclic.len - index }
            }
            Self::Cyclic(cyclic) => {
                let (coord, end) = (cyclic.coord_of(index), cyclic.block_of(index).1);
                Run { coord, local: cyclic.count_below(coord, index), len: end.min(cyclic.len) - index }
            }
            Self::Cuts(cuts) => {
                let coord = cuts.partition_point(|&cut| cut <= index) - 1;
                Run { coord, local: index - cuts[coord], len: cuts[coord + 1] - index }
            }
        }
    }

    /// The distribution of `range` alone, renumbered from 0. Coordinates keep their numbers.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        match self {
            Self::Cyclic(cyclic) => Self::Cyclic(cyclic.part(range)),
            Self::Cuts(cuts) => {
                Self::Cuts(cuts.iter().map(|&cut| cut.clamp(range.start, range.end) - range.start).collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn arithmetic_matches_dealing_by_hand(
            len in 0..60usize, first in 1..9usize, block in 1..9usize, nprocs in 1..5usize, source in 0..5usize,
            skip in 0..60usize,
        ) {
            let (source, skip) = (source % nprocs, skip.min(len));
            let turns = (1..).flat_map(|number| vec![number; block]);
            let dealt: Vec<usize> =
                vec![0; first].into_iter().chain(turns).map(|turn| (turn + source) % nprocs).take(len).collect();
            let axis = Axis::Cyclic(Cyclic { len, first, block, nprocs, source }).part(skip..len);
            let mut counts = vec![0; nprocs];
            for (index, &coord) in dealt[skip..].iter().enumerate() {
                let run = axis.run(index);
                prop_assert_eq!((run.coord, run.local), (coord, counts[coord]));
                prop_assert_eq!(axis.global(coord, run.local + run.len - 1), index + run.len - 1);
                counts[coord] += 1;
            }
            prop_assert_eq!((0..nprocs).map(|coord| axis.local_len(coord)).collect::<Vec<_>>(), counts);
        }
    }
}
