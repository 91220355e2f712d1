//! One communicator on one node: the states of its ranks there, and the record of its first failure.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once};
use std::time::Duration;

use allfold_bootstrap::Topology;
use allfold_core::{Error, Result};
use rustix::thread::futex;

use super::ShmSegment;
use super::exchange::ExchangeArea;
use super::multicast::MulticastArea;
use super::rank_state::{Identity, RankState, first_failure};
use super::slots::{Slot, SlotId};
use super::spsc::WakeFlag;

/// One rank's view of a communicator's shared memory. Ranks are numbered by their local index.
pub struct ShmContext {
    pub(super) slot: Slot,
    ranks: Box<[LocalRank]>,
    pub(super) local_rank: usize,
    /// The states of this rank and of the node's first, which says whether the communicator has failed.
    own: NonNull<RankState>,
    first: NonNull<RankState>,
    failure_recorded: Once,
}

struct LocalRank {
    slot: SlotId,
    state: NonNull<RankState>,
    wake_flag: NonNull<WakeFlag>,
}

// SAFETY: the pointers are to atomics in the segment, which `slot` keeps mapped.
unsafe impl Send for ShmContext {}
// SAFETY: as above, and no field changes.
unsafe impl Sync for ShmContext {}

impl ShmContext {
    /// `slots` has the slot of each of the node's ranks in `topology`, this rank's included.
    pub fn open(mut slot: Slot, slots: Vec<SlotId>, topology: &Topology) -> Result<Arc<Self>> {
        let segment = &slot.segment;
        let local_rank = |&slot: &SlotId| {
            let (state, wake_flag) =
                (segment.slot(slot.member, slot.index)?, &segment.member(slot.member).wake_flag);
            Ok(LocalRank { slot, state: state.into(), wake_flag: wake_flag.into() })
        };
        let ranks: Box<[LocalRank]> = slots.iter().map(local_rank).collect::<Result<_>>()?;
        let process = segment.processes[segment.own];
        slot.state().set_identity(Identity { rank: topology.rank(), size: topology.size(), process });
        slot.peers = Some(slots);
        let local_rank = topology.local_rank();
        let (own, first) = (ranks[local_rank].state, ranks[0].state);
        Ok(Arc::new(Self { slot, ranks, local_rank, own, first, failure_recorded: Once::new() }))
    }

    #[inline]
    pub(super) fn segment(&self) -> &ShmSegment {
        &self.slot.segment
    }

    /// Whether this is a forked child's copy. The child is not the rank, and must leave its memory alone.
    pub fn is_inherited(&self) -> bool {
        self.slot.is_inherited()
    }

    /// How many ranks the communicator has on this node.
    pub(super) fn local_size(&self) -> usize {
        self.ranks.len()
    }

    /// The process id of a rank.
    pub(super) fn process_of(&self, local: usize) -> u32 {
        self.segment().processes[self.member_of(local)]
    }

    pub(super) fn member_of(&self, local: usize) -> usize {
        self.ranks[local].slot.member
    }

    /// This rank's state.
    #[inline]
    pub fn own(&self) -> &RankState {
        // SAFETY: the segment stays mapped, and no rank reuses its slot before this one has released its own.
        unsafe { self.own.as_ref() }
    }

    /// The state of a rank of this node.
    #[inline]
    pub fn rank_state(&self, local: usize) -> &RankState {
        // SAFETY: as in `own`.
        unsafe { self.ranks[local].state.as_ref() }
    }

    /// The word in the slot of `sender` that says which ring it uses for `endpoint`.
    pub(super) fn lease_word(&self, sender: usize, endpoint: usize) -> &AtomicU64 {
        self.segment().lease_word(self.ranks[sender].slot, endpoint)
    }

    pub(super) fn exchange_area(&self, local: usize) -> ExchangeArea {
        self.segment().exchange_area(self.ranks[local].slot)
    }

    pub(super) fn multicast_area(&self, local: usize) -> MulticastArea {
        self.segment().multicast_area(self.ranks[local].slot)
    }

    /// Whether any rank of the node has recorded a failure.
    #[inline]
    pub fn has_failed(&self) -> bool {
        // SAFETY: as in `own`.
        unsafe { self.first.as_ref() }.has_failure_mark()
    }

    /// The first cause that any rank of the node has recorded.
    pub fn failure(&self) -> Option<Error> {
        first_failure(self.rank_state(0), |local| Some(self.rank_state(local)))
    }

    /// Records `cause` unless there was an earlier one, and tells the helper threads of the node.
    pub fn fail(&self, cause: &Error) {
        self.failure_recorded.call_once(|| {
            // A rank that dies between the two steps leaves nothing half done.
            self.own().write_cause(cause);
            self.rank_state(0).mark_failure(self.local_rank);
            self.segment().raise_alarm();
            self.wake();
        });
    }

    #[inline]
    fn wake_flag(&self, local: usize) -> &WakeFlag {
        // SAFETY: the flag is an atomic in the segment, which stays mapped.
        unsafe { self.ranks[local].wake_flag.as_ref() }
    }

    /// Announces that this thread is about to sleep. Poll once more, and then pass the result to
    /// [`sleep`](Self::sleep).
    pub fn prepare_to_sleep(&self) -> u32 {
        self.wake_flag(self.local_rank).prepare_to_sleep()
    }

    /// Sleeps for at most `limit`, unless the rank has been woken since
    /// [`prepare_to_sleep`](Self::prepare_to_sleep). A message for any communicator of the segment wakes it.
    pub fn sleep(&self, token: u32, limit: Duration) {
        let word = &self.wake_flag(self.local_rank).0;
        let _ = futex::wait(word, futex::Flags::empty(), token, limit.try_into().ok().as_ref());
    }

    /// Wakes this rank's sleeping threads. Call it after writing what they wait for.
    pub fn wake(&self) {
        WakeFlag::fence_before_wake();
        self.wake_if_asleep(self.local_rank);
    }

    /// The same for the node's other ranks.
    #[inline]
    pub(super) fn wake_others(&self) {
        WakeFlag::fence_before_wake();
        for local in (0..self.ranks.len()).filter(|&local| local != self.local_rank) {
            self.wake_if_asleep(local);
        }
    }

    #[inline]
    pub(super) fn wake_if_asleep(&self, local: usize) {
        let flag = self.wake_flag(local);
        if flag.has_sleeper() {
            let _ = futex::wake(&flag.0, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}
