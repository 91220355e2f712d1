//! The fast path of a small operation on one node: one round, in which each message fits one cell.
//!
//! Between one rank's store and the next's, every instruction is latency. So all that can wait is
//! done while the answer is on its way, and whatever is unusual is left to the general task.

use allfold_base::reduce::{Operand, Reducer};
use allfold_fabric::{Channels, Label, Note, copy_whole};

use crate::task::{Bases, Spot};

/// The most messages that it waits for.
pub(crate) const MOST_AWAITED: usize = 16;

/// Where bytes come from.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Local(Spot),
    /// The awaited message with this index.
    Message(usize),
}

#[derive(Default)]
pub(crate) struct Shortcut {
    pub sends: Vec<(Spot, Note)>,
    pub awaited: Vec<Note>,
    /// With their bytes.
    pub copies: Vec<(Origin, Spot, usize)>,
    /// With its count. Every operand and the result are elements.
    pub reduction: Option<(Vec<Origin>, Spot, usize, Reducer)>,
}

impl Shortcut {
    /// Sends everything, or nothing if a ring is full.
    ///
    /// # Safety
    /// The buffers are as large as the schedule takes them to be.
    #[inline(always)]
    pub(crate) unsafe fn send(&self, label: &Label, bases: &Bases, channels: &mut Channels) -> bool {
        let has_room = self.sends.iter().all(|(_, note)| channels.has_room_for(*note));
        if has_room {
            for (from, note) in &self.sends {
                // SAFETY: there is room, and the rest is the caller's contract.
                unsafe { channels.write_note(*note, label, bases.at(from, 0)) };
            }
            // These misses overlap with those of the stores.
            self.awaited.iter().for_each(|note| channels.prefetch_note(*note));
        }
        has_room
    }

    /// Does the rest, or nothing unless every message comes while `spin` is true.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(always)]
    pub(crate) unsafe fn finish(
        &self,
        label: &Label,
        bases: &Bases,
        channels: &mut Channels,
        mut spin: impl FnMut() -> bool,
    ) -> bool {
        let mut messages = [std::ptr::null(); MOST_AWAITED];
        for (note, message) in self.awaited.iter().zip(&mut messages) {
            *message = loop {
                match channels.read_note(*note, label) {
                    Some(Some(bytes)) => break bytes,
                    None if spin() => {}
                    _ => return false,
                }
            };
        }
        let locate = |origin: &Origin| match origin {
            Origin::Local(spot) => bases.at(spot, 0).cast_const(),
            Origin::Message(index) => messages[*index % MOST_AWAITED],
        };
        // SAFETY: the caller's contract, and each message has the length of its note.
        unsafe {
            self.copies.iter().for_each(|(from, to, len)| copy_whole(locate(from), bases.at(to, 0), *len));
            if let Some((origins, to, count, reducer)) = &self.reduction {
                let operand = |origin| Operand { data: locate(origin), partial: false };
                match &origins[..] {
                    [a, b] => reducer.combine(&[operand(a), operand(b)], bases.at(to, 0), true, *count),
                    _ => {
                        let mut operands = [operand(&origins[0]); MOST_AWAITED + 1];
                        operands.iter_mut().zip(origins).for_each(|(slot, origin)| *slot = operand(origin));
                        reducer.combine(&operands[..origins.len()], bases.at(to, 0), true, *count);
                    }
                }
            }
        }
        self.awaited.iter().for_each(|note| channels.drop_note(*note));
        true
    }
}
