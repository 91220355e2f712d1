//! The allocator of the symmetric heap. It is deterministic, so the same calls give the same offsets on every
//! rank.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// Blocks start and end on cache lines, so that no two share one.
const GRAIN: usize = 64;

/// A best-fit allocator. It keeps nothing in the heap, where a stray put could reach it.
pub struct Arena {
    /// The free ranges, from start to end. Adjacent ones are always merged.
    gaps: BTreeMap<usize, usize>,
    /// The same ranges, as pairs of length and start.
    by_length: BTreeSet<(usize, usize)>,
    /// The allocated blocks, from start to length.
    blocks: HashMap<usize, usize>,
}

impl Arena {
    /// An arena in which all `len` bytes are free.
    pub fn new(len: usize) -> Self {
        let mut arena = Self { gaps: BTreeMap::new(), by_length: BTreeSet::new(), blocks: HashMap::new() };
        arena.open(0, len / GRAIN * GRAIN);
        arena
    }

    /// The length of the block at `start`, if there is one.
    pub fn length(&self, start: usize) -> Option<usize> {
        self.blocks.get(&start).copied()
    }

    /// Allocates a block, and returns its start. `alignment` is a power of two.
    pub fn allocate(&mut self, len: usize, alignment: usize) -> Option<usize> {
        let len = len.max(1).checked_next_multiple_of(GRAIN)?;
        let (gap, start) = self.by_length.range((len, 0)..).find_map(|&(length, gap)| {
            let start = gap.checked_next_multiple_of(alignment)?;
            (start - gap <= length - len).then_some((gap, start))
        })?;
        self.carve(gap, start, len);
        Some(start)
    }

    /// Frees the block at `start`.
    pub fn free(&mut self, start: usize) {
        if let Some(len) = self.blocks.remove(&start) {
            self.open(start, start + len);
        }
    }

    /// Resizes the block at `start`, in place if possible, and returns its new start. The new block may
    /// overlap the old. If there is no room, the old block is kept.
    pub(crate) fn resize(&mut self, start: usize, len: usize) -> Option<usize> {
        let (old, len) = (self.length(start)?, len.max(1).checked_next_multiple_of(GRAIN)?);
        self.free(start);
        let (&gap, &end) = self.gaps.range(..=start).next_back().expect("it has just been freed");
        let moved = if len <= end - start { Some(start) } else { self.allocate(len, GRAIN) };
        match moved {
            Some(place) if place == start => self.carve(gap, start, len),
            Some(_) => {}
            None => self.carve(gap, start, old),
        }
        moved
    }

    fn carve(&mut self, gap: usize, start: usize, len: usize) {
        let end = self.close(gap);
        self.blocks.insert(start, len);
        self.open(gap, start);
        self.open(start + len, end);
    }

    fn open(&mut self, mut start: usize, mut end: usize) {
        if start == end {
            return;
        }
        if let Some((&before, _)) = self.gaps.range(..start).next_back().filter(|(_, end)| **end == start) {
            self.close(before);
            start = before;
        }
        if self.gaps.contains_key(&end) {
            end = self.close(end);
        }
        self.gaps.insert(start, end);
        self.by_length.insert((end - start, start));
    }

    /// Removes the gap at `start`, and returns its end.
    fn close(&mut self, start: usize) -> usize {
        let end = self.gaps.remove(&start).expect("there is such a gap");
        self.by_length.remove(&(end - start, start));
        end
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_are_aligned_and_apart_and_freeing_all_gives_the_heap_back(
            calls in prop::collection::vec((0..3u8, 0..30_000usize, 0..14u32), 0..200),
        ) {
            const LEN: usize = 200 << 10;
            let (mut arena, mut live) = (Arena::new(LEN), Vec::<(usize, usize)>::new());
            for (call, len, number) in calls {
                let which = number as usize % live.len().max(1);
                match call {
                    1 if !live.is_empty() => arena.free(live.swap_remove(which).0),
                    2 if !live.is_empty() => {
                        live[which] = arena.resize(live[which].0, len).map_or(live[which], |start| (start, len));
                    }
                    _ => {
                        let start = arena.allocate(len, 1 << number);
                        prop_assert!(start.is_none_or(|start| start % (1 << number) == 0));
                        live.extend(start.map(|start| (start, len)));
                    }
                }
                live.sort_unstable();
                prop_assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1.max(1) <= pair[1].0));
                prop_assert!(live.last().is_none_or(|(start, len)| start + len <= LEN));
            }
            for (start, _) in live { arena.free(start); }
            prop_assert_eq!([arena.allocate(usize::MAX, 1), arena.allocate(LEN + 1, 1), arena.allocate(LEN, 1)], [None, None, Some(0)]);
        }
    }
}
