//! The receiving side of the protocol: polls the network, and passes each message to its context.

use std::sync::Arc;

use allfold_bootstrap::{CUT_OFF, Topology};
use allfold_core::{Context as _, Error, error, reword};
use rustc_hash::FxHashMap;

use super::connection::{Connections, InFlight, ZeroCopyRole, connection_to, schedule_acks};
use super::context::{Context, Owner};
use super::lookup::{ConnectionFailure, Resolver};
use super::network::{Body, Event, Network, RemoteKey, RndvRequest, Transfer, WorkerId, probe_descriptors};
use super::peer::{BufferPool, Contents, Fragment};
use super::streams::Streams;
use super::wire::{Header, Kind, UNKNOWN_RANK};

/// All of a worker's state.
pub(super) struct Protocol {
    /// It is the first field, so that the network is closed before any window is unmapped.
    pub connections: Connections,
    inbox: Inbox,
}

// SAFETY: the raw pointers are to buffers whose owners allow any thread to use them until completion.
unsafe impl Send for Protocol {}

/// The contexts, and the work that a poll leaves for later, because the network cannot be called during one.
#[derive(Default)]
struct Inbox {
    contexts: FxHashMap<u64, Context>,
    /// The contexts and peers from which something has arrived, and which may need a reply.
    to_serve: Vec<(u64, WorkerId)>,
    /// The contexts in which the latest poll may have helped a waiting call.
    with_news: Vec<u64>,
    /// Messages that are due to workers: `Left` for a context that this rank does not have, or `Fin`.
    replies: Vec<(WorkerId, Header)>,
    unwanted: Vec<RndvRequest>,
    /// The keys that this worker has finished with, by context and peer.
    unused_keys: Vec<(u64, WorkerId, Vec<RemoteKey>)>,
    /// The contexts and peers that have finished with this worker's keys.
    key_releases: Vec<(u64, WorkerId)>,
    lost: Vec<WorkerId>,
    cut_off: Vec<(WorkerId, Error)>,
}

impl Protocol {
    pub(super) fn new(own: WorkerId, network: Box<dyn Network>, resolver: Arc<Resolver>) -> Self {
        Self { connections: Connections::new(own, network, resolver), inbox: Inbox::default() }
    }

    pub(super) fn context_or_new(&mut self, id: u64) -> &mut Context {
        self.inbox.contexts.entry(id).or_insert_with(|| Context { id, ..Context::default() })
    }

    /// The streams of a context that this rank has reserved.
    pub(super) fn streams(&mut self, id: u64) -> Streams<'_> {
        let context = self.inbox.contexts.get_mut(&id).expect("the context is reserved");
        Streams { context, connections: &mut self.connections }
    }

    pub(super) fn open_context(&mut self, id: u64, owner: Owner, is_forming: bool) {
        let mut streams = self.streams(id);
        streams.context.peers.retain(|_, peer| peer.rank < owner.topology.size());
        (streams.context.owner, streams.context.is_forming) = (Some(owner), is_forming);
        for peer in streams.context.peers.keys().copied().collect::<Vec<WorkerId>>() {
            streams.serve(peer);
        }
    }

    pub(super) fn remove_context(&mut self, id: u64) {
        self.streams(id).cancel();
        self.streams(id).release_keys();
        self.inbox.contexts.remove(&id);
        self.connections.regions.retire(id);
        self.connections.deregister_unused();
    }

    /// Whether the latest poll may have helped a waiting call of the context `id`.
    pub(super) fn had_news_for(&self, id: u64) -> bool {
        self.inbox.with_news.contains(&id)
    }

    /// Polls the network, serves the peers' RMA requests and status queries, and wakes the threads that may
    /// be waiting. Returns whether there was any event.
    pub(super) fn progress(&mut self) -> bool {
        let Self { connections, inbox } = self;
        let Connections { network: Some(network), by_peer, in_flight, buffers, acks_due, .. } = connections
        else {
            return false;
        };
        inbox.with_news.clear();
        let mut had_event = false;
        let was_active = network.progress(&mut |event| {
            had_event = true;
            match event {
                Event::Message { header, body } => {
                    let Some(header) = Header::read(header) else { return inbox.discard(body) };
                    let connection = connection_to(by_peer, WorkerId(header.worker));
                    if !connection.accept_if_next(&header) {
                        return connection.hold_back(Fragment::new(header, body, buffers));
                    }
                    if header.kind != Kind::Ack {
                        schedule_acks(acks_due);
                    }
                    inbox.deliver_next(header, body, buffers);
                    while let Some(fragment) = connection.next_held_back() {
                        inbox.deliver(fragment);
                    }
                }
                Event::Completion { transfer, succeeded } => match in_flight.remove(&transfer) {
                    Some(InFlight::Copied { buffer }) => buffers.give(buffer),
                    Some(InFlight::ZeroCopy { context, peer, role }) => {
                        inbox.complete_zero_copy(context, peer, transfer, role, succeeded, buffers);
                    }
                    Some(InFlight::Flush { context, peer, end }) if succeeded => {
                        inbox.complete_flush(context, peer, end)
                    }
                    Some(InFlight::Flush { peer, .. }) => inbox.lost.push(peer),
                    Some(InFlight::LastFlush { context, peer, keys }) => {
                        inbox.unused_keys.push((context, peer, keys))
                    }
                    None => {}
                },
                Event::Lost(peer) => inbox.lost.push(peer),
                Event::CutOff(peer, cause) => inbox.cut_off.push((peer, error!(PeerLost, "{cause}"))),
            }
        });
        if !had_event && self.connections.failed_sends.is_empty() {
            return was_active;
        }
        self.finish_poll();
        true
    }

    fn finish_poll(&mut self) {
        while let Some((id, peer)) = self.inbox.to_serve.pop() {
            if self.inbox.contexts.contains_key(&id) {
                self.streams(id).serve(peer);
                self.forget_if_abandoned(id);
            }
        }
        for (peer, header) in self.inbox.replies.drain(..) {
            self.connections.send_copy(peer, header, &[]);
        }
        if let Some(network) = &mut self.connections.network {
            for request in self.inbox.unwanted.drain(..) {
                network.rndv_release(request);
            }
        }
        for (id, peer, keys) in self.inbox.unused_keys.drain(..) {
            self.connections.release_keys(id, peer, keys);
        }
        for (id, peer) in self.inbox.key_releases.drain(..) {
            self.connections.regions.remove_holder(peer, Some(id));
            self.connections.deregister_unused();
        }
        while let Some((peer, cause)) = self.inbox.cut_off.pop() {
            self.give_up(peer, ConnectionFailure::CutOff(cause));
        }
        while let Some(peer) = self.inbox.lost.pop().or_else(|| self.connections.failed_sends.pop()) {
            self.lose(peer);
        }
        for context in self.inbox.with_news.iter().filter_map(|id| self.inbox.contexts.get(id)) {
            if let Some(owner) = &context.owner {
                owner.shm.wake();
            }
        }
    }

    /// Removes a context that peers have created, if they have all given up on it.
    fn forget_if_abandoned(&mut self, id: u64) {
        let context = &self.inbox.contexts[&id];
        if !context.is_reserved && context.peers.values().all(|peer| peer.has_left) {
            self.remove_context(id);
        }
    }

    /// Handles the end of the connection to `peer`.
    #[cold]
    fn lose(&mut self, peer: WorkerId) {
        let had_fin = self.connections.by_peer.get(&peer).is_some_and(|connection| connection.received_fin);
        let was_expected = self.connections.close(peer);
        // Network libraries do not report a lack of descriptors as the cause.
        if !was_expected && let Err(cause) = probe_descriptors().context("connect") {
            self.give_up(peer, ConnectionFailure::Here(cause));
        }
        let mut ended = Vec::new();
        for context in self.inbox.contexts.values_mut() {
            if let Some(state) = context.peers.get_mut(&peer).filter(|_| had_fin || !context.is_reserved) {
                state.has_left = true;
                ended.push(context.id);
            }
        }
        for id in ended {
            self.forget_if_abandoned(id);
        }
    }

    /// Gives up on `peer`. Unless its process has gone, which the control plane explains, that fails the
    /// communicators that need the peer.
    #[cold]
    pub(super) fn give_up(&mut self, peer: WorkerId, failure: ConnectionFailure) {
        let explain = |topology: &Topology, rank: usize| -> Option<Error> {
            match &failure {
                ConnectionFailure::Gone(_) | ConnectionFailure::Closed => None,
                ConnectionFailure::CutOff(cause) => {
                    Some(topology.peer_error(rank, cause.kind(), format_args!("{CUT_OFF} ({cause})")))
                }
                ConnectionFailure::Here(cause) => {
                    let message = format!("{cause} (for a connection to rank {})", topology.user_rank(rank));
                    Some(topology.local_error(reword(cause, message)))
                }
                ConnectionFailure::There(cause) => Some(topology.peer_error(
                    rank,
                    cause.kind(),
                    format_args!("takes no connection: {cause}"),
                )),
            }
        };
        for context in self.inbox.contexts.values() {
            if let (Some(owner), Some(state)) = (&context.owner, context.peers.get(&peer))
                && !state.has_left
                && let Some(cause) = explain(&owner.topology, state.rank)
            {
                owner.shm.fail(&cause);
            }
        }
        let connection = connection_to(&mut self.connections.by_peer, peer);
        match failure {
            ConnectionFailure::Closed => {
                connection.received_fin = true;
                self.lose(peer);
            }
            ConnectionFailure::Gone(cause)
            | ConnectionFailure::CutOff(cause)
            | ConnectionFailure::Here(cause)
            | ConnectionFailure::There(cause) => {
                connection.failure = Some(cause);
                self.connections.close(peer);
            }
        }
    }

    /// Breaks the connections on which the context `id` has zero-copy transfers, which ends those.
    #[cold]
    pub(super) fn abandon_zero_copy(&mut self, id: u64) {
        let peer_if_ours = |in_flight: &InFlight| match *in_flight {
            InFlight::ZeroCopy { context, peer, .. } if context == id => Some(peer),
            _ => None,
        };
        for peer in self.connections.in_flight.values().filter_map(peer_if_ours).collect::<Vec<WorkerId>>() {
            self.connections.close(peer);
        }
        for _ in 0..1000 {
            if self.streams(id).context.zero_copy_in_flight == 0 {
                return;
            }
            self.progress();
        }
        // Nothing else makes sure that the library leaves the caller's memory alone.
        self.connections.network = None;
        for peer in self.connections.by_peer.keys().copied().collect::<Vec<WorkerId>>() {
            self.connections.close(peer);
        }
        for context in self.inbox.contexts.values_mut() {
            context.zero_copy_in_flight = 0;
        }
    }
}

impl Inbox {
    /// Delivers a message that has arrived in order. It goes straight to its posted buffer if there is one.
    fn deliver_next(&mut self, header: Header, body: Body<'_>, buffers: &mut BufferPool) {
        let peer = self
            .contexts
            .get_mut(&header.context)
            .and_then(|context| context.peers.get_mut(&WorkerId(header.worker)));
        let placed = match (peer, body) {
            (Some(peer), Body::Bytes(bytes)) => peer.place(header, bytes),
            _ => None,
        };
        self.deliver(placed.unwrap_or_else(|| Fragment::new(header, body, buffers)));
    }

    fn deliver(&mut self, fragment: Fragment) {
        let Header { kind, context: id, from, .. } = fragment.header;
        let worker = WorkerId(fragment.header.worker);
        match kind {
            Kind::Ack => return,
            Kind::KeyRelease => return self.key_releases.push((id, worker)),
            Kind::Fin => return self.replies.push((worker, Header::bare(Kind::Fin))),
            _ if fragment.header.is_forming() => {
                self.contexts.entry(id).or_insert_with(|| Context { id, ..Context::default() });
            }
            _ => {}
        }
        let accepts = |context: &&mut Context| {
            let is_live = context.is_reserved || fragment.header.is_forming() || kind == Kind::Left;
            let size = context.owner.as_ref().map_or(UNKNOWN_RANK as usize, |owner| owner.topology.size());
            is_live && !context.has_left && ((from as usize) < size || context.peers.contains_key(&worker))
        };
        let Some(context) = self.contexts.get_mut(&id).filter(accepts) else {
            if kind.expects_receiver() {
                self.replies.push((worker, Header::about(id, Kind::Left)));
            }
            return self.discard_fragment(fragment);
        };
        if context.is_cancelled && fragment.header.stream().is_some() {
            self.discard_fragment(fragment);
        } else {
            context.peer_or_new(worker, from as usize).deliver(fragment);
        }
        self.to_serve.push((id, worker));
        if !matches!(kind, Kind::Query | Kind::Report) {
            self.note_news(id);
        }
    }

    fn discard(&mut self, body: Body<'_>) {
        if let Body::Rendezvous(request, _) = body {
            self.unwanted.push(request);
        }
    }

    fn discard_fragment(&mut self, fragment: Fragment) {
        if let Contents::Rendezvous(request) = fragment.contents {
            self.unwanted.push(request);
        }
    }

    fn complete_zero_copy(
        &mut self,
        id: u64,
        worker: WorkerId,
        transfer: Transfer,
        role: ZeroCopyRole,
        succeeded: bool,
        buffers: &mut BufferPool,
    ) {
        let Some(context) = self.contexts.get_mut(&id) else { return };
        context.zero_copy_in_flight -= 1;
        if !succeeded {
            return self.lost.push(worker);
        }
        match (role, context.peers.get_mut(&worker)) {
            (ZeroCopyRole::Send { header, stream }, Some(peer)) => {
                peer.send_streams[stream].zero_copy_sends -= 1;
                buffers.give(header);
            }
            (ZeroCopyRole::Fetch { buffer, stream }, Some(peer)) => {
                peer.recv_streams[stream].finish_get(transfer, buffer);
                self.to_serve.push((id, worker));
            }
            (ZeroCopyRole::Put, Some(peer)) => peer.hardware().finish_put(),
            (ZeroCopyRole::Get(number), Some(peer)) => peer.hardware().finish_get(number),
            _ => {}
        }
        self.note_news(id);
    }

    fn complete_flush(&mut self, id: u64, worker: WorkerId, end: u64) {
        if let Some(peer) = self.contexts.get_mut(&id).and_then(|context| context.peers.get_mut(&worker)) {
            peer.hardware().finish_flush(end);
            self.to_serve.push((id, worker));
            self.note_news(id);
        }
    }

    fn note_news(&mut self, id: u64) {
        if !self.with_news.contains(&id) {
            self.with_news.push(id);
        }
    }
}
