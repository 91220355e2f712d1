//! The buffers that chunks pass through, and the communicators that announce them.

use allfold_bootstrap::all_gather_result;
use allfold_coll::raw::Health;
use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Context, Event, Stream};

use crate::{Direction, GdrBuffer, HostMemory, PeerAccess, SharedMemory, duplicate};

/// How the chunks of a message travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// The receiver copies each from a slot in the sender's device memory, which it has mapped.
    Peer,
    /// Each is a message between staging slots, which are in device memory if the network has GPUDirect RDMA.
    Staged,
}

impl Route {
    pub(super) const fn slot_bytes(self) -> usize {
        match self {
            Self::Peer => 16 << 20,
            Self::Staged => 1 << 20,
        }
    }

    /// How many slots there are for each direction.
    const fn slots(self) -> usize {
        match self {
            Self::Peer => 4,
            Self::Staged => 8,
        }
    }

    const fn bytes(self) -> usize {
        self.slots() * self.slot_bytes()
    }
}

const STAGING_BYTES: usize = 2 * Route::Staged.bytes();

/// The indices of the slots that no chunk is using.
pub(super) struct FreeSlots {
    peer: Vec<usize>,
    /// By direction.
    staged: [Vec<usize>; 2],
}

impl FreeSlots {
    pub(super) fn new() -> Self {
        let staged = Route::Staged.slots();
        Self {
            peer: (0..Route::Peer.slots()).collect(),
            staged: [(0..staged).collect(), (staged..2 * staged).collect()],
        }
    }

    pub(super) fn of(&mut self, route: Route, direction: Direction) -> &mut Vec<usize> {
        match route {
            Route::Peer => &mut self.peer,
            Route::Staged => &mut self.staged[direction as usize],
        }
    }
}

/// A staging slot, as the GPU and as the network address it.
pub(super) struct Staging {
    pub for_copy: u64,
    pub for_message: *mut u8,
}

pub(super) struct Links {
    /// From sender to receiver, and back.
    pub forward: Communicator,
    pub backward: Communicator,
    /// By direction.
    streams: [Stream; 2],
    /// The ranks whose slots this rank has mapped, and that have mapped its own.
    peers: Vec<usize>,
    /// `None` if every node has one rank.
    shared: Option<SharedMemory>,
    gdr_buffer: Option<GdrBuffer>,
    /// `None` if all other ranks are `peers`.
    host: Option<HostMemory>,
}

impl Links {
    /// Collective over `comm`.
    pub(super) fn new(comm: &Communicator, context: Context) -> Result<Self> {
        let (group, topology) = (&raw::oob(comm), raw::topology(comm));
        let (forward, backward) = (duplicate(comm)?, duplicate(comm)?);
        let streams = [Stream::high_priority(context)?, Stream::high_priority(context)?];
        let access: Vec<PeerAccess> = all_gather_result(group, PeerAccess::of(context))?;
        let (own, allows_peers) = (comm.rank(), access[comm.rank()].is_allowed);
        let local_ranks = if allows_peers { topology.local_ranks() } else { &[] };
        let candidates = &access[own].ranks_in_range(context, local_ranks, |rank| &access[rank])?;
        let shared = (topology.node_count() < comm.size())
            .then(|| SharedMemory::new(group, &streams[0], Route::Peer.bytes(), candidates))
            .transpose()?;
        let is_mapped = |&rank: &usize| shared.as_ref().is_some_and(|shared| shared.address(rank).is_some());
        let mut peers: Vec<usize> = candidates.iter().copied().filter(is_mapped).collect();
        let mapped: Vec<Vec<usize>> = all_gather_result(group, Ok(peers.clone()))?;
        peers.retain(|&rank| mapped[rank].contains(&own) && mapped[rank].contains(&rank) && is_mapped(&own));

        let allows_gdr = allows_peers && context.properties()?.orders_remote_writes;
        let gdr_buffer =
            GdrBuffer::new(&forward, context, allows_gdr, STAGING_BYTES, Route::Staged.slot_bytes())?;
        let host =
            (peers.len() < comm.size()).then(|| HostMemory::new(context, STAGING_BYTES)).transpose()?;
        Ok(Self { forward, backward, streams, peers, shared, gdr_buffer, host })
    }

    pub(super) fn healths(&self) -> [&Health; 2] {
        [&self.forward, &self.backward].map(|comm| &**raw::health(comm))
    }

    pub(super) fn route(&self, peer: usize) -> Route {
        if self.peers.contains(&peer) { Route::Peer } else { Route::Staged }
    }

    /// A slot of `owner`, on [`Route::Peer`].
    pub(super) fn peer_slot(&self, owner: usize, slot: usize) -> u64 {
        assert!(slot < Route::Peer.slots());
        let start = self.shared.as_ref().and_then(|shared| shared.address(owner));
        start.expect("both ends have mapped it") + (slot * Route::Peer.slot_bytes()) as u64
    }

    /// A slot for a chunk of `bytes` to or from `peer`, on [`Route::Staged`].
    pub(super) fn staging(&self, peer: usize, slot: usize, bytes: usize) -> Staging {
        let offset = slot * Route::Staged.slot_bytes();
        match &self.gdr_buffer {
            Some(gdr_buffer) if bytes == Route::Staged.slot_bytes() && gdr_buffer.serves(peer) => Staging {
                for_copy: gdr_buffer.address(offset),
                for_message: gdr_buffer.address(offset) as *mut u8,
            },
            _ => {
                let host = self.host.as_ref().expect("some rank is no peer");
                Staging { for_copy: host.address(offset), for_message: host.at(offset) }
            }
        }
    }

    /// Enqueues a copy, and returns an event that follows it.
    ///
    /// # Safety
    /// Both ranges stay valid until the event, or until [`wait_for_copies`](Self::wait_for_copies).
    pub(super) unsafe fn copy(
        &self,
        direction: Direction,
        to: u64,
        from: u64,
        bytes: usize,
    ) -> Result<Event> {
        let stream = self.streams[direction as usize].raw();
        let event = Event::new(stream.context())?;
        // SAFETY: the caller guarantees the ranges.
        unsafe { stream.copy(to, from, bytes) }?;
        stream.record(&event).map(|()| event)
    }

    pub(super) fn wait_for_copies(&self) {
        for stream in &self.streams {
            // This fails only if the context has, and then no copy runs.
            let _ = stream.synchronize();
        }
    }
}
