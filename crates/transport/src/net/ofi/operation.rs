//! An operation that is posted to libfabric, or waits until the provider takes it.

use allfold_core::Result;

use super::api::Handle;
use super::endpoint::{Endpoint, LocalBuffer, MemoryRegion, RemoteBuffer};
use crate::net::network::{Transfer, WorkerId};

/// The size of `struct fi_context2`.
pub(super) const CONTEXT_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Action {
    Receive,
    Send,
    Write(RemoteBuffer),
    Read {
        from: RemoteBuffer,
        /// Where the bytes go from a buffer of our own.
        copy_to: Option<*mut u8>,
        /// The sender's number of the rendezvous that this completes.
        rendezvous: Option<u64>,
    },
}

/// It is boxed, and its address is the context of its completion.
#[repr(C)]
pub(super) struct Operation {
    /// The provider's, until the operation has completed.
    provider_context: [u64; CONTEXT_BYTES / 8],
    pub action: Action,
    pub peer: WorkerId,
    pub buffer: LocalBuffer,
    /// Whether `buffer` is one of our own, and not the caller's.
    pub owns_buffer: bool,
    /// The registration of the caller's buffer, if the provider needs one.
    pub region: Option<MemoryRegion>,
    /// What to report at its end.
    pub transfer: Option<Transfer>,
}

impl Operation {
    /// One on a `buffer` of our own.
    pub(super) fn new(
        action: Action,
        peer: WorkerId,
        buffer: LocalBuffer,
        transfer: Option<Transfer>,
    ) -> Box<Self> {
        Box::new(Self {
            provider_context: [0; _],
            action,
            peer,
            buffer,
            owns_buffer: true,
            region: None,
            transfer,
        })
    }

    /// Returns whether the provider has taken it. `address` is the peer's number in the address vector.
    ///
    /// # Safety
    /// If so, the operation and its buffer are kept until it has completed, or the endpoint is closed.
    pub(super) unsafe fn post(&mut self, endpoint: &mut Endpoint, address: u64) -> Result<bool> {
        let (action, buffer, context): (_, _, Handle) =
            (self.action, self.buffer, std::ptr::from_mut(self).cast());
        // SAFETY: the caller keeps both, and the operation starts with the provider's context.
        unsafe {
            match action {
                Action::Receive => endpoint.receive(buffer, context),
                Action::Send => endpoint.send(address, buffer, context),
                Action::Write(to) => endpoint.access(address, true, buffer, to, context),
                Action::Read { from, .. } => endpoint.access(address, false, buffer, from, context),
            }
        }
    }
}
