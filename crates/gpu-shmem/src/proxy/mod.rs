//! The proxy thread, which carries kernels' requests to the heaps that they cannot address, or cannot update
//! atomically.
//!
//! Requests for one PE are sent together as a *batch*, into that PE's receive buffer in host memory. There a
//! short kernel applies them, so that atomics are atomic against running kernels, and a *reply* returns what
//! they read.
//!
//! ```text
//!  kernel -> request queue -> Outbox == batch ==> Inbox -> staging slot -> kernel `deliver`
//!  kernel <- request queue <- Outbox <== reply == Inbox <- staging slot <-'
//! ```
//!
//! A PE has at most one batch in flight to each other PE. That keeps requests in order, and those that arrive
//! meanwhile go in the next batch.

mod batch;
mod inbox;
mod launcher;
mod outbox;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::{Backoff, Context as _, Result};
use allfold_gpu::Context;
use allfold_gpu_coll::supervise;
use allfold_shmem::{Completion, HeapSize, SymmetricMemory};
use allfold_transport::{AmoOp, Atomic};

use crate::kernels::Kernels;
use crate::monitor::KernelMonitor;
use batch::BATCH_BYTES;
use inbox::Inbox;
use outbox::Outbox;

/// How long a proxy that is stopping waits for the replies of a PE that is alive.
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Proxy {
    slots: u64,
    stops: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Collective over `proxy_comm`, which nothing else may call. `kernels` must outlive the proxy.
    pub(crate) fn new(
        proxy_comm: Arc<Communicator>,
        context: Context,
        monitor: Arc<KernelMonitor>,
        kernels: &Kernels,
        heap_bytes: usize,
    ) -> Result<Self> {
        let (mut outbox, mut inbox) =
            (Outbox::new(context)?, Inbox::new(context, monitor.clone(), kernels, heap_bytes)?);
        let (slots, stops) = (outbox.address(), Arc::new(AtomicBool::new(false)));
        let stopped = stops.clone();
        let serve = move || {
            let mut buffers = None;
            supervise("proxy", &[&monitor.health, raw::health(&proxy_comm)], || {
                let (buffers, mut backoff) =
                    (buffers.insert(RecvBuffers::new(&proxy_comm)?), Backoff::yielding());
                while !stopped.load(Relaxed) {
                    monitor.check()?;
                    backoff.after_poll(progress(buffers, &mut outbox, &mut inbox, &monitor)?);
                }
                drain(buffers, &mut outbox, &mut inbox, &monitor)
            });
            drop(buffers);
            // After a failure, kernels may still be using the slots.
            while !stopped.load(Relaxed) {
                std::thread::park();
            }
        };
        let thread = std::thread::Builder::new().name("allfold-proxy".into()).spawn(serve);
        Ok(Self { slots, stops, thread: Some(thread.context("start a thread")?) })
    }

    /// The address of the request queue, as kernels see it.
    pub(crate) fn slots(&self) -> u64 {
        self.slots
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stops.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

/// Completes the requests of kernels that have ended. Other PEs may be waiting for them, as for the flags of
/// a kernel's last barrier.
fn drain(
    buffers: &RecvBuffers,
    outbox: &mut Outbox,
    inbox: &mut Inbox,
    monitor: &KernelMonitor,
) -> Result<()> {
    let (proxy_comm, start) = (raw::health(buffers.memory.world()), Instant::now());
    let mut backoff = Backoff::yielding();
    while start.elapsed() < DRAIN_TIME {
        monitor.check()?;
        let moved = progress(buffers, outbox, inbox, monitor)?;
        if !moved && inbox.is_idle() && outbox.targets().all(|rank| proxy_comm.has_departed(rank)) {
            break;
        }
        backoff.after_poll(moved);
    }
    Ok(())
}

/// Makes all the progress that it can, and returns whether there was any.
fn progress(
    buffers: &RecvBuffers,
    outbox: &mut Outbox,
    inbox: &mut Inbox,
    monitor: &KernelMonitor,
) -> Result<bool> {
    let mut moved = false;
    buffers.each_arrival(|rank, message| {
        moved = true;
        match message {
            Message::Batch => inbox.expect(rank),
            Message::Reply => outbox.take_reply(rank, buffers)?,
        }
        Ok(())
    })?;
    moved |= inbox.reply(buffers)? | inbox.deliver(buffers)? | outbox.collect();
    inbox.dispatch();
    outbox.send(buffers)?;
    outbox.publish(monitor.status());
    Ok(moved)
}

#[derive(Clone, Copy)]
enum Message {
    Batch,
    Reply,
}

/// Every PE's receive buffers, in a symmetric heap in host memory. A bitmap of the full buffers is followed
/// by two buffers for each PE: one for its batch and one for its reply. Untouched buffers cost no memory.
struct RecvBuffers {
    memory: SymmetricMemory,
    words: usize,
}

impl RecvBuffers {
    const CALL: &'static str = "a kernel's request";

    fn new(proxy_comm: &Communicator) -> Result<Self> {
        let words = (2 * proxy_comm.size()).div_ceil(64);
        let bytes = (8 * words).next_multiple_of(BATCH_BYTES) + 2 * proxy_comm.size() * BATCH_BYTES;
        Ok(Self {
            memory: SymmetricMemory::new(proxy_comm, HeapSize { bytes, variable: "the number of PEs" })?,
            words,
        })
    }

    /// The start of this PE's receive buffer for what `rank` sends.
    fn recv_buffer(&self, rank: usize, message: Message) -> *mut u8 {
        let offset =
            (8 * self.words).next_multiple_of(BATCH_BYTES) + (2 * rank + message as usize) * BATCH_BYTES;
        self.memory.heap().own().wrapping_add(offset)
    }

    /// The whole receive buffer that holds what `rank` has sent.
    ///
    /// # Safety
    /// The message must have arrived. The slice must be gone before this PE sends what lets `rank` write
    /// there again.
    unsafe fn read(&self, rank: usize, message: Message) -> &[u8] {
        // SAFETY: the buffer has this size, and `rank` does not write to it again while the slice lives.
        unsafe { std::slice::from_raw_parts(self.recv_buffer(rank, message), BATCH_BYTES) }
    }

    fn send(&self, rank: usize, message: Message, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= BATCH_BYTES);
        let own = self.memory.world().rank();
        let bit = 2 * own + message as usize;
        let (word, mask) = (self.memory.heap().own().wrapping_add(bit / 64 * 8), 1u64 << (bit % 64));
        // SAFETY: the target's buffer is empty, and `bytes` have been read when the put returns.
        unsafe {
            self.memory.put(
                Self::CALL,
                self.recv_buffer(own, message),
                bytes.as_ptr(),
                bytes.len(),
                rank,
                Completion::Local,
            )?;
            self.memory.atomic(
                Self::CALL,
                word,
                Atomic::of(AmoOp::Or, mask, 0),
                None,
                rank,
                Completion::Local,
            )
        }
    }

    fn each_arrival(&self, mut take: impl FnMut(usize, Message) -> Result<()>) -> Result<()> {
        raw::engine(self.memory.world()).progress_or_yield()?;
        // SAFETY: the words are at the heap's start, and are only ever used atomically.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.memory.heap().own().cast(), self.words) };
        for (index, word) in words.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
            // Acquires the `Atomic::apply` that `send` asks for.
            let bits = word.swap(0, Acquire);
            for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
                take((64 * index + bit) / 2, [Message::Batch, Message::Reply][bit % 2])?;
            }
        }
        Ok(())
    }
}
