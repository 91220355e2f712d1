//! CUDA's virtual memory management (VMM), in which memory and its addresses are separate things.
//!
//! Unlike with an IPC handle, the importer chooses the address, and the memory lasts until the last
//! process has let go of it.

use std::ffi::c_int;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use allfold_core::{Result, ensure, error};

use crate::api::{self, cuda};
use crate::context::call_relaxed;
use crate::{Context, Vendor};

/// `CUmemLocation`.
#[repr(C)]
struct MemoryLocation {
    kind: c_int,
    index: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct AllocationProperties {
    kind: c_int,
    handle_types: c_int,
    location: MemoryLocation,
    win32_metadata: usize,
    compression: u8,
    rdma_capable: u8,
    unused: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: MemoryLocation,
    flags: c_int,
}

const _: () = {
    assert!(size_of::<AllocationProperties>() == cuda(api::CUDA_ALLOCATION_SIZE) as usize);
    assert!(offset_of!(AllocationProperties, rdma_capable) == cuda(api::CUDA_RDMA_OFFSET) as usize);
    assert!(size_of::<Access>() == cuda(api::CUDA_ACCESS_SIZE) as usize);
};

fn on_gpu(index: usize) -> MemoryLocation {
    MemoryLocation { kind: cuda(api::CUDA_ON_DEVICE), index: index as c_int }
}

fn check_support(context: Context) -> Result<()> {
    let supported = context.vendor() == Vendor::Cuda && context.attribute(api::CUDA_SHARES_DESCRIPTORS)? != 0;
    ensure!(supported, Unsupported, "this GPU cannot share memory through file descriptors");
    Ok(())
}

/// A reference to device memory, apart from any address.
pub struct PhysicalMemory {
    context: Context,
    handle: u64,
    bytes: usize,
}

impl PhysicalMemory {
    /// At least `bytes` on the GPU of `context`. Fails with `Unsupported` where there is no such memory.
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        check_support(context)?;
        let properties = AllocationProperties {
            kind: cuda(api::CUDA_PINNED),
            handle_types: cuda(api::CUDA_DESCRIPTOR),
            location: on_gpu(context.index()),
            win32_metadata: 0,
            compression: 0,
            rdma_capable: u8::from(context.attribute(api::CUDA_VMM_RDMA)? != 0),
            unused: [0; 6],
        };
        let (properties, mut granularity, mut handle) = ((&raw const properties).cast(), 0, 0);
        // SAFETY: the pointers are to locals, laid out as cuda.h has them.
        unsafe {
            call_relaxed!(context, granularity(&mut granularity, properties, cuda(api::CUDA_RECOMMENDED)))
        }?;
        let rounded = bytes.max(1).checked_next_multiple_of(granularity);
        let bytes = rounded.ok_or_else(|| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        // SAFETY: the pointers are to locals, laid out as cuda.h has them.
        unsafe { call_relaxed!(context, physical_create(&mut handle, bytes, properties, 0)) }?;
        Ok(Self { context, handle, bytes })
    }

    /// The memory that is mapped at `address`, and the offset of `address` in it. Fails for memory
    /// of another kind, such as `cudaMalloc`'s, and if the next `length` bytes are not all in it.
    pub fn at(context: Context, address: u64, length: usize) -> Result<(Self, usize)> {
        check_support(context)?;
        let (mut base, mut bytes, mut handle, mut is_plain) = (0, 0, 0, 0u64);
        // SAFETY: the pointers are to locals, and the driver checks the address.
        unsafe {
            // Trying to retain `cudaMalloc`'s memory would be an error in compute-sanitizer's report.
            call_relaxed!(
                context,
                pointer_attribute((&raw mut is_plain).cast(), cuda(api::CUDA_HAS_IPC_HANDLE), address)
            )?;
            ensure!(is_plain == 0, Unsupported, "the buffer is from cudaMalloc");
            call_relaxed!(context, address_range(&mut base, &mut bytes, address))?;
            call_relaxed!(context, physical_retain(&mut handle, address))?;
        }
        let (memory, offset) = (Self { context, handle, bytes }, (address - base) as usize);
        ensure!(length <= bytes - offset, Unsupported, "the buffer spans several allocations");
        Ok((memory, offset))
    }

    /// The memory of which another rank has made `descriptor`, and whose size it has given as `bytes`.
    pub fn import(context: Context, descriptor: &OwnedFd, bytes: usize) -> Result<Self> {
        check_support(context)?;
        let (mut handle, number) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: the pointer is to a local, and the driver checks the descriptor, which stays ours.
        unsafe { call_relaxed!(context, physical_import(&mut handle, number, cuda(api::CUDA_DESCRIPTOR))) }?;
        Ok(Self { context, handle, bytes })
    }

    /// A descriptor for [`import`](Self::import).
    pub fn export(&self) -> Result<OwnedFd> {
        let (mut descriptor, kind) = (-1, cuda(api::CUDA_DESCRIPTOR));
        // SAFETY: the pointer is to a local, which on success holds a new descriptor that nobody else owns.
        unsafe {
            call_relaxed!(self.context, physical_export(&mut descriptor, self.handle, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for PhysicalMemory {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and each mapping holds one of its own.
        let _ = unsafe { call_relaxed!(self.context, physical_release(self.handle)) };
    }
}

/// Device addresses, and the memory that has been mapped there. Dropping it need not wait for kernels.
pub struct AddressRange {
    context: Context,
    start: u64,
    bytes: usize,
    mapped: Vec<(u64, usize)>,
}

impl AddressRange {
    /// `bytes` of addresses with nothing behind them: a multiple of the size of any [`PhysicalMemory`]'s pages.
    pub fn reserve(context: Context, bytes: usize) -> Result<Self> {
        check_support(context)?;
        let mut start = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_relaxed!(context, range_reserve(&mut start, bytes, 0, 0, 0)) }?;
        Ok(Self { context, start, bytes, mapped: Vec::new() })
    }

    /// New memory, which every GPU of this process that has a way to it can use, as with `ncclMemAlloc`.
    pub fn allocate(context: Context, bytes: usize) -> Result<Self> {
        let memory = PhysicalMemory::new(context, bytes)?;
        let mut range = Self::reserve(context, memory.bytes)?;
        range.map(0, &memory)?;
        for peer in (0..Context::count(context.vendor())?).filter(|&peer| peer != context.index()) {
            // This fails for the GPUs that have no peer access.
            let _ = range.allow(peer, range.start, memory.bytes);
        }
        Ok(range)
    }

    /// Maps all of `memory` at `offset`. Fails where this range's GPU cannot reach the memory.
    pub fn map(&mut self, offset: usize, memory: &PhysicalMemory) -> Result<()> {
        assert!(offset.checked_add(memory.bytes).is_some_and(|end| end <= self.bytes));
        let address = self.start + offset as u64;
        // SAFETY: the addresses are in our range, and the driver refuses those that are mapped already.
        unsafe { call_relaxed!(self.context, range_map(address, memory.bytes, 0, memory.handle, 0)) }?;
        self.mapped.push((address, memory.bytes));
        self.allow(self.context.index(), address, memory.bytes)
    }

    fn allow(&self, gpu: usize, address: u64, bytes: usize) -> Result<()> {
        let access = Access { location: on_gpu(gpu), flags: cuda(api::CUDA_READ_WRITE) };
        // SAFETY: the pointer is to one local, laid out as cuda.h has it.
        unsafe {
            call_relaxed!(self.context, range_set_access(address, bytes, (&raw const access).cast(), 1))
        }
    }

    /// The first address.
    pub fn start(&self) -> u64 {
        self.start
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: the mappings and the range are ours, and each is given back whole.
        unsafe {
            for &(address, bytes) in &self.mapped {
                let _ = call_relaxed!(self.context, range_unmap(address, bytes));
            }
            let _ = call_relaxed!(self.context, range_free(self.start, self.bytes));
        }
    }
}
