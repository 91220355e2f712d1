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
use super::{Message, RecvBuffers};
use crate::layout::{Kind, SLOTS, Slot, Status};

/// How long a batch of puts is held back. A put's signal follows within this time, and would cost a round
/// trip in a batch of its own.
const LINGER: Duration = Duration::from_micros(12);

/// The tickets that one batch covers.
struct PendingBatch {
    /// Its first ticket.
    first: u64,
    /// Its requests that await results.
    reads: Vec<OutstandingRead>,
    /// While it holds only puts: when to stop waiting for their signal.
    lingers_until: Option<Instant>,
}

struct OutstandingRead {
    ticket: u64,
    /// Where its result is in the reply.
    result: Range<usize>,
}

pub(super) struct Outbox {
    slots: HostMemory,
    /// The first ticket that is in no batch.
    next: u64,
    /// The batch being built, and the batch in flight, by target PE.
    building: BTreeMap<usize, (BatchBuilder, PendingBatch)>,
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
        for ticket in 0..SLOTS as u64 {
            slot(&slots, ticket).sequence.store(4 * ticket, Relaxed);
        }
        Ok(Self { slots, next: 0, building: BTreeMap::new(), sent: BTreeMap::new(), spare: Vec::new() })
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
                        reads: Vec::new(),
                        lingers_until: Some(Instant::now() + LINGER),
                    },
                )
            };
            let (builder, pending) = self.building.entry(request.pe as usize).or_insert_with(fresh);
            if request.kind != Kind::Put as u32 {
                pending.lingers_until = None;
            }
            match builder.add(request, payload) {
                None => break,
                Some(result) if request.fetches != 0 => {
                    pending.reads.push(OutstandingRead { ticket, result })
                }
                // Acquired by `has_sequence` in the header's `submit`.
                Some(_) => slot.sequence.store(4 * (ticket + SLOTS as u64), Release),
            }
            self.next += 1;
        }
        self.next != first
    }

    /// Sends a batch to each PE that has replied to the previous one.
    pub(super) fn send(&mut self, buffers: &RecvBuffers) -> Result<()> {
        let is_due = |rank, pending: &PendingBatch| {
            !self.sent.contains_key(rank) && pending.lingers_until < Some(Instant::now())
        };
        let due: Vec<usize> = self
            .building
            .iter()
            .filter(|(rank, (_, pending))| is_due(rank, pending))
            .map(|it| *it.0)
            .collect();
        for (rank, (builder, pending)) in due.iter().filter_map(|rank| self.building.remove_entry(rank)) {
            self.sent.insert(rank, pending);
            let batch = builder.seal();
            buffers.send(rank, Message::Batch, &batch)?;
            self.spare.push(batch);
        }
        Ok(())
    }

    /// Copies the results in the reply from `rank` into the slots that await them.
    pub(super) fn take_reply(&mut self, rank: usize, buffers: &RecvBuffers) -> Result<()> {
        let pending = self.sent.remove(&rank);
        let pending =
            pending.ok_or_else(|| error!(Mismatch, "rank {rank} replied to no request").with_rank(rank))?;
        for OutstandingRead { ticket, result } in pending.reads {
            let slot = slot(&self.slots, ticket);
            // SAFETY: the reply has arrived, and the slot is ours until we change its sequence number.
            unsafe {
                (&mut *slot.payload.get())[..result.len()]
                    .copy_from_slice(&buffers.read(rank, Message::Reply)[result])
            };
            // Acquired by `has_sequence` in the header's `submit`.
            slot.sequence.store(4 * ticket + 2, Release);
        }
        Ok(())
    }

    /// The PEs for which requests are outstanding.
    pub(super) fn targets(&self) -> impl Iterator<Item = usize> {
        self.sent.keys().chain(self.building.keys()).copied()
    }

    /// Tells the kernels which tickets have taken effect.
    pub(super) fn publish(&self, status: &Status) {
        let open = self.sent.values().chain(self.building.values().map(|(_, pending)| pending));
        let completed = open.map(|pending| pending.first).min().unwrap_or(self.next);
        if status.completed.load(Relaxed) != completed {
            // Acquired by the header's `await_requests`.
            status.completed.store(completed, Release);
        }
    }
}
