//! What one rank shows to the others of its node. Only the doorbell has several writers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use allfold_base::Error;
use rustix::thread::futex;
use serde::{Deserialize, Serialize};

use super::call_names::{ApiCall, CallName, CallSlot};
use super::geometry::PRESENCE;
use super::protocol::Doorbell;
use crate::Label;

/// How many of a rank's latest collective calls the others can see.
pub const HISTORY: usize = 64;
const CAUSE: usize = 1536;
const NOTE: usize = 512;
/// A waiting rank renews its complaint ten times a second. One that has not for this many
/// milliseconds has been stopped, and is itself the cause.
const COMPLAINT_LIFE: u64 = 1000;

/// Milliseconds, the same for every process of a node.
fn clock() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

#[repr(C, align(128))]
struct Apart<T>(T);

/// A rank's page of the shared region.
#[repr(C)]
pub struct Presence {
    doorbell: Apart<Doorbell>,
    /// The address of this page in the rank's own process.
    pub(super) address: AtomicU64,
    departed: AtomicBool,
    /// The encoded error that the rank offers as the first cause.
    cause: [AtomicU8; CAUSE],
    /// How many collective calls the rank has begun.
    calls: AtomicU64,
    /// And how many it has finished.
    finished: AtomicU64,
    history: [[AtomicU64; 3]; HISTORY],
    /// Its [`Identity`].
    identity: [AtomicU32; 3],
    /// During a long wait: one more than the alias that it holds responsible, and the wait in words.
    blamed: AtomicU32,
    /// The [`clock`] when the rank last said so.
    complained: AtomicU64,
    note: [AtomicU8; NOTE],
    /// See [`final_call`](Self::final_call).
    final_call: AtomicU64,
    /// How many collective calls the program has made. One of those may take several of ours.
    api_calls: AtomicU64,
    /// For each entry of `history`, the program's call that it is part of.
    api_history: [CallSlot; HISTORY],
}

/// Whose page a [`Presence`] is.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Its number in the communicator.
    pub rank: usize,
    /// The communicator's size.
    pub size: usize,
    /// Its process id.
    pub process: u32,
}

/// What a rank tells one of another node that is waiting for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    /// As [`Presence::blamed`].
    pub blamed: Option<usize>,
    /// As [`Presence::final_call`].
    pub final_call: u64,
    /// As [`Presence::calls`], read after `final_call`.
    pub calls: u64,
    /// The program's calls that its latest are part of, with the numbers of those.
    pub api_history: Vec<(u64, ApiCall)>,
    /// The labels of its latest calls.
    pub(crate) history: Vec<[u64; 3]>,
    /// The first cause that it knows. Ranks that have left may have cut the usual way for that.
    pub(crate) failure: Option<Error>,
}

const _: () = assert!(size_of::<Presence>() <= PRESENCE);

impl Presence {
    /// Asks to be woken. Look for news once more, then pass the result to [`sleep`](Self::sleep).
    pub fn listen(&self) -> u32 {
        self.doorbell.0.listen()
    }

    /// Sleeps for at most `limit`, unless there has been news since [`listen`](Self::listen).
    pub fn sleep(&self, token: u32, limit: Duration) {
        let _ = futex::wait(&self.doorbell.0.0, futex::Flags::empty(), token, limit.try_into().ok().as_ref());
    }

    /// Wakes the rank's sleeping threads, for news that has just been written.
    pub fn wake(&self) {
        Doorbell::before_ringing();
        self.ring();
    }

    #[inline]
    pub(super) fn ring(&self) {
        if self.doorbell.0.is_awaited() {
            let _ = futex::wake(&self.doorbell.0.0, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Says that the rank has left in good order, and will send no more.
    pub fn depart(&self) {
        // Pairs with the Acquire in `has_departed`, after which its last messages are visible.
        self.departed.store(true, Release);
    }

    /// Whether the rank has left in good order.
    pub fn has_departed(&self) -> bool {
        self.departed.load(Acquire)
    }

    /// Records that the rank begins collective call `number`, counted from 1. It is `part_of` a call
    /// of the program's, or else is one itself.
    #[inline]
    pub fn begin(&self, number: u64, label: Label, part_of: Option<CallName>) {
        // Pairs with the Acquire fence in `recall`: who sees this label sees the previous count.
        fence(Release);
        for (word, value) in self.history[number as usize % HISTORY].iter().zip(label.0) {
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

    /// The label of the rank's call `number`, if that is among its latest.
    pub fn recall(&self, number: u64) -> Option<Label> {
        self.read_history(number, |slot| Label(self.history[slot].each_ref().map(|word| word.load(Relaxed))))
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

    pub(super) fn introduce(&self, Identity { rank, size, process }: Identity) {
        self.identity
            .iter()
            .zip([rank as u32, size as u32, process])
            .for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    /// Whose page this is. All is 0 until the rank has come.
    pub fn identity(&self) -> Identity {
        let [rank, size, process] = self.identity.each_ref().map(|word| word.load(Relaxed));
        Identity { rank: rank as usize, size: size as usize, process }
    }

    /// Sets or renews [`blamed`](Self::blamed).
    pub fn blame(&self, alias: Option<usize>) {
        self.complained.store(clock(), Relaxed);
        self.blamed.store(alias.map_or(0, |alias| alias as u32 + 1), Relaxed);
    }

    /// Shows a long wait to others, or with an empty `note` that it is over. Nothing relies on
    /// the note, so a reader may see parts of two.
    pub fn complain(&self, note: &str) {
        self.note.iter().zip(note.bytes().chain([0])).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    /// The alias of the rank that this one has long been kept waiting by, directly or through others.
    pub fn blamed(&self) -> Option<usize> {
        let is_current = clock() <= self.complained.load(Relaxed) + COMPLAINT_LIFE;
        (self.blamed.load(Relaxed) as usize).checked_sub(1).filter(|_| is_current)
    }

    /// The rank's long wait in words, or nothing.
    pub fn note(&self) -> String {
        let bytes = self.note.iter().map(|cell| cell.load(Relaxed)).take_while(|&byte| byte != 0);
        String::from_utf8_lossy(&bytes.collect::<Vec<u8>>()).into_owned()
    }

    /// Where the rank stands.
    pub(crate) fn standing(&self, failure: Option<Error>) -> Standing {
        let (final_call, calls) = (self.final_call(), self.calls());
        let recent = || calls.saturating_sub(HISTORY as u64)..=calls;
        Standing {
            blamed: self.blamed(),
            final_call,
            calls,
            api_history: recent().filter_map(|number| Some((number, self.api_call(number)?))).collect(),
            history: recent().filter_map(|number| Some(self.recall(number)?.0)).collect(),
            failure,
        }
    }

    /// Writes what fits. [`Node::fail`](super::Node::fail) publishes it.
    pub(super) fn write_cause(&self, bytes: &[u8]) {
        self.cause.iter().zip(bytes).for_each(|(cell, &byte)| cell.store(byte, Relaxed));
    }

    pub(super) fn read_cause(&self) -> Vec<u8> {
        self.cause.iter().map(|cell| cell.load(Relaxed)).collect()
    }
}

/// The start of the shared region.
#[repr(C)]
pub(super) struct Header {
    /// One more than the local rank whose cause came first, or 0 while all is well.
    pub failed: AtomicU32,
    /// How many ranks the node has.
    pub ranks: AtomicU32,
}

/// The most bytes of a message that [`Presence::write_cause`] has room for.
pub(super) const LONGEST_CAUSE: usize = CAUSE - 32;
