//! The header of every message between nodes.

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::MatchTag;
use crate::message::VCHANNELS;

/// Besides the virtual channels, two ranks have one stream for RMA requests, and one for the replies.
pub(super) const RMA_REQUESTS: usize = VCHANNELS;
pub(super) const REPLIES: usize = VCHANNELS + 1;
pub(super) const STREAMS: usize = VCHANNELS + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub(super) enum Kind {
    /// A channel's message. `detail` is its virtual channel, and `words` is its tag.
    Data,
    /// A put to the offset `words[0]` of a window.
    Put,
    /// A get of `words[1]` bytes from the offset `words[0]` of a window.
    Get,
    /// The [`Atomic`](crate::Atomic) with the code `detail` and the operands `words[1..]`, at `words[0]`.
    Atomic,
    /// As `Atomic`, but the old value is sent back.
    Fetch,
    /// The data for the oldest outstanding `Get` or `Fetch`.
    Reply,
    /// Asks for the key of the [region](super::regions) `words[0]` of a window.
    KeyRequest,
    /// That region's packed key. `words[1]` is its length, or 0 if it cannot be registered.
    Key,
    /// The sender will not use its keys of this context again.
    KeyRelease,
    /// Only returns credit, in `consumed`.
    Credit,
    /// Asks for a `Report`.
    Query,
    /// The sender's [`StatusReport`](crate::StatusReport).
    Report,
    /// The sender does not have this context, or no longer. It may be followed by the cause of a failure.
    Left,
    /// Only acknowledges messages. It belongs to no context.
    Ack,
    /// The sending worker's last message. It keeps the connection open until it has received a `Fin` too.
    Fin,
}

impl Kind {
    /// Whether the sender may wait for ever unless it is told that nobody is there.
    pub(super) fn expects_receiver(self) -> bool {
        matches!(self, Self::Data | Self::Put | Self::Get | Self::Atomic | Self::Fetch | Self::Query)
    }
}

/// The `from` of a worker that has forgotten the context.
pub(super) const UNKNOWN_RANK: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Header {
    pub words: MatchTag,
    /// The id of the communicator, and that of the sender's worker.
    pub context: u64,
    pub worker: u64,
    /// For each stream: the total credit of the receiver's messages that the sender has consumed.
    pub consumed: [u32; REPLIES],
    /// The sender's rank in the communicator.
    pub from: u32,
    /// Counts the messages from the sender's worker to the receiver's.
    pub sequence: u32,
    /// The sequence number of the next message that the sender's worker expects.
    pub acknowledged: u32,
    pub window: u32,
    pub kind: Kind,
    pub detail: u8,
    /// Not 0 if the receiver may not have reserved the context yet.
    forming: u8,
    /// Not 0 if the sender waits until the data has been fetched. The network may announce an eager message
    /// like such a one.
    pub is_rendezvous: u8,
    unused: [u8; 4],
}

impl Header {
    pub(super) fn new(kind: Kind, detail: u8, words: MatchTag) -> Self {
        Self {
            words,
            context: 0,
            worker: 0,
            consumed: [0; REPLIES],
            from: UNKNOWN_RANK,
            sequence: 0,
            acknowledged: 0,
            window: 0,
            kind,
            detail,
            forming: 0,
            is_rendezvous: 0,
            unused: [0; 4],
        }
    }

    pub(super) fn bare(kind: Kind) -> Self {
        Self::new(kind, 0, MatchTag::default())
    }

    /// A message about a context that this worker may no longer have.
    pub(super) fn about(context: u64, kind: Kind) -> Self {
        Self { context, ..Self::bare(kind) }
    }

    /// Fills in the context, and the sender's rank in it.
    pub(super) fn address(&mut self, context: u64, from: usize, is_forming: bool) {
        (self.context, self.from) = (context, from as u32);
        self.forming = (is_forming && self.kind.expects_receiver()).into();
    }

    pub(super) fn is_forming(&self) -> bool {
        self.forming != 0
    }

    /// `None` unless `bytes` are a valid header.
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let header: Self = bytemuck::checked::try_pod_read_unaligned(bytes).ok()?;
        (header.kind != Kind::Data || usize::from(header.detail) < VCHANNELS).then_some(header)
    }

    /// The stream in which the message is queued, or `None` for a control message, which is handled on
    /// arrival.
    pub(super) fn stream(&self) -> Option<usize> {
        match self.kind {
            Kind::Data => Some(self.detail.into()),
            Kind::Put | Kind::Get | Kind::Atomic | Kind::Fetch => Some(RMA_REQUESTS),
            Kind::Reply => Some(REPLIES),
            Kind::KeyRequest | Kind::Key | Kind::KeyRelease => None,
            Kind::Credit | Kind::Query | Kind::Report | Kind::Left | Kind::Ack | Kind::Fin => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_bytes_are_refused_or_name_a_stream(
            bytes in prop::collection::vec(0u8..17, size_of::<Header>() - 1..=size_of::<Header>() + 1),
        ) {
            if let Some(header) = Header::read(&bytes) {
                prop_assert!(header.stream().is_none_or(|stream| stream < STREAMS));
                prop_assert_eq!(bytemuck::bytes_of(&header), &bytes[..]);
            }
        }
    }
}
