//! What one rank shows to the others of its node. Only the doorbell has several writers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::thread::futex;

use super::geometry::PAGE;
use super::protocol::Doorbell;
use crate::Label;

/// How many of a rank's latest collective calls the others can see.
pub const HISTORY: usize = 64;
const CAUSE: usize = 1536;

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
    history: [[AtomicU64; 3]; HISTORY],
}

const _: () = assert!(size_of::<Presence>() <= PAGE);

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

    /// Records that the rank begins collective call `number`, counted from 1.
    #[inline]
    pub fn begin(&self, number: u64, label: Label) {
        // Pairs with the Acquire fence in `recall`: who sees this label sees the previous count.
        fence(Release);
        for (word, value) in self.history[number as usize % HISTORY].iter().zip(label.0) {
            word.store(value, Relaxed);
        }
        // Pairs with the Acquire in `calls`.
        self.calls.store(number, Release);
    }

    /// How many collective calls the rank has begun.
    pub fn calls(&self) -> u64 {
        self.calls.load(Acquire)
    }

    /// The label of the rank's call `number`, if that is among its latest.
    pub fn recall(&self, number: u64) -> Option<Label> {
        let begun = (1..=self.calls()).contains(&number);
        let label = Label(self.history[number as usize % HISTORY].each_ref().map(|word| word.load(Relaxed)));
        fence(Acquire);
        (begun && self.calls() + 1 < number + HISTORY as u64).then_some(label)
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
}

/// The most bytes of a message that [`Presence::write_cause`] has room for.
pub(super) const LONGEST_CAUSE: usize = CAUSE - 32;
