//! The state that a rank publishes to the other ranks of its node, for one communicator: its calls, what it
//! waits for, and whether it has left or failed. Only the rank itself writes it, apart from the failure mark.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};

use allfold_bootstrap::{decode, encode};
use allfold_core::{Error, reword};
use serde::{Deserialize, Serialize};

use super::call_names::{ApiCall, CallName, CallSlot};
use super::layout::RANK_STATE;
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
    /// Used only in the state of the node's first rank: one more than the local rank whose cause came first, or
    /// 0 while all is well. Every call reads it, so nothing that changes shares its cache line.
    failure_mark: CachePadded<AtomicU32>,
    /// The key of the communicator, and that again until the rank has released the slot. Then it is 0.
    key: AtomicU64,
    held_key: AtomicU64,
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
    /// As [`RankState::finished`].
    pub finished: u64,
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
    /// Makes a free slot that of the communicator `key`. It writes only what differs, because peers may still
    /// have the lines in their caches.
    pub(super) fn reset(&self, key: u64) {
        for word in [&self.failure_mark.0, &self.blocked_on, &self.identity[1]] {
            if word.load(Relaxed) != 0 {
                word.store(0, Relaxed);
            }
        }
        for word in [&self.calls, &self.finished, &self.final_call, &self.api_calls] {
            word.store(0, Relaxed);
        }
        self.note[0].store(0, Relaxed);
        self.departed.store(false, Relaxed);
        self.key.store(key, Relaxed);
        // Pairs with the Acquire in `holds`.
        self.held_key.store(key, Release);
    }

    pub(super) fn key(&self) -> u64 {
        self.key.load(Relaxed)
    }

    /// Whether the rank has this slot for the communicator `key`, and may still use the slots of the others.
    pub(super) fn holds(&self, key: u64) -> bool {
        self.held_key.load(Acquire) == key
    }

    /// Records that the rank has left, and will touch no memory of the communicator again.
    pub(super) fn release(&self) {
        self.depart();
        // Pairs with the Acquire in `holds`.
        self.held_key.store(0, Release);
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
        for (cell, word) in self.identity.iter().zip([rank as u32, size as u32, process]) {
            cell.store(word, Relaxed);
        }
    }

    /// Which rank this is. The size is 0 until the rank has opened the communicator.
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
            finished: self.finished(),
            api_history: recent().filter_map(|number| Some((number, self.api_call(number)?))).collect(),
            history: recent().filter_map(|number| Some(self.tag_of_call(number)?.0)).collect(),
            failure,
        }
    }

    /// Writes as much of `cause` as fits. [`mark_failure`](Self::mark_failure) then publishes it.
    pub(super) fn write_cause(&self, cause: &Error) {
        let text = cause.to_string();
        let end = (0..=LONGEST_CAUSE.min(text.len())).rfind(|&end| text.is_char_boundary(end));
        for (cell, byte) in self.cause.iter().zip(encode(&reword(cause, &text[..end.unwrap_or(0)]))) {
            cell.store(byte, Relaxed);
        }
    }

    /// On the state of the node's first rank: records that `local` has the first cause, unless another has.
    pub(super) fn mark_failure(&self, local: usize) {
        // Pairs with the Acquire in `first_failure`.
        let _ = self.failure_mark.0.compare_exchange(0, local as u32 + 1, Release, Relaxed);
    }

    #[inline]
    pub(super) fn has_failure_mark(&self) -> bool {
        self.failure_mark.0.load(Relaxed) != 0
    }
}

/// The most bytes of a message that [`RankState::write_cause`] has room for.
const LONGEST_CAUSE: usize = CAUSE - 64;

/// The first cause that any rank of a node has recorded. `first` is the state of the node's first rank, and
/// `state_of` gives that of any local rank.
pub fn first_failure<'a>(
    first: &RankState,
    state_of: impl Fn(usize) -> Option<&'a RankState>,
) -> Option<Error> {
    let local = (first.failure_mark.0.load(Acquire) as usize).checked_sub(1)?;
    let bytes: Vec<u8> = state_of(local)?.cause.iter().map(|cell| cell.load(Relaxed)).collect();
    Some(decode(&bytes).unwrap_or_else(|garbled| garbled))
}
