//! Windows, and the pointers to peers' buffers that programs get from them.
//!
//! On a GPU an `ncclWindow_t` points to device memory, which NCCL's inline device functions read.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Result, ensure, error};
use allfold_gpu::{Allocation, Context, Stream};
use allfold_gpu_coll::{GpuComm, WindowView};

use super::group;
use super::handle::{Comm, Handle};
use super::types::{natural, output};

/// `struct ncclWindow_vidmem`. A kernel finds rank `r`'s buffer at `first_buffer + r * stride_4gib * 2^32`.
#[repr(C)]
struct Descriptor {
    host_object: u64,
    /// Null, with a stride of 0, if the buffers are not mapped at equal strides.
    first_buffer: u64,
    node_rank: c_int,
    rank: c_int,
    stride_4gib: u32,
    /// Zeros, where NCCL describes multicast and network access.
    rest: [u8; 100],
}

const DESCRIPTORS_PER_PAGE: usize = 512;

/// The device memory for a communicator's descriptors. It lasts as long as the communicator, for two reasons:
/// freeing would wait for kernels, and a stale handle is recognised only if no handle is given out twice.
#[derive(Default)]
pub(crate) struct Descriptors {
    pages: Vec<Allocation>,
    used: usize,
}

impl Descriptors {
    /// Copies `descriptor` to the GPU, and gives its address.
    fn add(&mut self, context: Context, descriptor: &Descriptor) -> Result<u64> {
        let (page, index, bytes) =
            (self.used / DESCRIPTORS_PER_PAGE, self.used % DESCRIPTORS_PER_PAGE, size_of::<Descriptor>());
        if page == self.pages.len() {
            self.pages.push(Allocation::new(context, DESCRIPTORS_PER_PAGE * bytes)?);
        }
        let (address, stream) =
            (self.pages[page].address() + (index * bytes) as u64, Stream::in_context(context)?);
        // SAFETY: the page has room at this index, and `descriptor` is borrowed until the copy has run.
        unsafe { stream.raw().copy_and_wait(address, std::ptr::from_ref(descriptor) as u64, bytes) }?;
        self.used += 1;
        Ok(address)
    }

    /// The bytes of device memory that this holds.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.pages.iter().map(Allocation::bytes).sum()
    }
}

struct Window {
    owner: &'static Handle,
    /// The number that the owner's [`GpuComm`] gave it.
    id: u64,
    bytes: usize,
    view: Option<WindowView>,
}

/// The windows on GPUs, by handle. Some functions are given a window without its communicator.
fn windows() -> MutexGuard<'static, BTreeMap<u64, Window>> {
    static WINDOWS: Mutex<BTreeMap<u64, Window>> = Mutex::new(BTreeMap::new());
    WINDOWS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Forgets the windows of a communicator that is being closed.
pub(crate) fn forget_all(owner: &Handle) {
    windows().retain(|_, window| !std::ptr::eq(window.owner, owner));
}

/// Registers a window, and returns its handle. Collective.
///
/// # Safety
/// As for [`GpuComm::register`].
unsafe fn register(
    owner: &'static Handle,
    comm: &Communicator,
    device: &GpuComm,
    address: u64,
    bytes: usize,
) -> Result<u64> {
    // SAFETY: the caller keeps the buffer allocated.
    let (id, view) = unsafe { device.register(comm, address, bytes) }?;
    let (first_buffer, stride) = view.as_ref().and_then(|view| view.strided).unwrap_or((0, 0));
    let rank = owner.rank as c_int;
    let stride_4gib = (stride >> 32) as u32;
    let descriptor =
        Descriptor { host_object: 0, first_buffer, node_rank: rank, rank, stride_4gib, rest: [0; 100] };
    let added = owner.descriptors().add(device.context(), &descriptor);
    // No rank launches a kernel that waits while another still allocates or copies.
    match all_gather_result(&raw::oob(comm), added.clone()).and(added) {
        Ok(handle) => {
            windows().insert(handle, Window { owner, id, bytes, view });
            Ok(handle)
        }
        Err(cause) => device.deregister(id).and(Err(cause)),
    }
}

fn deregister(owner: &Handle, device: &GpuComm, handle: u64) -> Result<()> {
    let mut windows = windows();
    let id = windows.get(&handle).filter(|window| std::ptr::eq(window.owner, owner)).map(|window| window.id);
    let id =
        id.ok_or_else(|| error!(InvalidArgument, "this window is not registered with this communicator"))?;
    windows.remove(&handle);
    device.deregister(id)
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

/// Where this rank's kernels find `offset` in the buffer of `peer`.
fn peer_pointer(handle: u64, offset: usize, peer: c_int) -> Result<*mut c_void> {
    with_window(handle, offset, |window| {
        let (peer, size) = (natural("the peer", peer)?, window.owner.size);
        ensure!(peer < size, InvalidArgument, "the peer is rank {peer}, but there are {size} ranks");
        let why = "that needs NVIDIA GPUs of one node, all with peer access, and memory that can be exported";
        let view = window
            .view
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "peers' buffers are not mapped: {why}"))?;
        Ok((view.addresses[peer] + offset as u64) as *mut c_void)
    })
}

exports! {
    fn ncclCommWindowRegister(comm: Comm, buffer: *mut c_void, bytes: usize, out: *mut u64, _flags: c_int) {
        let (handle, address, out) = (comm.get()?, buffer as u64, output(out)?.write(0));
        ensure!(address != 0 && bytes > 0, InvalidArgument, "a window cannot be null or empty");
        group::submit(handle, move || {
            let live = handle.live()?;
            *out = live.device.as_ref().map_or(Ok(address), |device| register(handle, &live.comm, device, address, bytes))?;
            Ok(())
        })
    }

    fn ncclCommWindowDeregister(comm: Comm, window: u64) {
        let handle = comm.get()?;
        handle.live()?.device.as_ref().filter(|_| window != 0).map_or(Ok(()), |device| deregister(handle, device, window))
    }

    fn ncclGetPeerDevicePointer(window: u64, offset: usize, peer: c_int, out: *mut *mut c_void) {
        output(out)?.write(peer_pointer(window, offset, peer)?);
        Ok(())
    }

    // A window is mapped only where all ranks are on one node, so their ranks on the node are the same.
    fn ncclGetLsaDevicePointer(window: u64, offset: usize, peer: c_int, out: *mut *mut c_void) {
        output(out)?.write(peer_pointer(window, offset, peer)?);
        Ok(())
    }

    // Null means that there is no multicast.
    fn ncclGetLsaMultimemDevicePointer(window: u64, offset: usize, out: *mut *mut c_void) {
        output(out)?.write(with_window(window, offset, |_| Ok(std::ptr::null_mut()))?);
        Ok(())
    }
}
