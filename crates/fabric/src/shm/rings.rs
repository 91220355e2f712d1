//! Channels in shared memory. Each is a ring of cells with one writer and one reader, so no cache
//! line is polled by more than one rank.
//!
//! A cell carries its bytes in one of three ways: in itself; in a chunk of the sender's pool, which
//! one reader keeps or several share; or as a loan of the sender's own buffer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, fence};

use allfold_base::{Context, Result};
use allfold_boot::{Group, agree};

use super::geometry::{Geometry, LINE};
use super::pen::Pen;
use super::pool::{Chunk, Pool};
use super::protocol::{Doorbell, Reader, Writer};
use super::{Node, loan};
use crate::message::LANES;
use crate::{Arrival, Label, Target, copy_whole};

/// The start of a cell. Bytes follow that hold the message, or a `u64`: the address of a loan,
/// or the number of a chunk, with [`GIFT`] if the reader is to keep it.
#[repr(C)]
struct Cell {
    stamp: AtomicU32,
    /// With [`LOAN`] for a loan. Any other message that does not fit the cell is in a chunk.
    len: u32,
    label: Label,
}

const HEADER: usize = size_of::<Cell>();
const LOAN: u32 = 1 << 31;
const GIFT: u64 = 1 << 32;
/// The most chunks that one channel holds. More would only push the first out of cache.
const WINDOW: usize = 8;
/// The kernel's one copy is no faster than our two, so what a channel can hold is not lent.
const SHORTEST_LOAN: usize = 256 << 10;
const LONGEST_LOAN: usize = 1 << 30;
/// Bytes of a loan that are read at once: into place, and into a buffer that should stay in cache.
const PLACED_PIECE: usize = 4 << 20;
const BORROWED_PIECE: usize = 256 << 10;

/// Writes a cell's bytes. The line that the reader polls comes last, so that it changes hands once.
///
/// # Safety
/// `len` bytes fit the cell whose `body` this is, and `data` is readable for as many.
#[inline(always)]
unsafe fn fill(body: *mut u8, data: *const u8, len: usize) {
    const FIRST: usize = 64 - HEADER;
    // SAFETY: the caller's contract.
    unsafe {
        if len > FIRST {
            body.add(FIRST).copy_from_nonoverlapping(data.add(FIRST), len - FIRST);
            body.copy_from_nonoverlapping(data, FIRST);
        } else {
            copy_whole(data, body, len);
        }
    }
}

/// A ring in the shared region.
#[derive(Clone, Copy)]
struct Ring(*mut u8);

impl Ring {
    #[inline]
    fn receipt(&self) -> &AtomicU32 {
        // SAFETY: a ring starts with its receipt, and `Rings` keeps the region mapped.
        unsafe { &*self.0.cast() }
    }

    #[inline]
    fn cell(&self, number: u32, geometry: &Geometry) -> *mut Cell {
        self.0.wrapping_add(LINE + (number & (geometry.cells - 1)) as usize * geometry.cell).cast()
    }
}

struct Outbox {
    ring: Ring,
    writer: Writer,
    /// Messages that hold a chunk, with that chunk, oldest first.
    held: VecDeque<(u32, Chunk)>,
    last_loan: Option<u32>,
    pen: Pen,
}

impl Outbox {
    fn reclaim(&mut self, pool: &mut Pool) {
        self.writer.refresh(self.ring.receipt());
        while let Some(&(_, chunk)) = self.held.front().filter(|(number, _)| self.writer.is_released(*number))
        {
            if !chunk.is_gift {
                pool.let_go(chunk.number);
            }
            self.held.pop_front();
        }
    }
}

struct Inbox {
    ring: Ring,
    reader: Reader,
    /// Bytes of the head message that have been consumed.
    taken: usize,
    /// Part of a loan, which ends `fetched` bytes into it.
    borrowed: Vec<u8>,
    fetched: usize,
    /// Whether the head message is a loan whose lender's process has ended.
    orphaned: bool,
}

/// One rank's ends of its node's channels. A port is `LANES * local rank + lane`.
pub(crate) struct Rings {
    node: Arc<Node>,
    geometry: Geometry,
    outboxes: Vec<Outbox>,
    inboxes: Vec<Inbox>,
    pool: Pool,
    /// The node's first chunk.
    chunks: *mut u8,
    processes: Vec<u32>,
    lends: bool,
    /// Ports whose other end has news, and may be asleep.
    stirred: Vec<u32>,
}

// SAFETY: the pointers lead into the region, which any thread may use.
unsafe impl Send for Rings {}

impl Rings {
    pub(crate) fn new(node: Arc<Node>, group: &dyn Group) -> Result<Self> {
        let (geometry, own, topology) = (node.geometry, node.local_rank, group.topology());
        // Every rank has filled in its presence once this returns.
        agree(group, Ok(()))?;
        let borrowers = agree(group, Ok(loan::can_borrow(&node, topology.local_processes())))?;
        let ring = |from, to, port| Ring(node.memory.at(geometry.ring(from, to, port % LANES)));
        let outbox = |port| Outbox {
            ring: ring(own, port / LANES, port),
            writer: Writer::NEW,
            held: VecDeque::new(),
            last_loan: None,
            pen: Pen::default(),
        };
        let inbox = |port| Inbox {
            ring: ring(port / LANES, own, port),
            reader: Reader::NEW,
            taken: 0,
            borrowed: Vec::new(),
            fetched: 0,
            orphaned: false,
        };
        Ok(Self {
            geometry,
            outboxes: (0..LANES * geometry.ranks).map(outbox).collect(),
            inboxes: (0..LANES * geometry.ranks).map(inbox).collect(),
            pool: Pool::new(own, geometry.ranks, geometry.chunks()),
            chunks: node.memory.at(geometry.pool(0)),
            processes: topology.local_processes().to_vec(),
            lends: topology.local_ranks().iter().all(|&rank| borrowers[rank]),
            stirred: Vec::new(),
            node,
        })
    }

    /// Whether `len` bytes for `ports` are better lent than copied.
    #[inline]
    pub(crate) fn prefers_loan(&self, ports: &[u32], len: usize) -> bool {
        // Several readers would queue for the lock on the lender's page tables.
        len >= SHORTEST_LOAN && self.lends && ports.len() == 1
    }

    /// How many of `wanted` bytes can go to all of `ports` now, as a loan or as a copy.
    #[inline]
    pub(crate) fn room(&mut self, ports: &[u32], wanted: usize, lend: bool) -> Option<usize> {
        if !ports.iter().all(|&port| self.has_cell(port)) {
            return None;
        }
        match wanted {
            _ if lend => Some(wanted.min(LONGEST_LOAN)),
            _ if wanted <= self.geometry.cell - HEADER => Some(wanted),
            _ => self.room_in_pool(ports).map(|room| room.min(wanted)),
        }
    }

    fn room_in_pool(&mut self, ports: &[u32]) -> Option<usize> {
        for &port in ports {
            let outbox = &mut self.outboxes[port as usize];
            if outbox.held.len() >= WINDOW {
                outbox.reclaim(&mut self.pool);
                if outbox.held.len() >= WINDOW {
                    return None;
                }
            }
        }
        if self.pool.is_empty() {
            let holding = self.outboxes.iter_mut().filter(|outbox| !outbox.held.is_empty());
            holding.for_each(|outbox| outbox.reclaim(&mut self.pool));
        }
        if !self.pool.is_empty() {
            return Some(self.geometry.chunk);
        }
        // Other channels may hold their chunks until this one has moved, so it must always be able to.
        let starved = ports.iter().all(|&port| self.outboxes[port as usize].held.is_empty());
        starved.then_some(self.geometry.cell - HEADER)
    }

    /// Sends one message to each of `ports`.
    ///
    /// # Safety
    /// [`room`](Self::room) has just allowed at least `len` bytes with the same `lend`, and `data`
    /// is readable for that many.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        ports: &[u32],
        label: &Label,
        data: *const u8,
        len: usize,
        lend: bool,
    ) {
        if !lend && len <= self.cell_capacity() {
            // SAFETY: the caller's contract.
            return ports.iter().for_each(|&port| unsafe { self.write_cell(port, label, data, len) });
        }
        let chunk = (!lend).then(|| self.pool.take(ports.len()).expect("there was room"));
        if let Some(chunk) = chunk {
            // SAFETY: the chunk is ours, every reader has released it, and `len` fits it.
            unsafe {
                let start = self.chunks.add(self.geometry.chunk_offset(chunk.number as usize));
                match chunk.is_warm {
                    true => copy_whole(data, start, len),
                    false => self.outboxes[ports[0] as usize].pen.write(data, start, len),
                }
            }
        }
        let place =
            chunk.map_or(data as u64, |chunk| u64::from(chunk.number) | if chunk.is_gift { GIFT } else { 0 });
        for &port in ports {
            let outbox = &mut self.outboxes[port as usize];
            let number = outbox.writer.next();
            match chunk {
                Some(chunk) => outbox.held.push_back((number, chunk)),
                None => outbox.last_loan = Some(number),
            }
            let cell = outbox.ring.cell(number, &self.geometry);
            // SAFETY: the reader has released the cell, and looks at nothing but its stamp.
            unsafe {
                cell.add(1).cast::<u64>().write(place);
                ((*cell).len, (*cell).label) = (len as u32 | if lend { LOAN } else { 0 }, *label);
                outbox.writer.publish(&(*cell).stamp);
            }
            self.stirred.push(port);
        }
    }

    /// Whether the reader has finished with every loan.
    pub(crate) fn is_repaid(&mut self, port: u32) -> bool {
        let outbox = &mut self.outboxes[port as usize];
        if let Some(number) = outbox.last_loan {
            outbox.writer.refresh(outbox.ring.receipt());
            outbox.last_loan = Some(number).filter(|_| !outbox.writer.is_released(number));
        }
        outbox.last_loan.is_none()
    }

    /// The head message's cell. It is the reader's until it is released.
    #[inline]
    fn head(&self, port: u32) -> Option<*const Cell> {
        let inbox = &self.inboxes[port as usize];
        let cell = inbox.ring.cell(inbox.reader.next(), &self.geometry);
        // SAFETY: the stamp is atomic, and in the region.
        inbox.reader.is_ready(unsafe { &(*cell).stamp }).then_some(cell.cast_const())
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self, port: u32) {
        let inbox = &self.inboxes[port as usize];
        // SAFETY: the stamp is atomic, and in the region.
        let stamp = unsafe { &(*inbox.ring.cell(inbox.reader.next(), &self.geometry)).stamp };
        std::hint::black_box(stamp.load(std::sync::atomic::Ordering::Relaxed));
    }

    /// Whether there is no message that can be read.
    pub(crate) fn is_empty(&self, port: u32) -> bool {
        self.head(port).is_none() || self.inboxes[port as usize].orphaned
    }

    /// The head message's label.
    pub(crate) fn peek(&self, port: u32) -> Option<Label> {
        // SAFETY: the cell is ours.
        self.head(port).map(|cell| unsafe { (*cell).label })
    }

    /// # Safety
    /// `target` is writable.
    #[inline]
    pub(crate) unsafe fn receive(
        &mut self,
        port: u32,
        label: &Label,
        target: Option<Target>,
    ) -> Result<Arrival> {
        let Some(cell) = self.head(port) else { return Ok(Arrival::Nothing) };
        let inbox = &self.inboxes[port as usize];
        // SAFETY: the cell is ours, and so is the chunk that it names.
        unsafe {
            if (*cell).label != *label {
                return Ok(Arrival::Foreign((*cell).label));
            }
            let (body, len) = (cell.add(1).cast::<u8>(), ((*cell).len & !LOAN) as usize);
            let data = match (*cell).len & LOAN {
                0 if len <= self.geometry.cell - HEADER => body,
                0 => self.chunks.add(self.geometry.chunk_offset(body.cast::<u64>().read() as u32 as usize)),
                _ => return self.borrow(port, body.cast::<u64>().read(), len, target),
            };
            Ok(Arrival::Bytes(data.add(inbox.taken), len - inbox.taken))
        }
    }

    /// # Safety
    /// `target` is writable.
    unsafe fn borrow(
        &mut self,
        port: u32,
        address: u64,
        len: usize,
        target: Option<Target>,
    ) -> Result<Arrival> {
        let inbox = &mut self.inboxes[port as usize];
        if inbox.fetched <= inbox.taken {
            let left = len - inbox.taken;
            let piece = match target {
                Some(target) => Target { len: left.min(target.len).min(PLACED_PIECE), ..target },
                None => {
                    inbox.borrowed.resize(left.min(BORROWED_PIECE), 0);
                    Target { data: inbox.borrowed.as_mut_ptr(), len: inbox.borrowed.len() }
                }
            };
            let process = self.processes[port as usize / LANES];
            // SAFETY: the piece lies in the target, or in our own buffer.
            let read = unsafe { loan::read(process, address + inbox.taken as u64, piece.data, piece.len) };
            // A lender that gives up records a failure before it reuses its buffer.
            fence(SeqCst);
            self.node.failure().map_or(Ok(()), Err)?;
            match read {
                // The lender has died, as its watcher is about to say, or has left, as an inquiry will.
                Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => {
                    inbox.orphaned = true;
                    return Ok(Arrival::Nothing);
                }
                read => read.context("read the buffer of a rank on this node")?,
            }
            if target.is_some() {
                self.consume(port, piece.len);
                return Ok(Arrival::Placed(piece.len));
            }
            inbox.fetched = inbox.taken + piece.len;
        }
        let left = inbox.fetched - inbox.taken;
        Ok(Arrival::Bytes(inbox.borrowed[inbox.borrowed.len() - left..].as_ptr(), left))
    }

    /// Drops `len` bytes that [`receive`](Self::receive) has shown.
    #[inline]
    pub(crate) fn consume(&mut self, port: u32, len: usize) {
        let inbox = &mut self.inboxes[port as usize];
        inbox.taken += len;
        let cell = inbox.ring.cell(inbox.reader.next(), &self.geometry);
        // SAFETY: a message has been shown, so its cell is ours.
        let (marked, place) = unsafe { ((*cell).len, cell.add(1).cast::<u64>().read()) };
        let whole = (marked & !LOAN) as usize;
        if inbox.taken == whole {
            (inbox.taken, inbox.fetched) = (0, 0);
            if marked & LOAN == 0 && whole > self.cell_capacity() && place & GIFT != 0 {
                self.pool.keep(place as u32);
            }
            self.release(port, whole);
        }
    }

    /// Gives back the head cell, whose message had `len` bytes.
    #[inline(always)]
    pub(crate) fn release(&mut self, port: u32, len: usize) {
        let inbox = &mut self.inboxes[port as usize];
        inbox.reader.release(inbox.ring.receipt());
        // A writer waits for a mere cell only when the ring is full, and hears before it is empty.
        if len > self.geometry.cell - HEADER || inbox.reader.next() & (self.geometry.cells / 2 - 1) == 0 {
            self.stirred.push(port);
        }
    }

    /// The most bytes that a cell holds itself.
    pub(crate) fn cell_capacity(&self) -> usize {
        self.geometry.cell - HEADER
    }

    #[inline(always)]
    pub(crate) fn has_cell(&mut self, port: u32) -> bool {
        let outbox = &mut self.outboxes[port as usize];
        outbox.writer.has_room(self.geometry.cells, outbox.ring.receipt())
    }

    /// Sends a message that fits a cell.
    ///
    /// # Safety
    /// [`has_cell`](Self::has_cell) has just said so, and `data` is readable for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write_cell(&mut self, port: u32, label: &Label, data: *const u8, len: usize) {
        let outbox = &mut self.outboxes[port as usize];
        let cell = outbox.ring.cell(outbox.writer.next(), &self.geometry);
        // SAFETY: the reader has released the cell, and looks at nothing but its stamp.
        unsafe {
            fill(cell.add(1).cast(), data, len);
            ((*cell).len, (*cell).label) = (len as u32, *label);
            outbox.writer.publish(&(*cell).stamp);
        }
        self.stirred.push(port);
    }

    /// If there is a message: its bytes, provided that it has this label and length, which fits a cell.
    #[inline(always)]
    pub(crate) fn read_cell(&self, port: u32, label: &Label, len: usize) -> Option<Option<*const u8>> {
        // SAFETY: the cell is ours.
        self.head(port).map(|cell| unsafe {
            ((*cell).len == len as u32 && (*cell).label == *label).then_some(cell.add(1).cast())
        })
    }

    /// Wakes the ranks that have been sent a message, or given room, since the last time.
    #[inline]
    pub(crate) fn notify(&mut self) {
        if !self.stirred.is_empty() {
            Doorbell::before_ringing();
            self.stirred.drain(..).for_each(|port| self.node.presence(port as usize / LANES).ring());
        }
    }
}
