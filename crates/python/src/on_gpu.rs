//! Calls on a GPU's memory.

use allfold::{DeviceCommunicator, Element, Result, Stream};

use crate::call::{Call, Operation, Transfer};
use crate::data_type::with_element;
use crate::error::invalid;

/// Enqueues `call` on `stream`.
///
/// # Safety
/// Its arrays are on the communicator's GPU until it has run, and the one that it writes is writable.
pub(crate) unsafe fn enqueue(comm: &DeviceCommunicator, call: &Call<'_>, stream: &Stream) -> Result<()> {
    // SAFETY: `T` is the arrays' type, and the caller guarantees the rest.
    with_element!(call.send.dtype.data_type, T => unsafe { enqueue_as::<T>(comm, call, stream) })
}

unsafe fn enqueue_as<T: Element>(comm: &DeviceCommunicator, call: &Call<'_>, stream: &Stream) -> Result<()> {
    use Operation::*;
    // SAFETY: the arrays last until the call has run. If they overlap, they form one of NCCL's in-place layouts.
    let (send, recv) =
        unsafe { (&call.send.as_view::<T>(&comm.gpu()), &mut call.recv.as_view_mut(&comm.gpu())) };
    match call.operation {
        AllToAll | AllToAllV { .. } if call.is_in_place => {
            Err(invalid("on a GPU, an all-to-all cannot be in place"))
        }
        AllReduce { op } => comm.all_reduce(send, recv, op, stream),
        Reduce { op, root } => comm.reduce(send, recv, op, root, stream),
        Broadcast { root } => comm.broadcast(recv, root, stream),
        AllGather { counts: None } => comm.all_gather(send, recv, stream),
        AllGather { counts: Some(counts) } => comm.all_gather_v(send, recv, counts, stream),
        ReduceScatter { op, counts: None } => comm.reduce_scatter(send, recv, op, stream),
        ReduceScatter { op, counts: Some(counts) } => comm.reduce_scatter_v(send, recv, counts, op, stream),
        Gather { root, counts: None } => comm.gather(send, recv, root, stream),
        Gather { root, counts: Some(counts) } => comm.gather_v(send, recv, counts, root, stream),
        Scatter { root, counts: None } => comm.scatter(send, recv, root, stream),
        Scatter { root, counts: Some(counts) } => comm.scatter_v(send, counts, recv, root, stream),
        AllToAll => comm.all_to_all(send, recv, stream),
        AllToAllV { send_counts, recv_counts } => {
            comm.all_to_all_v(send, send_counts, recv, recv_counts, stream)
        }
        Send { peer } => comm.send(send, peer, stream),
        Recv { peer } => comm.recv(recv, peer, stream),
    }
}

/// Enqueues `transfers` as one group.
///
/// # Safety
/// As for [`enqueue`].
pub(crate) unsafe fn enqueue_transfers(
    comm: &DeviceCommunicator,
    transfers: &[Transfer],
    stream: &Stream,
) -> Result<()> {
    let (gpu, mut group) = (comm.gpu(), comm.group());
    for &Transfer { is_send, data, peer } in transfers {
        // SAFETY: `T` is the array's type, and the caller guarantees the rest.
        with_element!(data.dtype.data_type, T => unsafe {
            if is_send { group.send(data.as_view::<T>(&gpu), peer) } else { group.recv(data.as_view_mut::<T>(&gpu), peer) }
        })?;
    }
    group.enqueue(stream)
}
