//! The layout of a node's shared-memory segment.
//!
//! ```text
//! header | state of each rank | rings into rank 0, into rank 1, ... | chunk pool of each rank
//! ```

use crate::message::VCHANNELS;

/// The most ranks of a communicator on one node.
pub(super) const MAX_RANKS: usize = 4096;
/// Two cache lines, because CPUs fetch them in pairs.
pub(super) const LINE: usize = 128;
pub(super) const PAGE: usize = 4096;
/// Bytes for each rank's state.
pub(super) const RANK_STATE: usize = 2 * PAGE;

const RING_BUDGET: usize = 7 << 19;
const POOL: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct ShmLayout {
    pub ranks: usize,
    /// Bytes in a cell, with its header.
    pub cell: usize,
    /// Cells in a ring: a power of two.
    pub cells: u32,
    /// Bytes in a chunk.
    pub chunk: usize,
}

impl ShmLayout {
    pub(super) fn new(ranks: usize) -> Self {
        let shapes = [(640, 64), (640, 32), (640, 16), (384, 16), (256, 8), (128, 8), (128, 4)];
        let fits =
            |&(cell, cells): &(usize, u32)| (LINE + cell * cells as usize) * VCHANNELS * ranks <= RING_BUDGET;
        let (cell, cells) = shapes.into_iter().find(fits).unwrap_or((64, 2));
        // A rank can have a few chunks under way to every peer at once.
        let chunk = (POOL / (4 * ranks.next_power_of_two())).clamp(8 << 10, 64 << 10);
        Self { ranks, cell, cells, chunk }
    }

    pub(super) fn rank_state(local: usize) -> usize {
        PAGE + RANK_STATE * local
    }

    /// The offset of a ring. It starts with the consumer index, on a cache line of its own, and the cells
    /// follow.
    pub(super) fn ring(&self, from: usize, to: usize, vchannel: usize) -> usize {
        let bytes = LINE + self.cell * self.cells as usize;
        Self::rank_state(self.ranks) + ((to * self.ranks + from) * VCHANNELS + vchannel) * bytes
    }

    pub(super) fn pool(&self, local: usize) -> usize {
        self.ring(0, self.ranks, 0).next_multiple_of(PAGE) + local * POOL
    }

    /// The offset of a chunk from the node's first. Chunks are staggered, so that their starts map to
    /// different cache sets.
    pub(super) fn chunk_offset(&self, chunk: usize) -> usize {
        chunk * (self.chunk + 5 * LINE)
    }

    pub(super) fn chunks(&self) -> usize {
        POOL / self.chunk_offset(1)
    }

    pub(super) fn len(&self) -> usize {
        self.pool(self.ranks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_node_takes_more_than_8_mib_a_rank() {
        for ranks in 1..=MAX_RANKS {
            assert!(ShmLayout::new(ranks).len() <= ranks * (8 << 20), "{ranks}");
        }
    }
}
