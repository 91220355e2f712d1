//! The memory and the communicators of hierarchical collectives. All are made at start-up, since allocating
//! can wait for a running kernel.

use allfold_bootstrap::OobCollective;
use allfold_coll::Communicator;
use allfold_coll::raw::{self, RecordedCall};
use allfold_core::Result;
use allfold_gpu::Context;
use allfold_gpu_runtime::{Direction, Endpoint, GdrBuffer, HostMemory, duplicate};

use crate::layout::WorkQueues;

pub(super) const LANES: usize = 3;
/// A lane has a channel for each virtual channel of a schedule: inputs and results.
pub(super) const CHANNELS: usize = 2;

/// What a lane can receive from its node in one round.
pub(super) const INBOX_BYTES: usize = 4 << 20;
/// A lane's scratch memory and partial results. They follow its inbox.
pub(super) const SCRATCH_BYTES: usize = 4 << 20;
pub(super) const LANE_BYTES: usize = INBOX_BYTES + SCRATCH_BYTES;
/// The *arena* is the device memory of all lanes, which the other ranks of the node map.
pub(crate) const ARENA_BYTES: usize = LANES * LANE_BYTES;

/// What a channel can send to other nodes in one round, and also receive. Even and odd rounds have separate buffers.
pub(super) const NETWORK_BYTES: usize = 1 << 20;
const STAGING_BYTES: usize = 4 * NETWORK_BYTES;
/// With GPUDirect RDMA, a message of at least this size travels in parts of exactly this size.
pub(super) const GDR_PART_BYTES: usize = 64 << 10;

/// An ordered stream of messages to and from every rank, with its staging buffers.
pub(super) struct Channel {
    pub comm: Communicator,
    pub gdr_buffer: Option<GdrBuffer>,
    pub host: HostMemory,
}

impl Channel {
    pub(super) fn endpoint(&self, call: RecordedCall, direction: Direction, peer: usize) -> Endpoint<'_> {
        Endpoint { comm: &self.comm, direction, peer, within: Some(call) }
    }
}

pub(crate) struct Resources {
    pub(super) channels: Vec<Channel>,
    /// By index on this node: each rank's arena, as this rank's kernels address it.
    pub(super) arenas: Vec<u64>,
    /// The blocks of the worker kernel.
    pub(super) blocks: usize,
    work_queues: HostMemory,
}

impl Resources {
    /// Collective over `comm`.
    pub(crate) fn new(
        comm: &Communicator,
        context: Context,
        allows_gdr: bool,
        arenas: Vec<u64>,
        blocks: usize,
    ) -> Result<Self> {
        let mut channels = Vec::new();
        for _ in 0..LANES * CHANNELS {
            let host = HostMemory::new(context, STAGING_BYTES)?;
            let comm = duplicate(comm)?;
            // The others must learn the cause, and not just that this rank has left.
            let gdr_buffer = GdrBuffer::new(&comm, context, allows_gdr, STAGING_BYTES, GDR_PART_BYTES)
                .map_err(|cause| raw::oob(&comm).give_up(cause))?;
            channels.push(Channel { comm, gdr_buffer, host });
        }
        Ok(Self { channels, arenas, blocks, work_queues: HostMemory::new(context, size_of::<WorkQueues>())? })
    }

    pub(super) fn work_queues(&self) -> &WorkQueues {
        // SAFETY: the memory has this size, and zeros are a valid `WorkQueues`.
        unsafe { &*self.work_queues.at(0).cast() }
    }

    /// The [`WorkQueues`], as kernels address them.
    pub(crate) fn work_queues_address(&self) -> u64 {
        self.work_queues.address(0)
    }

    pub(crate) fn communicators(&self) -> impl Iterator<Item = &Communicator> {
        self.channels.iter().map(|channel| &channel.comm)
    }

    /// The bytes of device memory that it holds, apart from the arena.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.channels.iter().flat_map(|channel| &channel.gdr_buffer).map(GdrBuffer::bytes).sum()
    }
}
