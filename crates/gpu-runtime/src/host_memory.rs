//! Pinned host memory that kernels share with a host thread.

use allfold_core::Result;
use allfold_gpu::{Context, Pinned};
use allfold_transport::{Mapping, anonymous_file};

/// Zeroed host memory that kernels can address. Dropping it may wait for them.
pub struct HostMemory {
    pinned: Pinned,
    memory: Mapping,
}

impl HostMemory {
    /// At least `bytes`, for the kernels of `context`.
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(64 << 10);
        let memory = Mapping::new(anonymous_file("allfold-gpu-staging", bytes)?, bytes)?;
        // SAFETY: `pinned` is dropped first.
        Ok(Self { pinned: unsafe { Pinned::new(context, memory.at(0), bytes) }?, memory })
    }

    /// Byte `offset`, as the host addresses it.
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.memory.at(offset)
    }

    /// The same, as kernels do.
    pub fn address(&self, offset: usize) -> u64 {
        self.pinned.address() + offset as u64
    }
}
