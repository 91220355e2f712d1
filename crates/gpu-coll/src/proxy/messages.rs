//! The host's end of the proxy FIFOs of `kernels/transfer.cu`.

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{DataType, Result, ensure};

use super::finishes;
use crate::gdr::GdrBuffer;
use crate::layout::{Flag128, PROXY_FIFOS, PROXY_SLOT_BYTES, ProxyFifo};

/// Two slots for each FIFO. With GPUDirect RDMA, a whole chunk goes through these instead of those in host
/// memory. The flags, and so the order and the end of every wait, are the same either way.
pub(super) const GDR_BYTES: usize = 2 * PROXY_FIFOS * 2 * PROXY_SLOT_BYTES;

/// The state of one proxy FIFO. A message of a slot's size or more is preceded by its length.
#[derive(Default)]
pub(super) struct Message {
    pub request: Option<Request>,
    /// How many chunks have finished since start-up.
    step: u32,
    /// The peer and the length as flags carry them, from the message's first chunk to its last.
    signature: Option<Flag128>,
    left: usize,
    /// The buffer of the length message, while that is in flight.
    length: Option<Box<u64>>,
}

impl Message {
    pub(super) fn advance(
        &mut self,
        comm: &Communicator,
        fifo: &ProxyFifo,
        index: usize,
        gdr_buffer: Option<&GdrBuffer>,
    ) -> Result<bool> {
        let sends = index < PROXY_FIFOS;
        let (parity, next) = (self.step as usize % 2, self.step.wrapping_add(1));
        let fields = |signature: Flag128| signature.map(|half| (half >> 16) as usize);
        if let (Some(_), Some(signature)) = (&self.request, self.signature) {
            if !finishes(&mut self.request)? {
                return Ok(false);
            }
            if let Some(length) = self.length.take() {
                let ([peer, bytes], rank) = (fields(signature), comm.rank());
                ensure!(
                    *length == bytes as u64,
                    Mismatch,
                    "rank {peer} sends {length} bytes where rank {rank} receives {bytes}"
                );
                return Ok(true);
            }
            if sends {
                fifo.drained.set_count(next);
            } else {
                // Step numbers wrap, so the kernel's request must be cleared before it makes the next.
                fifo.wanted.raise([0; 2], next);
                fifo.filled[parity].raise(signature, next);
            }
            (self.step, self.signature) = (next, self.signature.filter(|_| self.left > 0));
            return Ok(true);
        }
        let ready = if sends {
            fifo.filled[parity].raised(next)
        } else if self.step.wrapping_sub(fifo.drained.count()) >= 2 {
            // Both slots are full.
            None
        } else {
            self.signature.or_else(|| fifo.wanted.raised(next))
        };
        let Some(signature) = ready else { return Ok(false) };
        let [peer, bytes] = fields(signature);
        if self.signature.replace(signature).is_none() {
            self.left = bytes;
            self.length = (bytes >= PROXY_SLOT_BYTES).then(|| Box::new(bytes as u64));
        }
        let (data, count, data_type) = match &mut self.length {
            Some(length) => ((&raw mut **length).cast(), 1, DataType::U64),
            // The lengths have been compared, so both ends agree on which chunks are whole.
            None => {
                match gdr_buffer.filter(|gdr_buffer| self.left >= PROXY_SLOT_BYTES && gdr_buffer.serves(peer))
                {
                    Some(gdr_buffer) => (
                        gdr_buffer.address((2 * index + parity) * PROXY_SLOT_BYTES) as *mut u8,
                        PROXY_SLOT_BYTES,
                        DataType::U8,
                    ),
                    None => (fifo.slots[parity].as_ptr(), self.left.min(PROXY_SLOT_BYTES), DataType::U8),
                }
            }
        };
        self.left -= if self.length.is_some() { 0 } else { count };
        let call = if sends {
            Call::send(data, count, data_type, peer)
        } else {
            Call::recv(data, count, data_type, peer)
        };
        // SAFETY: the slot is ours until we raise its flag, and `length` outlives the request.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}
