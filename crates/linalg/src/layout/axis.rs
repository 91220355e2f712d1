//! How the indices of one dimension fall into classes: process rows, block rows, or shares of work.

use std::ops::Range;
use std::sync::Arc;

use crate::ranges::share;

/// Blocks dealt in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cyclic {
    /// How many indices there are.
    pub len: usize,
    /// The length of the first block, at least 1.
    pub first: usize,
    /// The length of the others, at least 1.
    pub block: usize,
    /// How many classes take turns.
    pub classes: usize,
    /// The class of the first block.
    pub source: usize,
}

/// Indices that follow one another both in the dimension and in their class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) class: usize,
    /// The place of the first within the class.
    pub(crate) local: usize,
    pub(crate) len: usize,
}

impl Cyclic {
    /// Equal blocks, the first in class 0.
    pub fn new(len: usize, block: usize, classes: usize) -> Self {
        let block = block.min(len).max(1);
        Self { len, first: block, block, classes, source: 0 }
    }

    /// The number of the block that holds `index`, and the index at which that block ends.
    fn block_of(&self, index: usize) -> (usize, usize) {
        let number = index.checked_sub(self.first).map_or(0, |past| past / self.block + 1);
        (number, self.first + number * self.block)
    }

    /// The class that holds `index`.
    pub(crate) fn class_of(&self, index: usize) -> usize {
        (self.block_of(index).0 + self.source) % self.classes
    }

    /// How many indices of `class` are below `index`.
    pub fn below(&self, class: usize, index: usize) -> usize {
        let (turn, (number, end)) = (self.turn(class), self.block_of(index));
        if number == 0 {
            return if turn == 0 { index } else { 0 };
        }
        let whole = (number + self.classes - 1 - turn) / self.classes * self.block;
        let partial = if number % self.classes == turn { index + self.block - end } else { 0 };
        if turn == 0 { whole - self.block + self.first + partial } else { whole + partial }
    }

    /// The index that has place `local` in `class`.
    pub fn global(&self, class: usize, local: usize) -> usize {
        // Places are counted as if the first block were not there.
        let (round, past) = match self.turn(class) {
            0 if local < self.first => return local,
            0 => (self.classes - 1, local - self.first),
            turn => (turn - 1, local),
        };
        self.first + (past / self.block * self.classes + round) * self.block + past % self.block
    }

    /// The indices of `class`, in order.
    pub fn indices(&self, class: usize) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        let this = *self;
        (0..self.below(class, self.len)).map(move |local| this.global(class, local))
    }

    /// The places in `class` of those of `range` that it holds.
    pub(crate) fn places(&self, class: usize, range: Range<usize>) -> Range<usize> {
        self.below(class, range.start)..self.below(class, range.end)
    }

    /// `range` alone, numbered from 0.
    #[must_use]
    pub fn part(&self, range: Range<usize>) -> Self {
        let first = self.block_of(range.start).1 - range.start;
        Self { len: range.len(), first, source: self.class_of(range.start), ..*self }
    }

    fn turn(&self, class: usize) -> usize {
        (class + self.classes - self.source) % self.classes
    }
}

/// A division of `0..len` into classes. Each class keeps its indices in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Axis {
    Cyclic(Cyclic),
    /// Class `i` is `cuts[i]..cuts[i + 1]`. They start at 0 and never fall.
    Cuts(Arc<[usize]>),
}

impl Axis {
    /// `outer` nearly equal ranges, each cut again into `inner`.
    pub(crate) fn even(len: usize, outer: usize, inner: usize) -> Self {
        let cuts = (0..outer * inner).map(|class| {
            let range = share(len, outer, class / inner);
            range.start + share(range.len(), inner, class % inner).start
        });
        Self::Cuts(cuts.chain([len]).collect())
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.len,
            Self::Cuts(cuts) => cuts[cuts.len() - 1],
        }
    }

    pub(crate) fn classes(&self) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.classes,
            Self::Cuts(cuts) => cuts.len() - 1,
        }
    }

    pub(crate) fn class_len(&self, class: usize) -> usize {
        self.places(class, 0..self.len()).end
    }

    /// See [`Cyclic::places`].
    pub(crate) fn places(&self, class: usize, range: Range<usize>) -> Range<usize> {
        match self {
            Self::Cyclic(cyclic) => cyclic.places(class, range),
            Self::Cuts(cuts) => {
                let place = |index: usize| index.clamp(cuts[class], cuts[class + 1]) - cuts[class];
                place(range.start)..place(range.end)
            }
        }
    }

    pub(crate) fn global(&self, class: usize, local: usize) -> usize {
        match self {
            Self::Cyclic(cyclic) => cyclic.global(class, local),
            Self::Cuts(cuts) => cuts[class] + local,
        }
    }

    /// The longest run that starts at `index`.
    pub(crate) fn run(&self, index: usize) -> Run {
        match self {
            Self::Cyclic(cyclic) if cyclic.classes == 1 => {
                Run { class: 0, local: index, len: cyclic.len - index }
            }
            Self::Cyclic(cyclic) => {
                let (class, end) = (cyclic.class_of(index), cyclic.block_of(index).1);
                Run { class, local: cyclic.below(class, index), len: end.min(cyclic.len) - index }
            }
            Self::Cuts(cuts) => {
                let class = cuts.partition_point(|&cut| cut <= index) - 1;
                Run { class, local: index - cuts[class], len: cuts[class + 1] - index }
            }
        }
    }

    /// `range` alone, numbered from 0. Classes keep their numbers.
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
            len in 0..60usize, first in 1..9usize, block in 1..9usize, classes in 1..5usize, source in 0..5usize,
            skip in 0..60usize,
        ) {
            let (source, skip) = (source % classes, skip.min(len));
            let turns = (1..).flat_map(|number| vec![number; block]);
            let dealt: Vec<usize> =
                vec![0; first].into_iter().chain(turns).map(|turn| (turn + source) % classes).take(len).collect();
            let axis = Axis::Cyclic(Cyclic { len, first, block, classes, source }).part(skip..len);
            let mut counts = vec![0; classes];
            for (index, &class) in dealt[skip..].iter().enumerate() {
                let run = axis.run(index);
                prop_assert_eq!((run.class, run.local), (class, counts[class]));
                prop_assert_eq!(axis.global(class, run.local + run.len - 1), index + run.len - 1);
                counts[class] += 1;
            }
            prop_assert_eq!((0..classes).map(|class| axis.class_len(class)).collect::<Vec<_>>(), counts);
        }
    }
}
