//! Long puts and gets by GPUDirect RDMA, from one heap straight into the other.
//!
//! Such a request is a batch of its own, without a payload. Its origin starts its messages as it sends the batch,
//! and its target when all earlier batches have been applied. Later ones wait until the messages are complete.

use std::ops::Range;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Health};
use allfold_core::Result;
use allfold_gpu::Context;
use allfold_gpu_runtime::{Direction, Endpoint, GdrRegistration, HostMessage, duplicate};

use crate::layout::{DIRECT_BYTES, Kind, Request};

/// This PE's part in a request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Origin,
    Target,
}

/// A heap that the network can read and write.
pub(crate) struct DirectLinks {
    /// For puts, and for gets. The two ends would not agree on the order of a put one way and a get the other way.
    links: [(GdrRegistration, Communicator); 2],
    heap: usize,
}

impl DirectLinks {
    /// Collective over `world`. `None` unless the network reaches every rank's heap. `allows` says whether this rank
    /// can use GPUDirect RDMA.
    ///
    /// # Safety
    /// `heap` is device memory that outlives the result.
    pub(crate) unsafe fn new(
        world: &Communicator,
        context: Context,
        allows: bool,
        heap: Range<usize>,
    ) -> Result<Option<Self>> {
        if !GdrRegistration::is_possible(world, allows)? {
            return Ok(None);
        }
        let link = || {
            let comm = duplicate(world)?;
            // SAFETY: the caller guarantees the heap. Kernels make direct requests only to other nodes.
            unsafe { GdrRegistration::new(&comm, context, heap.clone(), DIRECT_BYTES) }.map(|it| (it, comm))
        };
        let links = [link()?, link()?];
        Ok(links
            .iter()
            .all(|(registration, _)| registration.is_in_use())
            .then(|| Self { links, heap: heap.start }))
    }

    pub(super) fn healths(&self) -> [&Health; 2] {
        self.links.each_ref().map(|(_, comm)| &**raw::health(comm))
    }

    /// Starts this PE's messages for `request` with `peer`, and adds them to `messages`.
    ///
    /// # Safety
    /// This PE's range of the request lies in the heap.
    pub(super) unsafe fn start(
        &self,
        request: &Request,
        (role, peer): (Role, usize),
        messages: &mut Vec<HostMessage>,
    ) -> Result<()> {
        let is_put = request.kind == Kind::Put as u32;
        let direction = if is_put == (role == Role::Origin) { Direction::Send } else { Direction::Receive };
        let endpoint = Endpoint::new(&self.links[usize::from(!is_put)].1, direction, peer);
        let start = self.heap + if role == Role::Origin { request.operand } else { request.offset } as usize;
        for address in (start..start + request.bytes as usize).step_by(DIRECT_BYTES) {
            // SAFETY: the range is registered, and outlives the messages. The program orders its own accesses to it.
            messages.push(unsafe { endpoint.start_borrowed(address as *mut u8, DIRECT_BYTES) }?);
        }
        Ok(())
    }
}
