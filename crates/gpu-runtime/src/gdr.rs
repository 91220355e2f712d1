//! GPUDirect RDMA: a buffer in device memory, which the network adapter reads and writes directly.
//!
//! It takes the place of a staging buffer in host memory, for messages of one fixed length. The network has
//! shown that it moves those without the GPU's help. The caller's own buffer is never given to the network:
//! registering it would call the driver while a kernel waits.

use std::sync::Arc;

use allfold_bootstrap::{Topology, all_gather_result};
use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Allocation, Context};
use allfold_transport::Net;

/// One rank's staging buffer in device memory.
pub struct GdrBuffer {
    /// Whether every rank's network has registered its buffer. Freeing could wait for other kernels, so the
    /// memory is kept either way.
    in_use: bool,
    memory: Allocation,
    net: Arc<Net>,
    topology: Arc<Topology>,
}

impl GdrBuffer {
    /// A buffer of `bytes`, for messages of `message_bytes` in `comm`. It is collective, and a communicator can
    /// have only one. `allows` says whether this rank can use GPUDirect RDMA.
    pub fn new(
        comm: &Communicator,
        context: Context,
        allows: bool,
        bytes: usize,
        message_bytes: usize,
    ) -> Result<Option<Self>> {
        let (group, topology) = (&raw::oob(comm), raw::topology(comm));
        let Some(net) = raw::engine(comm).net() else { return Ok(None) };
        let all = |mine: Result<bool>| all_gather_result(group, mine).map(|each| !each.contains(&false));
        if !all(Ok(allows && net.may_reach_gpus()))? {
            return Ok(None);
        }
        let memory = Allocation::new(context, bytes)?;
        let mut gdr_buffer = Self { in_use: false, memory, net: net.clone(), topology: topology.clone() };
        let start = gdr_buffer.memory.address() as usize;
        // SAFETY: `drop` cancels the traffic before the memory is freed. Both ends of a message check
        // `serves`.
        let register = || unsafe { net.register(start..start + bytes, message_bytes) };
        // Before 1.19, UCX asks the driver about the memory in whichever context is current.
        let registered = context.while_current(register).inspect_err(|cause| {
            allfold_core::info!("messages between nodes go through host memory: {cause}")
        });
        gdr_buffer.in_use = all(Ok(registered.is_ok()))?;
        Ok(Some(gdr_buffer))
    }

    /// Whether any messages go through here.
    pub fn is_in_use(&self) -> bool {
        self.in_use
    }

    /// Whether messages to and from `peer` go through here.
    pub fn serves(&self, peer: usize) -> bool {
        self.in_use && self.topology.local_index(peer).is_none()
    }

    /// The address of byte `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        self.memory.address() + offset as u64
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.memory.bytes()
    }
}

impl Drop for GdrBuffer {
    fn drop(&mut self) {
        self.net.cancel();
    }
}
