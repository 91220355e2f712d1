//! The state of one communicator's streams to one peer on another node: credits and unconsumed messages.

use std::collections::VecDeque;

use allfold_bootstrap::decode;
use allfold_core::Error;

use super::hardware_rma::HardwareRma;
use super::network::{Body, RndvRequest, Transfer};
use super::wire::{Header, Kind, REPLIES, STREAMS};
use crate::{MatchTag, RecvBuffer, StatusReport, copy_untorn};

/// The credit of a stream, in bytes. It bounds the receiver's memory for unconsumed messages.
pub(super) const CREDIT: u32 = 2 << 20;

/// The credit that a message uses.
pub(super) fn cost(len: usize, is_rndv: bool) -> u32 {
    2048 + if is_rndv { 0 } else { len as u32 }
}

/// Where a message's bytes are.
pub(super) enum Contents {
    Rendezvous(RndvRequest),
    /// A rendezvous get is in flight.
    Fetching(Transfer),
    Buffered(Vec<u8>),
    Placed,
    /// The sender was lost, or gave up, before the bytes could be fetched.
    Missing,
}

impl Contents {
    /// After a rendezvous get of `len` bytes, into `buffer` or else into the posted receive buffer.
    pub(super) fn fetched(buffer: Option<Vec<u8>>, len: usize) -> Self {
        let Some(mut buffer) = buffer else { return Self::Placed };
        // SAFETY: the buffer was taken with room for the bytes, and the network has written them.
        unsafe { buffer.set_len(len) };
        Self::Buffered(buffer)
    }
}

pub(super) struct Fragment {
    pub header: Header,
    pub len: usize,
    pub cost: u32,
    pub contents: Contents,
}

impl Fragment {
    /// Keeps a message that has arrived.
    pub(super) fn new(header: Header, body: Body<'_>, buffers: &mut BufferPool) -> Self {
        match body {
            Body::Rendezvous(request, len) => Self {
                header,
                len,
                cost: cost(len, header.is_rendezvous != 0),
                contents: Contents::Rendezvous(request),
            },
            Body::Bytes(bytes) => {
                let mut buffer = buffers.take(bytes.len());
                buffer.extend_from_slice(bytes);
                Self {
                    header,
                    len: bytes.len(),
                    cost: cost(bytes.len(), false),
                    contents: Contents::Buffered(buffer),
                }
            }
        }
    }
}

#[derive(Default)]
pub(super) struct RecvStream {
    pub fragments: VecDeque<Fragment>,
    /// Bytes of the first fragment that have been consumed.
    pub taken: usize,
    /// The posted receive: where the next message goes, if it has this tag.
    pub posted: Option<(MatchTag, RecvBuffer)>,
}

impl RecvStream {
    /// Whether the bytes of the first fragment have arrived.
    pub(super) fn has_data(&self) -> bool {
        self.fragments
            .front()
            .is_some_and(|head| matches!(head.contents, Contents::Buffered(_) | Contents::Placed))
    }

    /// Takes the next `len` bytes of the posted receive, if it has `tag` and that much room.
    fn match_posted(&mut self, tag: &MatchTag, len: usize) -> Option<*mut u8> {
        let (tag, target) = self.posted.take_if(|(expected, to)| expected == tag && len <= to.len)?;
        self.posted = target.after(len).map(|rest| (tag, rest));
        Some(target.data)
    }

    /// Consumes `len` bytes of the first fragment, and returns that if none are left.
    pub(super) fn take(&mut self, len: usize) -> Option<Fragment> {
        self.taken += len;
        if self.fragments.front()?.len != self.taken {
            return None;
        }
        self.taken = 0;
        let fragment = self.fragments.pop_front();
        // A burst of messages must not leave an idle communicator with a long queue's memory.
        if self.fragments.is_empty() && self.fragments.capacity() > 32 {
            self.fragments = VecDeque::new();
        }
        fragment
    }

    pub(super) fn finish_get(&mut self, transfer: Transfer, buffer: Option<Vec<u8>>) {
        let is_fetching = |fragment: &&mut Fragment| matches!(fragment.contents, Contents::Fetching(other) if other == transfer);
        if let Some(fragment) = self.fragments.iter_mut().find(is_fetching) {
            fragment.contents = Contents::fetched(buffer, fragment.len);
        }
    }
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
        if buffer.capacity() == 0 {
            return;
        }
        if self.0.len() == 16 {
            self.0.remove(0);
        }
        buffer.clear();
        self.0.push(buffer);
    }
}

#[derive(Default)]
pub(super) struct Peer {
    /// Its rank in the communicator.
    pub rank: usize,
    pub recv_streams: [RecvStream; STREAMS],
    pub send_streams: [SendStream; STREAMS],
    /// For each stream: the credit of the messages that we have consumed, and how much of it we have returned
    /// to the peer.
    pub consumed: [u32; REPLIES],
    pub credit_reported: [u32; REPLIES],
    /// The connection's sequence number after the last data that was sent to it.
    pub data_ends_before: Option<u32>,
    /// The destination of each get and fetching atomic that awaits its reply, oldest first.
    pub outstanding_reads: VecDeque<RecvBuffer>,
    /// How many replies have arrived.
    pub reads_completed: u64,
    /// Whether a put or atomic has been sent after the last read, so that no reply will confirm it.
    pub needs_flush: bool,
    /// `None` until the network's own puts and gets are first tried.
    pub hardware: Option<Box<HardwareRma>>,
    /// Requests for keys, and keys, that have arrived and are yet to be served.
    pub key_messages: Vec<(Header, Vec<u8>)>,
    /// Rendezvous requests that have matched a posted receive in the current poll: the stream, the index among its
    /// fragments, and where the data goes.
    pub matched: Vec<(usize, usize, *mut u8)>,
    pub wants_report: bool,
    pub status_report: Option<StatusReport>,
    /// A cause of failure that it has sent, and that this rank has yet to record.
    pub failure: Option<Error>,
    pub has_left: bool,
}

impl Peer {
    pub(super) fn hardware(&mut self) -> &mut HardwareRma {
        self.hardware.get_or_insert_default()
    }

    /// How many gets and fetching atomics have been sent.
    pub(super) fn reads_issued(&self) -> u64 {
        self.reads_completed + self.outstanding_reads.len() as u64
    }

    /// Copies `bytes` to the posted receive buffer, if there is a matching one, and returns their fragment.
    pub(super) fn place(&mut self, header: Header, bytes: &[u8]) -> Option<Fragment> {
        let target = self.recv_streams[header.stream()?].match_posted(&header.words, bytes.len())?;
        // SAFETY: a posted buffer stays writable until it is full or the traffic is cancelled, and its length
        // was checked above.
        unsafe { copy_untorn(bytes.as_ptr(), target, bytes.len()) };
        Some(Fragment {
            header,
            len: bytes.len(),
            cost: cost(bytes.len(), false),
            contents: Contents::Placed,
        })
    }

    /// Queues a fragment in its stream, or acts on a control message.
    pub(super) fn deliver(&mut self, fragment: Fragment) {
        if fragment.header.kind != Kind::Left {
            for (outgoing, consumed) in self.send_streams.iter_mut().zip(fragment.header.consumed) {
                outgoing.consumed = consumed;
            }
        }
        match (fragment.header.stream(), fragment.header.kind, &fragment.contents) {
            (Some(stream), _, contents) => {
                let incoming = &mut self.recv_streams[stream];
                match contents {
                    Contents::Placed => {}
                    Contents::Rendezvous(_) => {
                        match incoming.match_posted(&fragment.header.words, fragment.len) {
                            Some(to) => self.matched.push((stream, incoming.fragments.len(), to)),
                            None => incoming.posted = None,
                        }
                    }
                    _ => incoming.posted = None,
                }
                incoming.fragments.push_back(fragment);
            }
            (_, Kind::KeyRequest | Kind::Key, Contents::Buffered(bytes)) => {
                self.key_messages.push((fragment.header, bytes.clone()));
            }
            (_, Kind::Query, _) => self.wants_report = true,
            (_, Kind::Report, Contents::Buffered(bytes)) => {
                self.status_report = decode(bytes).ok();
                self.failure = self.status_report.as_mut().and_then(|report| report.failure.take());
            }
            (_, Kind::Left, Contents::Buffered(bytes)) => {
                self.has_left = true;
                self.failure = self.failure.take().or(decode(bytes).unwrap_or(None));
            }
            _ => {}
        }
    }
}
