//! The rings and chunks that one member sends through. All of its communicators share them.
//!
//! A channel *leases* a ring at its first send, and publishes the lease in a word of the sender's context
//! slot. Once the member has [enough rings](ShmLayout::cached_rings), a new lease takes the ring of a channel
//! whose messages have all been read. So an idle communicator holds no buffer that another needs, and unread
//! messages keep only their own ring.

use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::AtomicU32;

use allfold_core::Result;
use allfold_core::sync::lock;

use super::ShmSegment;
use super::chunk_pool::{Chunk, ChunkPool};
use super::layout::ShmLayout;
use super::spsc::Producer;

/// How many communicators are asked for their idle rings before a new one is taken.
const HOLDERS_ASKED: usize = 8;

/// A communicator that may have leased rings.
pub trait RingHolder: Send + Sync {
    /// Calls [`Channels::return_idle_rings`](crate::Channels::return_idle_rings) unless another thread is
    /// using the channels, and returns whether it may still hold rings.
    fn return_idle_rings(&self) -> bool;
}

/// The value of a lease word. Zero means that the channel has no ring.
///
/// ```text
/// | number of the first message: 32 bits | count of the ring's leases: 4 bits | ring's index + 1: 28 bits |
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Lease(pub u64);

impl Lease {
    const INDEX_BITS: u32 = 28;

    fn new(index: usize, leases: u8, first_message: u32) -> Self {
        Self(u64::from(first_message) << 32 | u64::from(leases % 16) << Self::INDEX_BITS | (index as u64 + 1))
    }

    /// The index of the ring among its member's.
    pub(super) fn ring(self) -> Option<usize> {
        (self.0 as usize % (1 << Self::INDEX_BITS)).checked_sub(1)
    }

    pub(super) fn first_message(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// A ring while a channel has it. Message numbers go on from one lease to the next, so a ring is never cleared.
pub(super) struct LeasedRing {
    pub index: usize,
    pub producer: Producer,
}

struct RingRecord {
    /// The address of the ring, which starts with its consumer index.
    address: usize,
    leases: u8,
    /// Messages that hold a chunk, with that chunk, oldest first.
    held: VecDeque<(u32, Chunk)>,
    /// Whether it is in [`SendBuffers::rings_with_chunks`].
    is_listed: bool,
}

impl RingRecord {
    fn consumer_index(&self) -> &AtomicU32 {
        // SAFETY: the segment that owns this record keeps the ring mapped.
        unsafe { &*(self.address as *const AtomicU32) }
    }

    /// Takes back the chunks of the messages that have been read.
    fn reclaim(&mut self, pool: &mut ChunkPool, cells: u32) {
        let is_read = Producer::released_messages(self.consumer_index(), cells);
        while let Some(&(_, chunk)) = self.held.front().filter(|(number, _)| is_read(*number)) {
            self.held.pop_front();
            if !chunk.transfers_ownership {
                pool.release(chunk.number);
            }
        }
    }
}

/// The outcome of asking for a chunk.
pub(super) enum ChunkGrant {
    Taken(Chunk),
    /// One will be free when the receiver has read more.
    Wait,
    /// Other channels hold all chunks, and may do so until this one has made progress.
    NoneLeft,
}

pub(super) struct SendBuffers {
    pub pool: ChunkPool,
    cells: u32,
    /// By index.
    rings: Vec<RingRecord>,
    free_rings: Vec<LeasedRing>,
    rings_with_chunks: Vec<usize>,
    /// The one that has gone longest without being asked comes first.
    holders: VecDeque<Weak<dyn RingHolder>>,
}

impl SendBuffers {
    pub(super) fn new(member: usize, layout: &ShmLayout) -> Self {
        Self {
            pool: ChunkPool::new(member, layout.members, layout.chunks()),
            cells: layout.cells,
            rings: Vec::new(),
            free_rings: Vec::new(),
            rings_with_chunks: Vec::new(),
            holders: VecDeque::new(),
        }
    }

    /// Leases a ring of `segment`. Also returns its address, and the value for the channel's lease word.
    pub(super) fn lease(segment: &ShmSegment) -> Result<(LeasedRing, *mut u8, Lease)> {
        let mut buffers = lock(&segment.send_buffers);
        for _ in 0..buffers.holders.len().min(HOLDERS_ASKED) {
            if !buffers.free_rings.is_empty() || buffers.rings.len() < segment.layout.cached_rings() {
                break;
            }
            let Some(holder) = buffers.holders.pop_front() else { break };
            drop(buffers);
            let may_hold_more = holder.upgrade().is_some_and(|holder| holder.return_idle_rings());
            buffers = lock(&segment.send_buffers);
            if may_hold_more {
                buffers.holders.push_back(holder);
            }
        }
        let ring = match buffers.free_rings.pop() {
            Some(ring) => ring,
            None => {
                let index = buffers.rings.len();
                let address = segment.rings.item(segment.own, index)? as usize;
                buffers.rings.push(RingRecord {
                    address,
                    leases: 0,
                    held: VecDeque::new(),
                    is_listed: false,
                });
                LeasedRing { index, producer: Producer::NEW }
            }
        };
        let record = &mut buffers.rings[ring.index];
        record.leases = record.leases.wrapping_add(1);
        let lease = Lease::new(ring.index, record.leases, ring.producer.next());
        Ok((ring, record.address as *mut u8, lease))
    }

    /// Lists a communicator that has just leased its first ring.
    pub(super) fn add_holder(&mut self, holder: Weak<dyn RingHolder>) {
        // Each holder has a ring, so a longer list has communicators that are gone.
        if self.holders.len() > 2 * self.rings.len() {
            self.holders.retain(|holder| holder.strong_count() > 0);
        }
        self.holders.push_back(holder);
    }

    /// Takes back a ring whose messages have all been read.
    pub(super) fn give_back(&mut self, ring: LeasedRing) {
        self.free_rings.push(ring);
    }

    /// Takes back a ring that has lost its reader, and the chunks of its unread messages.
    pub(super) fn discard(&mut self, mut ring: LeasedRing) {
        let record = &mut self.rings[ring.index];
        record.reclaim(&mut self.pool, self.cells);
        for (_, chunk) in record.held.drain(..) {
            if chunk.transfers_ownership {
                self.pool.adopt(chunk.number);
            } else {
                self.pool.release(chunk.number);
            }
        }
        ring.producer.drop_unread(record.consumer_index());
        self.free_rings.push(ring);
    }

    /// Takes one chunk for the next message of each of `rings`, which are given by index and message number.
    /// No ring gets more than `in_flight` at a time.
    #[inline]
    pub(super) fn take_chunk(
        &mut self,
        rings: impl ExactSizeIterator<Item = (usize, u32)> + Clone,
        in_flight: usize,
    ) -> ChunkGrant {
        for (index, _) in rings.clone() {
            let record = &mut self.rings[index];
            if record.held.len() >= in_flight {
                record.reclaim(&mut self.pool, self.cells);
                if record.held.len() >= in_flight {
                    return ChunkGrant::Wait;
                }
            }
        }
        if self.pool.is_empty() {
            self.rings_with_chunks.retain(|&index| {
                let record = &mut self.rings[index];
                record.reclaim(&mut self.pool, self.cells);
                record.is_listed = !record.held.is_empty();
                record.is_listed
            });
        }
        let Some(chunk) = self.pool.take(rings.len()) else {
            let holds_none = rings.into_iter().all(|(index, _)| self.rings[index].held.is_empty());
            return if holds_none { ChunkGrant::NoneLeft } else { ChunkGrant::Wait };
        };
        for (index, number) in rings {
            let record = &mut self.rings[index];
            record.held.push_back((number, chunk));
            if !std::mem::replace(&mut record.is_listed, true) {
                self.rings_with_chunks.push(index);
            }
        }
        ChunkGrant::Taken(chunk)
    }
}
