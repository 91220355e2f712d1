//! Pinned host memory, and the ring through which lists of indices reach kernels.

use std::cell::Cell;
use std::sync::Arc;

use allfold_core::Result;
use allfold_gpu::{Allocation, Pinned, Stream};

use crate::cpu::Pages;

/// Zeroed, pinned pages. Dropping them waits for the stream that uses them.
pub(super) struct PinnedBuffer {
    stream: Arc<Stream>,
    pinned: Pinned,
    pages: Pages,
    bytes: usize,
}

impl PinnedBuffer {
    pub(super) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let pages = Pages::new(bytes.max(1))?;
        // SAFETY: `pinned` is dropped before `pages`.
        let pinned = unsafe { Pinned::new(stream.context(), pages.start(), bytes.max(1)) }?;
        Ok(Self { stream: stream.clone(), pinned, pages, bytes })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.pages.start()
    }

    /// The device address of the host address `host`, if it lies in this buffer.
    pub(super) fn translate(&self, host: usize) -> Option<u64> {
        let offset = host.checked_sub(self.start() as usize).filter(|&offset| offset < self.bytes)?;
        Some(self.pinned.address() + offset as u64)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // An error is sticky on the GPU, so its next call reports it.
        let _ = self.stream.synchronize();
    }
}

/// A ring of index pairs for kernels: pinned host memory, and its copy on the GPU.
pub(super) struct IndexRing {
    host: PinnedBuffer,
    device: Allocation,
    used: Cell<usize>,
}

impl IndexRing {
    /// The most pairs in a table. The last two tables are always valid.
    pub(super) const MAX_LEN: usize = 1 << 15;
    const BYTES: usize = 4 * Self::MAX_LEN * size_of::<[usize; 2]>();

    pub(super) fn new(stream: &Arc<Stream>) -> Result<Self> {
        let device = Allocation::new(stream.context(), Self::BYTES)?;
        Ok(Self { host: PinnedBuffer::new(stream, Self::BYTES)?, device, used: Cell::new(0) })
    }

    /// Enqueues a copy of `pairs` to the GPU, and returns their device address.
    pub(super) fn send(&self, pairs: &[[usize; 2]]) -> Result<u64> {
        assert!(pairs.len() <= Self::MAX_LEN);
        let (bytes, stream) = (size_of_val(pairs), &self.host.stream);
        if self.used.get() + bytes > Self::BYTES {
            stream.synchronize()?;
            self.used.set(0);
        }
        let offset = self.used.replace(self.used.get() + bytes);
        let (host, device) = (self.host.start().wrapping_add(offset), self.device.address() + offset as u64);
        // SAFETY: both rings have room here, and no copy from this part of the host's is pending.
        unsafe {
            host.copy_from_nonoverlapping(pairs.as_ptr().cast(), bytes);
            stream.raw().copy(device, host as u64, bytes)?;
        }
        Ok(device)
    }
}
