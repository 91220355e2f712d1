//! What RCCL has and NCCL lacks.

use std::ffi::{c_int, c_void};

use allfold_core::{Result, ensure};
use allfold_gpu_coll::{Kind, Progress, group};

use crate::interface::calls::{collective, transfer};
use crate::interface::handle::Comm;
use crate::interface::startup::init_rank;
use crate::interface::types::{Id, Stream};
use crate::interface::{report, unsupported};

exports! {
    fn ncclAllToAll(send: *const c_void, recv: *mut c_void, count: usize, code: c_int, comm: Comm, stream: Stream) {
        collective(Kind::AllToAll, send, recv, count, code, 0, 0, comm, stream)
    }

    fn ncclAlltoAllv(
        send: *const c_void, send_counts: *const usize, send_offsets: *const usize,
        recv: *mut c_void, recv_counts: *const usize, recv_offsets: *const usize,
        code: c_int, comm: Comm, stream: Stream
    ) {
        all_to_all_v(send, [send_counts, send_offsets], recv, [recv_counts, recv_offsets], code, comm, stream)
    }

    // Its name before RCCL 2.28.
    fn ncclAllToAllv(
        send: *const c_void, send_counts: *const usize, send_offsets: *const usize,
        recv: *mut c_void, recv_counts: *const usize, recv_offsets: *const usize,
        code: c_int, comm: Comm, stream: Stream
    ) {
        all_to_all_v(send, [send_counts, send_offsets], recv, [recv_counts, recv_offsets], code, comm, stream)
    }

    fn ncclCommInitRankMulti(out: *mut Comm, size: c_int, id: Id, rank: c_int, _virtual_id: c_int) {
        init_rank(out, size, &[id], rank, std::ptr::null())
    }

    fn ncclAllReduceWithBias() { unsupported::refuse("adding a bias") }
    fn mscclLoadAlgo() { unsupported::refuse("MSCCL") }
    fn mscclRunAlgo() { unsupported::refuse("MSCCL") }
    fn mscclUnloadAlgo() { unsupported::refuse("MSCCL") }
}

/// Exports `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`, which has C++ linkage,
/// under each of its mangled names. It adds nothing to the map.
macro_rules! comm_dump {
    ($($mangled:literal)*) => {$(
        const _: () = {
            #[unsafe(export_name = $mangled)]
            extern "C" fn dump(comm: Comm, _map: *mut c_void) -> c_int {
                report::guard("ncclCommDump", || comm.get().map(drop))
            }
        };
    )*};
}

// With libstdc++'s two kinds of string.
comm_dump! {
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE"
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapISsSsSt4hashISsESt8equal_toISsESaISt4pairIKSsSsEEE"
}

/// # Safety
/// As for [`pieces`], of both buffers.
unsafe fn all_to_all_v(
    send: *const c_void,
    send_lists: [*const usize; 2],
    recv: *mut c_void,
    recv_lists: [*const usize; 2],
    code: c_int,
    comm: Comm,
    stream: Stream,
) -> Result<Progress> {
    group::start();
    // SAFETY: both lists have an entry for each rank, and describe parts of the buffers.
    let queued = unsafe {
        pieces(true, send, send_lists, code, comm, stream)
            .and_then(|()| pieces(false, recv, recv_lists, code, comm, stream))
    };
    queued.inspect_err(group::fail).and(group::end())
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
    let handle = comm.get()?;
    let element = handle.data_type(code)?.size();
    for peer in 0..handle.comm.size() {
        // SAFETY: `peer` is below the number of ranks, so it indexes both lists, and each part lies within
        // `buffer`.
        unsafe {
            let data = buffer.wrapping_byte_add((*offsets.add(peer)).wrapping_mul(element));
            transfer(sends, data, *counts.add(peer), code, peer as c_int, comm, stream)?;
        }
    }
    Ok(())
}
