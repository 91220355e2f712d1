//! Ordered streams with bounded buffers, over a network that offers neither.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use allfold_base::Result;
use allfold_boot::{Topology, encode};

use super::network::{Event, Limits, Network, Transfer, check_descriptors};
use super::peer::{CREDIT, Contents, Peer, Spares, cost};
use super::wire::{ANSWERS, Header, Kind};
use crate::{Arrival, Label, Mapping, Node, Target, copy_whole};

/// The most bytes in one offer, and the most offers of a stream that are open at once.
pub(super) const LONGEST_OFFER: usize = 1 << 20;
const OFFERS: usize = 4;
/// Below this a copy costs less than keeping track of a loan.
const SHORTEST_LOAN: usize = 4 << 10;

/// What a transfer is for.
enum Flight {
    /// The header, with the bytes unless they are on loan from this stream.
    Send {
        buffer: Vec<u8>,
        lender: Option<usize>,
    },
    Fetch {
        stream: usize,
    },
}

/// How a message's bytes go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Carriage {
    Copied,
    Lent,
    Offered,
}

/// One rank's streams to the ranks of other nodes.
pub(super) struct Post {
    /// First, so that it is gone before the buffers that it uses. `None` once closed.
    pub network: Option<Box<dyn Network>>,
    pub limits: Limits,
    pub node: Arc<Node>,
    pub topology: Arc<Topology>,
    /// By rank.
    pub peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have a [`Peer`].
    pub known: Vec<usize>,
    flights: HashMap<Transfer, (usize, Flight)>,
    spares: Spares,
    /// Ranks that may be owed something since the network last moved.
    stirred: Vec<usize>,
    /// This rank's part of each window: a mapping, an offset in it, and a length.
    pub windows: Vec<(Arc<Mapping>, usize, usize)>,
    /// Addresses of a GPU's memory, which only the network can read.
    pub on_gpu: Range<usize>,
}

// SAFETY: targets are lent for use on any thread.
unsafe impl Send for Post {}

fn meet<'a>(peers: &'a mut [Option<Box<Peer>>], known: &mut Vec<usize>, rank: usize) -> &'a mut Peer {
    peers[rank].get_or_insert_with(|| {
        known.push(rank);
        Peer::new()
    })
}

impl Post {
    pub(super) fn new(
        network: Box<dyn Network>,
        limits: Limits,
        node: Arc<Node>,
        topology: Arc<Topology>,
    ) -> Self {
        Self {
            network: Some(network),
            limits,
            node,
            peers: (0..topology.size()).map(|_| None).collect(),
            topology,
            known: Vec::new(),
            flights: HashMap::new(),
            spares: Spares::default(),
            stirred: Vec::new(),
            windows: Vec::new(),
            on_gpu: 0..0,
        }
    }

    pub(super) fn peer(&mut self, rank: usize) -> &mut Peer {
        meet(&mut self.peers, &mut self.known, rank)
    }

    /// Whether every send has left this rank's memory.
    pub(super) fn is_drained(&self) -> bool {
        self.flights.is_empty()
    }

    /// How many of `len` bytes go in the next message, and how.
    pub(super) fn portion(&self, len: usize, may_lend: bool) -> (usize, Carriage) {
        // Pieces of equal length, so that the last is not a runt.
        let piece = |most: usize| len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(32).min(len);
        match len {
            _ if may_lend && len >= self.limits.shortest_offer => (piece(LONGEST_OFFER), Carriage::Offered),
            _ if may_lend && len >= SHORTEST_LOAN => (piece(self.limits.eager), Carriage::Lent),
            _ => (piece(self.limits.eager), Carriage::Copied),
        }
    }

    /// Sends as many of `len` bytes as the header's stream has room for; `None` if it has none.
    ///
    /// # Safety
    /// `data` is readable, and with `may_lend` stays so while the stream has loans.
    pub(super) unsafe fn send(
        &mut self,
        rank: usize,
        header: Header,
        data: *const u8,
        len: usize,
        may_lend: bool,
    ) -> Option<usize> {
        let on_gpu = self.on_gpu.contains(&data.addr());
        let (len, carriage) = if on_gpu { (len, Carriage::Offered) } else { self.portion(len, may_lend) };
        let outbox = &mut self.peer(rank).outboxes[header.stream()?];
        if !outbox.has_credit() || (carriage == Carriage::Offered && outbox.loans >= OFFERS) {
            return None;
        }
        outbox.sent = outbox.sent.wrapping_add(cost(len, carriage == Carriage::Offered));
        // SAFETY: the caller's contract.
        unsafe { self.dispatch(rank, header, data, len, carriage) };
        Some(len)
    }

    /// Sends a message that needs no credit, with a copy of `bytes`.
    pub(super) fn tell(&mut self, rank: usize, kind: Kind, bytes: &[u8]) {
        // SAFETY: the bytes are copied.
        unsafe { self.dispatch(rank, Header::bare(kind), bytes.as_ptr(), bytes.len(), Carriage::Copied) };
    }

    /// A message to a rank that has gone is dropped, and an offer to it never repaid.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(super) unsafe fn dispatch(
        &mut self,
        rank: usize,
        mut header: Header,
        data: *const u8,
        len: usize,
        carriage: Carriage,
    ) {
        let peer = meet(&mut self.peers, &mut self.known, rank);
        let lender = header.stream().filter(|_| carriage != Carriage::Copied);
        let reachable = self.network.as_mut().filter(|_| !peer.said_farewell && peer.lost.is_none());
        lender.inspect(|&stream| peer.outboxes[stream].loans += 1);
        let Some(network) = reachable else { return };
        header.from = self.topology.rank() as u32;
        (header.sequence, header.consumed) = (peer.next_sent, peer.consumed);
        (peer.next_sent, peer.told) = (peer.next_sent.wrapping_add(1), peer.consumed);
        peer.said_farewell = header.kind == Kind::Farewell;
        let copied = if lender.is_some() { 0 } else { len };
        let mut buffer = self.spares.take(size_of::<Header>() + copied);
        buffer.extend_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: the buffer has room for the copy, and is kept until the transfer is over.
        let started = unsafe {
            let copy = buffer.as_mut_ptr().add(buffer.len());
            copy_whole(data, copy, copied);
            let data = if lender.is_some() { data } else { copy };
            network.send(rank, &buffer, data, len, carriage == Carriage::Offered)
        };
        match started {
            Ok(Some(transfer)) => _ = self.flights.insert(transfer, (rank, Flight::Send { buffer, lender })),
            Ok(None) => {
                lender.inspect(|&stream| peer.outboxes[stream].loans -= 1);
                self.spares.give(buffer);
            }
            Err(cause) => {
                allfold_base::debug!(target: "allfold", "{cause}");
                self.lose(rank);
            }
        }
    }

    #[cold]
    fn lose(&mut self, rank: usize) {
        let peer = self.peer(rank);
        peer.lost.get_or_insert_with(Instant::now);
        if !peer.said_farewell {
            check_descriptors(&self.topology, rank).unwrap_or_else(|cause| self.node.fail(&cause));
        }
    }

    /// Lets the network move, and serves the peers. Says whether the network moved at all, and
    /// whether a waiting call may have gained by it.
    pub(super) fn progress(&mut self) -> Result<(bool, bool)> {
        let Self { network: Some(network), peers, known, flights, spares, stirred, .. } = self else {
            return Ok((false, false));
        };
        let (mut useful, mut lost) = (false, Vec::new());
        let moved = network.progress(&mut |event| match event {
            Event::Message { header, body } => {
                if let Some(header) = Header::read(header, peers.len()) {
                    meet(peers, known, header.from as usize).accept(header, body, spares);
                    stirred.push(header.from as usize);
                    useful |= !matches!(header.kind, Kind::Query | Kind::Report);
                }
            }
            Event::Over { transfer, succeeded } => {
                let Some((rank, flight)) = flights.remove(&transfer) else { return };
                let peer = meet(peers, known, rank);
                match flight {
                    _ if !succeeded => _ = peer.lost.get_or_insert_with(Instant::now),
                    Flight::Send { buffer, lender } => {
                        useful |= lender.inspect(|&stream| peer.outboxes[stream].loans -= 1).is_some();
                        spares.give(buffer);
                    }
                    Flight::Fetch { stream } => {
                        for parcel in &mut peer.inboxes[stream].parcels {
                            if let Contents::Coming(which, buffer) = &mut parcel.contents
                                && *which == transfer
                            {
                                parcel.contents = arrived(buffer.take(), parcel.len);
                                break;
                            }
                        }
                        stirred.push(rank);
                        useful = true;
                    }
                }
            }
            Event::Lost(rank) => lost.push(rank),
        });
        lost.into_iter().for_each(|rank| self.lose(rank));
        while let Some(rank) = self.stirred.pop() {
            self.serve(rank)?;
            if std::mem::take(&mut self.peer(rank).wants_report) {
                self.tell(rank, Kind::Report, &encode(&self.node.own().standing(self.node.failure())));
            }
            if let Some(cause) = self.peer(rank).standing.as_mut().and_then(|of| of.failure.take()) {
                self.node.fail(&cause);
            }
            if self.peer(rank).heard_farewell {
                self.tell(rank, Kind::Farewell, &[]);
            }
        }
        Ok((moved, useful))
    }

    /// Looks at the head of a stream, expecting `label`.
    ///
    /// # Safety
    /// `target` stays writable until it is full, or the network has been closed.
    pub(super) unsafe fn receive(
        &mut self,
        rank: usize,
        stream: usize,
        label: &Label,
        target: Option<Target>,
    ) -> Arrival {
        // SAFETY: the caller's contract.
        unsafe { self.direct(rank, stream, label, target) };
        let inbox = &self.peer(rank).inboxes[stream];
        let Some(head) = inbox.parcels.front() else { return Arrival::Nothing };
        match (&head.contents, head.len) {
            _ if head.header.words != *label => Arrival::Foreign(head.header.words),
            (Contents::Held(bytes), len) => Arrival::Bytes(bytes[inbox.taken..].as_ptr(), len - inbox.taken),
            (Contents::Placed, len) => {
                self.consume(rank, stream, len);
                Arrival::Placed(len)
            }
            _ => Arrival::Nothing,
        }
    }

    /// Gives the stream's next bytes somewhere to go: `target`, or with none the next buffers of ours.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    unsafe fn direct(&mut self, rank: usize, stream: usize, label: &Label, target: Option<Target>) {
        let Some(network) = &mut self.network else { return };
        let peer = meet(&mut self.peers, &mut self.known, rank);
        let inbox = &mut peer.inboxes[stream];
        let (mut room, mut taken) = (target, inbox.taken);
        inbox.posted = None;
        for (index, parcel) in inbox.parcels.iter_mut().enumerate() {
            let wanted = if target.is_some() { room.is_some() } else { index < OFFERS / 2 };
            if parcel.header.words != *label || !wanted {
                return;
            }
            if let Contents::Offered(offer) = parcel.contents {
                let place = room.filter(|room| parcel.len <= room.len);
                let mut buffer = place.is_none().then(|| self.spares.take(parcel.len));
                let to = buffer
                    .as_mut()
                    .map(Vec::as_mut_ptr)
                    .or(place.map(|place| place.data))
                    .unwrap_or_default();
                // SAFETY: the caller vouches for the target, and the parcel keeps the buffer.
                parcel.contents = match unsafe { network.fetch(offer, to, parcel.len) } {
                    Ok(Some(transfer)) => {
                        self.flights.insert(transfer, (rank, Flight::Fetch { stream }));
                        Contents::Coming(transfer, buffer)
                    }
                    Ok(None) => arrived(buffer, parcel.len),
                    Err(_) => {
                        peer.lost.get_or_insert_with(Instant::now);
                        Contents::Missing
                    }
                };
            }
            room = room.and_then(|room| room.after(parcel.len - std::mem::take(&mut taken)));
        }
        inbox.posted = room.map(|room| (*label, room));
    }

    /// Drops the first `len` bytes of a stream's first message.
    pub(super) fn consume(&mut self, rank: usize, stream: usize, len: usize) {
        let peer = meet(&mut self.peers, &mut self.known, rank);
        let inbox = &mut peer.inboxes[stream];
        inbox.taken += len;
        let whole = inbox.parcels.front().is_some_and(|head| head.len == inbox.taken);
        let Some(parcel) = whole.then(|| inbox.parcels.pop_front()).flatten() else { return };
        inbox.taken = 0;
        if let Contents::Held(buffer) = parcel.contents {
            self.spares.give(buffer);
        }
        // Answers need no credit: their receiver has asked for them.
        if stream != ANSWERS {
            peer.consumed[stream] = peer.consumed[stream].wrapping_add(parcel.cost);
            if peer.consumed[stream].wrapping_sub(peer.told[stream]) >= CREDIT / 2 {
                self.tell(rank, Kind::Credit, &[]);
            }
        }
    }
}

/// The contents of a parcel whose `len` bytes have been fetched.
fn arrived(buffer: Option<Vec<u8>>, len: usize) -> Contents {
    buffer.map_or(Contents::Placed, |mut buffer| {
        // SAFETY: the buffer was taken with room for them, and the network has written them.
        unsafe { buffer.set_len(len) };
        Contents::Held(buffer)
    })
}
