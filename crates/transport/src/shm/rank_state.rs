//! The state that a rank publishes to the other ranks of its node: its calls, what it waits for, and whether
//! it has left or failed. Only the rank itself writes it, apart from the wake flag.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use allfold_core::Error;
use rustix::thread::futex;
use serde::{Deserialize, Serialize};

use super::call_names::{ApiCall, CallName, CallSlot};
use super::layout::RANK_STATE;
use super::spsc::WakeFlag;
use crate::MatchTag;

/// How many of a rank's latest collective calls the others can see.
pub const HISTORY: usize = 64;
const CAUSE: usize = 1536;
const NOTE: usize = 512;
/// A waiting rank refreshes `blocked_on` ten times a second. If it has not done so for this many
/// milliseconds, it has been stopped, and is itself the cause of the wait.
const BLOCKED_ON_LIFETIME: u64 = 1000;

/// Milliseconds, the same for every process of a node.
fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

#[repr(C, align(128))]
struct CachePadded<T>(T);

/// One rank's state in the shared segment.
#[repr(C)]
pub struct RankState {
    wake_flag: CachePadded<WakeFlag>,
    /// The address of this struct in the rank's own process, for testing CMA.
    pub(super) address: AtomicU64,
    departed: AtomicBool,
    /// The encoded error with which this rank failed the communicator.
    cause: [AtomicU8; CAUSE],
    /// How many collective calls the rank has begun.
    calls: AtomicU64,
    /// How many of them it has finished.
    finished: AtomicU64,
    history: [[AtomicU64; 3]; HISTORY],
    /// Its [`Identity`].
    identity: [AtomicU32; 3],
    /// During a long wait: the user rank that it is blocked on, plus one. Otherwise 0.
    blocked_on: AtomicU32,
    /// The [`clock`] when the rank last set `blocked_on`.
    blocked_at: AtomicU64,
    note: [AtomicU8; NOTE],
    /// See [`final_call`](Self::final_call).
    final_call: AtomicU64,
    /// How many collective calls the program has made. One of those may take several of ours.
    api_calls: AtomicU64,
    /// For each entry of `history`, the program's call that it is part of.
    api_history: [CallSlot; HISTORY],
}

/// Which rank a [`RankState`] belongs to.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Its number in the communicator.
    pub rank: usize,
    /// The communicator's size.
    pub size: usize,
    /// Its process id.
    pub process: u32,
}

/// A rank's reply to a status query from another node: the parts of its [`RankState`] that a stalled peer
/// needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusReport {
    /// As [`RankState::blocked_on`].
    pub blocked_on: Option<usize>,
    /// As [`RankState::final_call`].
    pub final_call: u64,
    /// As [`RankState::calls`], read after `final_call`.
    pub calls: u64,
    /// For each of its latest collectives: the number, and the program's call that it is part of.
    pub api_history: Vec<(u64, ApiCall)>,
    /// The tags of its latest collectives.
    pub(crate) history: Vec<[u64; 3]>,
    /// The first cause of failure that it knows. The control overlay may no longer deliver that, if many
    /// ranks have left.
    pub(crate) failure: Option<Error>,
}

const _: () = assert!(size_of::<RankState>() <= RANK_STATE);

impl RankState {
    /// Announces that this thread is about to sleep. Poll once more, and then pass the result to
    /// [`sleep`](Self::sleep).
    pub fn prepare_to_sleep(&self) -> u32 {
        self.wake_flag.0.prepare_to_sleep()
    }

    /// Sleeps for at most `limit`, unless the rank has been woken since
    /// [`prepare_to_sleep`](Self::prepare_to_sleep).
    pub fn sleep(&self, token: u32, limit: Duration) {
        let _ =
            futex::wait(&self.wake_flag.0.0, futex::Flags::empty(), token, limit.try_into().ok().as_ref());
    }

    /// Wakes the rank's sleeping threads. Call it after writing what they wait for.
    pub fn wake(&self) {
        WakeFlag::fence_before_wake();
        self.wake_if_asleep();
    }

    #[inline]
    pub(super) fn wake_if_asleep(&self) {
        if self.wake_flag.0.has_sleeper() {
            let _ = futex::wake(&self.wake_flag.0.0, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Records that the rank has left normally, and will send nothing more.
    pub fn depart(&self) {
        // Pairs with the Acquire in `has_departed`, after which its last messages are visible.
        self.departed.store(true, Release);
    }

    /// Whether the rank has left normally.
    pub fn has_departed(&self) -> bool {
        self.departed.load(Acquire)
    }

    /// Records that the rank begins collective call `number`, counted from 1. It is `part_of` a call
    /// of the program's, or else is one itself.
    #[inline]
    pub fn begin(&self, number: u64, tag: MatchTag, part_of: Option<CallName>) {
        // Pairs with the Acquire fence in `read_history`: a reader that sees this tag also sees the previous
        // count of calls.
        fence(Release);
        for (word, value) in self.history[number as usize % HISTORY].iter().zip(tag.0) {
            word.store(value, Relaxed);
        }
        let api_call =
            part_of.unwrap_or_else(|| CallName { name: "", number: self.count_api_call(), element_size: 1 });
        self.api_history[number as usize % HISTORY].write(api_call);
        // Pairs with the Acquire in `calls`.
        self.calls.store(number, Release);
    }

    /// How many collective calls the rank has begun.
    pub fn calls(&self) -> u64 {
        self.calls.load(Acquire)
    }

    /// The tag of the rank's collective `number`, if that is still in its history.
    pub fn tag_of_call(&self, number: u64) -> Option<MatchTag> {
        self.read_history(number, |slot| {
            MatchTag(self.history[slot].each_ref().map(|word| word.load(Relaxed)))
        })
    }

    /// The program's call that the rank's call `number` is part of, if that is among its latest.
    pub fn api_call(&self, number: u64) -> Option<ApiCall> {
        self.read_history(number, |slot| self.api_history[slot].read())
    }

    /// Reads the slot of call `number` as a seqlock's reader does.
    fn read_history<T>(&self, number: u64, read: impl FnOnce(usize) -> T) -> Option<T> {
        let begun = (1..=self.calls()).contains(&number);
        let value = read(number as usize % HISTORY);
        fence(Acquire);
        (begun && self.calls() + 1 < number + HISTORY as u64).then_some(value)
    }

    /// Counts one more collective call of the program's, and returns its number.
    #[inline]
    pub fn count_api_call(&self) -> u64 {
        let number = self.api_calls.load(Relaxed) + 1;
        self.api_calls.store(number, Relaxed);
        number
    }

    /// Sets [`final_call`](Self::final_call).
    pub fn set_final_call(&self, number: u64) {
        // Pairs with the Acquire in `final_call`, after which the rank's puts and calls are visible.
        self.final_call.store(number, Release);
    }

    /// The number, in the program's own communicator, of the barrier with which the rank last began to
    /// finalise, or 0. Until that barrier is over, the rank makes no other call.
    pub fn final_call(&self) -> u64 {
        self.final_call.load(Acquire)
    }

    /// Records that the rank has finished collective call `number`.
    #[inline]
    pub fn finish(&self, number: u64) {
        self.finished.store(number, Relaxed);
    }

    /// How many collective calls the rank has finished.
    pub fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    pub(super) fn set_identity(&self, Identity { rank, size, process }: Identity) {
        self.identity
            .iter()
            .zip([rank as u32, size as u32, process])
            .for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    /// Which rank this is. All fields are 0 until the rank has mapped the segment.
    pub fn identity(&self) -> Identity {
        let [rank, size, process] = self.identity.each_ref().map(|word| word.load(Relaxed));
        Identity { rank: rank as usize, size: size as usize, process }
    }

    /// Sets or renews [`blocked_on`](Self::blocked_on).
    pub fn set_blocked_on(&self, user_rank: Option<usize>) {
        self.blocked_at.store(clock(), Relaxed);
        self.blocked_on.store(user_rank.map_or(0, |user_rank| user_rank as u32 + 1), Relaxed);
    }

    /// Publishes a description of a long wait for `allfold status`. An empty `note` ends it. It is only
    /// displayed, so a reader may see parts of two.
    pub fn set_wait_note(&self, note: &str) {
        for (cell, byte) in self.note.iter().zip(note.bytes().chain([0])) {
            cell.store(byte, Relaxed);
        }
    }

    /// The user rank that this one has been blocked on for a long time, directly or through other ranks.
    pub fn blocked_on(&self) -> Option<usize> {
        let is_current = clock() <= self.blocked_at.load(Relaxed) + BLOCKED_ON_LIFETIME;
        (self.blocked_on.load(Relaxed) as usize).checked_sub(1).filter(|_| is_current)
    }

    /// The description of the rank's long wait, or an empty string.
    pub fn note(&self) -> String {
        let bytes = self.note.iter().map(|cell| cell.load(Relaxed)).take_while(|&byte| byte != 0);
        String::from_utf8_lossy(&bytes.collect::<Vec<u8>>()).into_owned()
    }

    /// The reply to a status query.
    pub(crate) fn status_report(&self, failure: Option<Error>) -> StatusReport {
        let (final_call, calls) = (self.final_call(), self.calls());
        let recent = || calls.saturating_sub(HISTORY as u64)..=calls;
        StatusReport {
            blocked_on: self.blocked_on(),
            final_call,
            calls,
            api_history: recent().filter_map(|number| Some((number, self.api_call(number)?))).collect(),
            history: recent().filter_map(|number| Some(self.tag_of_call(number)?.0)).collect(),
            failure,
        }
    }

    /// Writes as much of an encoded error as fits. [`ShmSegment::fail`](super::ShmSegment::fail) then
    /// publishes it.
    pub(super) fn write_cause(&self, bytes: &[u8]) {
        for (cell, &byte) in self.cause.iter().zip(bytes) {
            cell.store(byte, Relaxed);
        }
    }

    pub(super) fn read_cause(&self) -> Vec<u8> {
        self.cause.iter().map(|cell| cell.load(Relaxed)).collect()
    }
}

/// The start of the shared segment.
#[repr(C)]
pub(super) struct Header {
    /// One more than the local rank whose cause came first, or 0 while all is well.
    pub failed: AtomicU32,
    /// How many ranks the node has.
    pub ranks: AtomicU32,
}

/// The most bytes of a message that [`RankState::write_cause`] has room for.
pub(super) const LONGEST_CAUSE: usize = CAUSE - 32;
