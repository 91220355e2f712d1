//! Calls on host memory.

use allfold::{Buffer, Communicator, Request, Result};

use crate::array::Elements;
use crate::call::{Call, Operation, Transfer};

/// # Safety
/// The array of `elements` outlives the call that gets the result, and is writable if that call writes it.
unsafe fn buffer(Elements { address, len, dtype, .. }: Elements) -> Buffer {
    // SAFETY: the caller keeps the memory valid. As with mpi4py, the program must leave it alone during the call.
    unsafe { Buffer::writable(address as *mut u8, len, dtype.data_type, ()) }
}

/// Calls the method of `$calls` that `$call` describes. `Blocking` and `NonBlocking` have the same methods,
/// but one borrows the buffers and the other takes them, which `$send` and `$recv` express.
macro_rules! dispatch {
    ($calls:expr, $call:expr, $send:expr, $recv:expr) => {{
        use Operation::*;
        let calls = $calls;
        match ($call.operation, $call.is_in_place) {
            (AllReduce { op }, false) => calls.all_reduce($send, $recv, op),
            (AllReduce { op }, true) => calls.all_reduce_in_place($recv, op),
            (Reduce { op, root }, false) => calls.reduce($send, $recv, op, root),
            (Reduce { op, root }, true) => calls.reduce_in_place($recv, op, root),
            (Broadcast { root }, _) => calls.broadcast($recv, root),

            (AllGather { counts: None }, false) => calls.all_gather($send, $recv),
            (AllGather { counts: None }, true) => calls.all_gather_in_place($recv),
            (AllGather { counts: Some(counts) }, false) => calls.all_gather_v($send, $recv, counts),
            (AllGather { counts: Some(counts) }, true) => calls.all_gather_v_in_place($recv, counts),

            (ReduceScatter { op, counts: None }, false) => calls.reduce_scatter($send, $recv, op),
            (ReduceScatter { op, counts: None }, true) => calls.reduce_scatter_in_place($send, op),
            (ReduceScatter { op, counts: Some(counts) }, false) => {
                calls.reduce_scatter_v($send, $recv, counts, op)
            }
            (ReduceScatter { op, counts: Some(counts) }, true) => {
                calls.reduce_scatter_v_in_place($send, counts, op)
            }

            (Gather { root, counts: None }, false) => calls.gather($send, $recv, root),
            (Gather { root, counts: None }, true) => calls.gather_in_place($recv, root),
            (Gather { root, counts: Some(counts) }, false) => calls.gather_v($send, $recv, counts, root),
            (Gather { root, counts: Some(counts) }, true) => calls.gather_v_in_place($recv, counts, root),

            (Scatter { root, counts: None }, false) => calls.scatter($send, $recv, root),
            (Scatter { root, counts: None }, true) => calls.scatter_in_place($send, root),
            (Scatter { root, counts: Some(counts) }, false) => calls.scatter_v($send, counts, $recv, root),
            (Scatter { root, counts: Some(counts) }, true) => calls.scatter_v_in_place($send, counts, root),

            (AllToAll, false) => calls.all_to_all($send, $recv),
            (AllToAll, true) => calls.all_to_all_in_place($recv),
            (AllToAllV { send_counts, recv_counts }, false) => {
                calls.all_to_all_v($send, send_counts, $recv, recv_counts)
            }
            (AllToAllV { send_counts, .. }, true) => calls.all_to_all_v_in_place($recv, send_counts),

            (Send { peer }, _) => calls.send($send, peer),
            (Recv { peer }, _) => calls.recv($recv, peer),
        }
    }};
}

/// Carries out `call`.
///
/// # Safety
/// Its arrays are on the host and outlive this, and the one that it writes is writable.
pub(crate) unsafe fn run(comm: &Communicator, call: &Call<'_>) -> Result<()> {
    // SAFETY: the arrays outlive the call. In place, it writes only within `recv`.
    let (mut send, mut recv) = unsafe { (buffer(call.send), buffer(call.recv)) };
    dispatch!(comm.blocking(), call, &mut send, &mut recv)
}

/// Starts `call`.
///
/// # Safety
/// As for [`run`], but the arrays outlive the request.
pub(crate) unsafe fn start(comm: &Communicator, call: &Call<'_>) -> Result<Request> {
    // SAFETY: the arrays outlive the request. In place, the call writes only within `recv`.
    let (send, recv) = unsafe { (buffer(call.send), buffer(call.recv)) };
    dispatch!(comm.non_blocking(), call, send, recv)
}

/// Starts every one of `transfers`.
///
/// # Safety
/// As for [`start`].
pub(crate) unsafe fn start_transfers(comm: &Communicator, transfers: &[Transfer]) -> Result<Vec<Request>> {
    let start = |&Transfer { is_send, data, peer }: &Transfer| {
        // SAFETY: the array outlives the request.
        let data = unsafe { buffer(data) };
        if is_send { comm.non_blocking().send(data, peer) } else { comm.non_blocking().recv(data, peer) }
    };
    transfers.iter().map(start).collect()
}
