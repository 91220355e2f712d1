//! Windows, and the pointers to peers' buffers that programs get from them.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use allfold_bootstrap::all_gather_result;
use allfold_coll::raw;
use allfold_core::{Result, ensure, error};

use super::handle::{Comm, Handle};
use super::types::{LateOutput, natural, output};
use super::window_table::{Descriptor, Window, windows};

/// Registers a window, and returns its handle. Collective. On host memory the handle is the buffer's address.
///
/// # Safety
/// The buffer stays allocated until it has been deregistered and the calls that use it have run.
unsafe fn register(owner: &Handle, address: u64, bytes: usize) -> Result<u64> {
    let started = owner.comm.started()?;
    let Some(device) = &started.device else { return Ok(address) };
    // SAFETY: the buffer stays allocated for as long as the window is used.
    let (id, view) = unsafe { device.register(&started.comm, address, bytes) }?;
    let rank = owner.comm.rank();
    let descriptor = Descriptor::new(rank, device.mapped_index(rank).unwrap_or(0), view.as_ref());
    let added = owner.descriptors().add(device.context(), &descriptor);
    // No rank launches a kernel that waits while another still allocates or copies.
    match all_gather_result(&raw::oob(&started.comm), added.clone()).and(added) {
        Ok(handle) => {
            windows().insert(handle, Window { owner: owner.comm.clone(), id, address, bytes, view });
            Ok(handle)
        }
        Err(cause) => device.deregister(id).and(Err(cause)),
    }
}

fn deregister(owner: &Handle, handle: u64) -> Result<()> {
    let started = owner.comm.started()?;
    let Some(device) = started.device.as_ref().filter(|_| handle != 0) else { return Ok(()) };
    let id = with_own_window(owner, handle, |window| window.id)?;
    windows().remove(&handle);
    device.deregister(id)
}

/// Gives `read` the window with `handle`, which must be one of `owner`, on a GPU.
pub(super) fn with_own_window<T>(owner: &Handle, handle: u64, read: impl FnOnce(&Window) -> T) -> Result<T> {
    match windows().get(&handle) {
        Some(window) if Arc::ptr_eq(&window.owner, &owner.comm) => Ok(read(window)),
        _ => Err(error!(InvalidArgument, "this window is not registered with this communicator")),
    }
}

/// Gives `read` the window with `handle`, in which `offset` must lie.
fn with_window<T>(handle: u64, offset: usize, read: impl FnOnce(&Window) -> Result<T>) -> Result<T> {
    let windows = windows();
    let window = windows
        .get(&handle)
        .ok_or_else(|| error!(InvalidArgument, "{handle:#x} is not a window on a GPU"))?;
    ensure!(
        offset < window.bytes,
        InvalidArgument,
        "offset {offset} is outside a window of {} bytes",
        window.bytes
    );
    read(window)
}

/// Where this rank's kernels find `offset` in the buffer of `peer`. As in NCCL, it is null on another node.
fn peer_pointer(handle: u64, offset: usize, peer: usize) -> Result<*mut c_void> {
    let owner = with_window(handle, offset, |window| Ok(window.owner.clone()))?;
    let size = owner.size();
    ensure!(peer < size, InvalidArgument, "the peer is rank {peer}, but there are {size} ranks");
    let Some(node_rank) = raw::topology(&owner.started()?.comm).local_index(peer) else {
        return Ok(std::ptr::null_mut());
    };
    with_window(handle, offset, |window| node_pointer(window, offset, node_rank))
}

/// The same for a rank of this node, by its number there.
fn node_pointer(window: &Window, offset: usize, node_rank: usize) -> Result<*mut c_void> {
    let why = "that needs NVIDIA GPUs with peer access within each node, and memory that can be exported";
    let view =
        window.view.as_ref().ok_or_else(|| error!(Unsupported, "peers' buffers are not mapped: {why}"))?;
    let ranks = view.addresses.len();
    ensure!(
        node_rank < ranks,
        InvalidArgument,
        "the peer is rank {node_rank}, but the node has {ranks} ranks"
    );
    Ok((view.addresses[node_rank] + offset as u64) as *mut c_void)
}

exports! {
    fn ncclCommWindowRegister(comm: Comm, buffer: *mut c_void, bytes: usize, out: *mut u64, _flags: c_int) {
        let (handle, address, out) = (comm.get()?, buffer as u64, LateOutput::new(out, 0)?);
        ensure!(address != 0 && bytes > 0, InvalidArgument, "a window cannot be null or empty");
        handle.comm.clone().submit(move |_| {
            out.write(register(&handle, address, bytes)?);
            Ok(())
        })
    }

    fn ncclCommWindowDeregister(comm: Comm, window: u64) { deregister(&*comm.get()?, window) }

    fn ncclWinGetUserPtr(comm: Comm, window: u64, out: *mut *mut c_void) {
        let handle = comm.get()?;
        let is_on_gpu = handle.comm.gpu().is_some();
        let address = if is_on_gpu { with_own_window(&handle, window, |it| it.address)? } else { window };
        output(out)?.write(address as *mut c_void);
        Ok(())
    }

    fn ncclGetPeerDevicePointer(window: u64, offset: usize, peer: c_int, out: *mut *mut c_void) {
        output(out)?.write(peer_pointer(window, offset, natural("the peer", peer)?)?);
        Ok(())
    }

    fn ncclGetLsaDevicePointer(window: u64, offset: usize, node_rank: c_int, out: *mut *mut c_void) {
        let node_rank = natural("the peer", node_rank)?;
        output(out)?.write(with_window(window, offset, |window| node_pointer(window, offset, node_rank))?);
        Ok(())
    }

    // Null means that there is no multicast.
    fn ncclGetLsaMultimemDevicePointer(window: u64, offset: usize, out: *mut *mut c_void) {
        output(out)?.write(with_window(window, offset, |_| Ok(std::ptr::null_mut()))?);
        Ok(())
    }
}
