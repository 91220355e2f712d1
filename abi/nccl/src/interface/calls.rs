//! The collectives, send and receive.

use std::ffi::{c_int, c_void};

use allfold_coll::raw;
use allfold_core::{ReduceOp, Result};
use allfold_gpu_coll::{Call, Kind, Signature, Transfer};

use super::handle::Comm;
use super::types::{Hints, OPERATORS, Stream, natural};
use super::{group, host};

type Input = *const c_void;
type Output = *mut c_void;

/// # Safety
/// The communicator, the buffers and the stream must be valid as `nccl.h` requires.
#[inline(always)]
#[expect(clippy::too_many_arguments, reason = "they are NCCL's")]
pub(crate) unsafe fn collective(
    kind: Kind,
    send: Input,
    recv: Output,
    count: usize,
    code: c_int,
    op: c_int,
    root: c_int,
    comm: Comm,
    stream: Stream,
) -> Result<()> {
    let checked = || {
        // SAFETY: `comm` is null or a handle that this library returned.
        let handle = unsafe { comm.get() }?;
        let data_type = handle.data_type(code)?;
        let (op, factor) = match OPERATORS.get(op as usize) {
            Some(&op) => (op, None),
            None => (ReduceOp::Sum, Some(handle.premul_ops.get(op, data_type)?)),
        };
        let signature = Signature { kind, count, data_type, op, root: natural("the root", root)? };
        let call = Call { signature, send: send as u64, recv: recv as u64, factor };
        call.check(handle.rank, handle.size).map(|()| (handle, call))
    };
    let (handle, call) = group::note(checked())?;
    if count == 0 {
        return Ok(());
    }
    if group::is_open() {
        group::queue(handle, stream, |entry| entry.calls.push(call));
        return Ok(());
    }
    let live = handle.live()?;
    // SAFETY: the buffers hold `count` elements, and they and the stream stay valid until the call has run.
    unsafe {
        live.device
            .as_ref()
            .map_or_else(|| host::run(&live.comm, &call), |device| device.enqueue(&call, stream))
    }
}

/// # Safety
/// The communicator, the buffer and the stream must be valid as `nccl.h` requires.
#[inline]
pub(crate) unsafe fn transfer(
    sends: bool,
    data: Input,
    count: usize,
    code: c_int,
    peer: c_int,
    comm: Comm,
    stream: Stream,
) -> Result<()> {
    let checked = || {
        // SAFETY: `comm` is null or a handle that this library returned.
        let handle = unsafe { comm.get() }?;
        let transfer = Transfer {
            sends,
            peer: natural("the peer", peer)?,
            data: data as u64,
            count,
            data_type: handle.data_type(code)?,
        };
        transfer.check(handle.size).map(|()| (handle, transfer))
    };
    let (handle, transfer) = group::note(checked())?;
    if group::is_open() {
        group::queue(handle, stream, |entry| entry.transfers.push(transfer));
        return Ok(());
    }
    Transfer::check_own(&[transfer], handle.rank)?;
    let live = handle.live()?;
    // SAFETY: the buffer holds `count` elements, and it and the stream stay valid until the transfer has run.
    unsafe {
        match &live.device {
            Some(device) => device.exchange(&[transfer], stream),
            None => raw::run(&live.comm, transfer.on_host()),
        }
    }
}

/// Each line defines two functions. The second also takes tuning hints, which are ignored.
macro_rules! collectives {
    ($($plain:ident $tuned:ident: $kind:ident ($($extra:ident),*) = ($op:tt, $root:tt);)*) => {
        exports! {$(
            fn $plain(send: Input, recv: Output, count: usize, code: c_int, $($extra: c_int,)* comm: Comm, stream: Stream) {
                collective(Kind::$kind, send, recv, count, code, $op, $root, comm, stream)
            }

            fn $tuned(
                send: Input, recv: Output, count: usize, code: c_int, $($extra: c_int,)* comm: Comm, stream: Stream,
                hints: *const Hints
            ) {
                group::note(Hints::check(hints))?;
                collective(Kind::$kind, send, recv, count, code, $op, $root, comm, stream)
            }
        )*}
    };
}

collectives! {
    ncclAllReduce ncclAllReduceConfig: AllReduce(op) = (op, 0);
    ncclReduce ncclReduceConfig: Reduce(op, root) = (op, root);
    ncclReduceScatter ncclReduceScatterConfig: ReduceScatter(op) = (op, 0);
    ncclBroadcast ncclBroadcastConfig: Broadcast(root) = (0, root);
    ncclAllGather ncclAllGatherConfig: AllGather() = (0, 0);
    ncclAlltoAll ncclAlltoAllConfig: AllToAll() = (0, 0);
    ncclGather ncclGatherConfig: Gather(root) = (0, root);
    ncclScatter ncclScatterConfig: Scatter(root) = (0, root);
}

exports! {
    fn ncclBcast(buffer: Output, count: usize, code: c_int, root: c_int, comm: Comm, stream: Stream) {
        collective(Kind::Broadcast, buffer, buffer, count, code, 0, root, comm, stream)
    }

    fn ncclSend(data: Input, count: usize, code: c_int, peer: c_int, comm: Comm, stream: Stream) {
        transfer(true, data, count, code, peer, comm, stream)
    }

    fn ncclRecv(data: Output, count: usize, code: c_int, peer: c_int, comm: Comm, stream: Stream) {
        transfer(false, data, count, code, peer, comm, stream)
    }
}
