//! Executes a round whose messages pass through the node's [`Exchange`] buffers, as a whole: first all sends, and
//! once every rank has made its own, all receives and the reduction.

use allfold_core::reduce::{self, Reducer};
use allfold_transport::{Channels, MatchTag, Pattern};

use crate::task::{BufferPtrs, ByteOffset, Fault, mismatch_with};
use crate::{Action, Buffer, Operand, Place, Step, VirtualChannel};

/// A send or a receive. Its peer is a local rank.
struct Message {
    peer: usize,
    place: ByteOffset,
    bytes: usize,
}

/// Its operands are the ranks of the node, in order.
struct Reduction {
    own: ByteOffset,
    to: ByteOffset,
    count: usize,
    reducer: Reducer,
    operands: Vec<reduce::Operand>,
}

pub(crate) struct ExchangeRound {
    pattern: Pattern,
    /// This rank's local index.
    own: usize,
    sends: Vec<Message>,
    receives: Vec<Message>,
    /// The source, the destination and the bytes of each copy.
    copies: Vec<(ByteOffset, ByteOffset, usize)>,
    reduction: Option<Reduction>,
    has_sent: bool,
}

impl ExchangeRound {
    /// `None` if the round uses other channels. Its elements have `width` bytes.
    pub(crate) fn new(
        round: &[Step],
        width: usize,
        reducer: impl Fn() -> Reducer,
        offset_of: impl Fn(Place) -> ByteOffset,
        channels: &mut Channels,
    ) -> Option<Self> {
        let longest = round.iter().map(|step| step.count * width).max()?;
        let pattern = match round[0].action {
            Action::Send { vchannel: VirtualChannel::ExchangeAllToAll, .. } => Pattern::AllToAll(longest),
            Action::Send { vchannel: VirtualChannel::ExchangeAllGather, .. } => Pattern::AllGather(longest),
            _ => return None,
        };
        assert!(channels.exchange().fits(pattern), "the exchange buffers cannot take {pattern:?}");
        let topology = channels.topology();
        let local = |rank| topology.local_index(rank).expect("an exchange stays on its node");
        let (mut sends, mut receives, mut copies, mut reduction) = (Vec::new(), Vec::new(), Vec::new(), None);
        for &Step { ref action, count, .. } in round {
            let message =
                |rank, place| Message { peer: local(rank), place: offset_of(place), bytes: count * width };
            match *action {
                Action::Send { from, ref to, .. } => sends.push(message(to[0], from)),
                Action::Receive { from, to, .. } => receives.push(message(from, to)),
                Action::Copy { from, to } => copies.push((offset_of(from), offset_of(to), count * width)),
                Action::Reduce { ref operands, to } => {
                    let Operand::Local(own) = operands[topology.local_rank()] else {
                        panic!("an operand is out of order")
                    };
                    assert!(operands.len() == topology.local_size() && to.buffer != Buffer::Partials);
                    let operands =
                        vec![reduce::Operand { data: std::ptr::null(), partial: false }; operands.len()];
                    reduction = Some(Reduction {
                        own: offset_of(own),
                        to: offset_of(to),
                        count,
                        reducer: reducer(),
                        operands,
                    });
                }
            }
        }
        Some(Self {
            pattern,
            own: topology.local_rank(),
            sends,
            receives,
            copies,
            reduction,
            has_sent: false,
        })
    }

    /// Returns whether the round is complete. It is then ready to run again.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes.
    #[inline]
    pub(crate) unsafe fn advance(
        &mut self,
        tag: &MatchTag,
        buffers: &BufferPtrs,
        channels: &mut Channels,
    ) -> Result<bool, Fault> {
        let (pattern, own, exchange) = (self.pattern, self.own, channels.exchange());
        if !std::mem::replace(&mut self.has_sent, true) {
            // SAFETY: the caller guarantees the buffers. Each message fits the pattern, and is this rank's to write.
            unsafe {
                for Message { peer, place, bytes } in &self.sends {
                    exchange
                        .message(pattern, own, *peer)
                        .copy_from_nonoverlapping(buffers.at(place, 0), *bytes);
                }
                exchange.raise_flag(tag);
                for (from, to, bytes) in &self.copies {
                    buffers.at(to, 0).copy_from(buffers.at(from, 0), *bytes);
                }
            }
        }
        match exchange.have_all_arrived(tag) {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err((local, seen)) => {
                return Err(mismatch_with(channels.topology().local_ranks()[local], seen, tag));
            }
        }
        // SAFETY: the caller guarantees the buffers. All ranks have this call, and so have written their messages.
        unsafe {
            for Message { peer, place, bytes } in &self.receives {
                buffers.at(place, 0).copy_from_nonoverlapping(exchange.message(pattern, *peer, own), *bytes);
            }
            if let Some(Reduction { own: input, to, count, reducer, operands }) = &mut self.reduction {
                for (peer, operand) in operands.iter_mut().enumerate() {
                    operand.data = exchange.message(pattern, peer, own);
                }
                operands[own].data = buffers.at(input, 0);
                reducer.combine(operands, buffers.at(to, 0), true, *count);
            }
        }
        exchange.finish_phase();
        self.has_sent = false;
        Ok(true)
    }
}
