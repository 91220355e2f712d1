//! Lanes' slots in device memory, which the network reads and writes by itself (GPUDirect RDMA).
//!
//! A whole chunk of a message to or from another node goes through them instead of the host's slots.
//! The flags, and so the order and the end of every wait, are the same either way. The caller's own
//! buffer is never handed over: registering it would call the driver while a kernel waits.

use std::sync::Arc;

use allfold_base::Result;
use allfold_boot::{Topology, agree};
use allfold_coll::{Communicator, raw};
use allfold_fabric::Net;
use allfold_gpu::{Allocation, Context};

use crate::layout::{LANE_BYTES, LANES};

pub(crate) const BYTES: usize = 2 * LANES * 2 * LANE_BYTES;

pub(crate) struct Depot {
    /// Whether every rank's network has taken its memory. Freeing could wait for other kernels, so
    /// the memory is kept either way.
    pub in_use: bool,
    memory: Allocation,
    net: Arc<Net>,
    topology: Arc<Topology>,
}

impl Depot {
    /// Every rank of `comm`, which is the proxy's, calls this, and says whether it `allows` one.
    pub(crate) fn new(comm: &Communicator, context: Context, allows: bool) -> Result<Option<Self>> {
        let (group, topology) = (&raw::group(comm), raw::topology(comm));
        let Some(net) = raw::engine(comm).net() else { return Ok(None) };
        let all = |mine: Result<bool>| agree(group, mine).map(|each| !each.contains(&false));
        if !all(Ok(allows && net.may_reach_gpus()))? {
            return Ok(None);
        }
        let memory = Allocation::new(context, BYTES)?;
        let mut depot = Self { in_use: false, memory, net: net.clone(), topology: topology.clone() };
        let (start, rank) = (depot.memory.address() as usize, comm.rank());
        let far = (rank..comm.size()).chain(0..rank).find(|&other| depot.serves(other)).unwrap_or(rank);
        // SAFETY: `drop` closes the network first. Both ends of a message ask `serves`.
        let taken = unsafe { net.register(start..start + BYTES, LANE_BYTES, far) }.inspect_err(|cause| {
            allfold_base::info!("messages between nodes go through host memory: {cause}")
        });
        depot.in_use = all(Ok(taken.is_ok()))?;
        Ok(Some(depot))
    }

    /// Whether whole chunks to and from `peer` go through here.
    pub(crate) fn serves(&self, peer: usize) -> bool {
        self.topology.local_index(peer).is_none()
    }

    /// The address of one of the two slots of `lane`.
    pub(crate) fn slot(&self, lane: usize, turn: usize) -> u64 {
        self.memory.address() + ((2 * lane + turn) * LANE_BYTES) as u64
    }
}

impl Drop for Depot {
    fn drop(&mut self) {
        self.net.close();
    }
}
