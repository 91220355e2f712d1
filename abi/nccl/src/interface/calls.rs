//! The collectives and their operators, send and receive.

use std::ffi::{c_int, c_void};

use allfold_core::{ReduceOp, Result};
use allfold_gpu_coll::{Call, Kind, Signature, Transfer, group};

use super::handle::Comm;
use super::types::{Hints, OPERATORS, Stream, natural, output};

type Input = *const c_void;
type Output = *mut c_void;

/// # Safety
/// The buffers and the stream must be valid as `nccl.h` requires.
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
    let handle = comm.get_cached().inspect_err(group::fail)?;
    let translate = || {
        let data_type = handle.data_type(code)?;
        let (op, factor) = match OPERATORS.get(op as usize) {
            Some(&op) => (op, None),
            None => (ReduceOp::Sum, Some(handle.premul_ops.get(op, data_type)?)),
        };
        let signature = Signature { kind, count, data_type, op, root: natural("the root", root)? };
        Ok(Call { signature, send: send as u64, recv: recv as u64, factor })
    };
    let call = translate().inspect_err(group::fail)?;
    // SAFETY: the buffers hold `count` elements, and they and the stream stay valid until the call has run.
    unsafe { handle.comm.collective(call, stream) }
}

/// # Safety
/// The buffer and the stream must be valid as `nccl.h` requires.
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
    let handle = comm.get_cached().inspect_err(group::fail)?;
    let peer = natural("the peer", peer).inspect_err(group::fail)?;
    let data_type = handle.data_type(code).inspect_err(group::fail)?;
    // SAFETY: the buffer holds `count` elements, and it and the stream stay valid until the transfer has run.
    unsafe { handle.comm.transfer(Transfer { sends, peer, data: data as u64, count, data_type }, stream) }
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
                Hints::check(hints).inspect_err(group::fail)?;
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

    fn ncclRedOpCreatePreMulSum(out: *mut c_int, scalar: *const c_void, code: c_int, residence: c_int, comm: Comm) {
        let (out, handle) = (output(out)?, comm.get_open()?);
        out.write(handle.premul_ops.add(scalar, handle.data_type(code)?, residence)?);
        Ok(())
    }

    fn ncclRedOpDestroy(code: c_int, comm: Comm) { comm.get_open()?.premul_ops.remove(code) }
}
