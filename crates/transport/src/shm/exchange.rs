//! Exchange buffers, for rounds in which every rank of a node sends to every other.
//!
//! Through [rings](super::rings), such a round costs a rank P cells, and as much bookkeeping. Here it writes all its
//! data and then one flag, and waits for the flags of the others. That wait is a barrier, so nothing needs to be
//! acknowledged. These rounds are called *phases*, and each rank has a flag and a buffer for even and for odd ones:
//!
//! ```text
//! phase p:  write buffer p % 2,  raise flag p % 2,  wait for all flags,  read the others' buffers
//! ```
//!
//! A rank that begins phase p + 2 has seen all flags of phase p + 1, so all ranks have finished reading phase p.
//!
//! In an all-to-all, two ranks trade their parts of the buffers at each use. Each then writes the cache lines that it
//! has last read, and need not take them from the other's cache.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ShmContext;
use super::cell::{Cell, HEADER};
use super::layout::LINE;
use crate::MatchTag;

/// The most that a rank can send in a phase, with its own part of an all-to-all. Each part takes whole cache lines.
pub const EXCHANGE_BYTES: usize = 128 << 10;
/// With fewer ranks on a node, rings are as fast. With more, so are trees.
pub const EXCHANGE_RANKS: std::ops::RangeInclusive<usize> = 4..=64;
/// The bytes of both flags. Each is a [`Cell`] whose sequence number is the phase.
pub(super) const FLAGS_BYTES: usize = 2 * LINE;
/// An all-gather of this many bytes fits the flag's cache line.
const INLINE_BYTES: usize = 64 - HEADER;

/// What a phase moves. All ranks have the same.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// Each rank sends every other a message of its own, of at most so many bytes.
    AllToAll(usize),
    /// Each rank sends all others the same message, of at most so many bytes.
    AllGather(usize),
}

/// The flags and the buffers in a context slot.
#[derive(Clone, Copy)]
pub(super) struct ExchangeArea {
    pub flags: *mut u8,
    pub buffers: *mut u8,
}

impl ExchangeArea {
    #[inline(always)]
    fn flag(&self, phase: u32) -> *mut Cell {
        self.flags.wrapping_add(phase as usize % 2 * LINE).cast()
    }

    /// The latest phase of the same parity that the rank has reached.
    #[inline(always)]
    fn reached(&self, phase: u32) -> &AtomicU32 {
        // SAFETY: the flag is in a mapped slot, and its sequence number is only used atomically.
        unsafe { &(*self.flag(phase)).sequence }
    }

    #[inline(always)]
    fn buffer(&self, phase: u32) -> *mut u8 {
        self.buffers.wrapping_add(phase as usize % 2 * EXCHANGE_BYTES)
    }

    /// Lowers the flags of a slot that no rank uses.
    pub(super) fn reset(&self) {
        for phase in [0, 1] {
            self.reached(phase).store(0, Relaxed);
        }
    }
}

/// One rank's view of a communicator's exchange buffers. Ranks are numbered by their local index.
pub struct Exchange {
    areas: Vec<ExchangeArea>,
    own: usize,
    /// The phase in progress, or else the next. It wraps around.
    phase: u32,
    /// Whether a flag has been raised for which ranks may be waiting in their sleep.
    needs_wakeup: bool,
    context: Arc<ShmContext>,
}

// SAFETY: the pointers lead into the segment, which `context` keeps mapped and any thread may use.
unsafe impl Send for Exchange {}

impl Exchange {
    pub(crate) fn new(context: Arc<ShmContext>) -> Self {
        let ranks = Some(context.local_size()).filter(|ranks| EXCHANGE_RANKS.contains(ranks));
        let areas = (0..ranks.unwrap_or(0)).map(|local| context.exchange_area(local)).collect();
        Self { areas, own: context.local_rank, phase: 1, needs_wakeup: false, context }
    }

    /// Whether this node's ranks can exchange `pattern`.
    pub fn fits(&self, pattern: Pattern) -> bool {
        let bytes = match pattern {
            Pattern::AllToAll(bytes) => self.areas.len() * bytes.next_multiple_of(64),
            Pattern::AllGather(bytes) => bytes,
        };
        !self.areas.is_empty() && bytes <= EXCHANGE_BYTES
    }

    /// Where this phase's message from rank `from` to rank `to` is. The sender may write it until it raises its
    /// flag. The receiver may read it once all have arrived, until it raises its flag in the next phase.
    #[inline(always)]
    pub fn message(&self, pattern: Pattern, from: usize, to: usize) -> *mut u8 {
        let phase = self.phase;
        match pattern {
            Pattern::AllToAll(bytes) => {
                let (owner, part) = if phase & 2 == 0 { (from, to) } else { (to, from) };
                self.areas[owner].buffer(phase).wrapping_add(part * bytes.next_multiple_of(64))
            }
            Pattern::AllGather(..=INLINE_BYTES) => self.areas[from].flag(phase).wrapping_add(1).cast(),
            Pattern::AllGather(_) => self.areas[from].buffer(phase),
        }
    }

    /// Publishes this rank's messages of the phase.
    #[inline(always)]
    pub fn raise_flag(&mut self, tag: &MatchTag) {
        let own = &self.areas[self.own];
        // SAFETY: all ranks have finished the flag's last phase, and read only its sequence number until the store.
        unsafe { (*own.flag(self.phase)).tag = *tag };
        // Pairs with the Acquire in `have_all_arrived`.
        own.reached(self.phase).store(self.phase, Release);
        self.needs_wakeup = true;
    }

    /// Whether every rank has raised its flag. If one has done so in another call, this fails with that rank and
    /// its tag.
    #[inline(always)]
    pub fn have_all_arrived(&self, tag: &MatchTag) -> Result<bool, (usize, MatchTag)> {
        // There is no branch between the loads, so their cache misses overlap.
        let mut missing = 0;
        for area in &self.areas {
            missing |= area.reached(self.phase).load(Acquire) ^ self.phase;
        }
        if missing != 0 {
            return Ok(false);
        }
        for (local, area) in self.areas.iter().enumerate() {
            // SAFETY: the flag has been raised, and stays as it is until this rank has raised its next.
            let seen = unsafe { (*area.flag(self.phase)).tag };
            if seen != *tag {
                return Err((local, seen));
            }
        }
        Ok(true)
    }

    /// The ranks that have not raised their flags in this phase.
    pub fn missing_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.areas.len())
            .filter(|&local| self.areas[local].reached(self.phase).load(Relaxed) != self.phase)
    }

    /// Goes on to the next phase, after all have arrived.
    #[inline(always)]
    pub fn finish_phase(&mut self) {
        self.phase = self.phase.wrapping_add(1);
    }

    /// Wakes the node's other ranks, if a flag has been raised since the last time.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if std::mem::take(&mut self.needs_wakeup) {
            self.context.wake_others();
        }
    }
}
