//! The host's end of `kernels/proxy_put.cu`: one-sided calls between ranks that do not map each other's windows.
//!
//! ```text
//!  proxy_put -> FIFO -> proxy thread == active message ==> proxy thread -> FIFO -> proxy_wait
//! ```
//!
//! The target's proxy thread takes each chunk at once, so a put never waits for the target's program. It keeps
//! the chunk in host memory until a kernel waits for the put's signal. That kernel copies it into the window.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_core::sync::lock;
use allfold_engine::{Awaited, PolledWait};
use allfold_gpu_runtime::ActiveMessages;

use crate::layout::{Flag128, ProxyFifo, PutHeader, Staging};

/// The most chunks that are on their way out.
const MOST_SENDS: usize = 8;
/// Polling the network takes a system call. After this long without a put, it is done only that often.
const IDLE_INTERVAL: Duration = Duration::from_millis(1);

/// The windows that have been deregistered. A put into one of them can still be waiting, if its signal was never
/// taken. Only the waits that were enqueued earlier may apply it.
#[derive(Default)]
pub(crate) struct DeregisteredWindows(Mutex<BTreeMap<u64, Deregistered>>);

struct Deregistered {
    /// How many windows had been deregistered before it.
    earlier: u32,
    /// Whether the launches before that have all run. A graph's waits have no other way to know of it.
    is_unused: bool,
}

/// Drop it once the launches before a deregistration have run.
pub(crate) struct LastUse(Arc<DeregisteredWindows>, u64);

impl Drop for LastUse {
    fn drop(&mut self) {
        lock(&self.0.0).entry(self.1).and_modify(|window| window.is_unused = true);
    }
}

impl DeregisteredWindows {
    pub(crate) fn add(self: &Arc<Self>, window: u64) -> LastUse {
        let mut windows = lock(&self.0);
        let earlier = windows.len() as u32;
        windows.insert(window, Deregistered { earlier, is_unused: false });
        LastUse(self.clone(), window)
    }

    pub(crate) fn count(&self) -> u32 {
        lock(&self.0).len() as u32
    }

    /// Whether `window` is gone for a wait that was made after `count` deregistrations.
    fn is_gone(&self, window: u64, count: u32) -> bool {
        lock(&self.0).get(&window).is_some_and(|window| window.earlier < count || window.is_unused)
    }
}

/// What a kernel waits for.
#[derive(Clone, Copy)]
pub(crate) struct SignalWait {
    pub peer: usize,
    pub signals: u32,
    /// How many windows had been deregistered when the call was made. Puts into those are dropped.
    pub deregistered: u32,
}

impl SignalWait {
    /// As a flag carries it: 48 bits in each half, of which the peer takes 16.
    pub(crate) fn pack(self) -> Flag128 {
        let peer = self.peer as u64;
        [
            u64::from(self.signals) << 32 | (peer & 0xffff) << 16,
            u64::from(self.deregistered) << 32 | peer & 0xffff_0000,
        ]
    }

    fn unpack([low, high]: Flag128) -> Self {
        let peer = low >> 16 & 0xffff | high & 0xffff_0000;
        Self { peer: peer as usize, signals: (low >> 32) as u32, deregistered: (high >> 32) as u32 }
    }
}

pub(super) struct PutServer<'a> {
    comm: &'a Communicator,
    messages: ActiveMessages<'a>,
    outgoing: &'a ProxyFifo,
    incoming: &'a ProxyFifo,
    deregistered: &'a DeregisteredWindows,
    /// Totals since start-up: chunks out of the GPU, chunks into it, and waits that have begun.
    taken: u32,
    given: u32,
    waits: u32,
    /// How many puts have left the GPU, and how many waits have begun, together.
    calls: u64,
    /// By sender: the chunks that no kernel has asked for yet, each with its header.
    arrived: BTreeMap<usize, VecDeque<Vec<u8>>>,
    /// The current wait, with the signals that it still lacks.
    wait: Option<(SignalWait, PolledWait)>,
    last_poll: Instant,
    last_arrival: Instant,
}

impl<'a> PutServer<'a> {
    pub(super) fn new(
        comm: &'a Communicator,
        staging: &'a Staging,
        deregistered: &'a DeregisteredWindows,
    ) -> Self {
        Self {
            comm,
            messages: ActiveMessages::new(comm),
            outgoing: &staging.outgoing_puts,
            incoming: &staging.incoming_puts,
            deregistered,
            taken: 0,
            given: 0,
            waits: 0,
            calls: 0,
            arrived: BTreeMap::new(),
            wait: None,
            last_poll: Instant::now(),
            last_arrival: Instant::now(),
        }
    }

    pub(super) fn calls_begun(&self) -> u64 {
        self.calls
    }

    /// Whether no chunk is partly sent or partly received.
    pub(super) fn is_idle(&self) -> bool {
        self.messages.is_idle()
    }

    /// Returns whether it has made progress.
    pub(super) fn advance(&mut self) -> Result<bool> {
        Ok(self.send_chunk()? | self.receive_chunks()? | self.serve_wait()?)
    }

    fn send_chunk(&mut self) -> Result<bool> {
        let (parity, next) = (self.taken as usize % 2, self.taken.wrapping_add(1));
        if self.outgoing.filled[parity].raised(next).is_none() || self.messages.pending_sends() >= MOST_SENDS
        {
            return Ok(false);
        }
        let (slot, mut chunk) = (self.outgoing.slots[parity].as_ptr(), self.messages.take_buffer());
        // SAFETY: the slot is ours until `drained` says otherwise, and holds a header and that many bytes.
        let header = unsafe {
            let header = slot.cast::<PutHeader>().read();
            chunk.extend_from_slice(std::slice::from_raw_parts(
                slot,
                size_of::<PutHeader>() + header.bytes as usize,
            ));
            header
        };
        self.messages.send(header.peer as usize, chunk)?;
        self.taken = next;
        self.calls += u64::from(header.is_last);
        self.outgoing.drained.set_count(next);
        Ok(true)
    }

    fn receive_chunks(&mut self) -> Result<bool> {
        let now = Instant::now();
        let is_active = self.wait.is_some() || !self.is_idle() || now - self.last_arrival < IDLE_INTERVAL;
        if !is_active && now - self.last_poll < IDLE_INTERVAL {
            return Ok(false);
        }
        self.last_poll = now;
        let chunks = self.messages.poll()?;
        let has_any = !chunks.is_empty();
        for (sender, mut chunk) in chunks {
            // A signal that is kept for long must not hold the buffer of a whole chunk.
            chunk.shrink_to(2 * chunk.len());
            self.arrived.entry(sender).or_default().push_back(chunk);
            self.last_arrival = now;
        }
        Ok(has_any)
    }

    /// Gives the waiting kernel its next chunk.
    fn serve_wait(&mut self) -> Result<bool> {
        if let Some(request) = self.incoming.wanted.raised(self.waits.wrapping_add(1)) {
            self.waits = self.waits.wrapping_add(1);
            self.calls += 1;
            self.wait = Some((SignalWait::unpack(request), PolledWait::begin()));
        }
        let has_room = self.given.wrapping_sub(self.incoming.drained.count()) < 2;
        let Some((wait, stall)) = self.wait.as_mut().filter(|_| has_room) else { return Ok(false) };
        let Some(chunk) = self.arrived.get_mut(&wait.peer).and_then(VecDeque::pop_front) else {
            stall.check(raw::engine(self.comm), "a wait for its signal", Awaited::Rank(wait.peer))?;
            return Ok(false);
        };
        *stall = PolledWait::begin();
        let (header, data) = chunk.split_at(size_of::<PutHeader>());
        let mut header: PutHeader = bytemuck::pod_read_unaligned(header);
        wait.signals -= header.is_last;
        header.is_last = u32::from(wait.signals == 0);
        if self.deregistered.is_gone(header.window, wait.deregistered) {
            header.bytes = 0;
        }
        let parity = self.given as usize % 2;
        let slot = self.incoming.slots[parity].as_ptr().cast::<PutHeader>();
        // SAFETY: the kernel has drained the slot, and the chunk has come out of a slot of the same size.
        unsafe {
            slot.write(header);
            slot.add(1).cast::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len());
        }
        self.given = self.given.wrapping_add(1);
        self.incoming.filled[parity].raise([0, 0], self.given);
        self.wait.take_if(|(wait, _)| wait.signals == 0);
        self.messages.recycle(chunk);
        Ok(true)
    }
}

#[test]
fn a_wait_passes_through_a_flag() {
    let packed = SignalWait { peer: 0x0123_4567, signals: u32::MAX - 1, deregistered: u32::MAX }.pack();
    let SignalWait { peer, signals, deregistered } = SignalWait::unpack(packed.map(|half| half & !0xffff));
    assert_eq!((peer, signals, deregistered), (0x0123_4567, u32::MAX - 1, u32::MAX));
}
