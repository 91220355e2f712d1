//! GPUDirect RDMA: slots of the proxy FIFOs in device memory, which the network adapter reads and writes
//! directly.
//!
//! A whole chunk of a message to or from another node goes through these slots instead of those in host
//! memory. The flags, and so the order and the end of every wait, are the same either way. The caller's own
//! buffer is never given to the network: registering it would call the driver while a kernel waits.

use std::sync::Arc;

use allfold_bootstrap::{Topology, all_gather_result};
use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Allocation, Context};
use allfold_transport::Net;

use crate::layout::{PROXY_FIFOS, PROXY_SLOT_BYTES};

pub(crate) const BYTES: usize = 2 * PROXY_FIFOS * 2 * PROXY_SLOT_BYTES;

pub(crate) struct GdrBuffer {
    /// Whether every rank's network has registered its buffer. Freeing could wait for other kernels, so the
    /// memory is kept either way.
    pub in_use: bool,
    memory: Allocation,
    net: Arc<Net>,
    topology: Arc<Topology>,
}

impl GdrBuffer {
    /// Collective over `comm`, which is the proxy's. `allows` says whether this rank can use GPUDirect RDMA.
    pub(crate) fn new(comm: &Communicator, context: Context, allows: bool) -> Result<Option<Self>> {
        let (group, topology) = (&raw::oob(comm), raw::topology(comm));
        let Some(net) = raw::engine(comm).net() else { return Ok(None) };
        let all = |mine: Result<bool>| all_gather_result(group, mine).map(|each| !each.contains(&false));
        if !all(Ok(allows && net.may_reach_gpus()))? {
            return Ok(None);
        }
        let memory = Allocation::new(context, BYTES)?;
        let mut gdr_buffer = Self { in_use: false, memory, net: net.clone(), topology: topology.clone() };
        let start = gdr_buffer.memory.address() as usize;
        // SAFETY: `drop` cancels the traffic before the memory is freed. Both ends of a message check
        // `serves`.
        let register = || unsafe { net.register(start..start + BYTES, PROXY_SLOT_BYTES) };
        // Before 1.19, UCX asks the driver about the memory in whichever context is current.
        let registered = context.while_current(register).inspect_err(|cause| {
            allfold_core::info!("messages between nodes go through host memory: {cause}")
        });
        gdr_buffer.in_use = all(Ok(registered.is_ok()))?;
        Ok(Some(gdr_buffer))
    }

    /// Whether whole chunks to and from `peer` go through here.
    pub(crate) fn serves(&self, peer: usize) -> bool {
        self.topology.local_index(peer).is_none()
    }

    /// The address of one of the two slots of a proxy FIFO.
    pub(crate) fn slot(&self, fifo: usize, parity: usize) -> u64 {
        self.memory.address() + ((2 * fifo + parity) * PROXY_SLOT_BYTES) as u64
    }
}

impl Drop for GdrBuffer {
    fn drop(&mut self) {
        self.net.cancel();
    }
}
