//! The protocol state for one peer on another node: credits, sequence numbers, and unconsumed messages.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::network::{Body, RndvRequest, Transfer};
use super::wire::{Header, Kind, REPLIES, STREAMS};
use crate::{MatchTag, RecvBuffer, StatusReport, copy_untorn};

/// The credit of a stream, in bytes. It bounds the receiver's memory for unconsumed messages.
pub(super) const CREDIT: u32 = 2 << 20;
/// The first sequence number. Numbers wrap around, and start near the limit so that every job tests that.
const FIRST: u32 = 1024u32.wrapping_neg();

/// The credit that a message uses.
pub(super) fn cost(len: usize, is_rndv: bool) -> u32 {
    2048 + if is_rndv { 0 } else { len as u32 }
}

/// Where a message's bytes are.
pub(super) enum Contents {
    Rendezvous(RndvRequest),
    /// A rendezvous get is in flight, into this buffer or else into the posted receive buffer.
    Fetching(Transfer, Option<Vec<u8>>),
    Buffered(Vec<u8>),
    Placed,
    /// The sender was lost before the bytes could be fetched.
    Missing,
}

pub(super) struct Fragment {
    pub header: Header,
    pub len: usize,
    pub cost: u32,
    pub contents: Contents,
}

#[derive(Default)]
pub(super) struct RecvStream {
    pub fragments: VecDeque<Fragment>,
    /// Bytes of the first fragment that have been consumed.
    pub taken: usize,
    /// The posted receive: where the next message goes, if it has this tag.
    pub posted: Option<(MatchTag, RecvBuffer)>,
}

/// The sending end of a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct SendStream {
    /// The credit used by all messages sent, and by those known to be consumed. Both wrap around.
    pub sent: u32,
    pub consumed: u32,
    /// How many sends are still reading the caller's buffer.
    pub zero_copy_sends: usize,
}

impl SendStream {
    pub(super) fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.consumed) < CREDIT
    }
}

/// Free message buffers, with the most recently used last.
#[derive(Default)]
pub(super) struct BufferPool(Vec<Vec<u8>>);

impl BufferPool {
    /// An empty buffer with room for `len` bytes.
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        // A small message must not hold a large buffer, because its credit counts only its length.
        let fitting = self.0.iter().rposition(|buffer| (len..=2 * len + 2048).contains(&buffer.capacity()));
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
    pub recv_streams: [RecvStream; STREAMS],
    pub send_streams: [SendStream; STREAMS],
    /// For each stream: the credit of the messages that we have consumed, and how much of it we have returned
    /// to the peer.
    pub consumed: [u32; REPLIES],
    pub credit_reported: [u32; REPLIES],
    pub next_sent: u32,
    next_received: u32,
    /// Messages that have overtaken others, by sequence number.
    out_of_order: HashMap<u32, Fragment>,
    /// The destination of each get and fetching atomic that awaits its reply, oldest first.
    pub outstanding_reads: VecDeque<RecvBuffer>,
    /// How many replies have arrived.
    pub reads_completed: u64,
    /// Whether a put or atomic has been sent after the last read, so that no reply will confirm it.
    pub needs_flush: bool,
    pub wants_report: bool,
    pub status_report: Option<StatusReport>,
    pub sent_fin: bool,
    pub received_fin: bool,
    /// When the connection broke.
    pub lost: Option<Instant>,
}

impl Peer {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            recv_streams: Default::default(),
            send_streams: Default::default(),
            consumed: [0; REPLIES],
            credit_reported: [0; REPLIES],
            next_sent: FIRST,
            next_received: FIRST,
            out_of_order: HashMap::new(),
            outstanding_reads: VecDeque::new(),
            reads_completed: 0,
            needs_flush: false,
            wants_report: false,
            status_report: None,
            sent_fin: false,
            received_fin: false,
            lost: None,
        })
    }

    /// How many gets and fetching atomics have been sent.
    pub(super) fn reads_issued(&self) -> u64 {
        self.reads_completed + self.outstanding_reads.len() as u64
    }

    /// Delivers a message if it is the next in sequence, followed by any that arrived ahead of it.
    pub(super) fn accept(&mut self, header: Header, body: Body<'_>, buffers: &mut BufferPool) {
        let is_next = header.sequence == self.next_received;
        let (len, contents) = match body {
            Body::Rendezvous(rndv, len) => (len, Contents::Rendezvous(rndv)),
            Body::Bytes(bytes) if is_next && self.place(&header, bytes) => (bytes.len(), Contents::Placed),
            Body::Bytes(bytes) => {
                let mut buffer = buffers.take(bytes.len());
                buffer.extend_from_slice(bytes);
                (bytes.len(), Contents::Buffered(buffer))
            }
        };
        let fragment =
            Fragment { header, len, cost: cost(len, matches!(body, Body::Rendezvous(..))), contents };
        if !is_next {
            self.out_of_order.insert(header.sequence, fragment);
            return;
        }
        self.deliver(fragment);
        while !self.out_of_order.is_empty()
            && let Some(fragment) = self.out_of_order.remove(&self.next_received)
        {
            self.deliver(fragment);
        }
    }

    /// Copies `bytes` to the posted receive buffer, if there is a matching one.
    fn place(&mut self, header: &Header, bytes: &[u8]) -> bool {
        let Some(posted) = header.stream().map(|stream| &mut self.recv_streams[stream].posted) else {
            return false;
        };
        let Some((tag, target)) = posted.take_if(|(tag, to)| *tag == header.words && bytes.len() <= to.len)
        else {
            return false;
        };
        // SAFETY: a posted buffer stays writable until it is full or the network is closed, and its length
        // was checked above.
        unsafe { copy_untorn(bytes.as_ptr(), target.data, bytes.len()) };
        *posted = target.after(bytes.len()).map(|rest| (tag, rest));
        true
    }

    fn deliver(&mut self, fragment: Fragment) {
        self.next_received = self.next_received.wrapping_add(1);
        for (outgoing, consumed) in self.send_streams.iter_mut().zip(fragment.header.consumed) {
            outgoing.consumed = consumed;
        }
        match (fragment.header.stream(), fragment.header.kind, &fragment.contents) {
            (Some(stream), _, contents) => {
                let incoming = &mut self.recv_streams[stream];
                incoming.posted.take_if(|_| !matches!(contents, Contents::Placed));
                incoming.fragments.push_back(fragment);
            }
            (_, Kind::Query, _) => self.wants_report = true,
            (_, Kind::Report, Contents::Buffered(bytes)) => {
                self.status_report = allfold_bootstrap::decode(bytes).ok()
            }
            (_, Kind::Fin, _) => self.received_fin = true,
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
                let mut header = Header::new(Kind::Data, 0, MatchTag([number.into(); 3]));
                header.sequence = FIRST.wrapping_add(number);
                peer.accept(header, Body::Bytes(&[]), &mut BufferPool::default());
            }
            prop_assert!(peer.recv_streams[0].fragments.iter().map(|fragment| fragment.header.words.0[0]).eq(0..1100));
        }
    }
}
