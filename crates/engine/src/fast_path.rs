//! The fast path for a small operation on one node: a single round, in which every message is inline.
//!
//! Every instruction between one rank's store and the next rank's adds to the latency. So all bookkeeping is
//! done while the peers' messages are in flight, and any unusual case is left to the general executor in
//! `task`.

use allfold_core::prefetch;
use allfold_core::reduce::{Operand, Reducer};
use allfold_transport::{Channels, InlineMessage, InlinePeek, MatchTag, copy_untorn};

use crate::task::{BufferPtrs, ByteOffset};

/// The bytes of a message that share a cache line with its header.
const FIRST_LINE_BYTES: usize = 32;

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
    /// Each with the address of its bytes, once it has arrived.
    pub awaited: Vec<(InlineMessage, *const u8)>,
    /// The source, the destination and the bytes of each copy.
    pub copies: Vec<(Origin, ByteOffset, usize)>,
    /// The operands, the destination and the count of the reduction. None of them is a widened partial
    /// result.
    pub reduction: Option<(Vec<Origin>, ByteOffset, usize, Reducer)>,
    /// The operands of the current call.
    pub operands: Vec<Operand>,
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
            if self.sends.len() > 1 {
                for (_, inline) in &self.sends {
                    channels.prefetch_for_sending_inline(*inline);
                }
            }
            for (from, inline) in &self.sends {
                // SAFETY: every ring has a free cell, and the caller guarantees that the source has the
                // message's length.
                unsafe { channels.send_inline(*inline, tag, buffers.at(from, 0)) };
            }
            // These cache misses overlap with those of the stores.
            for (inline, _) in &self.awaited {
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
        &mut self,
        tag: &MatchTag,
        buffers: &BufferPtrs,
        channels: &mut Channels,
        mut spin: impl FnMut() -> bool,
    ) -> bool {
        for index in 0..self.awaited.len() {
            let ((inline, message), later) = self.awaited[index..].split_first_mut().expect("it is in range");
            *message = loop {
                match channels.peek_inline(*inline, tag) {
                    InlinePeek::Ready(bytes) => break bytes,
                    InlinePeek::Empty if spin() => {}
                    InlinePeek::Empty | InlinePeek::Other => return false,
                }
                // Otherwise each of the later messages would be a cache miss in turn.
                for (inline, _) in &*later {
                    channels.prefetch_inline(*inline);
                }
            };
            if !later.is_empty() && inline.bytes() > FIRST_LINE_BYTES {
                prefetch::range_to_l2(
                    message.wrapping_add(FIRST_LINE_BYTES),
                    inline.bytes() - FIRST_LINE_BYTES,
                );
            }
        }
        let locate = |origin: &Origin| match origin {
            Origin::Local(place) => buffers.at(place, 0).cast_const(),
            Origin::Message(index) => self.awaited[*index].1,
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
                        self.operands.clear();
                        self.operands.extend(origins.iter().map(operand));
                        reducer.combine(&self.operands, buffers.at(to, 0), true, *count);
                    }
                }
            }
        }
        for (inline, _) in &self.awaited {
            channels.consume_inline(*inline);
        }
        true
    }
}
