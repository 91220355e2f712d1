//! The collectives, sends, receives and one-sided calls of an [`AsyncComm`].

use std::ffi::c_void;
use std::sync::Arc;

use allfold_coll::raw;
use allfold_core::{Result, error};

use super::state::AsyncComm;
use super::{group, host};
use crate::{Call, OneSided, Transfer};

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

    /// The same for one-sided calls, which run as if they were a group. They need a GPU.
    ///
    /// # Safety
    /// As for [`collective`](Self::collective).
    pub unsafe fn one_sided(self: &Arc<Self>, calls: &[OneSided], stream: *mut c_void) -> Result<()> {
        let started = self.started().inspect_err(group::fail)?;
        let device = started.device.as_ref().ok_or_else(|| error!(Unsupported, "one-sided calls need a GPU"));
        let device = device.inspect_err(group::fail)?;
        calls.iter().try_for_each(|call| device.check_one_sided(call)).inspect_err(group::fail)?;
        if group::is_open() {
            group::record(self, stream, |entry| entry.one_sided.extend(calls));
            return Ok(());
        }
        // SAFETY: the calls have passed their check, and their buffers and stream stay valid until they have run.
        unsafe {
            device.send_signals(calls, stream)?;
            device.wait_for_signals(calls, stream)
        }
    }
}
