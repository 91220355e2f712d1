//! Turns sends and receives into kernel launches.

use std::ffi::c_void;
use std::mem::offset_of;

use allfold_core::{Result, ensure};
use allfold_gpu::RawStream;
use smallvec::SmallVec;

use crate::GpuComm;
use crate::call::Transfer;
use crate::comm::SCRATCH_BYTES;
use crate::layout::{
    self, END_OF_LIST, FIFO_BYTES, FIFOS, LIST_PART, ListPart, MAX_RANKS, MAX_TRANSFERS, PROXY_FIFOS,
    PROXY_SLOT_BYTES, STAGED_BYTES, Staging, TransferList, TransferSetup, Transfers, UNASSIGNED,
};
use crate::plan::ROW;
use crate::poison::{poison_byte, poison_receives};

/// A message gets a block for each this many bytes.
const BYTES_PER_BLOCK: usize = 16 << 10;
/// A message to oneself of at least this size is done with a device copy.
const LARGE: usize = 1 << 20;
/// The most transfers in a list. It is stored in the scratch memory, and in the two input slots of the staging
/// memory, which hold nothing between calls.
const LONGEST_LIST: usize = 2 * STAGED_BYTES / size_of::<layout::Transfer>();
const _: () = assert!(2 * STAGED_BYTES <= SCRATCH_BYTES);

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
    /// Enqueues sends and receives that have passed [`Transfer::check`]. Those with different peers
    /// progress independently, within each list of `LONGEST_LIST`. If the communicator fails, the receives are poisoned.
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
                for some in pairs.chunks(LONGEST_LIST / 2) {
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

    /// Bytes in a slot of a FIFO in device memory.
    fn fifo_slot(&self) -> usize {
        FIFO_BYTES / (2 * self.peers.ranks.len()) / ROW * ROW
    }

    /// Chooses the FIFO and the blocks of `transfer`. A FIFO's counters are in the blocks that serve it, so
    /// both ends must always choose the same.
    fn route(&self, transfer: &Transfer) -> layout::Transfer {
        let (blocks, receives) = (self.peers.config.blocks, usize::from(!transfer.sends));
        let distance = distance(transfer, self.rank, self.size);
        let (fifo, first, stripes) = match self.peers.linked(transfer.peer) {
            Some(peer) => {
                let stripes = transfer.bytes().div_ceil(BYTES_PER_BLOCK).clamp(1, blocks);
                (receives * MAX_RANKS + peer, distance * blocks / self.size, stripes)
            }
            None => {
                let index = distance % PROXY_FIFOS;
                (2 * MAX_RANKS + receives * PROXY_FIFOS + index, (2 * index + receives) % blocks, 1)
            }
        };
        layout::Transfer {
            data: transfer.data,
            bytes: transfer.bytes() as u64,
            peer: transfer.peer as u32,
            fifo: fifo as u8,
            first: first as u8,
            stripes: stripes as u8,
            poison: poison_byte(transfer.data_type),
            uses_gdr: self.gdr_buffer().is_some_and(|gdr_buffer| gdr_buffer.serves(transfer.peer)).into(),
            ..layout::Transfer::default()
        }
    }

    unsafe fn launch_transfers(&self, pairs: &[SendRecvPair], stream: RawStream<'_>) -> Result<()> {
        let transfers = pairs.iter().flat_map(|pair| [pair.send, pair.recv]).flatten();
        let mut list: SmallVec<[layout::Transfer; MAX_TRANSFERS]> =
            transfers.map(|each| self.route(&each)).collect();
        let (blocks, fifo_slot) = (self.peers.config.blocks, self.fifo_slot());
        let (mut grid, mut chunks, mut peers, mut shares_a_fifo) = (0, [0; FIFOS], [None; FIFOS], false);
        for transfer in &list {
            let (fifo, stripes) = (usize::from(transfer.fifo), usize::from(transfer.stripes));
            let slot = if transfer.proxy_fifo().is_some() { PROXY_SLOT_BYTES } else { fifo_slot };
            grid = grid.max(usize::from(transfer.first) + stripes).min(blocks);
            chunks[fifo] += (transfer.bytes as usize).div_ceil(stripes * slot).max(1);
            shares_a_fifo |= peers[fifo].replace(transfer.peer).is_some_and(|other| other != transfer.peer);
        }
        let waits = chunks.into_iter().max().unwrap_or(0);
        let setup = TransferSetup {
            dev_comm: self.dev_comm,
            gdr_buffer: self.gdr_buffer().map_or(0, |gdr_buffer| gdr_buffer.address(0)),
            count: list.len() as u32,
            blocks: blocks as u32,
            slot: fifo_slot as u32,
        };
        self.wake_proxy(list.iter().filter(|transfer| transfer.proxy_fifo().is_some()).count(), stream)?;
        // SAFETY: the kernels stay within each transfer's bytes and its FIFO's slots.
        unsafe {
            if list.is_empty() {
                Ok(())
            } else if list.len() > MAX_TRANSFERS || shares_a_fifo {
                let arguments = self.store_list(setup, &mut list, stream)?;
                // Each transfer through the proxy also waits to be assigned.
                self.launch(self.kernels.transfer_list, grid, 2 * waits + 1, arguments, stream)
            } else {
                let uses_gdr = list.iter().any(|transfer| transfer.uses_gdr != 0);
                let kernel = if uses_gdr { self.kernels.transfer_gdr } else { self.kernels.transfer };
                self.launch(kernel, grid, waits, in_arguments(setup, &list), stream)
            }
        }
    }

    /// Links the transfers of each FIFO, and enqueues the launches that store the list.
    unsafe fn store_list(
        &self,
        setup: TransferSetup,
        list: &mut [layout::Transfer],
        stream: RawStream<'_>,
    ) -> Result<TransferList> {
        let mut first = [END_OF_LIST as u32; FIFOS];
        for (index, transfer) in list.iter_mut().enumerate().rev() {
            let next = std::mem::replace(&mut first[usize::from(transfer.fifo)], index as u32);
            transfer.next = if transfer.proxy_fifo().is_some() { UNASSIGNED as u32 } else { next };
        }
        let uses_proxy = list.iter().any(|transfer| transfer.proxy_fifo().is_some());
        let on_host = self.dev_comm.staging + offset_of!(Staging, inputs) as u64;
        for (index, part) in list.chunks(LIST_PART).enumerate() {
            let offset = (index * LIST_PART * size_of::<layout::Transfer>()) as u64;
            let mut arguments = ListPart {
                channel: self.dev_comm.channels[self.peers.index],
                on_device: self.scratch.address() + offset,
                on_host: if uses_proxy { on_host + offset } else { 0 },
                count: part.len() as u32,
                list: [layout::Transfer::default(); LIST_PART],
            };
            arguments.list[..part.len()].copy_from_slice(part);
            // SAFETY: both memories have room for LONGEST_LIST transfers.
            unsafe { self.kernels.store_list.launch(stream, 1, self.kernels.threads, &arguments) }?;
        }
        Ok(TransferList { setup, list: self.scratch.address(), first, uses_proxy: uses_proxy.into() })
    }
}

fn in_arguments(setup: TransferSetup, list: &[layout::Transfer]) -> Transfers {
    let (mut arguments, mut latest) = (Transfers { setup, list: Default::default() }, [None; FIFOS]);
    for (index, &transfer) in list.iter().enumerate() {
        let after = latest[usize::from(transfer.fifo)].replace(index).unwrap_or(index);
        arguments.list[index] = layout::Transfer { after: after as u8, ..transfer };
    }
    arguments
}
