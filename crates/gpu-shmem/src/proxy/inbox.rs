//! The target's side of the proxy: from the receive buffers to the kernel that applies a batch, and the
//! reply.
//!
//! That kernel cannot start while the program's grid fills the GPU, and the grid may be waiting for the
//! batch. So an overdue batch is also offered to the waiting threads. Whoever claims it first applies it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_core::{Result, error};
use allfold_gpu::Context;
use allfold_gpu_coll::HostMemory;

use super::batch::{self, BATCH_BYTES};
use super::launcher::Launcher;
use super::{Message, RecvBuffers};
use crate::kernels::Kernels;
use crate::layout::Delivery;
use crate::monitor::KernelMonitor;

/// How many batches the GPU can have at once. A staging slot holds one batch, its reply, and a flag that says
/// it has been applied.
const STAGING_SLOTS: usize = 4;
const REPLY_AT: usize = BATCH_BYTES;
const APPLIED_AT: usize = 2 * BATCH_BYTES;
/// Longer than a time slice, since one thread applies a batch far more slowly than the kernel.
const OVERDUE: Duration = Duration::from_millis(5);

pub(super) struct Inbox {
    /// Declared first, so that its kernels have ended before the staging slots are dropped.
    launcher: Launcher,
    monitor: Arc<KernelMonitor>,
    heap_bytes: usize,
    /// The PEs whose batches are still in their receive buffers.
    waiting: VecDeque<usize>,
    free: Vec<HostMemory>,
    /// In the order of their numbers.
    busy: VecDeque<Busy>,
    /// The number of the latest delivery.
    latest: u64,
    /// The latest delivery that has been applied, among those that were given a kernel.
    applied_with_kernel: u64,
}

/// A batch in a staging slot.
struct Busy {
    staging_slot: HostMemory,
    delivery: Delivery,
    sender: usize,
    reply_bytes: usize,
    since: Instant,
    has_kernel: bool,
}

fn applied(staging_slot: &HostMemory) -> &AtomicU32 {
    // SAFETY: the word is in the staging slot, and is only ever used atomically.
    unsafe { AtomicU32::from_ptr(staging_slot.at(APPLIED_AT).cast()) }
}

impl Inbox {
    pub(super) fn new(
        context: Context,
        monitor: Arc<KernelMonitor>,
        kernels: &Kernels,
        heap_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            launcher: Launcher::start(context, monitor.health.clone(), kernels)?,
            monitor,
            heap_bytes,
            waiting: VecDeque::new(),
            free: (0..STAGING_SLOTS)
                .map(|_| HostMemory::new(context, APPLIED_AT + 4))
                .collect::<Result<_>>()?,
            busy: VecDeque::new(),
            latest: 0,
            applied_with_kernel: 0,
        })
    }

    /// Notes that a batch from `rank` has arrived.
    pub(super) fn expect(&mut self, rank: usize) {
        self.waiting.push_back(rank);
    }

    /// Whether every batch that has arrived has been replied to.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.busy.is_empty()
    }

    /// Moves the oldest waiting batch into a staging slot, and returns whether it could.
    pub(super) fn deliver(&mut self, buffers: &RecvBuffers) -> Result<bool> {
        let Some(&rank) = self.waiting.front() else { return Ok(false) };
        // It stays in the list until the end: dropping it on an error would wait for the kernels.
        let Some(staging_slot) = self.free.last() else { return Ok(false) };
        self.waiting.pop_front();
        // SAFETY: the batch has arrived, and the slice is gone before we reply.
        let bytes = unsafe { buffers.read(rank, Message::Batch) };
        let header = batch::validate(bytes, self.heap_bytes).ok_or_else(|| {
            error!(
                InvalidUsage,
                "a GPU call of rank {rank} names a word that is not aligned, or not in the heap"
            )
            .with_rank(rank)
        })?;
        applied(staging_slot).store(0, Relaxed);
        self.latest += 1;
        let delivery = Delivery {
            requests: staging_slot.address(header.requests as usize),
            data: staging_slot.address(0),
            results: staging_slot.address(REPLY_AT),
            applied: staging_slot.address(APPLIED_AT),
            number: self.latest,
            count: header.count,
        };
        // SAFETY: the staging slot is free, and has room for any batch.
        unsafe { staging_slot.at(0).copy_from(bytes.as_ptr(), header.len()) };
        let (reply_bytes, since) = (header.reply_bytes as usize, Instant::now());
        let fill = |staging_slot| Busy {
            staging_slot,
            delivery,
            sender: rank,
            reply_bytes,
            since,
            has_kernel: false,
        };
        self.busy.extend(self.free.pop().map(fill));
        Ok(true)
    }

    /// Launches a kernel for each staged batch, and offers the oldest to waiting threads if it is overdue.
    pub(super) fn dispatch(&mut self) {
        let Some(oldest) = self.busy.front() else { return };
        // A waiting thread has overtaken a kernel that still has not started. More would only queue up.
        let is_starved = self.monitor.status().started.load(Relaxed) < self.applied_with_kernel;
        if is_starved || oldest.since.elapsed() > OVERDUE {
            self.offer(oldest.delivery);
        }
        for busy in self.busy.iter_mut().filter(|busy| !is_starved && !busy.has_kernel) {
            // SAFETY: `batch::validate` has checked all that the kernel touches, and only `reply` frees the
            // staging slot.
            unsafe { self.launcher.launch(busy.delivery) };
            busy.has_kernel = true;
        }
    }

    /// Lets any waiting thread claim `delivery`, which is the oldest.
    fn offer(&self, delivery: Delivery) {
        let status = self.monitor.status();
        if status.offered.load(Relaxed) != delivery.number {
            // SAFETY: only a thread that has claimed the offer reads it, and the last offer has been applied.
            unsafe { status.overdue.get().write(delivery) };
            // Acquired by the header's `has_failed`.
            status.offered.store(delivery.number, Release);
        }
    }

    /// Replies to the oldest batch if it has been applied, and returns whether it has.
    pub(super) fn reply(&mut self, buffers: &RecvBuffers) -> Result<bool> {
        // Acquires the last fence of the kernel `deliver`, or of `apply_overdue`.
        let is_applied = self.busy.front().is_some_and(|busy| applied(&busy.staging_slot).load(Acquire) != 0);
        if !is_applied {
            return Ok(false);
        }
        let done = self.busy.pop_front().expect("it has just been seen");
        if done.has_kernel {
            self.applied_with_kernel = done.delivery.number;
        }
        // SAFETY: whoever claimed the batch has finished with the staging slot.
        let reply = unsafe { std::slice::from_raw_parts(done.staging_slot.at(REPLY_AT), done.reply_bytes) };
        let sent = buffers.send(done.sender, Message::Reply, reply);
        self.free.push(done.staging_slot);
        sent.map(|()| true)
    }
}
