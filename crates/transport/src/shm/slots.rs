//! The allocation of a member's context slots.
//!
//! A rank has one slot for each of its communicators. The other ranks of the node read it even after the rank
//! has left, to get its last messages and the cause of a failure. So a slot that has been *released* is reused
//! only once they have all released theirs.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};

use allfold_core::sync::lock;
use allfold_core::{Result, ensure};

use super::ShmSegment;
use super::rank_state::RankState;
use super::send_buffers::LeasedRing;

/// How many released slots are examined for each one that is reserved.
const EXAMINED: usize = 4;

/// Where a rank's state for one communicator is.
#[derive(Clone, Copy, Debug)]
pub struct SlotId {
    /// The member of the segment that the rank is.
    pub member: usize,
    /// The index among that member's slots.
    pub index: usize,
}

#[derive(Default)]
pub(super) struct SlotPool {
    free: Vec<usize>,
    released: VecDeque<Released>,
    used: usize,
}

struct Released {
    index: usize,
    key: u64,
    /// The slots of the communicator's other ranks. `None` if it was never opened here.
    peers: Option<Vec<SlotId>>,
    unread_rings: Vec<(usize, LeasedRing)>,
}

/// A slot that this rank has taken for a communicator. Dropping it releases the slot.
pub struct Slot {
    pub(super) segment: Arc<ShmSegment>,
    pub(super) key: u64,
    index: usize,
    pub(super) peers: Option<Vec<SlotId>>,
    /// Rings whose messages the other ranks may still read, each with its endpoint.
    pub(super) unread_rings: Mutex<Vec<(usize, LeasedRing)>>,
    /// The process that it belongs to.
    owner: u32,
}

impl Slot {
    /// Takes a slot for the communicator that its ranks on this node know by `key`.
    pub fn reserve(segment: &Arc<ShmSegment>, key: u64) -> Result<Self> {
        let mut pool = lock(&segment.slot_pool);
        pool.recycle(segment);
        let index = match pool.free.pop() {
            Some(index) => index,
            None => {
                let limit = segment.slots.capacity();
                ensure!(pool.used < limit, OutOfMemory, "a rank can have {limit} communicators at once");
                segment.slot(segment.own, pool.used)?;
                pool.used += 1;
                segment.member(segment.own).slots_used.store(pool.used as u32, Release);
                pool.used - 1
            }
        };
        drop(pool);
        let (peers, unread_rings, owner) = (None, Default::default(), std::process::id());
        // A key of 0 marks a free slot.
        let slot = Self { segment: segment.clone(), key: key.max(1), index, peers, unread_rings, owner };
        let id = SlotId { member: segment.own, index };
        segment.multicast_area(id).reset();
        segment.exchange_area(id).reset();
        slot.state().reset(slot.key);
        Ok(slot)
    }

    /// Its index among this member's slots.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many extents of the segment a peer must map to reach it.
    pub fn extents_needed(&self) -> usize {
        self.segment.slots.extent_of(self.index) + 1
    }

    /// The index of the slot that `member` has reserved for the same communicator, if it has done so yet.
    pub fn find_peer(&self, member: usize) -> Result<Option<usize>> {
        // Pairs with the fence in `is_unused`.
        fence(SeqCst);
        self.segment.find_slot(member, self.key)
    }

    /// Whether this is a forked child's copy. The child is not the rank, and must leave its memory alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }

    pub(super) fn state(&self) -> &RankState {
        self.segment.slot(self.segment.own, self.index).expect("reserving has mapped it")
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        self.state().release();
        let unread_rings = std::mem::take(&mut *lock(&self.unread_rings));
        let released = Released { index: self.index, key: self.key, peers: self.peers.take(), unread_rings };
        lock(&self.segment.slot_pool).released.push_back(released);
    }
}

impl SlotPool {
    /// Frees the oldest released slots, with their rings and chunks, if no rank can read them any more.
    pub(super) fn recycle(&mut self, segment: &ShmSegment) {
        for _ in 0..self.released.len().min(EXAMINED) {
            let Some(slot) = self.released.pop_front() else { return };
            if !slot.is_unused(segment) {
                self.released.push_back(slot);
                continue;
            }
            for (endpoint, ring) in slot.unread_rings {
                segment
                    .lease_word(SlotId { member: segment.own, index: slot.index }, endpoint)
                    .store(0, Relaxed);
                lock(&segment.send_buffers).discard(ring);
            }
            self.free.push(slot.index);
        }
    }
}

impl Released {
    fn is_unused(&self, segment: &ShmSegment) -> bool {
        let has_ended = |member: usize| segment.member(member).has_ended.load(Acquire);
        match &self.peers {
            Some(peers) => peers.iter().all(|&SlotId { member, index }| {
                has_ended(member) || segment.slot(member, index).is_ok_and(|state| !state.holds(self.key))
            }),
            // Any member may have found this slot before it was released. If so, that member had reserved
            // its own, which this search sees.
            None => {
                fence(SeqCst);
                let mut members = 0..segment.layout.members;
                members.all(|member| has_ended(member) || segment.find_slot(member, self.key) == Ok(None))
            }
        }
    }
}
