//! Recognises per-rank counts that a communicator has seen before, so that their schedule need not be remade.

use std::num::NonZeroU64;

use crate::plan::Blocks;

/// How many different sets of counts are remembered.
const ENTRIES: usize = 8;

/// A copy of [`Blocks`].
enum OwnedBlocks {
    Even(usize),
    Listed { counts: Vec<usize>, offsets: Vec<usize> },
}

impl OwnedBlocks {
    fn of(blocks: Blocks<'_>) -> Self {
        match blocks {
            Blocks::Even(count) => Self::Even(count),
            Blocks::Listed { counts, offsets } => {
                Self::Listed { counts: counts.to_vec(), offsets: offsets.to_vec() }
            }
        }
    }

    fn borrow(&self) -> Blocks<'_> {
        match self {
            Self::Even(count) => Blocks::Even(*count),
            Self::Listed { counts, offsets } => Blocks::Listed { counts, offsets },
        }
    }
}

#[derive(Default)]
pub(crate) struct CountsCache {
    /// The blocks of a call's input and output, with their id. The most recently used come last.
    entries: Vec<([OwnedBlocks; 2], u64)>,
    last_id: u64,
}

impl CountsCache {
    /// A number that only these `blocks` will ever have. They get none the first time, so that counts which
    /// change with every call do not push other schedules out of the engine's cache.
    pub(crate) fn id_of(&mut self, blocks: [Blocks<'_>; 2]) -> Option<NonZeroU64> {
        let is_same =
            |(known, _): &([OwnedBlocks; 2], u64)| known.each_ref().map(OwnedBlocks::borrow) == blocks;
        if let Some(index) = self.entries.iter().rposition(is_same) {
            self.entries[index..].rotate_left(1);
            return self.entries.last().and_then(|&(_, id)| NonZeroU64::new(id));
        }
        if self.entries.len() == ENTRIES {
            self.entries.remove(0);
        }
        self.last_id += 1;
        self.entries.push((blocks.map(OwnedBlocks::of), self.last_id));
        None
    }
}

#[test]
fn only_equal_counts_and_offsets_have_the_same_id() {
    let mut cache = CountsCache::default();
    let mut id = |counts: [usize; 2], offsets: [usize; 2]| {
        cache.id_of([Blocks::Even(1), Blocks::Listed { counts: &counts, offsets: &offsets }])
    };
    let calls = [([1, 2], [0, 1]), ([1, 2], [0, 5]), ([2, 1], [0, 5])];
    assert_eq!(calls.map(|(counts, offsets)| id(counts, offsets)), [None; 3]);
    let ids = calls.map(|(counts, offsets)| id(counts, offsets).unwrap());
    assert!(ids.is_sorted_by(|a, b| a < b));
    for other in 10..10 + ENTRIES {
        id([other, 0], [0, 0]);
    }
    assert_eq!(id([1, 2], [0, 1]), None);
    assert!(!ids.contains(&id([1, 2], [0, 1]).unwrap()));
}
