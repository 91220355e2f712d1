//! The target's side of the proxy: from a batch that has arrived to the kernel that applies it, and the reply.
//!
//! That kernel cannot start while the program's grid fills the GPU, and the grid may be waiting for the
//! batch. So an overdue batch is also offered to the waiting threads. Whoever claims it first applies it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_core::{Result, error};
use allfold_gpu::Context;
use allfold_gpu_runtime::{ActiveMessages, HostMemory, HostMessage, Poller};

use super::batch::{self, BatchHeader};
use super::direct::{DirectLinks, Role};
use super::launcher::Launcher;
use crate::kernels::Kernels;
use crate::layout::{STAGING_SLOTS, StagingSlot};
use crate::monitor::KernelMonitor;

/// Longer than a time slice, since one thread applies a batch far more slowly than the kernel.
const OVERDUE: Duration = Duration::from_millis(5);
/// After so many batches a reply is sent unasked, so that their origin can go on sending.
const MOST_UNREPORTED: u64 = super::outbox::MOST_IN_FLIGHT as u64 - 1;

/// Where a batch comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The proxy thread of that PE.
    Pe(usize),
    /// This proxy thread. It writes the results of non-blocking gets, from this ticket on.
    Gets(u64),
}

/// The counts of one PE's batches.
#[derive(Default)]
struct Origin {
    arrived: u64,
    applied: u64,
    /// How many it wants to hear of as soon as they are applied, and how many it has been told of.
    wanted: u64,
    reported: u64,
}

/// A batch in a staging slot.
struct Delivery {
    number: u64,
    source: Source,
    reply_bytes: usize,
    since: Instant,
}

pub(super) struct Inbox {
    /// Declared first, so that its kernels have ended before the staging slots are dropped.
    launcher: Launcher,
    staging: HostMemory,
    monitor: Arc<KernelMonitor>,
    heap_bytes: usize,
    origins: BTreeMap<usize, Origin>,
    /// The batches that have no staging slot yet.
    waiting: VecDeque<(Source, Vec<u8>)>,
    /// Oldest first.
    staged: VecDeque<Delivery>,
    /// The origin and the messages of the direct request that is under way. No batch is staged meanwhile.
    transfers: Option<(usize, Vec<HostMessage>)>,
    /// How many deliveries have been staged, and how many kernels launched.
    deliveries: u64,
    launches: u64,
    /// Whether a delivery has been applied since the latest launch.
    has_applied_since_launch: bool,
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
            staging: HostMemory::new(context, STAGING_SLOTS * size_of::<StagingSlot>())?,
            monitor,
            heap_bytes,
            origins: BTreeMap::new(),
            waiting: VecDeque::new(),
            staged: VecDeque::new(),
            transfers: None,
            deliveries: 0,
            launches: 0,
            has_applied_since_launch: false,
        })
    }

    /// The staging slots, as kernels address them.
    pub(super) fn address(&self) -> u64 {
        self.staging.address(0)
    }

    fn slot(&self, number: u64) -> &StagingSlot {
        // SAFETY: the memory holds so many slots, in which any bits are valid.
        unsafe { &*self.staging.at(number as usize % STAGING_SLOTS * size_of::<StagingSlot>()).cast() }
    }

    /// Queues a batch.
    pub(super) fn add(&mut self, source: Source, batch: Vec<u8>) {
        if let Source::Pe(rank) = source {
            self.origins.entry(rank).or_default().arrived += 1;
        }
        self.waiting.push_back((source, batch));
    }

    /// Replies to `rank` as soon as its batches so far have been applied.
    pub(super) fn promise_reply(&mut self, rank: usize, messages: &mut ActiveMessages<'_>) -> Result<()> {
        let origin = self.origins.entry(rank).or_default();
        origin.wanted = origin.arrived;
        if origin.applied == origin.wanted && origin.reported < origin.wanted {
            send_reply(rank, origin, &[], messages)?;
        }
        Ok(())
    }

    /// Promises that to every PE.
    pub(super) fn promise_all_replies(&mut self, messages: &mut ActiveMessages<'_>) -> Result<()> {
        let ranks: Vec<usize> = self.origins.keys().copied().collect();
        ranks.into_iter().try_for_each(|rank| self.promise_reply(rank, messages))
    }

    /// How many batches of `rank` have been applied. The caller must tell it so.
    pub(super) fn report_to(&mut self, rank: usize) -> u64 {
        let Some(origin) = self.origins.get_mut(&rank) else { return 0 };
        origin.reported = origin.applied;
        origin.applied
    }

    /// Whether every batch that has arrived has been applied.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.staged.is_empty() && self.transfers.is_none()
    }

    /// Whether a direct request is under way.
    pub(super) fn has_transfers(&self) -> bool {
        self.transfers.is_some()
    }

    /// The first ticket of a get whose result has come, but is not in the heap yet.
    pub(super) fn first_unwritten_get(&self) -> Option<u64> {
        let sources = self.staged.iter().map(|it| it.source).chain(self.waiting.iter().map(|it| it.0));
        sources.filter_map(|source| if let Source::Gets(ticket) = source { Some(ticket) } else { None }).min()
    }

    /// Moves the oldest waiting batch into a staging slot, or starts its messages. Returns whether it could.
    pub(super) fn stage(
        &mut self,
        messages: &mut ActiveMessages<'_>,
        direct: Option<&DirectLinks>,
    ) -> Result<bool> {
        if self.staged.len() == STAGING_SLOTS || self.transfers.is_some() {
            return Ok(false);
        }
        let Some((source, bytes)) = self.waiting.pop_front() else { return Ok(false) };
        let header = batch::validate(&bytes, self.heap_bytes).ok_or_else(|| {
            let rank = if let Source::Pe(rank) = source { rank } else { self.monitor.rank() };
            error!(
                InvalidUsage,
                "a GPU call of rank {rank} names a word that is not aligned, or not in the heap"
            )
            .with_rank(rank)
        })?;
        if let (Some(request), Source::Pe(rank)) = (batch::direct_request(&bytes, &header), source) {
            if !self.staged.is_empty() {
                self.waiting.push_front((source, bytes));
                return Ok(false);
            }
            let (direct, (_, transfers)) =
                (direct.expect("all PEs agree on it"), self.transfers.insert((rank, Vec::new())));
            // SAFETY: `validate` has checked the range.
            return unsafe { direct.start(&request, (Role::Target, rank), transfers) }.map(|()| true);
        }
        self.deliveries += 1;
        let (number, slot) = (self.deliveries, self.slot(self.deliveries));
        // SAFETY: the slot's previous delivery has been applied.
        unsafe { (&mut *slot.batch.get())[..bytes.len()].copy_from_slice(&bytes) };
        let posted = (number % (1 << 24)) | u64::from(header.count) << 24 | u64::from(header.requests) << 40;
        // Acquired by the header's `read_delivery`.
        slot.posted.store(posted, Release);
        let reply_bytes = header.reply_bytes as usize;
        self.staged.push_back(Delivery { number, source, reply_bytes, since: Instant::now() });
        messages.recycle(bytes);
        Ok(true)
    }

    /// Sees to it that a kernel runs for the staged batches, and offers the oldest to waiting threads if it is overdue.
    pub(super) fn dispatch(&mut self) {
        let (Some(oldest), status) = (self.staged.front(), self.monitor.status()) else { return };
        if status.ended.load(Relaxed) == self.launches {
            self.launches += 1;
            self.has_applied_since_launch = false;
            self.launcher.launch(self.launches);
        }
        // A waiting thread has overtaken the kernel, which still has not started.
        let is_starved = self.has_applied_since_launch && status.started.load(Relaxed) < self.launches;
        if is_starved || oldest.since.elapsed() > OVERDUE {
            // Acquired by the header's `has_failed`.
            status.offered.store(oldest.number, Release);
        }
    }

    /// Frees the oldest staging slot if its batch has been applied, and replies if that is due. Returns whether it has.
    pub(super) fn take_applied(&mut self, messages: &mut ActiveMessages<'_>) -> Result<bool> {
        let Some(&Delivery { number, source, reply_bytes, .. }) = self.staged.front() else {
            return Ok(false);
        };
        let slot = self.slot(number);
        // Acquires the header's `finish`.
        if slot.applied.load(Acquire) != slot.posted.load(Relaxed) {
            return Ok(false);
        }
        // SAFETY: whoever claimed the batch has finished with the slot, and only `stage` hands it out again.
        let results = unsafe { &(&*slot.results.get())[..reply_bytes] };
        self.staged.pop_front();
        self.has_applied_since_launch = true;
        if let Source::Pe(rank) = source {
            count_applied(rank, self.origins.entry(rank).or_default(), results, messages)?;
        }
        Ok(true)
    }

    /// Makes progress on the direct request, and returns whether it has ended.
    pub(super) fn poll_transfers(
        &mut self,
        poller: &mut Poller,
        messages: &mut ActiveMessages<'_>,
    ) -> Result<bool> {
        let Some((rank, transfers)) = &mut self.transfers else { return Ok(false) };
        if !poller.poll(transfers)? {
            return Ok(false);
        }
        count_applied(*rank, self.origins.entry(*rank).or_default(), &[], messages)?;
        self.transfers = None;
        Ok(true)
    }
}

/// Notes that a batch of `rank` has been applied, and replies if that is due.
fn count_applied(
    rank: usize,
    origin: &mut Origin,
    results: &[u8],
    messages: &mut ActiveMessages<'_>,
) -> Result<()> {
    origin.applied += 1;
    let is_due = origin.applied == origin.wanted || origin.applied >= origin.reported + MOST_UNREPORTED;
    if is_due || !results.is_empty() { send_reply(rank, origin, results, messages) } else { Ok(()) }
}

fn send_reply(
    rank: usize,
    origin: &mut Origin,
    results: &[u8],
    messages: &mut ActiveMessages<'_>,
) -> Result<()> {
    origin.reported = origin.applied;
    let mut reply = messages.take_buffer();
    reply.extend_from_slice(bytemuck::bytes_of(&BatchHeader::bare(false, origin.applied)));
    reply.extend_from_slice(results);
    messages.send(rank, reply)
}
