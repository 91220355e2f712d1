//! Channels in shared memory. Each is a single-producer, single-consumer (SPSC) ring of cells, so only one
//! rank polls any cache line.
//!
//! | Message | Where its bytes are | Copies |
//! |---|---|---|
//! | Inline | In the cell | 2 |
//! | Chunk | In a chunk of the sender's pool, which several readers can share | 2 |
//! | CMA | In the sender's own buffer, which the receiver reads with `process_vm_readv` | 1 |

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, fence};

use allfold_bootstrap::{OobCollective, all_gather_result};
use allfold_core::{Context, Result};

use super::adaptive_copy::AdaptiveCopy;
use super::chunk_pool::{Chunk, ChunkPool};
use super::layout::{LINE, ShmLayout};
use super::spsc::{Consumer, Producer, WakeFlag};
use super::{ShmSegment, cma};
use crate::message::VCHANNELS;
use crate::{InlinePeek, MatchTag, Received, RecvBuffer, copy_untorn};

/// The header of a cell. It is followed by the bytes of an inline message, or else by a `u64`. That is the
/// sender's address for CMA, or a chunk number, with [`TRANSFERS_OWNERSHIP`] set if the reader keeps the
/// chunk.
#[repr(C)]
struct Cell {
    sequence: AtomicU32,
    /// The length, with [`CMA`] set for such a message. Any other message that does not fit the cell is in a
    /// chunk.
    len: u32,
    tag: MatchTag,
}

const HEADER: usize = size_of::<Cell>();
const CMA: u32 = 1 << 31;
const TRANSFERS_OWNERSHIP: u64 = 1 << 32;
/// The most chunks in flight on one channel. More would only evict the first from the cache.
const MAX_CHUNKS_IN_FLIGHT: usize = 8;
/// One copy by the kernel is no faster than two of ours, so CMA is not used for what the channel can buffer.
const MIN_ZERO_COPY: usize = 256 << 10;
const MAX_CMA: usize = 1 << 30;
/// The bytes that one CMA read takes: into the posted buffer, and into a bounce buffer that should stay in
/// cache.
const PLACED_PIECE: usize = 4 << 20;
const BOUNCE_PIECE: usize = 256 << 10;

/// Writes a cell's payload. The cache line that the reader polls is written last, so that it moves between
/// the cores only once.
///
/// # Safety
/// `len` bytes fit the cell whose `body` this is, and `data` is readable for as many.
#[inline(always)]
unsafe fn fill(body: *mut u8, data: *const u8, len: usize) {
    const FIRST: usize = 64 - HEADER;
    // SAFETY: both copies stay within `len` bytes, which the caller guarantees on both sides.
    unsafe {
        if len > FIRST {
            body.add(FIRST).copy_from_nonoverlapping(data.add(FIRST), len - FIRST);
            body.copy_from_nonoverlapping(data, FIRST);
        } else {
            copy_untorn(data, body, len);
        }
    }
}

/// A ring in the shared segment.
#[derive(Clone, Copy)]
struct Ring(*mut u8);

impl Ring {
    #[inline]
    fn consumer_index(&self) -> &AtomicU32 {
        // SAFETY: a ring starts with its consumer index, and `Rings` keeps the segment mapped.
        unsafe { &*self.0.cast() }
    }

    #[inline]
    fn cell(&self, number: u32, layout: &ShmLayout) -> *mut Cell {
        self.0.wrapping_add(LINE + (number & (layout.cells - 1)) as usize * layout.cell).cast()
    }
}

struct SendRing {
    ring: Ring,
    producer: Producer,
    /// Messages that hold a chunk, with that chunk, oldest first.
    held: VecDeque<(u32, Chunk)>,
    last_cma: Option<u32>,
    copier: AdaptiveCopy,
}

impl SendRing {
    fn reclaim(&mut self, pool: &mut ChunkPool) {
        self.producer.refresh(self.ring.consumer_index());
        while let Some(&(_, chunk)) =
            self.held.front().filter(|(number, _)| self.producer.is_released(*number))
        {
            if !chunk.transfers_ownership {
                pool.release(chunk.number);
            }
            self.held.pop_front();
        }
    }
}

struct RecvRing {
    ring: Ring,
    consumer: Consumer,
    /// Bytes of the head message that have been consumed.
    consumed: usize,
    /// The latest piece of a CMA message that had no posted buffer. It ends `fetched` bytes into the message.
    bounce_buffer: Vec<u8>,
    fetched: usize,
    /// Whether the next message needs CMA, but the sender's process has ended.
    sender_has_ended: bool,
}

/// One rank's ends of all rings on its node. An endpoint is `VCHANNELS * local rank + vchannel`.
pub(crate) struct Rings {
    node: Arc<ShmSegment>,
    layout: ShmLayout,
    send_rings: Vec<SendRing>,
    recv_rings: Vec<RecvRing>,
    pool: ChunkPool,
    /// The node's first chunk.
    chunks: *mut u8,
    processes: Vec<u32>,
    uses_cma: bool,
    /// Endpoints whose peer has a new message or new room, and may be asleep.
    needs_wakeup: Vec<u32>,
}

// SAFETY: the pointers lead into the segment, which `node` keeps mapped and any thread may use.
unsafe impl Send for Rings {}

impl Rings {
    pub(crate) fn new(node: Arc<ShmSegment>, oob: &dyn OobCollective) -> Result<Self> {
        let (layout, own, topology) = (node.layout, node.local_rank, oob.topology());
        // A barrier: after it, every rank has initialised its state.
        all_gather_result(oob, Ok(()))?;
        let cma_allowed = all_gather_result(oob, Ok(cma::can_read_peers(&node, topology.local_processes())))?;
        let ring = |from, to, endpoint| Ring(node.memory.at(layout.ring(from, to, endpoint % VCHANNELS)));
        let send_ring = |endpoint| SendRing {
            ring: ring(own, endpoint / VCHANNELS, endpoint),
            producer: Producer::NEW,
            held: VecDeque::new(),
            last_cma: None,
            copier: AdaptiveCopy::default(),
        };
        let recv_ring = |endpoint| RecvRing {
            ring: ring(endpoint / VCHANNELS, own, endpoint),
            consumer: Consumer::NEW,
            consumed: 0,
            bounce_buffer: Vec::new(),
            fetched: 0,
            sender_has_ended: false,
        };
        Ok(Self {
            layout,
            send_rings: (0..VCHANNELS * layout.ranks).map(send_ring).collect(),
            recv_rings: (0..VCHANNELS * layout.ranks).map(recv_ring).collect(),
            pool: ChunkPool::new(own, layout.ranks, layout.chunks()),
            chunks: node.memory.at(layout.pool(0)),
            processes: topology.local_processes().to_vec(),
            uses_cma: topology.local_ranks().iter().all(|&rank| cma_allowed[rank]),
            needs_wakeup: Vec::new(),
            node,
        })
    }

    /// Whether CMA is better than copying for `len` bytes to `endpoints`.
    #[inline]
    pub(crate) fn prefers_cma(&self, endpoints: &[u32], len: usize) -> bool {
        // Several readers would contend for the lock on the sender's page tables.
        len >= MIN_ZERO_COPY && self.uses_cma && endpoints.len() == 1
    }

    /// How many of `wanted` bytes can be sent to all of `endpoints` now, by CMA if `zero_copy` is set.
    #[inline]
    pub(crate) fn room(&mut self, endpoints: &[u32], wanted: usize, zero_copy: bool) -> Option<usize> {
        if !endpoints.iter().all(|&endpoint| self.has_cell(endpoint)) {
            return None;
        }
        match wanted {
            _ if zero_copy => Some(wanted.min(MAX_CMA)),
            _ if wanted <= self.layout.cell - HEADER => Some(wanted),
            _ => self.room_in_pool(endpoints).map(|room| room.min(wanted)),
        }
    }

    fn room_in_pool(&mut self, endpoints: &[u32]) -> Option<usize> {
        for &endpoint in endpoints {
            let send_ring = &mut self.send_rings[endpoint as usize];
            if send_ring.held.len() >= MAX_CHUNKS_IN_FLIGHT {
                send_ring.reclaim(&mut self.pool);
                if send_ring.held.len() >= MAX_CHUNKS_IN_FLIGHT {
                    return None;
                }
            }
        }
        if self.pool.is_empty() {
            let holding = self.send_rings.iter_mut().filter(|send_ring| !send_ring.held.is_empty());
            for send_ring in holding {
                send_ring.reclaim(&mut self.pool);
            }
        }
        if !self.pool.is_empty() {
            return Some(self.layout.chunk);
        }
        // Other channels may hold all chunks until this one makes progress. To avoid a deadlock, it falls
        // back to inline messages.
        let starved = endpoints.iter().all(|&endpoint| self.send_rings[endpoint as usize].held.is_empty());
        starved.then_some(self.layout.cell - HEADER)
    }

    /// Sends one message to each of `endpoints`.
    ///
    /// # Safety
    /// [`room`](Self::room) has just allowed at least `len` bytes with the same `zero_copy`, and `data`
    /// is readable for that many.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        endpoints: &[u32],
        tag: &MatchTag,
        data: *const u8,
        len: usize,
        zero_copy: bool,
    ) {
        if !zero_copy && len <= self.cell_capacity() {
            // SAFETY: `room` has found a free cell on each endpoint, `len` fits it, and the caller guarantees
            // `data`.
            return endpoints
                .iter()
                .for_each(|&endpoint| unsafe { self.write_cell(endpoint, tag, data, len) });
        }
        let chunk = (!zero_copy).then(|| self.pool.take(endpoints.len()).expect("there was room"));
        if let Some(chunk) = chunk {
            // SAFETY: the chunk is ours, every reader has released it, and `len` fits it.
            unsafe {
                let start = self.chunks.add(self.layout.chunk_offset(chunk.number as usize));
                match chunk.is_warm {
                    true => copy_untorn(data, start, len),
                    false => self.send_rings[endpoints[0] as usize].copier.write(data, start, len),
                }
            }
        }
        let place = chunk.map_or(data as u64, |chunk| {
            u64::from(chunk.number) | if chunk.transfers_ownership { TRANSFERS_OWNERSHIP } else { 0 }
        });
        for &endpoint in endpoints {
            let send_ring = &mut self.send_rings[endpoint as usize];
            let number = send_ring.producer.next();
            match chunk {
                Some(chunk) => send_ring.held.push_back((number, chunk)),
                None => send_ring.last_cma = Some(number),
            }
            let cell = send_ring.ring.cell(number, &self.layout);
            // SAFETY: the consumer has released the cell, and reads only its sequence number until it is
            // published.
            unsafe {
                cell.add(1).cast::<u64>().write(place);
                ((*cell).len, (*cell).tag) = (len as u32 | if zero_copy { CMA } else { 0 }, *tag);
                send_ring.producer.publish(&(*cell).sequence);
            }
            self.needs_wakeup.push(endpoint);
        }
    }

    /// Whether the consumer has finished every CMA read.
    pub(crate) fn send_complete(&mut self, endpoint: u32) -> bool {
        let send_ring = &mut self.send_rings[endpoint as usize];
        if let Some(number) = send_ring.last_cma {
            send_ring.producer.refresh(send_ring.ring.consumer_index());
            send_ring.last_cma = Some(number).filter(|_| !send_ring.producer.is_released(number));
        }
        send_ring.last_cma.is_none()
    }

    /// The cell of the next message, if one has arrived. It belongs to the consumer until that releases it.
    #[inline]
    fn head(&self, endpoint: u32) -> Option<*const Cell> {
        let recv_ring = &self.recv_rings[endpoint as usize];
        let cell = recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout);
        // SAFETY: the sequence number is an atomic in the mapped segment.
        recv_ring.consumer.is_ready(unsafe { &(*cell).sequence }).then_some(cell.cast_const())
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, endpoint: u32) {
        let recv_ring = &self.recv_rings[endpoint as usize];
        // SAFETY: the sequence number is an atomic in the mapped segment.
        let sequence = unsafe { &(*recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout)).sequence };
        std::hint::black_box(sequence.load(std::sync::atomic::Ordering::Relaxed));
    }

    /// Whether there is no message that can be read.
    pub(crate) fn is_empty(&self, endpoint: u32) -> bool {
        self.head(endpoint).is_none() || self.recv_rings[endpoint as usize].sender_has_ended
    }

    /// The tag of the next message.
    pub(crate) fn peek(&self, endpoint: u32) -> Option<MatchTag> {
        // SAFETY: a published cell belongs to the consumer, which is this rank.
        self.head(endpoint).map(|cell| unsafe { (*cell).tag })
    }

    /// # Safety
    /// `target` is writable.
    #[inline]
    pub(crate) unsafe fn receive(
        &mut self,
        endpoint: u32,
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Result<Received> {
        let Some(cell) = self.head(endpoint) else { return Ok(Received::Nothing) };
        let recv_ring = &self.recv_rings[endpoint as usize];
        // SAFETY: a published cell, and the chunk that it names, belong to this rank until it releases the
        // cell.
        unsafe {
            if (*cell).tag != *tag {
                return Ok(Received::TagMismatch((*cell).tag));
            }
            let (body, len) = (cell.add(1).cast::<u8>(), ((*cell).len & !CMA) as usize);
            let data = match (*cell).len & CMA {
                0 if len <= self.layout.cell - HEADER => body,
                0 => self.chunks.add(self.layout.chunk_offset(body.cast::<u64>().read() as u32 as usize)),
                _ => return self.cma_read(endpoint, body.cast::<u64>().read(), len, target),
            };
            Ok(Received::Bytes(data.add(recv_ring.consumed), len - recv_ring.consumed))
        }
    }

    /// # Safety
    /// `target` is writable.
    unsafe fn cma_read(
        &mut self,
        endpoint: u32,
        address: u64,
        len: usize,
        target: Option<RecvBuffer>,
    ) -> Result<Received> {
        let recv_ring = &mut self.recv_rings[endpoint as usize];
        if recv_ring.fetched <= recv_ring.consumed {
            let left = len - recv_ring.consumed;
            let piece = match target {
                Some(target) => RecvBuffer { len: left.min(target.len).min(PLACED_PIECE), ..target },
                None => {
                    recv_ring.bounce_buffer.resize(left.min(BOUNCE_PIECE), 0);
                    RecvBuffer {
                        data: recv_ring.bounce_buffer.as_mut_ptr(),
                        len: recv_ring.bounce_buffer.len(),
                    }
                }
            };
            let process = self.processes[endpoint as usize / VCHANNELS];
            // SAFETY: the piece lies in the target, or in our own buffer.
            let read =
                unsafe { cma::read(process, address + recv_ring.consumed as u64, piece.data, piece.len) };
            // A sender that gives up records a failure before it reuses its buffer. So if there is no failure
            // after the read, the bytes were right.
            fence(SeqCst);
            self.node.failure().map_or(Ok(()), Err)?;
            match read {
                // The sender has died or left. Its process watch or the stall detector will report which.
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => {
                    recv_ring.sender_has_ended = true;
                    return Ok(Received::Nothing);
                }
                read => read.context("read the buffer of a rank on this node")?,
            }
            if target.is_some() {
                self.consume(endpoint, piece.len);
                return Ok(Received::Placed(piece.len));
            }
            recv_ring.fetched = recv_ring.consumed + piece.len;
        }
        let left = recv_ring.fetched - recv_ring.consumed;
        Ok(Received::Bytes(recv_ring.bounce_buffer[recv_ring.bounce_buffer.len() - left..].as_ptr(), left))
    }

    /// Consumes `len` of the bytes that [`receive`](Self::receive) has returned.
    #[inline]
    pub(crate) fn consume(&mut self, endpoint: u32, len: usize) {
        let recv_ring = &mut self.recv_rings[endpoint as usize];
        recv_ring.consumed += len;
        let cell = recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout);
        // SAFETY: `receive` has returned this message, so its cell is published and belongs to this rank.
        let (marked, place) = unsafe { ((*cell).len, cell.add(1).cast::<u64>().read()) };
        let whole = (marked & !CMA) as usize;
        if recv_ring.consumed == whole {
            (recv_ring.consumed, recv_ring.fetched) = (0, 0);
            if marked & CMA == 0 && whole > self.cell_capacity() && place & TRANSFERS_OWNERSHIP != 0 {
                self.pool.adopt(place as u32);
            }
            self.release(endpoint, whole);
        }
    }

    /// Releases the cell of the next message, which had `len` bytes.
    #[inline(always)]
    pub(crate) fn release(&mut self, endpoint: u32, len: usize) {
        let recv_ring = &mut self.recv_rings[endpoint as usize];
        recv_ring.consumer.release(recv_ring.ring.consumer_index());
        // A producer waits for a cell only if the ring is full, so it is enough to wake it twice a lap. It
        // may wait for any chunk.
        if len > self.layout.cell - HEADER || recv_ring.consumer.next() & (self.layout.cells / 2 - 1) == 0 {
            self.needs_wakeup.push(endpoint);
        }
    }

    /// The longest inline message.
    pub(crate) fn cell_capacity(&self) -> usize {
        self.layout.cell - HEADER
    }

    #[inline(always)]
    pub(crate) fn has_cell(&mut self, endpoint: u32) -> bool {
        let send_ring = &mut self.send_rings[endpoint as usize];
        send_ring.producer.has_room(self.layout.cells, send_ring.ring.consumer_index())
    }

    /// Sends a message that fits a cell.
    ///
    /// # Safety
    /// [`has_cell`](Self::has_cell) has just said so, and `data` is readable for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write_cell(&mut self, endpoint: u32, tag: &MatchTag, data: *const u8, len: usize) {
        let send_ring = &mut self.send_rings[endpoint as usize];
        let cell = send_ring.ring.cell(send_ring.producer.next(), &self.layout);
        // SAFETY: the consumer has released the cell, and reads only its sequence number until it is
        // published.
        unsafe {
            fill(cell.add(1).cast(), data, len);
            ((*cell).len, (*cell).tag) = (len as u32, *tag);
            send_ring.producer.publish(&(*cell).sequence);
        }
        self.needs_wakeup.push(endpoint);
    }

    /// Looks for an inline message with this tag and length.
    #[inline(always)]
    pub(crate) fn read_cell(&self, endpoint: u32, tag: &MatchTag, len: usize) -> InlinePeek {
        let Some(cell) = self.head(endpoint) else { return InlinePeek::Empty };
        // SAFETY: a published cell belongs to the consumer, which is this rank.
        unsafe {
            if (*cell).len == len as u32 && (*cell).tag == *tag {
                InlinePeek::Ready(cell.add(1).cast())
            } else {
                InlinePeek::Other
            }
        }
    }

    /// Wakes the ranks that have been sent a message, or given room, since the last time.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if !self.needs_wakeup.is_empty() {
            WakeFlag::fence_before_wake();
            self.needs_wakeup
                .drain(..)
                .for_each(|endpoint| self.node.rank_state(endpoint as usize / VCHANNELS).wake_if_asleep());
        }
    }
}
