//! The protocol between nodes: ordered streams with credit-based flow control, over a network that has
//! neither. It has the eager protocol and the rendezvous protocol.
//!
//! ```text
//! eager (Bcopy, Zcopy)           rendezvous
//! sender           receiver      sender           receiver
//!   | header + data -> |           | header + request -> |
//!                                  | <- rndv_get (RDMA)  |   straight into the posted buffer
//! ```
//!
//! A message is cut into fragments, which carry sequence numbers. Every header also returns credit to its
//! receiver.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use allfold_bootstrap::{Topology, encode};
use allfold_core::Result;

use super::network::{Event, Limits, Network, Transfer, check_descriptors};
use super::peer::{BufferPool, CREDIT, Contents, Peer, cost};
use super::wire::{Header, Kind, REPLIES};
use crate::{Mapping, MatchTag, Received, RecvBuffer, ShmSegment, copy_untorn};

/// The longest rendezvous fragment, and the most that a stream has in flight.
pub(super) const MAX_RNDV: usize = 1 << 20;
const MAX_RNDV_IN_FLIGHT: usize = 4;
/// Below this length, a copy costs less than tracking a zero-copy send.
const MIN_ZERO_COPY: usize = 4 << 10;

/// What a transfer is for.
enum InFlight {
    /// A send. The buffer holds the header, and also the data unless that is sent zero-copy on this stream.
    Send {
        buffer: Vec<u8>,
        zero_copy_stream: Option<usize>,
    },
    RndvGet {
        stream: usize,
    },
}

/// How a fragment is sent, in UCX's terms: eagerly from a copy, eagerly from the caller's buffer, or by
/// rendezvous.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SendMode {
    Bcopy,
    Zcopy,
    Rendezvous,
}

/// What one poll of the network has found.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    /// Whether there was any event.
    pub any: bool,
    /// Whether one may help a waiting call. A status query, for example, does not.
    pub useful: bool,
}

/// One rank's streams to the ranks of other nodes.
pub(super) struct Protocol {
    /// It is the first field, so that it is dropped before the buffers that it uses. `None` once closed.
    pub network: Option<Box<dyn Network>>,
    pub limits: Limits,
    pub node: Arc<ShmSegment>,
    pub topology: Arc<Topology>,
    /// By rank.
    pub peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have a [`Peer`].
    pub known: Vec<usize>,
    in_flight: HashMap<Transfer, (usize, InFlight)>,
    buffers: BufferPool,
    /// Ranks from which something has arrived in this poll, and which may need a reply.
    active_peers: Vec<usize>,
    /// This rank's part of each window: a mapping, an offset in it, and a length.
    pub windows: Vec<(Arc<Mapping>, usize, usize)>,
    /// Addresses of a GPU's memory, which only the network can read.
    pub on_gpu: Range<usize>,
}

// SAFETY: the raw pointers are to buffers whose owners allow any thread to use them until completion.
unsafe impl Send for Protocol {}

fn peer_entry<'a>(peers: &'a mut [Option<Box<Peer>>], known: &mut Vec<usize>, rank: usize) -> &'a mut Peer {
    peers[rank].get_or_insert_with(|| {
        known.push(rank);
        Peer::new()
    })
}

impl Protocol {
    pub(super) fn new(
        network: Box<dyn Network>,
        limits: Limits,
        node: Arc<ShmSegment>,
        topology: Arc<Topology>,
    ) -> Self {
        Self {
            network: Some(network),
            limits,
            node,
            peers: (0..topology.size()).map(|_| None).collect(),
            topology,
            known: Vec::new(),
            in_flight: HashMap::new(),
            buffers: BufferPool::default(),
            active_peers: Vec::new(),
            windows: Vec::new(),
            on_gpu: 0..0,
        }
    }

    pub(super) fn peer(&mut self, rank: usize) -> &mut Peer {
        peer_entry(&mut self.peers, &mut self.known, rank)
    }

    /// Whether every send has left this rank's memory.
    pub(super) fn is_drained(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// The length and the mode of the next fragment of `len` bytes.
    pub(super) fn next_fragment(&self, len: usize, may_zero_copy: bool) -> (usize, SendMode) {
        // Fragments have equal lengths, so that the last is not tiny.
        let piece = |most: usize| len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(32).min(len);
        match len {
            _ if may_zero_copy && len >= self.limits.min_rndv => (piece(MAX_RNDV), SendMode::Rendezvous),
            _ if may_zero_copy && len >= MIN_ZERO_COPY => (piece(self.limits.eager), SendMode::Zcopy),
            _ => (piece(self.limits.eager), SendMode::Bcopy),
        }
    }

    /// Sends one fragment of `len` bytes, and returns its length. `None` means that the stream has no credit.
    ///
    /// # Safety
    /// `data` is readable. With `may_zero_copy`, it stays so while the stream has zero-copy sends in flight.
    pub(super) unsafe fn send(
        &mut self,
        rank: usize,
        header: Header,
        data: *const u8,
        len: usize,
        may_zero_copy: bool,
    ) -> Option<usize> {
        let on_gpu = self.on_gpu.contains(&data.addr());
        let (len, mode) =
            if on_gpu { (len, SendMode::Rendezvous) } else { self.next_fragment(len, may_zero_copy) };
        let outgoing = &mut self.peer(rank).send_streams[header.stream()?];
        if !outgoing.has_credit()
            || (mode == SendMode::Rendezvous && outgoing.zero_copy_sends >= MAX_RNDV_IN_FLIGHT)
        {
            return None;
        }
        outgoing.sent = outgoing.sent.wrapping_add(cost(len, mode == SendMode::Rendezvous));
        // SAFETY: the mode reads `data` later only if the caller has allowed that, or it is registered device
        // memory.
        unsafe { self.dispatch(rank, header, data, len, mode) };
        Some(len)
    }

    /// Sends a message that needs no credit, with a copy of `bytes`.
    pub(super) fn send_control(&mut self, rank: usize, kind: Kind, bytes: &[u8]) {
        // SAFETY: the bytes are copied.
        unsafe { self.dispatch(rank, Header::bare(kind), bytes.as_ptr(), bytes.len(), SendMode::Bcopy) };
    }

    /// Hands a fragment to the network. One for a rank that has gone is dropped, and if it is zero-copy it
    /// never completes.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(super) unsafe fn dispatch(
        &mut self,
        rank: usize,
        mut header: Header,
        data: *const u8,
        len: usize,
        mode: SendMode,
    ) {
        let peer = peer_entry(&mut self.peers, &mut self.known, rank);
        let zero_copy_stream = header.stream().filter(|_| mode != SendMode::Bcopy);
        let reachable = self.network.as_mut().filter(|_| !peer.sent_fin && peer.lost.is_none());
        if let Some(stream) = zero_copy_stream {
            peer.send_streams[stream].zero_copy_sends += 1;
        }
        let Some(network) = reachable else { return };
        header.from = self.topology.rank() as u32;
        (header.sequence, header.consumed) = (peer.next_sent, peer.consumed);
        (peer.next_sent, peer.credit_reported) = (peer.next_sent.wrapping_add(1), peer.consumed);
        peer.sent_fin = header.kind == Kind::Fin;
        let copied = if zero_copy_stream.is_some() { 0 } else { len };
        let mut buffer = self.buffers.take(size_of::<Header>() + copied);
        buffer.extend_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: the buffer has room for the copy, and is kept until the transfer is over.
        let started = unsafe {
            let copy = buffer.as_mut_ptr().add(buffer.len());
            copy_untorn(data, copy, copied);
            let data = if zero_copy_stream.is_some() { data } else { copy };
            network.send(rank, &buffer, data, len, mode == SendMode::Rendezvous)
        };
        match started {
            Ok(Some(transfer)) => {
                _ = self.in_flight.insert(transfer, (rank, InFlight::Send { buffer, zero_copy_stream }))
            }
            Ok(None) => {
                if let Some(stream) = zero_copy_stream {
                    peer.send_streams[stream].zero_copy_sends -= 1;
                }
                self.buffers.give(buffer);
            }
            Err(cause) => {
                allfold_core::debug!(target: "allfold", "{cause}");
                self.mark_lost(rank);
            }
        }
    }

    #[cold]
    fn mark_lost(&mut self, rank: usize) {
        let peer = self.peer(rank);
        peer.lost.get_or_insert_with(Instant::now);
        if !peer.sent_fin {
            check_descriptors(&self.topology, rank).unwrap_or_else(|cause| self.node.fail(&cause));
        }
    }

    /// Polls the network, and serves the peers' RMA requests and status queries.
    pub(super) fn progress(&mut self) -> Result<Activity> {
        let Self { network: Some(network), peers, known, in_flight, buffers, active_peers, .. } = self else {
            return Ok(Activity::default());
        };
        let (mut useful, mut lost) = (false, Vec::new());
        let moved = network.progress(&mut |event| match event {
            Event::Message { header, body } => {
                if let Some(header) = Header::read(header, peers.len()) {
                    peer_entry(peers, known, header.from as usize).accept(header, body, buffers);
                    active_peers.push(header.from as usize);
                    useful |= !matches!(header.kind, Kind::Query | Kind::Report);
                }
            }
            Event::Completion { transfer, succeeded } => {
                let Some((rank, flight)) = in_flight.remove(&transfer) else { return };
                let peer = peer_entry(peers, known, rank);
                match flight {
                    _ if !succeeded => _ = peer.lost.get_or_insert_with(Instant::now),
                    InFlight::Send { buffer, zero_copy_stream } => {
                        if let Some(stream) = zero_copy_stream {
                            peer.send_streams[stream].zero_copy_sends -= 1;
                            useful = true;
                        }
                        buffers.give(buffer);
                    }
                    InFlight::RndvGet { stream } => {
                        for fragment in &mut peer.recv_streams[stream].fragments {
                            if let Contents::Fetching(which, buffer) = &mut fragment.contents
                                && *which == transfer
                            {
                                fragment.contents = arrived(buffer.take(), fragment.len);
                                break;
                            }
                        }
                        active_peers.push(rank);
                        useful = true;
                    }
                }
            }
            Event::Lost(rank) => lost.push(rank),
        });
        for rank in lost {
            self.mark_lost(rank);
        }
        while let Some(rank) = self.active_peers.pop() {
            self.serve(rank)?;
            if std::mem::take(&mut self.peer(rank).wants_report) {
                self.send_control(
                    rank,
                    Kind::Report,
                    &encode(&self.node.own().status_report(self.node.failure())),
                );
            }
            if let Some(cause) = self.peer(rank).status_report.as_mut().and_then(|of| of.failure.take()) {
                self.node.fail(&cause);
            }
            if self.peer(rank).received_fin {
                self.send_control(rank, Kind::Fin, &[]);
            }
        }
        Ok(Activity { any: moved, useful })
    }

    /// Looks at the head of a stream, expecting `tag`.
    ///
    /// # Safety
    /// `target` stays writable until it is full, or the network has been closed.
    pub(super) unsafe fn receive(
        &mut self,
        rank: usize,
        stream: usize,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Received {
        // SAFETY: the caller keeps `target` writable until it is full, or the network is closed.
        unsafe { self.post_receive(rank, stream, tag, target) };
        let incoming = &self.peer(rank).recv_streams[stream];
        let Some(head) = incoming.fragments.front() else { return Received::Nothing };
        match (&head.contents, head.len) {
            _ if head.header.words != *tag => Received::TagMismatch(head.header.words),
            (Contents::Buffered(bytes), len) => {
                Received::Bytes(bytes[incoming.taken..].as_ptr(), len - incoming.taken)
            }
            (Contents::Placed, len) => {
                self.consume(rank, stream, len);
                Received::Placed(len)
            }
            _ => Received::Nothing,
        }
    }

    /// Posts `target` for the stream's next bytes, and starts the gets for its rendezvous requests. Without a
    /// target, they are fetched into buffers from the pool.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    unsafe fn post_receive(
        &mut self,
        rank: usize,
        stream: usize,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) {
        let Some(network) = &mut self.network else { return };
        let peer = peer_entry(&mut self.peers, &mut self.known, rank);
        let incoming = &mut peer.recv_streams[stream];
        let (mut room, mut taken) = (target, incoming.taken);
        incoming.posted = None;
        for (index, fragment) in incoming.fragments.iter_mut().enumerate() {
            let wanted = if target.is_some() { room.is_some() } else { index < MAX_RNDV_IN_FLIGHT / 2 };
            if fragment.header.words != *tag || !wanted {
                return;
            }
            if let Contents::Rendezvous(rndv) = fragment.contents {
                let place = room.filter(|room| fragment.len <= room.len);
                let mut buffer = place.is_none().then(|| self.buffers.take(fragment.len));
                let to = buffer
                    .as_mut()
                    .map(Vec::as_mut_ptr)
                    .or(place.map(|place| place.data))
                    .unwrap_or_default();
                // SAFETY: `to` is either the caller's posted buffer, or a pool buffer that the fragment keeps
                // until the get is complete.
                fragment.contents = match unsafe { network.rndv_get(rndv, to, fragment.len) } {
                    Ok(Some(transfer)) => {
                        self.in_flight.insert(transfer, (rank, InFlight::RndvGet { stream }));
                        Contents::Fetching(transfer, buffer)
                    }
                    Ok(None) => arrived(buffer, fragment.len),
                    Err(_) => {
                        peer.lost.get_or_insert_with(Instant::now);
                        Contents::Missing
                    }
                };
            }
            room = room.and_then(|room| room.after(fragment.len - std::mem::take(&mut taken)));
        }
        incoming.posted = room.map(|room| (*tag, room));
    }

    /// Drops the first `len` bytes of a stream's first message.
    pub(super) fn consume(&mut self, rank: usize, stream: usize, len: usize) {
        let peer = peer_entry(&mut self.peers, &mut self.known, rank);
        let incoming = &mut peer.recv_streams[stream];
        incoming.taken += len;
        let whole = incoming.fragments.front().is_some_and(|head| head.len == incoming.taken);
        let Some(fragment) = whole.then(|| incoming.fragments.pop_front()).flatten() else { return };
        incoming.taken = 0;
        if let Contents::Buffered(buffer) = fragment.contents {
            self.buffers.give(buffer);
        }
        // Replies need no credit, since the number of outstanding reads is bounded.
        if stream != REPLIES {
            peer.consumed[stream] = peer.consumed[stream].wrapping_add(fragment.cost);
            if peer.consumed[stream].wrapping_sub(peer.credit_reported[stream]) >= CREDIT / 2 {
                self.send_control(rank, Kind::Credit, &[]);
            }
        }
    }
}

/// The contents of a fragment whose rendezvous get of `len` bytes is complete.
fn arrived(buffer: Option<Vec<u8>>, len: usize) -> Contents {
    buffer.map_or(Contents::Placed, |mut buffer| {
        // SAFETY: the buffer was taken with room for them, and the network has written them.
        unsafe { buffer.set_len(len) };
        Contents::Buffered(buffer)
    })
}
