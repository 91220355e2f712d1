//! What a rank keeps for each rank of another node that it has had to do with.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::network::{Body, Offer, Transfer};
use super::wire::{ANSWERS, Header, Kind, STREAMS};
use crate::{Label, Standing, Target, copy_whole};

/// The cost of the messages that a stream may hold unconsumed, and so a bound on a receiver's memory.
pub(super) const CREDIT: u32 = 2 << 20;
/// Counters wrap, and start where every job soon sees that.
const FIRST: u32 = 1024u32.wrapping_neg();

/// What a message takes of its stream's credit.
pub(super) fn cost(len: usize, offered: bool) -> u32 {
    2048 + if offered { 0 } else { len as u32 }
}

/// Where a message's bytes are.
pub(super) enum Contents {
    Offered(Offer),
    /// On their way, into this buffer or else into the receiver's target.
    Coming(Transfer, Option<Vec<u8>>),
    Held(Vec<u8>),
    Placed,
    /// With a sender that has been lost.
    Missing,
}

pub(super) struct Parcel {
    pub header: Header,
    pub len: usize,
    pub cost: u32,
    pub contents: Contents,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub parcels: VecDeque<Parcel>,
    /// Bytes of the first parcel that have been consumed.
    pub taken: usize,
    /// Where the next message goes, if it has this label.
    pub posted: Option<(Label, Target)>,
}

/// The sending end of a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Outbox {
    /// The cost of all messages, and of those that are known to have been consumed.
    pub sent: u32,
    pub consumed: u32,
    /// Transfers that read the caller's own memory.
    pub loans: usize,
}

impl Outbox {
    pub(super) fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.consumed) < CREDIT
    }
}

/// Buffers that are kept for the next message, the most recently used last.
#[derive(Default)]
pub(super) struct Spares(Vec<Vec<u8>>);

impl Spares {
    /// An empty buffer with room for `len` bytes.
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        // A small message must not tie up a large buffer: credit counts only its length.
        let fitting = self.0.iter().rposition(|spare| (len..=2 * len + 2048).contains(&spare.capacity()));
        fitting.map_or_else(|| Vec::with_capacity(len), |index| self.0.remove(index))
    }

    pub(super) fn give(&mut self, mut buffer: Vec<u8>) {
        if self.0.len() == 16 {
            self.0.remove(0);
        }
        buffer.clear();
        self.0.push(buffer);
    }
}

pub(super) struct Peer {
    pub inboxes: [Inbox; STREAMS],
    pub outboxes: [Outbox; STREAMS],
    /// By stream: the cost of what we have consumed, and how much of that the peer has been told.
    pub consumed: [u32; ANSWERS],
    pub told: [u32; ANSWERS],
    pub next_sent: u32,
    next_received: u32,
    /// Messages that have overtaken others, by sequence number.
    early: HashMap<u32, Parcel>,
    /// Where the answers go that have been asked for.
    pub questions: VecDeque<Target>,
    /// How many have come.
    pub answers: u64,
    /// Whether an access has been sent that no later answer vouches for.
    pub unconfirmed: bool,
    pub wants_report: bool,
    pub standing: Option<Standing>,
    pub said_farewell: bool,
    pub heard_farewell: bool,
    /// When the connection broke.
    pub lost: Option<Instant>,
}

impl Peer {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            inboxes: Default::default(),
            outboxes: Default::default(),
            consumed: [0; ANSWERS],
            told: [0; ANSWERS],
            next_sent: FIRST,
            next_received: FIRST,
            early: HashMap::new(),
            questions: VecDeque::new(),
            answers: 0,
            unconfirmed: false,
            wants_report: false,
            standing: None,
            said_farewell: false,
            heard_farewell: false,
            lost: None,
        })
    }

    /// How many answers have been asked for.
    pub(super) fn asked(&self) -> u64 {
        self.answers + self.questions.len() as u64
    }

    /// Files a message, and any that were waiting for it.
    pub(super) fn accept(&mut self, header: Header, body: Body<'_>, spares: &mut Spares) {
        let is_next = header.sequence == self.next_received;
        let (len, contents) = match body {
            Body::Offered(offer, len) => (len, Contents::Offered(offer)),
            Body::Bytes(bytes) if is_next && self.place(&header, bytes) => (bytes.len(), Contents::Placed),
            Body::Bytes(bytes) => {
                let mut buffer = spares.take(bytes.len());
                buffer.extend_from_slice(bytes);
                (bytes.len(), Contents::Held(buffer))
            }
        };
        let parcel = Parcel { header, len, cost: cost(len, matches!(body, Body::Offered(..))), contents };
        if !is_next {
            self.early.insert(header.sequence, parcel);
            return;
        }
        self.file(parcel);
        while !self.early.is_empty()
            && let Some(parcel) = self.early.remove(&self.next_received)
        {
            self.file(parcel);
        }
    }

    /// Copies `bytes` to where the receiver wants them, if it has said.
    fn place(&mut self, header: &Header, bytes: &[u8]) -> bool {
        let Some(posted) = header.stream().map(|stream| &mut self.inboxes[stream].posted) else {
            return false;
        };
        let Some((label, target)) =
            posted.take_if(|(label, to)| *label == header.words && bytes.len() <= to.len)
        else {
            return false;
        };
        // SAFETY: a target stays writable until it is full, or the network has been closed.
        unsafe { copy_whole(bytes.as_ptr(), target.data, bytes.len()) };
        *posted = target.after(bytes.len()).map(|rest| (label, rest));
        true
    }

    fn file(&mut self, parcel: Parcel) {
        self.next_received = self.next_received.wrapping_add(1);
        for (outbox, consumed) in self.outboxes.iter_mut().zip(parcel.header.consumed) {
            outbox.consumed = consumed;
        }
        match (parcel.header.stream(), parcel.header.kind, &parcel.contents) {
            (Some(stream), _, contents) => {
                let inbox = &mut self.inboxes[stream];
                inbox.posted.take_if(|_| !matches!(contents, Contents::Placed));
                inbox.parcels.push_back(parcel);
            }
            (_, Kind::Query, _) => self.wants_report = true,
            (_, Kind::Report, Contents::Held(bytes)) => self.standing = allfold_boot::decode(bytes).ok(),
            (_, Kind::Farewell, _) => self.heard_farewell = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn messages_are_filed_in_the_order_in_which_they_were_sent(
            order in Just((0..1100u32).collect::<Vec<_>>()).prop_shuffle(),
        ) {
            let mut peer = Peer::new();
            for number in order {
                let mut header = Header::new(Kind::Data, 0, Label([number.into(); 3]));
                header.sequence = FIRST.wrapping_add(number);
                peer.accept(header, Body::Bytes(&[]), &mut Spares::default());
            }
            prop_assert!(peer.inboxes[0].parcels.iter().map(|parcel| parcel.header.words.0[0]).eq(0..1100));
        }
    }
}
