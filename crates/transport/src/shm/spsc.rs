//! The synchronisation of shared memory: the indices of a ring, and the futex word that a rank sleeps
//! on.
//!
//! ```text
//! producer: write the cell, then store its sequence number (Release)
//! consumer: load the sequence number (Acquire), read the cell, then store the consumer index (Release)
//! ```
//!
//! The producer loads the consumer index only when the ring looks full. All words start as zeros.
//! `tests/loom.rs` model-checks this file.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, fence};

/// The number of a ring's first message. Numbers wrap around, and start near the limit so that every job
/// tests that.
const FIRST: u32 = 1024u32.wrapping_neg();

/// The producer's end of a ring. The number of cells is a power of two.
#[derive(Clone, Debug)]
pub(super) struct Producer {
    next: u32,
    /// The consumer index at the last load: the first message that had not been released.
    released: u32,
}

impl Producer {
    pub(super) const NEW: Self = Self { next: FIRST, released: FIRST };

    /// The number of the next message. Its cell is that modulo the count of cells.
    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.next
    }

    /// Whether the next cell may be written. This loads the consumer's cache line about once a lap.
    #[inline]
    pub(super) fn has_room(&mut self, cells: u32, consumer_index: &AtomicU32) -> bool {
        self.next.wrapping_sub(self.released) < cells || {
            self.refresh(consumer_index);
            self.next.wrapping_sub(self.released) < cells
        }
    }

    /// As [`has_room`](Self::has_room), for a ring in which each of several consumers reads every message.
    #[inline]
    pub(super) fn has_room_for_all<'a>(
        &mut self,
        cells: u32,
        consumer_indices: impl Iterator<Item = &'a AtomicU32>,
    ) -> bool {
        self.next.wrapping_sub(self.released) < cells || {
            // Pairs with the Release in `Consumer::release`.
            let unread = consumer_indices.map(|index| self.next.wrapping_sub(index.load(Acquire) ^ FIRST));
            self.released = self.next.wrapping_sub(unread.max().unwrap_or(0));
            self.next.wrapping_sub(self.released) < cells
        }
    }

    /// Loads the consumer index.
    #[inline]
    pub(super) fn refresh(&mut self, consumer_index: &AtomicU32) {
        // Pairs with the Release in `Consumer::release`.
        self.released = consumer_index.load(Acquire) ^ FIRST;
    }

    /// Whether message `number` had been released at the last load.
    #[inline]
    pub(super) fn is_released(&self, number: u32) -> bool {
        self.next.wrapping_sub(number) > self.next.wrapping_sub(self.released)
    }

    /// Whether every message has been released.
    pub(super) fn is_drained(&mut self, consumer_index: &AtomicU32) -> bool {
        self.refresh(consumer_index);
        self.released == self.next
    }

    /// Releases the unread messages of a ring whose consumer has gone for good.
    pub(super) fn drop_unread(&mut self, consumer_index: &AtomicU32) {
        self.released = self.next;
        consumer_index.store(self.next ^ FIRST, Relaxed);
    }

    /// Loads the consumer index, and returns a test for whether a message that has been sent is released.
    #[inline]
    pub(super) fn released_messages(consumer_index: &AtomicU32, cells: u32) -> impl Fn(u32) -> bool + use<> {
        // Pairs with the Release in `Consumer::release`.
        let first_unreleased = consumer_index.load(Acquire) ^ FIRST;
        move |number| number.wrapping_sub(first_unreleased) >= cells
    }

    /// Publishes the next cell, whose `sequence` this is, and the data that it points to.
    #[inline]
    pub(super) fn publish(&mut self, sequence: &AtomicU32) {
        self.next = self.next.wrapping_add(1);
        // Pairs with the Acquire in `Consumer::is_ready`.
        sequence.store(self.next, Release);
    }
}

/// The consumer's end of a ring.
#[derive(Clone, Debug)]
pub(super) struct Consumer {
    next: u32,
}

impl Consumer {
    /// A consumer whose first message has this number.
    pub(super) const fn starting_at(next: u32) -> Self {
        Self { next }
    }

    /// The number of the next message.
    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.next
    }

    /// Whether the next cell, whose `sequence` this is, may be read.
    #[inline]
    pub(super) fn is_ready(&self, sequence: &AtomicU32) -> bool {
        sequence.load(Acquire) == self.next.wrapping_add(1)
    }

    /// Releases the current cell to the producer.
    #[inline]
    pub(super) fn release(&mut self, consumer_index: &AtomicU32) {
        self.next = self.next.wrapping_add(1);
        // Pairs with the Acquire in `Producer::refresh`.
        consumer_index.store(self.next ^ FIRST, Release);
    }
}

/// An event count on a futex word. It is odd while a thread may be asleep on it, and grows with each wake-up.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct WakeFlag(pub AtomicU32);

impl WakeFlag {
    /// Announces a sleeper. The caller polls once more, and then sleeps while the word has the returned
    /// value.
    pub(super) fn prepare_to_sleep(&self) -> u32 {
        let word = self.0.fetch_or(1, Relaxed) | 1;
        // Either the caller's last poll sees the new data, or `has_sleeper` sees the odd word.
        fence(SeqCst);
        word
    }

    /// Must come between writing data and [`has_sleeper`](Self::has_sleeper). One fence serves any number of
    /// flags.
    #[inline]
    pub(super) fn fence_before_wake() {
        fence(SeqCst);
    }

    /// Whether the caller must wake the word's sleepers. If so, the word has been changed.
    #[inline]
    pub(super) fn has_sleeper(&self) -> bool {
        let word = self.0.load(Relaxed);
        // If the exchange fails, another thread has changed the word, and wakes the sleepers.
        word & 1 == 1 && self.0.compare_exchange(word, word.wrapping_add(1), Relaxed, Relaxed).is_ok()
    }
}
