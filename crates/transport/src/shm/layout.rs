//! The layout of a node's shared-memory segment. It has two files, and each ends in an [arena](super::arena)
//! that grows with the number of communicators.
//!
//! ```text
//! header | state of each member | chunk pool of each member | arena of context slots
//! arena of rings
//! ```
//!
//! A *member* is a rank of the job that created the segment.

use super::exchange::{EXCHANGE_BYTES, EXCHANGE_RANKS, FLAGS_BYTES};
use super::multicast::MulticastArea;
use crate::message::VCHANNELS;

/// The most ranks of a job on one node.
pub(super) const MAX_MEMBERS: usize = 4096;
/// Two cache lines, because CPUs fetch them in pairs.
pub(super) const LINE: usize = 128;
/// Offsets in a file are mapped at multiples of this, which is the largest page size of any CPU.
pub(super) const PAGE: usize = 64 << 10;
/// Bytes for a member's state.
pub(super) const MEMBER_STATE: usize = 2 * LINE;
/// Bytes for a rank's state in one communicator, at the start of its context slot.
pub(super) const RANK_STATE: usize = 8 << 10;

/// Bytes for the rings from one member to all members, in one communicator.
const RING_BUDGET: usize = 7 << 19;
const POOL: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct ShmLayout {
    pub members: usize,
    /// Bytes in a cell, with its header.
    pub cell: usize,
    /// Cells in a ring: a power of two.
    pub cells: u32,
    /// Bytes in a chunk.
    pub chunk: usize,
}

impl ShmLayout {
    pub(super) fn new(members: usize) -> Self {
        let shapes = [(640, 64), (640, 32), (640, 16), (384, 16), (256, 8), (128, 8), (128, 4)];
        let fits = |&(cell, cells): &(usize, u32)| {
            (LINE + cell * cells as usize) * VCHANNELS * members <= RING_BUDGET
        };
        let (cell, cells) = shapes.into_iter().find(fits).unwrap_or((64, 2));
        // A rank can have a few chunks under way to every peer at once.
        let chunk = (POOL / (4 * members.next_power_of_two())).clamp(8 << 10, 64 << 10);
        Self { members, cell, cells, chunk }
    }

    pub(super) fn member_state(member: usize) -> usize {
        LINE + MEMBER_STATE * member
    }

    /// The offset of the node's first chunk.
    pub(super) fn first_chunk(&self) -> usize {
        Self::member_state(self.members).next_multiple_of(PAGE)
    }

    /// The offset of a chunk from the node's first. Chunks are staggered, so that their starts map to
    /// different cache sets.
    pub(super) fn chunk_offset(&self, chunk: usize) -> usize {
        chunk * (self.chunk + 5 * LINE)
    }

    /// How many chunks each member starts with.
    pub(super) fn chunks(&self) -> usize {
        POOL / self.chunk_offset(1)
    }

    /// The bytes before the arena of context slots.
    pub(super) fn fixed_len(&self) -> usize {
        self.first_chunk() + self.members * POOL
    }

    /// The offset of the exchange flags in a context slot. Before them come the rank's state, and a word for each
    /// ring that it may send on.
    pub(super) fn exchange_flags_offset(&self) -> usize {
        RANK_STATE + (8 * VCHANNELS * self.members).next_multiple_of(LINE)
    }

    /// The multicast area follows.
    pub(super) fn multicast_offset(&self) -> usize {
        self.exchange_flags_offset() + FLAGS_BYTES
    }

    /// The exchange buffers come last. Their pages take memory only once they are used.
    pub(super) fn exchange_buffers_offset(&self) -> usize {
        self.multicast_offset() + MulticastArea::bytes(self.members)
    }

    /// Bytes in a context slot.
    pub(super) fn slot_bytes(&self) -> usize {
        self.exchange_buffers_offset()
            + if self.members < *EXCHANGE_RANKS.start() { 0 } else { 2 * EXCHANGE_BYTES }
    }

    /// Bytes in a ring. It starts with the consumer index, on a cache line of its own, and the cells follow.
    pub(super) fn ring_bytes(&self) -> usize {
        LINE + self.cell * self.cells as usize
    }

    /// The most rings that a rank can need in one communicator.
    pub(super) fn rings_of_one_context(&self) -> usize {
        VCHANNELS * self.members
    }

    /// How many rings a member takes before it reuses those of its idle communicators.
    pub(super) fn cached_rings(&self) -> usize {
        self.rings_of_one_context().max(RING_BUDGET / self.ring_bytes())
    }
}

#[test]
fn no_node_takes_more_than_8_mib_a_rank_for_its_buffers() {
    for layout in (1..=MAX_MEMBERS).map(ShmLayout::new) {
        let bytes = layout.fixed_len() / layout.members + layout.cached_rings() * layout.ring_bytes();
        assert!(bytes <= 8 << 20, "{layout:?}");
    }
}
