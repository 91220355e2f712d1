//! The fast path for a small operation on one node: a single round, in which every message is inline.
//!
//! Every instruction between one rank's store and the next rank's adds to the latency. So all bookkeeping is
//! done while the peers' messages are in flight, and any unusual case is left to the general executor in
//! `task`.

use allfold_core::reduce::{Operand, Reducer};
use allfold_transport::{Channels, InlineMessage, InlinePeek, MatchTag, copy_untorn};

use crate::task::{BufferPtrs, ByteOffset};

/// The most messages that the fast path receives.
pub(crate) const MAX_INLINE_RECEIVES: usize = 16;

/// The source of a copy, or an operand of the reduction.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Local(ByteOffset),
    /// The awaited message with this index.
    Message(usize),
}

#[derive(Default)]
pub(crate) struct FastPath {
    pub sends: Vec<(ByteOffset, InlineMessage)>,
    pub awaited: Vec<InlineMessage>,
    /// The source, the destination and the bytes of each copy.
    pub copies: Vec<(Origin, ByteOffset, usize)>,
    /// The operands, the destination and the count of the reduction. None of them is a widened partial
    /// result.
    pub reduction: Option<(Vec<Origin>, ByteOffset, usize, Reducer)>,
}

impl FastPath {
    /// Sends all messages. If any ring is full, it sends none and returns false.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline(always)]
    pub(crate) unsafe fn send(&self, tag: &MatchTag, buffers: &BufferPtrs, channels: &mut Channels) -> bool {
        let has_room = self.sends.iter().all(|(_, inline)| channels.can_send_inline(*inline));
        if has_room {
            for (from, inline) in &self.sends {
                // SAFETY: every ring has a free cell, and the caller guarantees that the source has the
                // message's length.
                unsafe { channels.send_inline(*inline, tag, buffers.at(from, 0)) };
            }
            // These cache misses overlap with those of the stores.
            for inline in &self.awaited {
                channels.prefetch_inline(*inline);
            }
        }
        has_room
    }

    /// Receives all messages, then copies and reduces. If `spin` returns false first, or another message
    /// arrives, it changes nothing and returns false.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(always)]
    pub(crate) unsafe fn finish(
        &self,
        tag: &MatchTag,
        buffers: &BufferPtrs,
        channels: &mut Channels,
        mut spin: impl FnMut() -> bool,
    ) -> bool {
        let mut messages = [std::ptr::null(); MAX_INLINE_RECEIVES];
        for (inline, message) in self.awaited.iter().zip(&mut messages) {
            *message = loop {
                match channels.peek_inline(*inline, tag) {
                    InlinePeek::Ready(bytes) => break bytes,
                    InlinePeek::Empty if spin() => {}
                    InlinePeek::Empty | InlinePeek::Other => return false,
                }
            };
        }
        let locate = |origin: &Origin| match origin {
            Origin::Local(place) => buffers.at(place, 0).cast_const(),
            Origin::Message(index) => messages[*index % MAX_INLINE_RECEIVES],
        };
        // SAFETY: the caller guarantees the buffers, and `peek_inline` has checked the length of each
        // message.
        unsafe {
            for (from, to, len) in &self.copies {
                copy_untorn(locate(from), buffers.at(to, 0), *len);
            }
            if let Some((origins, to, count, reducer)) = &self.reduction {
                let operand = |origin| Operand { data: locate(origin), partial: false };
                match &origins[..] {
                    [a, b] => reducer.combine(&[operand(a), operand(b)], buffers.at(to, 0), true, *count),
                    _ => {
                        let mut operands = [operand(&origins[0]); MAX_INLINE_RECEIVES + 1];
                        for (slot, origin) in operands.iter_mut().zip(origins) {
                            *slot = operand(origin);
                        }
                        reducer.combine(&operands[..origins.len()], buffers.at(to, 0), true, *count);
                    }
                }
            }
        }
        for inline in &self.awaited {
            channels.consume_inline(*inline);
        }
        true
    }
}
