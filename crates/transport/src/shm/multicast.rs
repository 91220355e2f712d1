//! The multicast channel: one ring for each rank, whose messages all other ranks of the node read.
//!
//! A message to P ranks then costs its sender one cell, where the [rings of each pair](super::rings) would cost
//! P. All messages are inline. The ring is in the rank's context slot, so it needs no lease:
//!
//! ```text
//! | cells used | this rank's consumer index in each rank's ring | padding | cells |
//! ```

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use allfold_core::prefetch;

use super::ShmContext;
use super::cell::{Cell, HEADER, fill, peek_inline};
use super::layout::LINE;
use super::spsc::{Consumer, Producer};
use crate::{InlinePeek, MatchTag, Received};

const CELLS: u32 = 8;
/// The most bytes in a message.
const CAPACITY: usize = 2 << 10;
const CELL_BYTES: usize = (HEADER + CAPACITY).next_multiple_of(LINE);

/// The multicast area of a context slot.
#[derive(Clone, Copy)]
pub(super) struct MulticastArea {
    start: *mut u8,
    members: usize,
}

impl MulticastArea {
    fn cells_offset(members: usize) -> usize {
        (size_of::<AtomicU32>() * (1 + members)).next_multiple_of(LINE)
    }

    /// Its size in a segment with so many `members`.
    pub(super) fn bytes(members: usize) -> usize {
        Self::cells_offset(members) + CELLS as usize * CELL_BYTES
    }

    /// # Safety
    /// `start` has [`bytes`](Self::bytes) of shared memory, which stay mapped while the result is used.
    pub(super) unsafe fn new(start: *mut u8, members: usize) -> Self {
        Self { start, members }
    }

    /// How many cells have ever been written.
    #[inline]
    fn cells_used(&self) -> &AtomicU32 {
        // SAFETY: the area starts with this word, which is only used atomically.
        unsafe { &*self.start.cast() }
    }

    /// By the sender's local rank.
    #[inline]
    fn consumer_indices(&self) -> &[AtomicU32] {
        // SAFETY: the area has these words after its first, and they are only used atomically.
        unsafe { std::slice::from_raw_parts(self.start.cast::<AtomicU32>().add(1), self.members) }
    }

    #[inline]
    fn cell(&self, number: u32) -> *mut Cell {
        self.start
            .wrapping_add(Self::cells_offset(self.members) + (number % CELLS) as usize * CELL_BYTES)
            .cast()
    }

    #[inline]
    fn sequence(&self, number: u32) -> &AtomicU32 {
        // SAFETY: the cell is in the area, and its sequence number is only used atomically.
        unsafe { &(*self.cell(number)).sequence }
    }

    /// Empties the area of a slot that no rank uses. It touches no page that has not been used.
    pub(super) fn reset(&self) {
        for cell in 0..self.cells_used().swap(0, Relaxed) {
            self.sequence(Producer::NEW.next() + cell).store(0, Relaxed);
        }
        for index in self.consumer_indices() {
            index.store(0, Relaxed);
        }
    }
}

/// This rank's end of another's ring.
struct Reader {
    area: MulticastArea,
    consumer: Consumer,
    /// Bytes of the head message that have been consumed.
    consumed: u32,
}

/// One rank's own ring and its ends of the others', in one communicator.
pub(crate) struct MulticastRings {
    context: Arc<ShmContext>,
    own: MulticastArea,
    producer: Producer,
    /// By local rank.
    readers: Vec<Reader>,
    /// Whether any rank may have a new message or new room, and be asleep.
    needs_wakeup: bool,
}

// SAFETY: the pointers lead into the segment, which `context` keeps mapped and any thread may use.
unsafe impl Send for MulticastRings {}

impl MulticastRings {
    /// The most bytes in a message.
    pub(crate) const CAPACITY: usize = CAPACITY;

    pub(crate) fn new(context: Arc<ShmContext>) -> Self {
        let reader = |local| Reader {
            area: context.multicast_area(local),
            consumer: Consumer::starting_at(Producer::NEW.next()),
            consumed: 0,
        };
        Self {
            own: context.multicast_area(context.local_rank),
            producer: Producer::NEW,
            readers: (0..context.local_size()).map(reader).collect(),
            needs_wakeup: false,
            context,
        }
    }

    /// Whether a message can be sent now.
    #[inline(always)]
    pub(crate) fn has_cell(&mut self) -> bool {
        let own = self.context.local_rank;
        let others = self.readers[..own].iter().chain(&self.readers[own + 1..]);
        self.producer.has_room_for_all(CELLS, others.map(|reader| &reader.area.consumer_indices()[own]))
    }

    /// The local ranks that keep this rank's ring full.
    pub(crate) fn slowest_readers(&self) -> impl Iterator<Item = usize> {
        let own = self.context.local_rank;
        (0..self.readers.len()).filter(move |&local| {
            let index = &self.readers[local].area.consumer_indices()[own];
            local != own && !self.producer.clone().has_room(CELLS, index)
        })
    }

    /// Sends a message of at most [`CAPACITY`] bytes.
    ///
    /// # Safety
    /// [`has_cell`](Self::has_cell) has just said so, and `data` is readable for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write_cell(&mut self, tag: &MatchTag, data: *const u8, len: usize) {
        let cell = self.own.cell(self.producer.next());
        if len > LINE {
            prefetch::range_for_writing(cell.cast::<u8>().wrapping_add(64), HEADER + len - 64);
        }
        // SAFETY: every consumer has released the cell, and reads only its sequence number until it is published.
        unsafe {
            fill(cell.add(1).cast(), data, len);
            ((*cell).len, (*cell).tag) = (len as u32, *tag);
            self.producer.publish(&(*cell).sequence);
        }
        let cells_used = self.own.cells_used().load(Relaxed);
        if cells_used < CELLS {
            self.own.cells_used().store(cells_used + 1, Relaxed);
        }
        self.needs_wakeup = true;
    }

    /// Sends as many of `len` bytes as fit a cell. Returns how many, or `None` if the ring is full.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes.
    #[inline]
    pub(crate) unsafe fn send(&mut self, tag: &MatchTag, data: *const u8, len: usize) -> Option<usize> {
        let len = self.has_cell().then_some(len.min(CAPACITY))?;
        // SAFETY: there is a free cell, `len` fits it, and the caller guarantees `data`.
        unsafe { self.write_cell(tag, data, len) };
        Some(len)
    }

    /// The cell of the next message from `sender`, if one has arrived. It is not rewritten until this rank
    /// releases it.
    #[inline(always)]
    fn head(&self, sender: u32) -> Option<*const Cell> {
        let Reader { area, consumer, .. } = &self.readers[sender as usize];
        consumer.is_ready(area.sequence(consumer.next())).then(|| area.cell(consumer.next()).cast_const())
    }

    /// Prefetches the cell in which the next message from `sender` will arrive.
    #[inline(always)]
    pub(crate) fn prefetch(&self, sender: u32) {
        let Reader { area, consumer, .. } = &self.readers[sender as usize];
        prefetch::to_l1(area.cell(consumer.next()));
    }

    /// The tag of the next message from another rank.
    pub(crate) fn peek(&self, sender: u32) -> Option<MatchTag> {
        let head = self.head(sender).filter(|_| sender as usize != self.context.local_rank);
        // SAFETY: the head has been published and not released.
        head.map(|cell| unsafe { (*cell).tag })
    }

    /// Looks for a message with this tag and length.
    #[inline(always)]
    pub(crate) fn read_cell(&self, sender: u32, tag: &MatchTag, len: usize) -> InlinePeek {
        // SAFETY: the head has been published and not released.
        unsafe { peek_inline(self.head(sender), tag, len) }
    }

    #[inline]
    pub(crate) fn receive(&self, sender: u32, tag: &MatchTag) -> Received {
        let Some(cell) = self.head(sender) else { return Received::Nothing };
        let consumed = self.readers[sender as usize].consumed;
        // SAFETY: the head has been published and not released.
        unsafe {
            if (*cell).tag != *tag {
                return Received::TagMismatch((*cell).tag);
            }
            Received::Bytes(
                cell.add(1).cast::<u8>().add(consumed as usize),
                ((*cell).len - consumed) as usize,
            )
        }
    }

    /// Consumes `len` of the bytes that [`receive`](Self::receive) has returned.
    #[inline]
    pub(crate) fn consume(&mut self, sender: u32, len: usize) {
        let reader = &mut self.readers[sender as usize];
        reader.consumed += len as u32;
        // SAFETY: `receive` has returned this message, so its cell is published and not released.
        if reader.consumed == unsafe { (*reader.area.cell(reader.consumer.next())).len } {
            reader.consumed = 0;
            self.release(sender);
        }
    }

    /// Releases the cell of the next message from `sender`.
    #[inline(always)]
    pub(crate) fn release(&mut self, sender: u32) {
        let consumer = &mut self.readers[sender as usize].consumer;
        consumer.release(&self.own.consumer_indices()[sender as usize]);
        // A producer waits only if the ring is full, so it is enough to wake it twice a lap.
        self.needs_wakeup |= consumer.next().is_multiple_of(CELLS / 2);
    }

    /// Wakes the node's other ranks, if one has been sent a message or given room since the last time.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if std::mem::take(&mut self.needs_wakeup) {
            self.context.wake_others();
        }
    }
}
