//! Channels in shared memory. Each is a single-producer, single-consumer (SPSC) ring of cells, so only one
//! rank polls any cache line.
//!
//! | Message | Where its bytes are | Copies |
//! |---|---|---|
//! | Inline | In the cell | 2 |
//! | Chunk | In a chunk of the sender's pool, which several readers can share | 2 |
//! | CMA | In the sender's own buffer, which the receiver reads with `process_vm_readv` | 1 |
//!
//! The sender [leases](super::send_buffers) a channel's ring. The receiver follows the lease word.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Weak};

use allfold_core::sync::lock;
use allfold_core::{Context, Result, prefetch};
use allfold_sys::{WorkerPool, in_parts};

use super::adaptive_copy::AdaptiveCopy;
use super::cell::{Cell, HEADER, fill, peek_inline};
use super::chunk_pool::Chunk;
use super::layout::{LINE, ShmLayout};
use super::send_buffers::{ChunkGrant, Lease, LeasedRing, RingHolder, SendBuffers};
use super::spsc::{Consumer, Producer, WakeFlag};
use super::{ShmContext, cma};
use crate::message::VCHANNELS;
use crate::{InlinePeek, MatchTag, Received, RecvBuffer, copy_untorn};

/// In the length of a [`Cell`]: the message is read by CMA, and the cell has the sender's address as a `u64`. Any
/// other message that does not fit its cell is in a chunk, whose number the cell has.
const CMA: u32 = 1 << 31;
/// In a chunk's number: the reader keeps the chunk.
const TRANSFERS_OWNERSHIP: u64 = 1 << 32;
const MAX_CMA: usize = 1 << 30;
/// The bytes that one CMA read takes: into the posted buffer, and into a bounce buffer that should stay in
/// cache.
const PLACED_PIECE: usize = 4 << 20;
const BOUNCE_PIECE: usize = 256 << 10;

/// How a message that does not fit a cell travels.
#[derive(Clone, Copy)]
pub(crate) enum SendMode<'a> {
    /// In chunks, of which the channel may hold so many. `workers` share the copying.
    Copy {
        chunks_in_flight: usize,
        workers: Option<&'a WorkerPool>,
    },
    Cma,
}

/// A ring in the shared segment. It is null for a channel that has no lease.
#[derive(Clone, Copy)]
struct Ring(*mut u8);

impl Ring {
    const NONE: Self = Self(std::ptr::null_mut());

    #[inline]
    fn consumer_index(&self) -> &AtomicU32 {
        // SAFETY: only a leased ring is used. It starts with this index, and `Rings` keeps the segment mapped.
        unsafe { &*self.0.cast() }
    }

    #[inline]
    fn cell(&self, number: u32, layout: &ShmLayout) -> *mut Cell {
        self.0.wrapping_add(LINE + (number & (layout.cells - 1)) as usize * layout.cell).cast()
    }
}

struct SendRing {
    ring: Ring,
    /// The ring's index among this member's.
    index: u32,
    producer: Producer,
    last_cma: Option<u32>,
    copier: AdaptiveCopy,
}

impl SendRing {
    /// Ends the lease, if there is one.
    fn take_ring(&mut self) -> Option<LeasedRing> {
        let ring = std::mem::replace(&mut self.ring, Ring::NONE);
        self.last_cma = None;
        (!ring.0.is_null())
            .then(|| LeasedRing { index: self.index as usize, producer: self.producer.clone() })
    }
}

struct RecvRing {
    /// The sender's lease word, and the value of it that `ring` and `consumer` are for.
    lease_word: *const AtomicU64,
    lease: Lease,
    ring: Ring,
    consumer: Consumer,
    /// Bytes of the head message that have been consumed.
    consumed: u32,
    cma: Option<Box<CmaState>>,
}

/// The state of reading one CMA message.
#[derive(Default)]
struct CmaState {
    /// The latest piece, if there was no posted buffer. It ends `fetched` bytes into the message.
    bounce_buffer: Vec<u8>,
    fetched: usize,
    sender_has_ended: bool,
}

/// One rank's ends of a communicator's channels on its node. An endpoint is `VCHANNELS * local rank + vchannel`.
pub(crate) struct Rings {
    context: Arc<ShmContext>,
    layout: ShmLayout,
    send_rings: Vec<SendRing>,
    recv_rings: Vec<RecvRing>,
    /// The node's first chunk.
    chunks: *mut u8,
    /// Through which other communicators ask for idle rings, and whether they know of it.
    holder: Weak<dyn RingHolder>,
    is_listed_as_holder: bool,
    /// Endpoints whose peer has a new message or new room, and may be asleep.
    needs_wakeup: Vec<u32>,
}

// SAFETY: the pointers lead into the segment, which `context` keeps mapped and any thread may use.
unsafe impl Send for Rings {}

impl Rings {
    pub(crate) fn new(context: Arc<ShmContext>, holder: Weak<dyn RingHolder>) -> Self {
        let (layout, endpoints) = (context.segment().layout, 0..VCHANNELS * context.local_size());
        let send_ring = |_| SendRing {
            ring: Ring::NONE,
            index: 0,
            producer: Producer::NEW,
            last_cma: None,
            copier: AdaptiveCopy::default(),
        };
        let recv_ring = |endpoint| RecvRing {
            lease_word: context
                .lease_word(endpoint / VCHANNELS, VCHANNELS * context.local_rank + endpoint % VCHANNELS),
            lease: Lease::default(),
            ring: Ring::NONE,
            consumer: Consumer::starting_at(0),
            consumed: 0,
            cma: None,
        };
        Self {
            layout,
            send_rings: endpoints.clone().map(send_ring).collect(),
            recv_rings: endpoints.map(recv_ring).collect(),
            chunks: context.segment().memory.at(layout.first_chunk()),
            holder,
            is_listed_as_holder: false,
            needs_wakeup: Vec::new(),
            context,
        }
    }

    /// Leases a ring for `endpoint`. If there is no memory for one, it fails the communicator and returns false.
    #[cold]
    fn lease(&mut self, endpoint: u32) -> bool {
        let segment = self.context.segment();
        let Ok((leased, address, lease)) =
            SendBuffers::lease(segment).inspect_err(|cause| self.context.fail(cause))
        else {
            return false;
        };
        if !std::mem::replace(&mut self.is_listed_as_holder, true) {
            lock(&segment.send_buffers).add_holder(self.holder.clone());
        }
        let send_ring = &mut self.send_rings[endpoint as usize];
        (send_ring.ring, send_ring.index, send_ring.producer) =
            (Ring(address), leased.index as u32, leased.producer);
        // Pairs with the Acquire in `follow_lease`, after which the ring's earlier use is over for the receiver too.
        self.context.lease_word(self.context.local_rank, endpoint as usize).store(lease.0, Release);
        true
    }

    /// Gives back the rings whose messages have all been read, and returns whether any are left.
    pub(crate) fn return_idle_rings(&mut self) -> bool {
        let mut has_unread = false;
        for (endpoint, send_ring) in self.send_rings.iter_mut().enumerate() {
            if send_ring.ring.0.is_null() {
                continue;
            }
            if !send_ring.producer.is_drained(send_ring.ring.consumer_index()) {
                has_unread = true;
            } else if let Some(ring) = send_ring.take_ring() {
                // A receiver that sees a message of the next lease also sees this, and so leaves it alone.
                self.context.lease_word(self.context.local_rank, endpoint).store(0, Relaxed);
                lock(&self.context.segment().send_buffers).give_back(ring);
            }
        }
        self.is_listed_as_holder = has_unread;
        has_unread
    }

    /// Whether a send of `data` to `endpoints` can go by CMA.
    #[inline]
    pub(crate) fn can_use_cma(&self, endpoints: &[u32], data: *const u8) -> bool {
        // Several readers would contend for the lock on the sender's page tables.
        self.context.segment().uses_cma && endpoints.len() == 1 && cma::is_readable(data)
    }

    /// Sends as many of `len` bytes as possible to all of `endpoints`. Returns how many, or
    /// `None` if there is no room for a message.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes. With CMA, it stays so until the send is complete.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        endpoints: &[u32],
        tag: &MatchTag,
        data: *const u8,
        len: usize,
        mode: SendMode<'_>,
    ) -> Option<usize> {
        if !endpoints.iter().all(|&endpoint| self.has_cell(endpoint)) {
            return None;
        }
        let SendMode::Copy { chunks_in_flight, workers } = mode else {
            let len = len.min(MAX_CMA);
            for &endpoint in endpoints {
                let send_ring = &mut self.send_rings[endpoint as usize];
                send_ring.last_cma = Some(send_ring.producer.next());
                // SAFETY: the endpoint has a free cell.
                unsafe { self.write_reference(endpoint, tag, len as u32 | CMA, data as u64) };
            }
            return Some(len);
        };
        if len > self.cell_capacity() {
            let next_message = |&endpoint: &u32| {
                let send_ring = &self.send_rings[endpoint as usize];
                (send_ring.index as usize, send_ring.producer.next())
            };
            let grant = lock(&self.context.segment().send_buffers)
                .take_chunk(endpoints.iter().map(next_message), chunks_in_flight);
            match grant {
                ChunkGrant::Taken(chunk) => {
                    // SAFETY: each endpoint has a free cell, and the caller guarantees `data`.
                    return Some(unsafe { self.send_chunk(endpoints, tag, data, len, chunk, workers) });
                }
                ChunkGrant::Wait => return None,
                // Waiting could deadlock, so the bytes go in inline messages. The chunks may be in the unread
                // messages of communicators that have since been dropped.
                ChunkGrant::NoneLeft => {
                    lock(&self.context.segment().slot_pool).recycle(self.context.segment())
                }
            }
        }
        let len = len.min(self.cell_capacity());
        for &endpoint in endpoints {
            // SAFETY: the endpoint has a free cell, `len` fits it, and the caller guarantees `data`.
            unsafe { self.write_cell(endpoint, tag, data, len) };
        }
        Some(len)
    }

    /// Sends as many of `len` bytes as fit `chunk`, and returns how many.
    ///
    /// # Safety
    /// Each endpoint has a free cell, and `data` is readable for `len` bytes.
    #[inline]
    unsafe fn send_chunk(
        &mut self,
        endpoints: &[u32],
        tag: &MatchTag,
        data: *const u8,
        len: usize,
        chunk: Chunk,
        workers: Option<&WorkerPool>,
    ) -> usize {
        let len = len.min(self.layout.chunk);
        let reference =
            u64::from(chunk.number) | if chunk.transfers_ownership { TRANSFERS_OWNERSHIP } else { 0 };
        // SAFETY: the chunk is ours, every reader has released it, and `len` fits it.
        unsafe {
            let start = self.chunks.add(self.layout.chunk_offset(chunk.number as usize));
            if chunk.is_warm {
                in_parts(workers, len, 1, |part| {
                    copy_untorn(data.add(part.start), start.add(part.start), part.len())
                });
            } else {
                self.send_rings[endpoints[0] as usize].copier.write(data, start, len, workers);
            }
            for &endpoint in endpoints {
                self.write_reference(endpoint, tag, len as u32, reference);
            }
        }
        len
    }

    /// Sends a message whose bytes are elsewhere. `len` and `reference` are as [`Cell`] describes them.
    ///
    /// # Safety
    /// The endpoint has a free cell.
    #[inline]
    unsafe fn write_reference(&mut self, endpoint: u32, tag: &MatchTag, len: u32, reference: u64) {
        let send_ring = &mut self.send_rings[endpoint as usize];
        let cell = send_ring.ring.cell(send_ring.producer.next(), &self.layout);
        // SAFETY: the consumer has released the cell, and reads only its sequence number until it is published.
        unsafe {
            cell.add(1).cast::<u64>().write(reference);
            ((*cell).len, (*cell).tag) = (len, *tag);
            send_ring.producer.publish(&(*cell).sequence);
        }
        self.needs_wakeup.push(endpoint);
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
    #[inline(always)]
    fn head(&mut self, endpoint: u32) -> Option<*const Cell> {
        loop {
            let recv_ring = &self.recv_rings[endpoint as usize];
            let cell = recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout);
            // SAFETY: the lease word, and the sequence numbers of any ring, are atomics in the mapped segment.
            let (is_ready, lease) = unsafe {
                let is_ready = !recv_ring.ring.0.is_null() && recv_ring.consumer.is_ready(&(*cell).sequence);
                // It is loaded second, so a message of another channel is never taken for one of this.
                (is_ready, Lease((*recv_ring.lease_word).load(Relaxed)))
            };
            if lease == recv_ring.lease {
                return is_ready.then_some(cell.cast_const());
            }
            self.follow_lease(endpoint)?;
        }
    }

    /// Switches to the ring that the sender now uses. If that cannot be mapped, it fails the communicator.
    #[cold]
    fn follow_lease(&mut self, endpoint: u32) -> Option<()> {
        let recv_ring = &mut self.recv_rings[endpoint as usize];
        // SAFETY: the lease word is an atomic in the mapped segment.
        let lease = Lease(unsafe { (*recv_ring.lease_word).load(Acquire) });
        let sender = self.context.member_of(endpoint as usize / VCHANNELS);
        let address = lease.ring().map(|index| self.context.segment().rings.item(sender, index)).transpose();
        recv_ring.ring = address.inspect_err(|cause| self.context.fail(cause)).ok()?.map_or(Ring::NONE, Ring);
        (recv_ring.lease, recv_ring.consumer) = (lease, Consumer::starting_at(lease.first_message()));
        Some(())
    }

    /// Prefetches the cell in which the next message will arrive.
    #[inline(always)]
    pub(crate) fn prefetch(&self, endpoint: u32) {
        let recv_ring = &self.recv_rings[endpoint as usize];
        if !recv_ring.ring.0.is_null() {
            prefetch::to_l1(recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout));
        }
    }

    /// Prefetches the cell for the next message, which has `len` bytes.
    #[inline(always)]
    pub(crate) fn prefetch_for_sending(&self, endpoint: u32, len: usize) {
        let send_ring = &self.send_rings[endpoint as usize];
        if !send_ring.ring.0.is_null() {
            let cell = send_ring.ring.cell(send_ring.producer.next(), &self.layout);
            prefetch::range_for_writing(
                cell.cast(),
                HEADER + if len <= self.cell_capacity() { len } else { 0 },
            );
        }
    }

    /// Whether there is no message that can be read.
    pub(crate) fn is_empty(&mut self, endpoint: u32) -> bool {
        self.head(endpoint).is_none()
            || self.recv_rings[endpoint as usize].cma.as_ref().is_some_and(|cma| cma.sender_has_ended)
    }

    /// The tag of the next message.
    pub(crate) fn peek(&mut self, endpoint: u32) -> Option<MatchTag> {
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
        let consumed = self.recv_rings[endpoint as usize].consumed as usize;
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
            Ok(Received::Bytes(data.add(consumed), len - consumed))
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
        let (consumed, state) = (recv_ring.consumed as usize, recv_ring.cma.get_or_insert_default());
        if state.fetched <= consumed {
            let left = len - consumed;
            let piece = match target {
                Some(target) => RecvBuffer { len: left.min(target.len).min(PLACED_PIECE), ..target },
                None => {
                    state.bounce_buffer.resize(left.min(BOUNCE_PIECE), 0);
                    RecvBuffer { data: state.bounce_buffer.as_mut_ptr(), len: state.bounce_buffer.len() }
                }
            };
            let process = self.context.process_of(endpoint as usize / VCHANNELS);
            // SAFETY: the piece lies in the target, or in our own buffer.
            let read = unsafe { cma::read(process, address + consumed as u64, piece.data, piece.len) };
            // A sender that gives up records a failure before it reuses its buffer. So if there is no failure
            // after the read, the bytes were right.
            fence(SeqCst);
            self.context.failure().map_or(Ok(()), Err)?;
            match read {
                // The sender has died or left. Its process watch or the stall detector will report which.
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => {
                    state.sender_has_ended = true;
                    return Ok(Received::Nothing);
                }
                read => read.context("read the buffer of a rank on this node")?,
            }
            if target.is_some() {
                self.consume(endpoint, piece.len);
                return Ok(Received::Placed(piece.len));
            }
            state.fetched = consumed + piece.len;
        }
        let left = state.fetched - consumed;
        Ok(Received::Bytes(state.bounce_buffer[state.bounce_buffer.len() - left..].as_ptr(), left))
    }

    /// Consumes `len` of the bytes that [`receive`](Self::receive) has returned.
    #[inline]
    pub(crate) fn consume(&mut self, endpoint: u32, len: usize) {
        let recv_ring = &mut self.recv_rings[endpoint as usize];
        recv_ring.consumed += len as u32;
        let cell = recv_ring.ring.cell(recv_ring.consumer.next(), &self.layout);
        // SAFETY: `receive` has returned this message, so its cell is published and belongs to this rank.
        let (marked, reference) = unsafe { ((*cell).len, cell.add(1).cast::<u64>().read()) };
        let whole = marked & !CMA;
        if recv_ring.consumed < whole {
            return;
        }
        (recv_ring.consumed, recv_ring.cma) = (0, None);
        // The cell is released first. The sender takes back the chunks of unreleased cells if this rank dies.
        self.release(endpoint, whole as usize);
        if marked & CMA == 0 && whole as usize > self.cell_capacity() && reference & TRANSFERS_OWNERSHIP != 0
        {
            lock(&self.context.segment().send_buffers).pool.adopt(reference as u32);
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
        if self.send_rings[endpoint as usize].ring.0.is_null() && !self.lease(endpoint) {
            return false;
        }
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
    pub(crate) fn read_cell(&mut self, endpoint: u32, tag: &MatchTag, len: usize) -> InlinePeek {
        // SAFETY: the head of a ring has been published and not released.
        unsafe { peek_inline(self.head(endpoint), tag, len) }
    }

    /// Wakes the ranks that have been sent a message, or given room, since the last time.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if !self.needs_wakeup.is_empty() {
            WakeFlag::fence_before_wake();
            for endpoint in self.needs_wakeup.drain(..) {
                self.context.wake_if_asleep(endpoint as usize / VCHANNELS);
            }
        }
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        if self.context.slot.is_inherited() || !self.return_idle_rings() {
            return;
        }
        let unread = self.send_rings.iter_mut().enumerate();
        let unread = unread.filter_map(|(endpoint, send_ring)| Some((endpoint, send_ring.take_ring()?)));
        lock(&self.context.slot.unread_rings).extend(unread);
    }
}
