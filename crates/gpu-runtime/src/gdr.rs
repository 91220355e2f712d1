//! GPUDirect RDMA: device memory which the network adapter reads and writes directly.
//!
//! It carries messages of one fixed length. The network has shown that it moves those without the GPU's help. The
//! memory is registered at start-up, since that would later call the driver while a kernel waits. So a
//! collective's own buffers are never given to the network.

use std::ops::Range;
use std::sync::Arc;

use allfold_bootstrap::{Topology, all_gather_result};
use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Allocation, Context};
use allfold_transport::Net;

/// Whether `mine` is true on every rank. Collective over `comm`.
fn holds_everywhere(comm: &Communicator, mine: bool) -> Result<bool> {
    all_gather_result(&raw::oob(comm), Ok(mine)).map(|each| !each.contains(&false))
}

/// Device memory that has been offered to a communicator's network. Dropping it ends that network's traffic.
pub struct GdrRegistration {
    /// Whether every rank's network has taken its memory.
    in_use: bool,
    net: Arc<Net>,
    topology: Arc<Topology>,
}

impl GdrRegistration {
    /// Whether it is worth trying. Collective over `comm`. `allows` says whether this rank can use GPUDirect RDMA.
    pub fn is_possible(comm: &Communicator, allows: bool) -> Result<bool> {
        let Some(net) = raw::engine(comm).net() else { return Ok(false) };
        holds_everywhere(comm, allows && net.may_reach_gpus())
    }

    /// Registers `range` for messages of `message_bytes`. Collective over `comm`, for which it must be possible.
    ///
    /// # Safety
    /// A communicator has only one, which is dropped before the memory is freed. Both ends of a message use their
    /// ranges, and only if they [serve](Self::serves) each other.
    pub unsafe fn new(
        comm: &Communicator,
        context: Context,
        range: Range<usize>,
        message_bytes: usize,
    ) -> Result<Self> {
        let net = raw::engine(comm).net().expect("there are several nodes");
        let mut registration =
            Self { in_use: false, net: net.clone(), topology: raw::topology(comm).clone() };
        // SAFETY: the caller guarantees the memory until `drop` has cancelled the traffic.
        let register = || unsafe { net.register(range, message_bytes) };
        // Before 1.19, UCX asks the driver about the memory in whichever context is current.
        let registered = context.while_current(register).inspect_err(|cause| {
            allfold_core::info!("messages between nodes go through host memory: {cause}")
        });
        registration.in_use = holds_everywhere(comm, registered.is_ok())?;
        Ok(registration)
    }

    /// Whether any messages use it.
    pub fn is_in_use(&self) -> bool {
        self.in_use
    }

    /// Whether messages to and from `peer` do.
    pub fn serves(&self, peer: usize) -> bool {
        self.in_use && self.topology.local_index(peer).is_none()
    }
}

impl Drop for GdrRegistration {
    fn drop(&mut self) {
        self.net.cancel();
    }
}

/// One rank's staging buffer in device memory, which takes the place of one in host memory.
pub struct GdrBuffer {
    /// It comes first, to be dropped before the memory.
    registration: GdrRegistration,
    /// Freeing could wait for other kernels, so it is kept even if it is not in use.
    memory: Allocation,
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
        if !GdrRegistration::is_possible(comm, allows)? {
            return Ok(None);
        }
        let memory = Allocation::new(context, bytes)?;
        let start = memory.address() as usize;
        // SAFETY: the registration is dropped first. Both ends of a message check `serves`.
        let registration =
            unsafe { GdrRegistration::new(comm, context, start..start + bytes, message_bytes) }?;
        Ok(Some(Self { registration, memory }))
    }

    /// Whether any messages go through here.
    pub fn is_in_use(&self) -> bool {
        self.registration.is_in_use()
    }

    /// Whether messages to and from `peer` go through here.
    pub fn serves(&self, peer: usize) -> bool {
        self.registration.serves(peer)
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
