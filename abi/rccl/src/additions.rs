//! What RCCL has and NCCL lacks.

use std::ffi::{c_int, c_void};

use allfold_base::{Result, ensure};
use allfold_device::Kind;

use crate::interface::calls::{collective, transfer};
use crate::interface::handle::Comm;
use crate::interface::startup::init_rank;
use crate::interface::types::{Id, Stream};
use crate::interface::{group, unsupported};

exports! {
    fn ncclAllToAll(send: *const c_void, recv: *mut c_void, count: usize, code: c_int, comm: Comm, stream: Stream) {
        collective(Kind::AllToAll, send, recv, count, code, 0, 0, comm, stream)
    }

    fn ncclAllToAllv(
        send: *const c_void, send_counts: *const usize, send_offsets: *const usize,
        recv: *mut c_void, recv_counts: *const usize, recv_offsets: *const usize,
        code: c_int, comm: Comm, stream: Stream
    ) {
        group::start();
        let queued = pieces(true, send, [send_counts, send_offsets], code, comm, stream)
            .and_then(|()| pieces(false, recv, [recv_counts, recv_offsets], code, comm, stream));
        let queued = group::note(queued);
        let ended = group::end();
        queued.and(ended)
    }

    fn ncclCommInitRankMulti(out: *mut Comm, size: c_int, id: Id, rank: c_int, _virtual_id: c_int) {
        init_rank(out, size, &[id], rank, std::ptr::null())
    }

    fn ncclAllReduceWithBias() { unsupported::refuse("adding a bias") }
    fn mscclLoadAlgo() { unsupported::refuse("MSCCL") }
    fn mscclRunAlgo() { unsupported::refuse("MSCCL") }
    fn mscclUnloadAlgo() { unsupported::refuse("MSCCL") }
}

/// Queues one transfer for each rank.
///
/// # Safety
/// Both lists have an entry for each rank, and describe parts of `buffer`.
unsafe fn pieces(
    sends: bool,
    buffer: *const c_void,
    [counts, offsets]: [*const usize; 2],
    code: c_int,
    comm: Comm,
    stream: Stream,
) -> Result<()> {
    ensure!(
        !counts.is_null() && !offsets.is_null(),
        InvalidArgument,
        "a list of counts or displacements is null"
    );
    // SAFETY: the caller's contract.
    unsafe {
        let handle = comm.get()?;
        let element = handle.data_type(code)?.size();
        (0..handle.size).try_for_each(|peer| {
            let data = buffer.wrapping_byte_add((*offsets.add(peer)).wrapping_mul(element));
            transfer(sends, data, *counts.add(peer), code, peer as c_int, comm, stream)
        })
    }
}
