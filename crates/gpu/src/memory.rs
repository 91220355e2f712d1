//! Device memory, its mapping into other processes, and host memory that kernels can address.

use allfold_core::Result;
use serde::{Deserialize, Serialize};

use crate::api::{self, ByValue};
use crate::context::call_relaxed;
use crate::{Context, Vendor};

/// Device memory. Dropping it waits for all work on its GPU.
pub struct Allocation {
    context: Context,
    address: u64,
    bytes: usize,
}

impl Allocation {
    /// Ordinary memory, as `cudaMalloc` gives it.
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_relaxed!(context, allocate(&mut address, bytes.max(1))) }?;
        Ok(Self { context, address, bytes })
    }

    /// Memory through which running kernels of different GPUs can communicate. On AMD GPUs ordinary memory is
    /// coherent only between kernels, so this is uncached there, or else fine-grained.
    pub fn coherent(context: Context, bytes: usize) -> Result<Self> {
        if context.api.vendor == Vendor::Cuda {
            return Self::new(context, bytes);
        }
        // RDNA 4 has no pool of uncached memory, and HIP may then give ordinary memory without a word.
        let lacks_uncached = context.properties()?.target.architecture.starts_with("gfx120");
        let kind = if lacks_uncached { api::HIP_FINE_GRAINED } else { api::HIP_UNCACHED };
        let (mut address, flags) = (0, context.api.flag(kind));
        // SAFETY: the pointer is to a local.
        unsafe { call_relaxed!(context, hip_allocate_with(&mut address, bytes.max(1), flags)) }?;
        Ok(Self { context, address, bytes })
    }

    /// The first byte, as kernels address it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The GPU that holds it.
    pub fn context(&self) -> Context {
        self.context
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the runtime waits for the work that uses it.
        let _ = unsafe { call_relaxed!(self.context, free(self.address)) };
    }
}

/// What another process needs in order to map some device memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    handle: [u64; 8],
    /// Only whole allocations can be exported.
    offset: u64,
}

impl Export {
    /// Exports the allocation that holds `address`.
    pub fn new(context: Context, address: u64) -> Result<Self> {
        let (mut base, mut bytes, mut handle) = (0, 0, ByValue([0; 64]));
        // SAFETY: the pointers are to locals, and the runtime checks the address.
        unsafe {
            call_relaxed!(context, address_range(&mut base, &mut bytes, address))?;
            call_relaxed!(context, export(&mut handle, base))?;
        }
        Ok(Self { handle: bytemuck::cast(handle.0), offset: address - base })
    }
}

/// Another process's device memory, mapped here.
pub struct Mapping {
    context: Context,
    base: u64,
    offset: u64,
}

impl Mapping {
    /// Fails where `context`'s GPU cannot reach the memory.
    pub fn new(context: Context, export: &Export) -> Result<Self> {
        let (mut base, flags) = (0, context.api.flag(api::IMPORT_ENABLES_PEER));
        // SAFETY: the pointer is to a local, and the runtime checks the handle.
        unsafe { call_relaxed!(context, import(&mut base, ByValue(bytemuck::cast(export.handle)), flags)) }?;
        Ok(Self { context, base, offset: export.offset })
    }

    /// The exported address, as kernels here address it.
    pub fn address(&self) -> u64 {
        self.base + self.offset
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { call_relaxed!(self.context, close_import(self.base)) };
    }
}

/// Host memory that kernels and streams can address for as long as this lives.
pub struct Pinned {
    context: Context,
    host: usize,
    address: u64,
}

impl Pinned {
    /// Pins `bytes` at `host`.
    ///
    /// # Safety
    /// The memory must stay mapped until this is dropped.
    pub unsafe fn new(context: Context, host: *mut u8, bytes: usize) -> Result<Self> {
        // SAFETY: the caller keeps the memory mapped, and the other pointer is to a local.
        unsafe {
            call_relaxed!(context, pin(host, bytes, context.api.flag(api::PIN_EVERYWHERE)))?;
            let mut pinned = Self { context, host: host as usize, address: 0 };
            call_relaxed!(context, pinned_address(&mut pinned.address, host, 0))?;
            Ok(pinned)
        }
    }

    /// The first byte, as kernels address it.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: we pinned it.
        let _ = unsafe { call_relaxed!(self.context, unpin(self.host as *mut u8)) };
    }
}
