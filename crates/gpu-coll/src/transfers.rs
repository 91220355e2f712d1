//! Turns sends and receives into kernel launches.

use std::ffi::c_void;

use allfold_core::{Result, ensure};
use allfold_gpu::RawStream;
use smallvec::SmallVec;

use crate::GpuComm;
use crate::call::Transfer;
use crate::layout::{
    self, FIFO_BYTES, FIFOS, MAX_RANKS, MAX_TRANSFERS, PROXY_FIFOS, PROXY_SLOT_BYTES, Transfers,
};
use crate::plan::ROW;
use crate::poison::{poison_byte, poison_receives};

/// A message gets a block for each this many bytes.
const BYTES_PER_BLOCK: usize = 16 << 10;
/// A message to oneself of at least this size is done with a device copy.
const LARGE: usize = 1 << 20;

/// A send and a receive that must be in the same launch. Either may be missing.
#[derive(Clone, Copy, Default)]
struct SendRecvPair {
    send: Option<Transfer>,
    recv: Option<Transfer>,
}

/// Pairs and sorts `transfers` in an order on which all ranks agree: by the cyclic distance from sender to
/// receiver, and then as they were given. However the list is cut into launches, ranks whose groups match
/// cannot deadlock.
fn pairs(transfers: &[Transfer], rank: usize, size: usize) -> SmallVec<[SendRecvPair; 8]> {
    let sorted = |sends: bool| {
        let mut some: SmallVec<[Transfer; 8]> =
            transfers.iter().filter(|each| each.sends == sends).copied().collect();
        some.sort_by_key(|each| distance(each, rank, size));
        some.into_iter().peekable()
    };
    let (mut sends, mut recvs) = (sorted(true), sorted(false));
    let mut pairs = SmallVec::new();
    while let Some(least) =
        [sends.peek(), recvs.peek()].into_iter().flatten().map(|each| distance(each, rank, size)).min()
    {
        let is_next = |each: &Transfer| distance(each, rank, size) == least;
        pairs.push(SendRecvPair { send: sends.next_if(is_next), recv: recvs.next_if(is_next) });
    }
    pairs
}

fn distance(transfer: &Transfer, rank: usize, size: usize) -> usize {
    let (from, to) = if transfer.sends { (rank, transfer.peer) } else { (transfer.peer, rank) };
    (size + to - from) % size
}

impl Transfer {
    /// Fails unless each of `transfers` from `rank` to itself has its other end among them.
    pub fn check_own(transfers: &[Self], rank: usize) -> Result<()> {
        let own = |sends| {
            transfers.iter().filter(move |each| each.peer == rank && each.sends == sends).map(Self::bytes)
        };
        ensure!(
            own(true).eq(own(false)),
            InvalidUsage,
            "rank {rank} sends to or receives from itself, so the same group needs the other end, of the same size"
        );
        Ok(())
    }
}

impl GpuComm {
    /// Enqueues sends and receives that have passed [`Transfer::check`]. Those of one launch progress
    /// together, unless they share a FIFO. If the communicator fails, the receives are poisoned.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn exchange(&self, transfers: &[Transfer], stream: *mut c_void) -> Result<()> {
        Transfer::check_own(transfers, self.rank)?;
        let mut pairs = pairs(transfers, self.rank, self.size);
        // SAFETY: `stream` belongs to this GPU, and the buffers stay valid until the transfers, or their
        // poison, have run.
        unsafe {
            let stream = self.stream(stream);
            let enqueued = self.in_order(stream, || {
                for pair in &mut pairs {
                    let SendRecvPair { send: Some(send), recv: Some(recv) } = *pair else { continue };
                    if send.peer == self.rank && (send.bytes() >= LARGE || send.data == recv.data) {
                        *pair = SendRecvPair::default();
                        if send.data != recv.data {
                            stream.copy(recv.data, send.data, send.bytes())?;
                        }
                    }
                }
                for some in pairs.chunks(MAX_TRANSFERS / 2) {
                    self.launch_transfers(some, stream)?;
                }
                Ok(())
            });
            if enqueued.is_err() {
                // If the stream takes no more work, nothing on it will read the buffers either.
                let _ = poison_receives(transfers, stream, self.rank);
            }
            enqueued
        }
    }

    unsafe fn launch_transfers(&self, pairs: &[SendRecvPair], stream: RawStream<'_>) -> Result<()> {
        let (peers, blocks) = (&self.peers, self.peers.config.blocks);
        let slot = FIFO_BYTES / (2 * peers.ranks.len()) / ROW * ROW;
        let mut arguments = Transfers {
            dev_comm: self.dev_comm,
            blocks: blocks as u32,
            slot: slot as u32,
            ..Transfers::default()
        };
        let (mut grid, mut latest, mut chunks) = (0, [None; FIFOS], [0; FIFOS]);
        for (index, transfer) in pairs.iter().flat_map(|pair| [pair.send, pair.recv]).flatten().enumerate() {
            let (bytes, receives) = (transfer.bytes(), usize::from(!transfer.sends));
            let distance = distance(&transfer, self.rank, self.size);
            // A FIFO's counters are in the blocks that serve it, so both ends must always choose the same.
            let (fifo, first, stripes, slot) = match peers.linked(transfer.peer) {
                Some(peer) => {
                    let stripes = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, blocks);
                    (receives * MAX_RANKS + peer, distance * blocks / self.size, stripes, slot)
                }
                None => {
                    let block = 2 * (distance % PROXY_FIFOS) + receives;
                    (
                        2 * MAX_RANKS + receives * PROXY_FIFOS + distance % PROXY_FIFOS,
                        block % blocks,
                        1,
                        PROXY_SLOT_BYTES,
                    )
                }
            };
            if let Some(gdr_buffer) = self.gdr_buffer().filter(|gdr_buffer| gdr_buffer.serves(transfer.peer))
            {
                arguments.gdr_buffer = gdr_buffer.address(0);
                arguments.gdr_mask |= 1 << index;
            }
            arguments.list[index] = layout::Transfer {
                data: transfer.data,
                bytes: bytes as u64,
                peer: transfer.peer as u32,
                fifo: fifo as u8,
                after: latest[fifo].replace(index).unwrap_or(index) as u8,
                first: first as u8,
                stripes: stripes as u8,
            };
            arguments.poisons[index] = poison_byte(transfer.data_type);
            arguments.count += 1;
            grid = grid.max(first + stripes).min(blocks);
            chunks[fifo] += bytes.div_ceil(stripes * slot).max(1);
        }
        let waits = chunks.into_iter().max().unwrap_or(0);
        if grid == 0 {
            return Ok(());
        }
        let kernel = if arguments.gdr_mask == 0 { self.kernels.transfer } else { self.kernels.transfer_gdr };
        // SAFETY: the kernel stays within each transfer's bytes and its FIFO's slots.
        unsafe { self.launch(kernel, grid, waits, arguments, stream) }
    }
}
