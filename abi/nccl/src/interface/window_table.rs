//! What an `ncclWindow_t` stands for. On a GPU it points to a descriptor in device memory, which NCCL's inline
//! device functions read.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_core::Result;
use allfold_core::sync::lock;
use allfold_gpu::{Allocation, Context, Stream};
use allfold_gpu_coll::{AsyncComm, WindowView};

/// `struct ncclWindow_vidmem`. A kernel finds rank `r`'s buffer at `first_buffer + r * stride_4gib * 2^32`.
#[repr(C)]
pub(crate) struct Descriptor {
    host_object: u64,
    /// Null, with a stride of 0, if the buffers are not mapped at equal strides.
    first_buffer: u64,
    node_rank: c_int,
    rank: c_int,
    stride_4gib: u32,
    /// Zeros, where NCCL describes multicast and network access.
    rest: [u8; 100],
}

impl Descriptor {
    pub(crate) fn new(rank: usize, node_rank: usize, view: Option<&WindowView>) -> Self {
        let strided = view.and_then(|view| view.strided);
        Self {
            host_object: 0,
            first_buffer: strided.map_or(0, |strided| strided.first),
            node_rank: node_rank as c_int,
            rank: rank as c_int,
            stride_4gib: strided.map_or(0, |strided| (strided.stride >> 32) as u32),
            rest: [0; 100],
        }
    }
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
    pub(crate) fn add(&mut self, context: Context, descriptor: &Descriptor) -> Result<u64> {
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

pub(crate) struct Window {
    pub owner: Arc<AsyncComm>,
    /// The number that the owner's `GpuComm` gave it.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
    pub view: Option<WindowView>,
}

/// The windows on GPUs, by handle. Some functions are given a window without its communicator.
pub(crate) fn windows() -> MutexGuard<'static, BTreeMap<u64, Window>> {
    static WINDOWS: Mutex<BTreeMap<u64, Window>> = Mutex::new(BTreeMap::new());
    lock(&WINDOWS)
}

/// Forgets the windows of a communicator that is being closed.
pub(crate) fn forget_all(owner: &Arc<AsyncComm>) {
    windows().retain(|_, window| !Arc::ptr_eq(&window.owner, owner));
}
