//! The flags of shared memory: who may touch a ring's cell, and when a sleeper must be woken.
//!
//! The words live in the shared region and start as zeros. `tests/loom.rs` checks this file.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, fence};

/// The number of a ring's first message. Numbers wrap, and start where every job soon sees that.
const FIRST: u32 = 1024u32.wrapping_neg();

/// The writing end of a ring of cells, whose count is a power of two.
#[derive(Clone, Debug)]
pub(super) struct Writer {
    next: u32,
    /// The first message that the reader had not released when we last looked.
    released: u32,
}

impl Writer {
    pub(super) const NEW: Self = Self { next: FIRST, released: FIRST };

    /// The number of the next message. Its cell is that modulo the count of cells.
    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.next
    }

    /// Whether the next cell may be written. The reader's cache line is fetched once a lap.
    #[inline]
    pub(super) fn has_room(&mut self, cells: u32, receipt: &AtomicU32) -> bool {
        self.next.wrapping_sub(self.released) < cells || {
            self.refresh(receipt);
            self.next.wrapping_sub(self.released) < cells
        }
    }

    /// Looks at how far the reader is.
    #[inline]
    pub(super) fn refresh(&mut self, receipt: &AtomicU32) {
        // Pairs with the Release in `Reader::release`.
        self.released = receipt.load(Acquire) ^ FIRST;
    }

    /// Whether the reader was known to be done with message `number` at the last look.
    #[inline]
    pub(super) fn is_released(&self, number: u32) -> bool {
        self.next.wrapping_sub(number) > self.next.wrapping_sub(self.released)
    }

    /// Hands over the next cell, whose `stamp` this is, and whatever it points to.
    #[inline]
    pub(super) fn publish(&mut self, stamp: &AtomicU32) {
        self.next = self.next.wrapping_add(1);
        // Pairs with the Acquire in `Reader::is_ready`.
        stamp.store(self.next, Release);
    }
}

/// The reading end of a ring.
#[derive(Clone, Debug)]
pub(super) struct Reader {
    next: u32,
}

impl Reader {
    pub(super) const NEW: Self = Self { next: FIRST };

    /// The number of the next message.
    #[inline]
    pub(super) fn next(&self) -> u32 {
        self.next
    }

    /// Whether the next cell, whose `stamp` this is, may be read.
    #[inline]
    pub(super) fn is_ready(&self, stamp: &AtomicU32) -> bool {
        stamp.load(Acquire) == self.next.wrapping_add(1)
    }

    /// Gives the cell back.
    #[inline]
    pub(super) fn release(&mut self, receipt: &AtomicU32) {
        self.next = self.next.wrapping_add(1);
        // Pairs with the Acquire in `Writer::refresh`.
        receipt.store(self.next ^ FIRST, Release);
    }
}

/// A futex word. It is odd while a thread may be asleep on it, and grows with each waking.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct Doorbell(pub AtomicU32);

impl Doorbell {
    /// Asks to be woken. The caller looks for news once more, then sleeps while the word is this.
    pub(super) fn listen(&self) -> u32 {
        let word = self.0.fetch_or(1, Relaxed) | 1;
        // Either the last look sees the news, or `is_awaited` sees the odd word.
        fence(SeqCst);
        word
    }

    /// Comes between writing news and [`is_awaited`](Self::is_awaited), once for any number of bells.
    #[inline]
    pub(super) fn before_ringing() {
        fence(SeqCst);
    }

    /// Whether the caller must wake the word's sleepers. If so, the word has been changed.
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        let word = self.0.load(Relaxed);
        // If the exchange fails, another ringer has changed the word, and does the waking.
        word & 1 == 1 && self.0.compare_exchange(word, word.wrapping_add(1), Relaxed, Relaxed).is_ok()
    }
}
