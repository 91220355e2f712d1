//! The origin's side of the proxy: from the kernels' request queue into batches, and the results back into
//! the queue.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_core::{Result, error};
use allfold_gpu::Context;
use allfold_gpu_coll::HostMemory;

use super::batch::BatchBuilder;
use super::{RecvBuffers, Side};
use crate::layout::{Kind, SLOTS, Slot, Status};

/// How long a batch of puts is held back. A put's signal follows within this time, and would cost a round
/// trip in a batch of its own.
const LINGER: Duration = Duration::from_micros(12);

/// The tickets that one batch covers.
struct PendingBatch {
    /// Its first ticket.
    first: u64,
    /// The tickets that await results, and where those are in the reply.
    questions: Vec<(u64, Range<usize>)>,
    /// While it holds only puts: when to stop waiting for their signal.
    lingers_until: Option<Instant>,
}

pub(super) struct Outbox {
    slots: HostMemory,
    /// The first ticket that is in no batch.
    next: u64,
    /// The batch being built, and the batch in flight, by target PE.
    drafts: BTreeMap<usize, (BatchBuilder, PendingBatch)>,
    sent: BTreeMap<usize, PendingBatch>,
    /// The buffers of earlier batches, whose pages are already faulted in.
    spare: Vec<Vec<u8>>,
}

fn slot(slots: &HostMemory, ticket: u64) -> &Slot {
    // SAFETY: the memory holds so many slots, in which any bits are valid.
    unsafe { &*slots.at(ticket as usize % SLOTS * size_of::<Slot>()).cast() }
}

impl Outbox {
    pub(super) fn new(context: Context) -> Result<Self> {
        let slots = HostMemory::new(context, SLOTS * size_of::<Slot>())?;
        (0..SLOTS as u64).for_each(|ticket| slot(&slots, ticket).sequence.store(4 * ticket, Relaxed));
        Ok(Self { slots, next: 0, drafts: BTreeMap::new(), sent: BTreeMap::new(), spare: Vec::new() })
    }

    pub(super) fn address(&self) -> u64 {
        self.slots.address(0)
    }

    /// Takes requests in the order of their tickets, until one does not fit its batch. Returns whether there
    /// were any.
    pub(super) fn collect(&mut self) -> bool {
        let first = self.next;
        for ticket in first..first + SLOTS as u64 {
            let slot = slot(&self.slots, ticket);
            // Acquires the fence in the header's `submit`.
            if slot.sequence.load(Acquire) != 4 * ticket + 1 {
                break;
            }
            // SAFETY: the slot is ours until we change its sequence number.
            let (request, payload) = unsafe { (*slot.request.get(), &*slot.payload.get()) };
            let fresh = || {
                (
                    BatchBuilder::new(self.spare.pop().unwrap_or_default()),
                    PendingBatch {
                        first: ticket,
                        questions: Vec::new(),
                        lingers_until: Some(Instant::now() + LINGER),
                    },
                )
            };
            let (draft, pending_batch) = self.drafts.entry(request.pe as usize).or_insert_with(fresh);
            pending_batch.lingers_until.take_if(|_| request.kind != Kind::Put as u32);
            match draft.add(request, payload) {
                None => break,
                Some(answer) if request.fetches != 0 => pending_batch.questions.push((ticket, answer)),
                // Acquired by `has_sequence` in the header's `submit`.
                Some(_) => slot.sequence.store(4 * (ticket + SLOTS as u64), Release),
            }
            self.next += 1;
        }
        self.next != first
    }

    /// Sends a batch to each PE that has replied to the previous one.
    pub(super) fn send(&mut self, buffers: &RecvBuffers<'_>) -> Result<()> {
        let is_due = |rank, pending_batch: &PendingBatch| {
            !self.sent.contains_key(rank) && pending_batch.lingers_until < Some(Instant::now())
        };
        let due: Vec<usize> = self
            .drafts
            .iter()
            .filter(|(rank, (_, pending_batch))| is_due(rank, pending_batch))
            .map(|it| *it.0)
            .collect();
        for (rank, (draft, pending_batch)) in due.iter().filter_map(|rank| self.drafts.remove_entry(rank)) {
            self.sent.insert(rank, pending_batch);
            let batch = draft.seal();
            buffers.send(rank, Side::Batch, &batch)?;
            self.spare.push(batch);
        }
        Ok(())
    }

    /// Copies the results in the reply from `rank` into the slots that await them.
    pub(super) fn settle(&mut self, rank: usize, buffers: &RecvBuffers<'_>) -> Result<()> {
        let pending_batch = self.sent.remove(&rank);
        let pending_batch = pending_batch
            .ok_or_else(|| error!(Mismatch, "rank {rank} replied to no request").with_rank(rank))?;
        for (ticket, place) in pending_batch.questions {
            let slot = slot(&self.slots, ticket);
            // SAFETY: the reply has arrived, and the slot is ours until we change its sequence number.
            unsafe {
                (&mut *slot.payload.get())[..place.len()]
                    .copy_from_slice(&buffers.read(rank, Side::Reply)[place])
            };
            // Acquired by `has_sequence` in the header's `submit`.
            slot.sequence.store(4 * ticket + 2, Release);
        }
        Ok(())
    }

    /// Tells the kernels which tickets have taken effect.
    pub(super) fn publish(&self, status: &Status) {
        let open = self.sent.values().chain(self.drafts.values().map(|(_, pending_batch)| pending_batch));
        let completed = open.map(|pending_batch| pending_batch.first).min().unwrap_or(self.next);
        if status.completed.load(Relaxed) != completed {
            // Acquired by the header's `await_requests`.
            status.completed.store(completed, Release);
        }
    }
}
