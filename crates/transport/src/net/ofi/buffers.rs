//! Buffers for messages and for short puts and gets. They are registered in blocks, and reused.

use allfold_core::Result;

use super::api::{FI_READ, FI_RECV, FI_SEND, FI_WRITE};
use super::endpoint::{Endpoint, LocalBuffer, MemoryRegion};

/// The longest buffer. It is what the `ofi_rxm` and `cxi` providers send without a rendezvous of their own.
pub(super) const MAX_BYTES: usize = 16 << 10;
const SMALL_BYTES: usize = 512;
const BLOCK_BYTES: usize = 512 << 10;

/// It grows as needed, so that a peer that takes no messages holds up none to the others. Credits bound it.
#[derive(Default)]
pub(super) struct Buffers {
    /// They come before the blocks, so that they are dropped first.
    pub regions: Vec<MemoryRegion>,
    blocks: Vec<Vec<u8>>,
    free_small: Vec<LocalBuffer>,
    free_large: Vec<LocalBuffer>,
}

impl Buffers {
    fn free_list(&mut self, len: usize) -> &mut Vec<LocalBuffer> {
        if len <= SMALL_BYTES { &mut self.free_small } else { &mut self.free_large }
    }

    /// A buffer of `len` bytes, which is at most [`MAX_BYTES`].
    pub(super) fn take(&mut self, endpoint: &mut Endpoint, len: usize) -> Result<LocalBuffer> {
        assert!(len <= MAX_BYTES, "a message of {len} bytes is too long");
        if self.free_list(len).is_empty() {
            let mut block = vec![0u8; BLOCK_BYTES];
            let start = block.as_mut_ptr();
            // SAFETY: the block is dropped after its region.
            let region =
                unsafe { endpoint.register(start, BLOCK_BYTES, FI_SEND | FI_RECV | FI_READ | FI_WRITE) }?;
            let (stride, descriptor) =
                (if len <= SMALL_BYTES { SMALL_BYTES } else { MAX_BYTES }, region.descriptor);
            let buffer = |offset| LocalBuffer { data: start.wrapping_add(offset), len, descriptor };
            self.free_list(len).extend((0..BLOCK_BYTES).step_by(stride).map(buffer));
            self.regions.push(region);
            self.blocks.push(block);
        }
        Ok(LocalBuffer { len, ..self.free_list(len).pop().expect("it has just been filled") })
    }

    /// Takes back a buffer, with the length that it was taken with.
    pub(super) fn give(&mut self, buffer: LocalBuffer) {
        self.free_list(buffer.len).push(buffer);
    }
}
