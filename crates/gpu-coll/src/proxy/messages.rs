//! The host's end of the proxy FIFOs of `kernels/transfer.cu`.
//!
//! A *short* message, of less than a slot, travels as it is. A *long* one has a header with its length, and
//! then travels in chunks. If the header asks for it, the receiver answers with a clear-to-send (CTS) once it
//! has given the message a FIFO.

use allfold_coll::Communicator;
use allfold_core::{Result, ensure};
use allfold_gpu_runtime::{Direction, Endpoint, GdrBuffer, HostMessage, Poller};

use super::group::{GroupQueue, Prepared};
use crate::layout::{END_OF_LIST, Flag128, PROXY_FIFOS, PROXY_SLOT_BYTES, ProxyFifo};

/// Two slots for each FIFO. With GPUDirect RDMA, a whole chunk goes through these instead of those in host
/// memory. The flags, and so the order and the end of every wait, are the same either way.
pub(super) const GDR_BYTES: usize = 2 * PROXY_FIFOS * 2 * PROXY_SLOT_BYTES;
/// The bit of a header that asks for a clear-to-send.
pub(super) const WANTS_CTS: u64 = 1 << 63;

/// What the FIFOs send and receive through.
#[derive(Clone, Copy)]
pub(super) struct Links<'a> {
    pub data: &'a Communicator,
    /// A clear-to-send has its own communicator, so that it does not queue behind data.
    pub cts: &'a Communicator,
    pub gdr_buffer: Option<&'a GdrBuffer>,
}

impl Links<'_> {
    /// Compares a header from `peer` with the `bytes` of the receive. Returns whether it wants a clear-to-send.
    pub(super) fn check_header(&self, header: u64, peer: usize, bytes: usize) -> Result<bool> {
        let (length, rank) = (header & !WANTS_CTS, self.data.rank());
        ensure!(
            length == bytes as u64,
            Mismatch,
            "rank {peer} sends {length} bytes where rank {rank} receives {bytes}"
        );
        Ok(header & WANTS_CTS != 0)
    }
}

/// The message that a FIFO carries.
#[derive(Clone, Copy)]
struct Current {
    /// As the flags carry it.
    signature: Flag128,
    peer: usize,
    bytes: usize,
    /// The bytes that no chunk has begun to move.
    left: usize,
}

#[derive(Clone, Copy)]
enum Part {
    Header,
    Cts,
    Chunk,
}

pub(super) struct FifoServer<'a> {
    links: Links<'a>,
    fifo: &'a ProxyFifo,
    index: usize,
    direction: Direction,
    /// How many chunks have finished since start-up, and how many assignments have been made.
    step: u32,
    assignments: u32,
    /// How many messages have begun.
    messages: u64,
    current: Option<Current>,
    pending: Option<(Part, HostMessage)>,
    /// What is left for this FIFO of a list of transfers.
    group: Option<GroupQueue<'a>>,
}

impl<'a> FifoServer<'a> {
    pub(super) fn new(links: Links<'a>, fifo: &'a ProxyFifo, index: usize) -> Self {
        let direction = if index < PROXY_FIFOS { Direction::Send } else { Direction::Receive };
        Self {
            links,
            fifo,
            index,
            direction,
            step: 0,
            assignments: 0,
            messages: 0,
            current: None,
            pending: None,
            group: None,
        }
    }

    /// Adds transfer `index` of a list.
    pub(super) fn enqueue(&mut self, index: usize, peer: usize, bytes: usize) {
        self.group
            .get_or_insert_with(|| GroupQueue::new(self.links, self.direction))
            .push(index, peer, bytes);
    }

    /// Whether a kernel has begun something here that it must still finish.
    pub(super) fn is_in_a_call(&self) -> bool {
        self.group.is_some() || self.direction == Direction::Receive && self.current.is_some()
    }

    pub(super) fn calls_begun(&self) -> u64 {
        self.messages
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_none()
    }

    /// Returns whether it has made progress.
    pub(super) fn advance(&mut self, poller: &mut Poller) -> Result<bool> {
        if let (Some((part, message)), Some(current)) = (&mut self.pending, self.current) {
            if !message.test()? {
                return Ok(false);
            }
            match part {
                Part::Header if self.links.check_header(message.word(), current.peer, current.bytes)? => {
                    self.send_cts(current.peer)?;
                }
                Part::Header | Part::Cts => self.pending = None,
                Part::Chunk => self.finish_chunk(current),
            }
            return Ok(true);
        }
        match (self.ready_signature(), self.current) {
            (Some(_), Some(current)) => self.start_chunk(current)?,
            (Some(signature), None) => self.begin_message(signature)?,
            (None, Some(_)) => return Ok(false),
            (None, None) => return self.assign(poller),
        }
        Ok(true)
    }

    fn parity(&self) -> usize {
        self.step as usize % 2
    }

    fn endpoint(&self, peer: usize) -> Endpoint<'a> {
        Endpoint::new(self.links.data, self.direction, peer)
    }

    /// The message whose next chunk can move: the kernel has filled a slot, or wants a free one filled.
    fn ready_signature(&self) -> Option<Flag128> {
        let next = self.step.wrapping_add(1);
        match self.direction {
            Direction::Send => self.fifo.filled[self.parity()].raised(next),
            Direction::Receive if self.step.wrapping_sub(self.fifo.drained.count()) >= 2 => None,
            Direction::Receive => {
                self.current.map(|current| current.signature).or_else(|| self.fifo.wanted.raised(next))
            }
        }
    }

    /// Tells the kernel which transfer of a list is next, if one is ready. The FIFO is between messages.
    fn assign(&mut self, poller: &mut Poller) -> Result<bool> {
        let Some(group) = &mut self.group else { return Ok(false) };
        let Some(index) = group.next_assignment(poller)? else { return Ok(false) };
        if index == END_OF_LIST {
            self.group = None;
        }
        self.assignments = self.assignments.wrapping_add(1);
        self.fifo.assigned.raise([(index as u64) << 16, 0], self.assignments);
        Ok(true)
    }

    fn begin_message(&mut self, signature: Flag128) -> Result<()> {
        self.messages += 1;
        let [peer, bytes] = signature.map(|half| (half >> 16) as usize);
        let current = *self.current.insert(Current { signature, peer, bytes, left: bytes });
        let slot = self.fifo.slots[self.parity()].as_ptr();
        match self.group.as_mut().and_then(GroupQueue::take_prepared) {
            None if bytes < PROXY_SLOT_BYTES => self.start_chunk(current)?,
            None => self.pending = Some((Part::Header, self.endpoint(peer).start_word(bytes as u64)?)),
            Some(Prepared::Long { wants_cts: true }) => self.send_cts(peer)?,
            Some(Prepared::Long { wants_cts: false }) => self.start_chunk(current)?,
            Some(Prepared::ShortSend) => {
                // SAFETY: the kernel has filled the slot, which is ours until we raise its flag.
                let data = unsafe { std::slice::from_raw_parts(slot, bytes) }.to_vec();
                let message = self.endpoint(peer).start_owned(data)?;
                self.group.as_mut().expect("it has prepared the send").keep(message);
                self.finish_chunk(Current { left: 0, ..current });
            }
            Some(Prepared::ShortReceive(data)) => {
                // SAFETY: the slot is free, and is longer than a short message.
                unsafe { slot.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
                self.finish_chunk(Current { left: 0, ..current });
            }
        }
        Ok(())
    }

    fn send_cts(&mut self, peer: usize) -> Result<()> {
        let endpoint = Endpoint::new(self.links.cts, Direction::Send, peer);
        self.pending = Some((Part::Cts, endpoint.start_word(0)?));
        Ok(())
    }

    fn start_chunk(&mut self, current: Current) -> Result<()> {
        let bytes = current.left.min(PROXY_SLOT_BYTES);
        // The lengths have been compared, so both ends agree on which chunks are whole.
        let slot = match self.links.gdr_buffer {
            Some(gdr_buffer) if bytes == PROXY_SLOT_BYTES && gdr_buffer.serves(current.peer) => {
                gdr_buffer.address((2 * self.index + self.parity()) * PROXY_SLOT_BYTES) as *mut u8
            }
            _ => self.fifo.slots[self.parity()].as_ptr(),
        };
        self.current = Some(Current { left: current.left - bytes, ..current });
        // SAFETY: the slot is ours until we raise its flag.
        self.pending =
            Some((Part::Chunk, unsafe { self.endpoint(current.peer).start_borrowed(slot, bytes) }?));
        Ok(())
    }

    fn finish_chunk(&mut self, current: Current) {
        let next = self.step.wrapping_add(1);
        match self.direction {
            Direction::Send => self.fifo.drained.set_count(next),
            Direction::Receive => {
                // Step numbers wrap, so the kernel's request must be cleared before it makes the next.
                self.fifo.wanted.raise([0; 2], next);
                self.fifo.filled[self.parity()].raise(current.signature, next);
            }
        }
        (self.step, self.pending, self.current) = (next, None, (current.left > 0).then_some(current));
    }
}
