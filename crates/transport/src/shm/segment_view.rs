//! The header, the members' states and the context slots of a segment, for its own ranks and for
//! `allfold status`.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use allfold_core::Result;

use super::arena::Arena;
use super::exchange::ExchangeArea;
use super::layout::{LINE, MAX_MEMBERS, MEMBER_STATE, RANK_STATE, ShmLayout};
use super::multicast::MulticastArea;
use super::rank_state::RankState;
use super::slots::SlotId;
use super::spsc::WakeFlag;
use crate::Mapping;

/// How many context slots each member has in the first extent.
const FIRST_SLOTS: usize = 8;

/// The start of the segment.
#[repr(C)]
pub(super) struct Header {
    /// A number that no other segment has.
    pub id: AtomicU64,
    pub members: AtomicU32,
}

/// What a member publishes apart from any communicator.
#[repr(C)]
pub(super) struct MemberState {
    pub wake_flag: WakeFlag,
    _own_line: [u8; LINE - size_of::<WakeFlag>()],
    /// The address of this field in the member's own process, for testing CMA.
    pub address: AtomicU64,
    /// How many context slots it has ever used.
    pub slots_used: AtomicU32,
    /// Whether its process has ended. Any member may set this.
    pub has_ended: AtomicBool,
}

const _: () = assert!(size_of::<MemberState>() <= MEMBER_STATE);

/// One process's mapping of a segment, without its rings.
#[derive(Debug)]
pub struct SegmentView {
    pub(super) memory: Mapping,
    pub(super) layout: ShmLayout,
    pub(super) slots: Arena,
}

impl SegmentView {
    /// The name of a segment's first memfd. It ends with the version of the layout.
    pub(super) const NAME: &str = "allfold-ranks-5";

    pub(super) fn map(file: File, layout: ShmLayout) -> Result<Self> {
        let memory = Mapping::new(&file, layout.fixed_len())?;
        let slots = Arena::new(file, layout.fixed_len(), layout.members, layout.slot_bytes(), FIRST_SLOTS);
        Ok(Self { memory, layout, slots })
    }

    /// Maps the segment behind a link in `/proc/PID/fd`, if it is one and this user may open it.
    pub fn open(link: &Path) -> Option<Self> {
        if std::fs::read_link(link).ok()?.to_str()? != format!("/memfd:{} (deleted)", Self::NAME) {
            return None;
        }
        let file = File::options().read(true).write(true).open(link).ok()?;
        let mut members = [0; 4];
        file.read_exact_at(&mut members, std::mem::offset_of!(Header, members) as u64).ok()?;
        let members =
            Some(u32::from_ne_bytes(members) as usize).filter(|count| (1..=MAX_MEMBERS).contains(count))?;
        let layout = ShmLayout::new(members);
        if file.metadata().ok()?.len() < layout.fixed_len() as u64 {
            return None;
        }
        Self::map(file, layout).ok()
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: the segment starts with a header, which has only atomics and is valid as zeros.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// A number that no other segment has.
    pub fn id(&self) -> u64 {
        self.header().id.load(Relaxed)
    }

    #[inline]
    pub(super) fn member(&self, member: usize) -> &MemberState {
        assert!(member < self.layout.members);
        // SAFETY: the assertion keeps the offset within the segment. A `MemberState` is valid as zeros, and
        // only its atomics are used.
        unsafe { &*self.memory.at(ShmLayout::member_state(member)).cast() }
    }

    /// The state in a context slot of `member`.
    #[inline]
    pub(super) fn slot(&self, member: usize, slot: usize) -> Result<&RankState> {
        assert!(member < self.layout.members);
        // SAFETY: a slot starts with a `RankState`, which has only atomics and is valid as zeros.
        self.slots.item(member, slot).map(|state| unsafe { &*state.cast() })
    }

    /// The word in a mapped `slot` that says which ring its rank sends on for `endpoint`.
    #[inline]
    pub(super) fn lease_word(&self, slot: SlotId, endpoint: usize) -> &AtomicU64 {
        assert!(slot.member < self.layout.members && endpoint < self.layout.rings_of_one_context());
        let start = self.slots.item(slot.member, slot.index).expect("the slot is mapped");
        // SAFETY: a slot has that many words after its `RankState`, and they are only used atomically.
        unsafe { &*start.add(RANK_STATE).cast::<AtomicU64>().add(endpoint) }
    }

    /// The exchange flags and buffers of a mapped `slot`.
    pub(super) fn exchange_area(&self, slot: SlotId) -> ExchangeArea {
        assert!(slot.member < self.layout.members);
        let start = self.slots.item(slot.member, slot.index).expect("the slot is mapped");
        ExchangeArea {
            flags: start.wrapping_add(self.layout.exchange_flags_offset()),
            buffers: start.wrapping_add(self.layout.exchange_buffers_offset()),
        }
    }

    /// The multicast area of a mapped `slot`.
    pub(super) fn multicast_area(&self, slot: SlotId) -> MulticastArea {
        assert!(slot.member < self.layout.members);
        let start = self.slots.item(slot.member, slot.index).expect("the slot is mapped");
        // SAFETY: a slot has its area at this offset, and stays mapped for as long as the segment.
        unsafe { MulticastArea::new(start.add(self.layout.multicast_offset()), self.layout.members) }
    }

    /// The slot in which `member` has the context `key`, unless it has released that.
    pub(super) fn find_slot(&self, member: usize, key: u64) -> Result<Option<usize>> {
        for slot in (0..self.member(member).slots_used.load(Acquire) as usize).rev() {
            if self.slot(member, slot)?.holds(key) {
                return Ok(Some(slot));
            }
        }
        Ok(None)
    }

    /// The states of the ranks of each communicator that is still in use, in rank order.
    pub fn contexts(&self) -> Vec<Vec<&RankState>> {
        let mut contexts: BTreeMap<u64, Vec<&RankState>> = BTreeMap::new();
        for member in 0..self.layout.members {
            let slots = 0..self.member(member).slots_used.load(Acquire) as usize;
            for state in slots.map_while(|slot| self.slot(member, slot).ok()) {
                if state.identity().size > 0 {
                    contexts.entry(state.key()).or_default().push(state);
                }
            }
        }
        contexts.retain(|&key, states| states.iter().any(|state| state.holds(key)));
        for states in contexts.values_mut() {
            states.sort_by_key(|state| state.identity().rank);
        }
        contexts.into_values().collect()
    }
}
