//! The header of every message between nodes.

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::Label;
use crate::message::LANES;

/// Beside the lanes, two ranks have a stream for accesses to windows, and one for the answers.
pub(super) const ACCESSES: usize = LANES;
pub(super) const ANSWERS: usize = LANES + 1;
pub(super) const STREAMS: usize = LANES + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub(super) enum Kind {
    /// A channel's message. `detail` is its lane, and `words` its label.
    Data,
    /// Bytes for `words[0]` of a window.
    Put,
    /// Asks for `words[1]` bytes at `words[0]` of a window.
    Get,
    /// The [`Atomic`](crate::Atomic) with the code `detail` and the operands `words[1..]`, at `words[0]`.
    Atomic,
    /// The same, and asks for the old value.
    Fetch,
    /// What the oldest unanswered `Get` or `Fetch` asked for.
    Answer,
    /// Only its `consumed` matters.
    Credit,
    /// Asks for a `Report`.
    Query,
    /// The sender's [`Standing`](crate::Standing).
    Report,
    /// The sender's last message. It keeps its connection until it has had one too.
    Farewell,
}

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Header {
    pub words: Label,
    /// By stream: the cost of all that the sender has consumed of the receiver's messages.
    pub consumed: [u32; ANSWERS],
    pub from: u32,
    /// Counts the messages from the sender to the receiver.
    pub sequence: u32,
    pub window: u32,
    pub kind: Kind,
    pub detail: u8,
    unused: [u8; 2],
}

impl Header {
    pub(super) fn new(kind: Kind, detail: u8, words: Label) -> Self {
        Self { words, consumed: [0; ANSWERS], from: 0, sequence: 0, window: 0, kind, detail, unused: [0; 2] }
    }

    pub(super) fn bare(kind: Kind) -> Self {
        Self::new(kind, 0, Label::default())
    }

    /// `None` unless `bytes` are a header from one of `ranks`.
    pub(super) fn read(bytes: &[u8], ranks: usize) -> Option<Self> {
        let header: Self = bytemuck::checked::try_pod_read_unaligned(bytes).ok()?;
        let has_lane = header.kind != Kind::Data || usize::from(header.detail) < LANES;
        (has_lane && (header.from as usize) < ranks).then_some(header)
    }

    /// The stream in which it waits its turn, unless it is acted on at once.
    pub(super) fn stream(&self) -> Option<usize> {
        match self.kind {
            Kind::Data => Some(self.detail.into()),
            Kind::Put | Kind::Get | Kind::Atomic | Kind::Fetch => Some(ACCESSES),
            Kind::Answer => Some(ANSWERS),
            Kind::Credit | Kind::Query | Kind::Report | Kind::Farewell => None,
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
