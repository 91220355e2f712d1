//! One rank's channels to the other ranks of a communicator. It dispatches each call to shared memory or to the network.

use std::sync::{Arc, Weak};

use allfold_bootstrap::Topology;
use allfold_core::Result;
use allfold_sys::WorkerPool;

use crate::message::VCHANNELS;
use crate::shm::{Exchange, MulticastRings, Rings, SendMode};
use crate::{
    InlinePeek, MatchTag, Net, Received, RecvBuffer, RingHolder, ShmContext, VirtualChannel, ZeroCopy,
};

/// One peer and one virtual channel: this rank's end for both sending and receiving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint(Path);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Path {
    /// An index into the shared-memory rings.
    Shm(u32),
    /// The local rank whose multicast ring this rank reads.
    Multicast(u32),
    /// A rank on another node, and a virtual channel.
    Net((usize, usize)),
}

/// The endpoints that one send goes to: any number on this node, which share one copy of the data, or a
/// single one on another node.
#[derive(Clone, Debug)]
pub struct Destinations {
    shm: Vec<u32>,
    is_multicast: bool,
    network: Option<(usize, usize)>,
    chunks_in_flight: usize,
    /// The most that goes into one chunk.
    piece_bytes: usize,
    is_all_to_all: bool,
}

/// The most chunks in flight from one send, and from all sends that run at once. More would only evict the first
/// from the cache, and use up the pool on the slowest receivers.
const CHUNKS_OF_A_SEND: usize = 8;
const CHUNKS_OF_ALL_SENDS: usize = 24;
/// For the same reason, one chunk from each of those sends has at most so many bytes together, unless that would make
/// the pieces too short to be worth a message.
const PIECES_OF_ALL_SENDS: usize = 256 << 10;
const MIN_PIECE_BYTES: usize = 16 << 10;

/// Between two ranks, one copy by the kernel is no faster than two of ours. So CMA only serves to make progress
/// without the sender, on what the channel cannot buffer.
const MIN_CMA: usize = 256 << 10;
/// In an all-to-all of many ranks, the shared cache is the limit, and one copy is faster.
const MIN_ALL_TO_ALL_CMA: usize = 128 << 10;

impl Destinations {
    /// Takes into account that this is one of so many `sends` that run at once.
    pub fn among(self, sends: usize) -> Self {
        // A chunk with several readers is free only when the slowest has read it.
        let sharers = if self.shm.len() > 1 { 1 } else { sends };
        Self {
            chunks_in_flight: (CHUNKS_OF_ALL_SENDS / sharers).clamp(2, CHUNKS_OF_A_SEND),
            piece_bytes: (PIECES_OF_ALL_SENDS / sharers.next_power_of_two()).max(MIN_PIECE_BYTES),
            ..self
        }
    }

    /// Takes into account that many ranks are sending to each other, and only copy what they receive.
    pub fn set_all_to_all(&mut self) {
        self.is_all_to_all = true;
    }
}

/// The endpoint and length of a message that fits in one cell of a shared-memory ring.
#[derive(Clone, Copy, Debug)]
pub struct InlineMessage {
    /// As in [`Path::Shm`] or [`Path::Multicast`].
    endpoint: u32,
    is_multicast: bool,
    len: u32,
}

/// One rank's channels.
pub struct Channels {
    topology: Arc<Topology>,
    rings: Rings,
    multicast: MulticastRings,
    exchange: Exchange,
    net: Option<Arc<Net>>,
}

impl InlineMessage {
    /// The bytes of its payload.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.len as usize
    }
}

impl Channels {
    /// `net` is needed if the communicator has several nodes. `holder` must lead back to the result.
    pub fn new(
        topology: Arc<Topology>,
        shm: Arc<ShmContext>,
        net: Option<Arc<Net>>,
        holder: Weak<dyn RingHolder>,
    ) -> Self {
        Self {
            topology,
            multicast: MulticastRings::new(shm.clone()),
            exchange: Exchange::new(shm.clone()),
            rings: Rings::new(shm, holder),
            net,
        }
    }

    /// Gives back the shared-memory rings whose messages have all been read, and returns whether any are left.
    pub fn return_idle_rings(&mut self) -> bool {
        self.rings.return_idle_rings()
    }

    /// The transport between nodes, if there are several. The caller must poll it while it waits.
    #[inline]
    pub fn net(&self) -> Option<&Arc<Net>> {
        self.net.as_ref()
    }

    /// The node's exchange buffers.
    #[inline(always)]
    pub fn exchange(&mut self) -> &mut Exchange {
        &mut self.exchange
    }

    /// Where the ranks are.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    fn network(&self) -> &Net {
        self.net.as_ref().expect("a rank is on another node")
    }

    /// The endpoint for `rank` on `vchannel`.
    pub fn endpoint(&self, rank: usize, vchannel: VirtualChannel) -> Endpoint {
        if vchannel == VirtualChannel::Multicast {
            let local = self.topology.local_index(rank).expect("a multicast stays on its node");
            return Endpoint(Path::Multicast(local as u32));
        }
        assert!((vchannel as usize) < VCHANNELS, "{vchannel:?} has no endpoints");
        let shm = |local| Path::Shm((local * VCHANNELS + vchannel as usize) as u32);
        Endpoint(self.topology.local_index(rank).map_or(Path::Net((rank, vchannel as usize)), shm))
    }

    /// The destinations for a send to `ranks`. Either they are all on this node, or there is only one.
    pub fn destinations(&self, ranks: &[usize], vchannel: VirtualChannel) -> Destinations {
        let mut destinations = Destinations {
            shm: Vec::new(),
            is_multicast: false,
            network: None,
            chunks_in_flight: CHUNKS_OF_A_SEND,
            piece_bytes: PIECES_OF_ALL_SENDS,
            is_all_to_all: false,
        };
        for &rank in ranks {
            match self.endpoint(rank, vchannel).0 {
                Path::Shm(endpoint) => destinations.shm.push(endpoint),
                Path::Multicast(_) => destinations.is_multicast = true,
                Path::Net(stream) => destinations.network = Some(stream),
            }
        }
        assert!(
            !destinations.is_multicast || ranks.len() + 1 == self.topology.local_size(),
            "a multicast goes to the whole node"
        );
        assert!(
            destinations.network.is_none() || ranks.len() == 1,
            "a send to another node has one destination"
        );
        destinations
    }

    /// Sends as many of `len` bytes as flow control allows, and returns how many. `None` means that no
    /// message was sent.
    ///
    /// A partial send is a multiple of 32 bytes. If `zero_copy` allows, the bytes may be read at any time
    /// until [`send_complete`](Self::send_complete) returns true. `workers` share a copy into shared memory.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes. Unless `zero_copy` is `Never`, it stays readable and unchanged
    /// until the send is complete, or until both [`ShmContext::fail`] and [`Net::cancel`] have been called.
    #[inline]
    pub unsafe fn send(
        &mut self,
        to: &Destinations,
        tag: &MatchTag,
        data: *const u8,
        len: usize,
        zero_copy: ZeroCopy,
        workers: Option<&WorkerPool>,
    ) -> Option<usize> {
        if let Some(stream) = to.network {
            // SAFETY: the caller keeps `data` readable for as long as `zero_copy` allows it to be read.
            return unsafe { self.network().send(stream, tag, data, len, zero_copy != ZeroCopy::Never) };
        }
        if to.is_multicast {
            // SAFETY: the caller guarantees `data`.
            return unsafe { self.multicast.send(tag, data, len) };
        }
        let min_cma = match zero_copy {
            ZeroCopy::Never => None,
            ZeroCopy::Auto => to.is_all_to_all.then_some(MIN_ALL_TO_ALL_CMA),
            ZeroCopy::Prefer => Some(if to.is_all_to_all { MIN_ALL_TO_ALL_CMA } else { MIN_CMA }),
        };
        let (mode, len) = if min_cma.is_some_and(|min| len >= min) && self.rings.can_use_cma(&to.shm, data) {
            (SendMode::Cma, len)
        } else {
            (SendMode::Copy { chunks_in_flight: to.chunks_in_flight, workers }, len.min(to.piece_bytes))
        };
        // SAFETY: the caller keeps `data` readable for as long as `zero_copy` allows it to be read.
        unsafe { self.rings.send(&to.shm, tag, data, len, mode) }
    }

    /// Prefetches the cells for a send of `len` bytes. Before several sends, that overlaps their cache misses.
    #[inline]
    pub fn prefetch_for_sending(&self, to: &Destinations, len: usize) {
        for &endpoint in &to.shm {
            self.rings.prefetch_for_sending(endpoint, len);
        }
    }

    /// The ranks that keep this rank from sending on [`VirtualChannel::Multicast`].
    pub fn slowest_multicast_readers(&self) -> impl Iterator<Item = usize> {
        self.multicast.slowest_readers().map(|local| self.topology.local_ranks()[local])
    }

    /// Whether all zero-copy sends to `to` have finished reading their buffers.
    #[inline]
    pub fn send_complete(&mut self, to: &Destinations) -> bool {
        to.shm.iter().all(|&endpoint| self.rings.send_complete(endpoint))
            && to.network.is_none_or(|stream| self.network().send_complete(stream))
    }

    /// The ranks of `to` that have not yet read a zero-copy send.
    pub fn pending_receivers(&mut self, to: &Destinations) -> Vec<usize> {
        let network =
            to.network.filter(|&stream| !self.network().send_complete(stream)).map(|(rank, _)| rank);
        let shm = to.shm.iter().filter(|&&endpoint| !self.rings.send_complete(endpoint));
        shm.map(|&endpoint| self.topology.local_ranks()[endpoint as usize / VCHANNELS])
            .chain(network)
            .collect()
    }

    /// Whether no message from `endpoint` is waiting.
    pub fn is_empty(&mut self, endpoint: Endpoint) -> bool {
        match endpoint.0 {
            Path::Shm(endpoint) => self.rings.is_empty(endpoint),
            Path::Multicast(sender) => self.multicast.peek(sender).is_none(),
            Path::Net(stream) => self.network().is_empty(stream),
        }
    }

    /// Looks at the next message from `endpoint`, which should have `tag`. A transport may write it straight
    /// into `target`.
    ///
    /// # Safety
    /// `target` stays writable until it is full, or until [`Net::cancel`]. Until then, each later call passes
    /// its unfilled rest.
    #[inline]
    pub unsafe fn receive(
        &mut self,
        endpoint: Endpoint,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Result<Received> {
        // SAFETY: the caller keeps `target` writable for as long as either transport may write it.
        unsafe {
            match endpoint.0 {
                Path::Shm(endpoint) => self.rings.receive(endpoint, tag, target),
                Path::Multicast(sender) => Ok(self.multicast.receive(sender, tag)),
                Path::Net(stream) => Ok(self.network().receive(stream, tag, target)),
            }
        }
    }

    /// Consumes the first `len` of the [`Received::Bytes`] that [`receive`](Self::receive) has just returned.
    #[inline]
    pub fn consume(&mut self, endpoint: Endpoint, len: usize) {
        match endpoint.0 {
            Path::Shm(endpoint) => self.rings.consume(endpoint, len),
            Path::Multicast(sender) => self.multicast.consume(sender, len),
            Path::Net(stream) => self.network().consume(stream, len),
        }
    }

    /// Describes an inline message of `len` bytes through `endpoint`, if that is in shared memory and they
    /// fit a cell.
    pub fn inline(&self, endpoint: Endpoint, len: usize) -> Option<InlineMessage> {
        let (endpoint, is_multicast, capacity) = match endpoint.0 {
            Path::Shm(endpoint) => (endpoint, false, self.rings.cell_capacity()),
            Path::Multicast(sender) => (sender, true, MulticastRings::CAPACITY),
            Path::Net(_) => return None,
        };
        (len <= capacity).then_some(InlineMessage { endpoint, is_multicast, len: len as u32 })
    }

    /// Whether `inline` can be sent now.
    #[inline(always)]
    pub fn can_send_inline(&mut self, inline: InlineMessage) -> bool {
        if inline.is_multicast { self.multicast.has_cell() } else { self.rings.has_cell(inline.endpoint) }
    }

    /// As [`prefetch_for_sending`](Self::prefetch_for_sending), for an inline message.
    #[inline(always)]
    pub fn prefetch_for_sending_inline(&self, inline: InlineMessage) {
        if !inline.is_multicast {
            self.rings.prefetch_for_sending(inline.endpoint, inline.len as usize);
        }
    }

    /// Sends an inline message.
    ///
    /// # Safety
    /// [`can_send_inline`](Self::can_send_inline) has just returned true, and `data` is readable for the
    /// message's length.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, inline: InlineMessage, tag: &MatchTag, data: *const u8) {
        // SAFETY: the caller guarantees a free cell and readable data.
        unsafe {
            if inline.is_multicast {
                self.multicast.write_cell(tag, data, inline.len as usize);
            } else {
                self.rings.write_cell(inline.endpoint, tag, data, inline.len as usize);
            }
        }
    }

    /// Prefetches the cell in which `inline` will arrive.
    #[inline(always)]
    pub fn prefetch_inline(&self, inline: InlineMessage) {
        if inline.is_multicast {
            self.multicast.prefetch(inline.endpoint)
        } else {
            self.rings.prefetch(inline.endpoint)
        }
    }

    /// Looks for the inline message `inline`, with `tag`.
    #[inline(always)]
    pub fn peek_inline(&mut self, inline: InlineMessage, tag: &MatchTag) -> InlinePeek {
        if inline.is_multicast {
            self.multicast.read_cell(inline.endpoint, tag, inline.len as usize)
        } else {
            self.rings.read_cell(inline.endpoint, tag, inline.len as usize)
        }
    }

    /// Consumes an inline message that has been read.
    #[inline(always)]
    pub fn consume_inline(&mut self, inline: InlineMessage) {
        if inline.is_multicast {
            self.multicast.release(inline.endpoint);
        } else {
            self.rings.release(inline.endpoint, inline.len as usize);
        }
    }

    /// Wakes the sleeping peers that have a new message or new room. Call it after sending or consuming, and
    /// before waiting.
    #[inline]
    pub fn notify(&mut self) {
        self.rings.notify();
        self.multicast.notify();
        self.exchange.notify();
    }

    /// The tag of each rank's next point-to-point message, if one has arrived.
    pub fn probe(&mut self) -> Vec<(usize, MatchTag)> {
        let (vchannel, mut tags) = (VirtualChannel::P2p as usize, Vec::new());
        if let Some(net) = &self.net {
            net.probe(vchannel, &mut tags);
        }
        for (local, &rank) in self.topology.local_ranks().iter().enumerate() {
            tags.extend(self.rings.peek((local * VCHANNELS + vchannel) as u32).map(|tag| (rank, tag)));
        }
        tags
    }

    /// The tags of collectives that other ranks are known to have made, each with its rank.
    pub fn observed_tags(&mut self) -> Vec<(usize, MatchTag)> {
        let vchannels = [VirtualChannel::Inputs as usize, VirtualChannel::Results as usize];
        let mut tags = self.net.as_ref().map_or(Vec::new(), |net| net.observed_tags(vchannels));
        for (local, &rank) in self.topology.local_ranks().iter().enumerate() {
            for vchannel in vchannels {
                tags.extend(self.rings.peek((local * VCHANNELS + vchannel) as u32).map(|tag| (rank, tag)));
            }
            tags.extend(self.multicast.peek(local as u32).map(|tag| (rank, tag)));
        }
        tags
    }
}
