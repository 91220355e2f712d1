//! One communicator's streams to its peers on other nodes, with credit-based flow control. It has the eager
//! protocol and the rendezvous protocol.
//!
//! ```text
//! eager                          rendezvous
//! sender           receiver      sender           receiver
//!   | header + data -> |           | header + request -> |
//!                                  | <- rndv_get (RDMA)  |   straight into the posted buffer
//! ```
//!
//! A message is cut into fragments. Every header also returns credit to its receiver. Each stream has its own
//! credit, so unread messages never hold up another stream or another communicator.
//!
//! An eager fragment is always copied, by us or by the kernel. A network library has no way to take back a
//! buffer, and a communicator that fails must return its caller's at once.

use allfold_bootstrap::encode;

use super::connection::{Connections, Dispatched, InFlight, ZeroCopyRole};
use super::context::Context;
use super::network::{Transfer, WorkerId};
use super::peer::{CREDIT, Contents, Fragment, Peer, cost};
use super::wire::{Header, Kind, REPLIES};
use crate::{MatchTag, Received, RecvBuffer};

/// The longest rendezvous fragment, and the most that a stream has in flight.
pub(super) const MAX_RNDV: usize = 1 << 20;
const MAX_RNDV_IN_FLIGHT: usize = 4;

/// A context, and the connections that it sends on.
pub(super) struct Streams<'a> {
    pub context: &'a mut Context,
    pub connections: &'a mut Connections,
}

impl Streams<'_> {
    pub(super) fn peer(&mut self, worker: WorkerId) -> &mut Peer {
        self.context.peers.get_mut(&worker).expect("the peer is known")
    }

    /// The length of the next fragment of `len` bytes, and whether it goes by rendezvous.
    pub(super) fn next_fragment(&self, len: usize, may_zero_copy: bool) -> (usize, bool) {
        let limits = self.context.owner().directory.limits;
        let is_rndv = may_zero_copy && len >= limits.min_rndv;
        let most = match len {
            _ if is_rndv => MAX_RNDV,
            len if len <= limits.eager => limits.eager,
            _ => limits.fragment,
        };
        // Fragments have equal lengths, so that the last is not tiny.
        let fragments = len.div_ceil(most).max(1);
        (len.div_ceil(fragments).next_multiple_of(32).min(len), is_rndv)
    }

    /// Sends one fragment of `len` bytes, and returns its length. `None` means that the stream has no credit.
    ///
    /// # Safety
    /// `data` is readable. With `may_zero_copy`, it stays so while the stream has zero-copy sends in flight.
    pub(super) unsafe fn send(
        &mut self,
        worker: WorkerId,
        header: Header,
        data: *const u8,
        len: usize,
        may_zero_copy: bool,
    ) -> Option<usize> {
        if self.context.is_cancelled {
            return None;
        }
        let on_gpu = self.context.on_gpu.contains(&data.addr());
        let (len, is_rndv) = if on_gpu { (len, true) } else { self.next_fragment(len, may_zero_copy) };
        let outgoing = &mut self.peer(worker).send_streams[header.stream()?];
        if !outgoing.has_credit() || (is_rndv && outgoing.zero_copy_sends >= MAX_RNDV_IN_FLIGHT) {
            return None;
        }
        outgoing.sent = outgoing.sent.wrapping_add(cost(len, is_rndv));
        // SAFETY: a rendezvous is chosen only if the caller has allowed it, or for registered device memory.
        unsafe { self.dispatch(worker, header, data, len, is_rndv) };
        Some(len)
    }

    /// Sends a message that needs no credit, with a copy of `bytes`.
    pub(super) fn send_control(&mut self, worker: WorkerId, kind: Kind, bytes: &[u8]) {
        // SAFETY: the bytes are copied.
        unsafe { self.dispatch(worker, Header::bare(kind), bytes.as_ptr(), bytes.len(), false) };
    }

    /// Addresses a fragment and hands it to its connection. One for a rank that has gone is dropped, and if it
    /// is a rendezvous it never completes.
    ///
    /// # Safety
    /// As for [`Connections::dispatch`].
    pub(super) unsafe fn dispatch(
        &mut self,
        worker: WorkerId,
        mut header: Header,
        data: *const u8,
        len: usize,
        is_rndv: bool,
    ) {
        let Context { id, owner: Some(owner), peers, is_forming, has_left: false, .. } = &mut *self.context
        else {
            return;
        };
        let peer = peers.get_mut(&worker).expect("the peer is known");
        let rndv_stream = header.stream().filter(|_| is_rndv);
        if let Some(stream) = rndv_stream {
            peer.send_streams[stream].zero_copy_sends += 1;
        }
        if peer.has_left {
            return;
        }
        let listener = || owner.directory.address_book.address_of(owner.job_ranks[peer.rank]);
        if let Err(cause) = self.connections.look_up(worker, listener) {
            return owner.shm.fail(&owner.topology.local_error(cause));
        }
        header.address(*id, owner.topology.rank(), *is_forming);
        (header.consumed, peer.credit_reported) = (peer.consumed, peer.consumed);
        // SAFETY: the caller guarantees `data`, for as long as a rendezvous needs it.
        match (unsafe { self.connections.dispatch(worker, header, data, len, is_rndv) }, rndv_stream) {
            (Dispatched::Dropped, _) => return,
            (Dispatched::InFlight(transfer, header), Some(stream)) => {
                self.track(worker, transfer, ZeroCopyRole::Send { header, stream });
            }
            (_, Some(stream)) => peer.send_streams[stream].zero_copy_sends -= 1,
            (_, None) => {}
        }
        if header.stream().is_some() {
            self.peer(worker).data_ends_before = Some(self.connections.by_peer[&worker].next_sent);
        }
    }

    pub(super) fn track(&mut self, peer: WorkerId, transfer: Transfer, role: ZeroCopyRole) {
        self.context.zero_copy_in_flight += 1;
        self.connections
            .in_flight
            .insert(transfer, InFlight::ZeroCopy { context: self.context.id, peer, role });
    }

    /// Makes [`cancel`](super::Net::cancel) wait for the trial transfer of a registration.
    pub(super) fn track_trial(&mut self, peer: WorkerId, transfer: Transfer) {
        self.track(peer, transfer, ZeroCopyRole::Trial);
    }

    /// Acts on what has arrived from `worker`. Of the messages of channels, it only fetches those that have a
    /// posted receive.
    pub(super) fn serve(&mut self, worker: WorkerId) {
        let Some(peer) = self.context.peers.get_mut(&worker) else { return };
        if peer.has_left || peer.failure.is_some() {
            // The peer is waiting to get its buffers back.
            self.release_rendezvous_requests(worker, |header| header.is_rendezvous != 0);
        }
        while let Some((stream, index, to)) =
            self.context.peers.get_mut(&worker).and_then(|peer| peer.matched.pop())
        {
            // SAFETY: `to` is in a posted buffer, which has room for the fragment and has not been cancelled.
            unsafe { self.fetch(worker, stream, index, Some(to)) };
        }
        let Some(shm) = self.context.owner.as_ref().map(|owner| owner.shm.clone()) else { return };
        if let Some(cause) = self.peer(worker).failure.take() {
            shm.fail(&cause);
        }
        self.serve_keys(worker);
        self.send_held_atomics(worker);
        if let Err(cause) = self.serve_rma(worker) {
            shm.fail(&cause);
        }
        if std::mem::take(&mut self.peer(worker).wants_report) {
            self.send_report(worker);
        }
    }

    fn send_report(&mut self, worker: WorkerId) {
        let shm = &self.context.owner().shm;
        self.send_control(worker, Kind::Report, &encode(&shm.own().status_report(shm.failure())));
    }

    fn release_rendezvous_requests(&mut self, worker: WorkerId, is_unwanted: impl Fn(&Header) -> bool) {
        let Some(peer) = self.context.peers.get_mut(&worker) else { return };
        let fragments = peer.recv_streams.iter_mut().flat_map(|stream| &mut stream.fragments);
        for fragment in fragments.filter(|fragment| is_unwanted(&fragment.header)) {
            if let (Contents::Rendezvous(request), Some(network)) =
                (&fragment.contents, &mut self.connections.network)
            {
                network.rndv_release(*request);
                fragment.contents = Contents::Missing;
            }
        }
    }

    /// Tells each peer that this rank has left, and why if the communicator has failed.
    pub(super) fn leave(&mut self) {
        let failure = self.context.owner().shm.failure();
        let (message, has_failed) = (encode(&failure), failure.is_some());
        for worker in self.context.peers.keys().copied().collect::<Vec<WorkerId>>() {
            let end = self.peer(worker).data_ends_before;
            // A peer with no connection has not heard of this communicator from this rank.
            let Some(connection) = self.connections.by_peer.get_mut(&worker) else { continue };
            if let Some(end) = end.filter(|_| !has_failed) {
                connection.must_deliver(end);
            }
            self.send_control(worker, Kind::Left, &message);
        }
        self.context.has_left = true;
    }

    /// Forgets every posted buffer, and asks the peers to let go of the buffers that they may be reading.
    pub(super) fn cancel(&mut self) {
        if std::mem::replace(&mut self.context.is_cancelled, true) {
            return;
        }
        for worker in self.context.peers.keys().copied().collect::<Vec<WorkerId>>() {
            self.release_rendezvous_requests(worker, |_| true);
            let peer = self.context.peers.get_mut(&worker).expect("it has just been listed");
            peer.outstanding_reads.clear();
            peer.matched.clear();
            for stream in &mut peer.recv_streams {
                stream.posted = None;
                for fragment in &stream.fragments {
                    if let (Contents::Fetching(transfer), Some(network)) =
                        (&fragment.contents, &mut self.connections.network)
                    {
                        network.cancel_get(worker, *transfer);
                    }
                }
            }
            if peer.send_streams.iter().any(|stream| stream.zero_copy_sends > 0) {
                self.send_report(worker);
            }
        }
    }

    /// Ends the registration of the GPU's memory, if there is one.
    pub(super) fn deregister_cuda(&mut self) {
        let range = std::mem::take(&mut self.context.on_gpu);
        if let Some(network) = self.connections.network.as_mut().filter(|_| !range.is_empty()) {
            network.deregister_cuda(range);
        }
    }

    /// Looks at the head of a stream, expecting `tag`.
    ///
    /// # Safety
    /// `target` stays writable until it is full, or the traffic has been cancelled.
    pub(super) unsafe fn receive(
        &mut self,
        worker: WorkerId,
        stream: usize,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Received {
        if self.context.is_cancelled {
            return Received::Nothing;
        }
        // SAFETY: the caller keeps `target` writable until it is full, or the traffic is cancelled.
        unsafe { self.post_receive(worker, stream, tag, target) };
        let incoming = &self.peer(worker).recv_streams[stream];
        let Some(head) = incoming.fragments.front() else { return Received::Nothing };
        match (&head.contents, head.len) {
            _ if head.header.words != *tag => Received::TagMismatch(head.header.words),
            (Contents::Buffered(bytes), len) => {
                Received::Bytes(bytes[incoming.taken..].as_ptr(), len - incoming.taken)
            }
            (Contents::Placed, len) => {
                self.consume(worker, stream, len);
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
        worker: WorkerId,
        stream: usize,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) {
        let incoming = &mut self.peer(worker).recv_streams[stream];
        let (mut room, mut taken) = (target, incoming.taken);
        incoming.posted = None;
        for index in 0..incoming.fragments.len() {
            let &Fragment { header, len, .. } = &self.peer(worker).recv_streams[stream].fragments[index];
            let wanted = if target.is_some() { room.is_some() } else { index < MAX_RNDV_IN_FLIGHT / 2 };
            if header.words != *tag || !wanted {
                return;
            }
            // SAFETY: the caller guarantees the room.
            unsafe {
                self.fetch(worker, stream, index, room.filter(|room| len <= room.len).map(|room| room.data))
            };
            room = room.and_then(|room| room.after(len - std::mem::take(&mut taken)));
        }
        self.peer(worker).recv_streams[stream].posted = room.map(|room| (*tag, room));
    }

    /// If fragment `index` of a stream is a rendezvous request, starts to get it: to `posted`, or else into a buffer
    /// from the pool.
    ///
    /// # Safety
    /// `posted` has room for the fragment, until that has arrived or the traffic has been cancelled.
    unsafe fn fetch(&mut self, worker: WorkerId, stream: usize, index: usize, posted: Option<*mut u8>) {
        let Connections { network: Some(network), buffers, in_flight, failed_sends, .. } =
            &mut *self.connections
        else {
            return;
        };
        let Context { id, peers, zero_copy_in_flight, .. } = &mut *self.context;
        let fragment =
            &mut peers.get_mut(&worker).expect("the peer is known").recv_streams[stream].fragments[index];
        let Contents::Rendezvous(request) = fragment.contents else { return };
        let mut buffer = posted.is_none().then(|| buffers.take(fragment.len));
        let to = buffer.as_mut().map(Vec::as_mut_ptr).or(posted).expect("there is one or the other");
        // SAFETY: `to` is either the caller's posted buffer, or a pool buffer that is kept until the get is complete.
        fragment.contents = match unsafe { network.rndv_get(request, to, fragment.len) } {
            Ok(Some(transfer)) => {
                let role = ZeroCopyRole::Fetch { buffer, stream };
                in_flight.insert(transfer, InFlight::ZeroCopy { context: *id, peer: worker, role });
                *zero_copy_in_flight += 1;
                Contents::Fetching(transfer)
            }
            Ok(None) => Contents::fetched(buffer, fragment.len),
            Err(_) => {
                failed_sends.push(worker);
                Contents::Missing
            }
        };
    }

    /// Drops the first `len` bytes of a stream's first message.
    pub(super) fn consume(&mut self, worker: WorkerId, stream: usize, len: usize) {
        let peer = self.context.peers.get_mut(&worker).expect("the peer is known");
        let Some(fragment) = peer.recv_streams[stream].take(len) else { return };
        if let Contents::Buffered(buffer) = fragment.contents {
            self.connections.buffers.give(buffer);
        }
        // Replies need no credit, since the number of outstanding reads is bounded.
        if stream != REPLIES {
            peer.consumed[stream] = peer.consumed[stream].wrapping_add(fragment.cost);
            if peer.consumed[stream].wrapping_sub(peer.credit_reported[stream]) >= CREDIT / 2 {
                self.send_control(worker, Kind::Credit, &[]);
            }
        }
    }
}
