//! The collectives, sends and receives of an [`AsyncComm`].

use std::ffi::c_void;
use std::sync::Arc;

use allfold_coll::raw;
use allfold_core::Result;

use super::state::AsyncComm;
use super::{group, host};
use crate::{Call, Transfer};

impl AsyncComm {
    /// Enqueues a collective on `stream`, or adds it to this thread's open group. On host memory there is no
    /// stream, and the call is complete when it, or its group, returns.
    ///
    /// It fails if the arguments are wrong, which fails the open group too, or if the communicator has not
    /// started or has failed. A kernel that fails later shows in [`status`](Self::status).
    ///
    /// # Safety
    /// `stream` is null or a stream of this rank's GPU. The buffers are as large as `call` says. They and the
    /// stream stay valid until the call has run.
    #[inline(always)]
    pub unsafe fn collective(self: &Arc<Self>, call: Call, stream: *mut c_void) -> Result<()> {
        call.check(self.rank(), self.size()).inspect_err(group::fail)?;
        if call.signature.count == 0 {
            return Ok(());
        }
        if group::is_open() {
            group::record(self, stream, |entry| entry.calls.push(call));
            return Ok(());
        }
        let started = self.started()?;
        // SAFETY: the call has passed its check, and its buffers and stream stay valid until it has run.
        unsafe {
            match &started.device {
                Some(device) => device.enqueue(&call, stream),
                None => host::run(&started.comm, &call),
            }
        }
    }

    /// The same for a send or a receive.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    #[inline]
    pub unsafe fn transfer(self: &Arc<Self>, transfer: Transfer, stream: *mut c_void) -> Result<()> {
        transfer.check(self.size()).inspect_err(group::fail)?;
        if group::is_open() {
            group::record(self, stream, |entry| entry.transfers.push(transfer));
            return Ok(());
        }
        Transfer::check_own(&[transfer], self.rank())?;
        let started = self.started()?;
        // SAFETY: the transfer has passed its check, and its buffer and stream stay valid until it has run.
        unsafe {
            match &started.device {
                Some(device) => device.exchange(&[transfer], stream),
                None => raw::run(&started.comm, transfer.on_host()),
            }
        }
    }
}
