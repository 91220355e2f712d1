//! The types that the channels of all transports share.

use bytemuck::{Pod, Zeroable};

/// Identifies the call that a message belongs to. A receiver accepts only the tag that it expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct MatchTag(pub [u64; 3]);

/// Each pair of ranks has one independent stream for each virtual channel and direction. A message on one
/// never waits behind a message on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum VirtualChannel {
    /// A collective's inputs and partial results.
    Inputs,
    /// A collective's results. In a pipeline, they must not wait behind the inputs of later slices.
    Results,
    /// Sends and receives.
    P2p,
    /// A collective's short messages that go to all other ranks of the sender's node. They share one stream.
    Multicast,
    /// The messages of a round in which each rank of a node sends every other one of its own, and does nothing else
    /// but copy and reduce. They pass through the [`Exchange`](crate::Exchange) buffers, and have no endpoints.
    ExchangeAllToAll,
    /// The same, where each rank sends all others one message.
    ExchangeAllGather,
}

/// The virtual channels that each pair of ranks has to itself, which come first.
pub(crate) const VCHANNELS: usize = 3;

/// Whether a transport may keep reading the sender's buffer after the send has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ZeroCopy {
    /// No, because the buffer is about to be overwritten.
    Never,
    /// Yes, if that is faster. The sender is blocking, and so is there to copy in any case.
    Auto,
    /// Yes, wherever possible. The call is non-blocking, and the receiver should not depend on the sender's
    /// progress.
    Prefer,
}

/// A posted receive buffer, into which a transport may write directly to save a copy.
#[derive(Clone, Copy, Debug)]
pub struct RecvBuffer {
    /// The next byte to fill.
    pub data: *mut u8,
    /// How many are still expected.
    pub len: usize,
}

impl RecvBuffer {
    /// What is left after `len` bytes, if anything is.
    pub(crate) fn after(self, len: usize) -> Option<Self> {
        (len < self.len).then(|| Self { data: self.data.wrapping_add(len), len: self.len - len })
    }
}

/// The result of looking for an inline message.
#[derive(Clone, Copy, Debug)]
pub enum InlinePeek {
    /// No message has arrived.
    Empty,
    /// The expected message has arrived, and these are its bytes.
    Ready(*const u8),
    /// The next message has another tag or length.
    Other,
}

/// What the next message of a channel is.
#[derive(Clone, Copy, Debug)]
pub enum Received {
    /// No message has arrived.
    Nothing,
    /// The message's unconsumed bytes. They stay valid until they are consumed.
    Bytes(*const u8, usize),
    /// This many bytes have been written to the [`RecvBuffer`], and are already consumed.
    Placed(usize),
    /// The message has this other tag. It stays in the channel.
    TagMismatch(MatchTag),
}
