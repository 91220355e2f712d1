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
    /// Only returns credit, in `consumed`.
    Credit,
    /// Asks for a `Report`.
    Query,
    /// The sender's [`StatusReport`](crate::StatusReport).
    Report,
    /// The sender's last message. It keeps the connection open until it has received a `Fin` too.
    Fin,
}

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Header {
    pub words: MatchTag,
    /// For each stream: the total credit of the receiver's messages that the sender has consumed.
    pub consumed: [u32; REPLIES],
    pub from: u32,
    /// Counts the messages from the sender to the receiver.
    pub sequence: u32,
    pub window: u32,
    pub kind: Kind,
    pub detail: u8,
    unused: [u8; 2],
}

impl Header {
    pub(super) fn new(kind: Kind, detail: u8, words: MatchTag) -> Self {
        Self { words, consumed: [0; REPLIES], from: 0, sequence: 0, window: 0, kind, detail, unused: [0; 2] }
    }

    pub(super) fn bare(kind: Kind) -> Self {
        Self::new(kind, 0, MatchTag::default())
    }

    /// `None` unless `bytes` are a header from one of `ranks`.
    pub(super) fn read(bytes: &[u8], ranks: usize) -> Option<Self> {
        let header: Self = bytemuck::checked::try_pod_read_unaligned(bytes).ok()?;
        let has_vchannel = header.kind != Kind::Data || usize::from(header.detail) < VCHANNELS;
        (has_vchannel && (header.from as usize) < ranks).then_some(header)
    }

    /// The stream in which the message is queued, or `None` for a control message, which is handled on
    /// arrival.
    pub(super) fn stream(&self) -> Option<usize> {
        match self.kind {
            Kind::Data => Some(self.detail.into()),
            Kind::Put | Kind::Get | Kind::Atomic | Kind::Fetch => Some(RMA_REQUESTS),
            Kind::Reply => Some(REPLIES),
            Kind::Credit | Kind::Query | Kind::Report | Kind::Fin => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_bytes_are_refused_or_name_a_rank_and_a_stream(
            mut bytes in prop::collection::vec(0u8..12, size_of::<Header>() - 1..=size_of::<Header>() + 1),
        ) {
            bytes[41..44].fill(0);
            if let Some(header) = Header::read(&bytes, 5) {
                prop_assert!(header.from < 5 && header.stream().is_none_or(|stream| stream < STREAMS));
                prop_assert_eq!(bytemuck::bytes_of(&header), &bytes[..]);
            }
        }
    }
}
