//! The origin's side of the proxy: from the kernels' request queue into batches, and the results back into
//! the queue or the heap.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_core::{Result, error};
use allfold_gpu::Context;
use allfold_gpu_runtime::{ActiveMessages, HostMemory, HostMessage, Poller};
use bytemuck::Zeroable;

use super::batch::{BatchBuilder, BatchHeader};
use super::direct::{DirectLinks, Role};
use super::inbox::{Inbox, Source};
use crate::layout::{DIRECT, Kind, Request, SLOTS, Slot, Status, TO_HEAP, TO_SLOT};

/// The most batches on their way to one PE. Requests that come meanwhile go in the next.
pub(super) const MOST_IN_FLIGHT: usize = 4;
/// How long a batch of puts is held back, unless a kernel waits for it. A fence and a flag often follow.
const LINGER: Duration = Duration::from_micros(12);
/// A batch goes without a reply for at most this long, since a batch in the other direction can say as much. For
/// as long after a kernel has waited for completion, every batch asks for its reply.
const REPLY_DELAY: Duration = Duration::from_millis(1);

/// The tickets that one batch covers.
struct PendingBatch {
    /// Its first ticket.
    first: u64,
    /// Its requests that await results.
    reads: Vec<OutstandingRead>,
    /// When it was begun, and later when it was sent.
    since: Instant,
    has_only_puts: bool,
    /// Its one request, if that is direct, and this PE's messages for it.
    direct: Option<Request>,
    transfers: Vec<HostMessage>,
}

struct OutstandingRead {
    ticket: u64,
    /// Where its result is among those of the batch.
    result: Range<usize>,
    /// Where that goes in the heap, if it does not go into the ticket's slot.
    heap_offset: Option<u64>,
}

/// The batches that a PE is not known to have applied, oldest first.
#[derive(Default)]
struct InFlight {
    batches: VecDeque<PendingBatch>,
    /// Whether it has been asked for a reply to the last of them.
    has_asked: bool,
}

pub(super) struct Outbox {
    slots: HostMemory,
    /// The first ticket that is in no batch, and the first whose slot is not free for it.
    next: u64,
    writable: u64,
    /// The highest ticket that a kernel has waited for, and until when that makes batches ask for replies.
    wanted: u64,
    asks_until: Instant,
    /// By target PE: the batch being built, those in flight, and how many it has applied.
    building: BTreeMap<usize, (BatchBuilder, PendingBatch)>,
    in_flight: BTreeMap<usize, InFlight>,
    applied: BTreeMap<usize, u64>,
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
        Ok(Self {
            slots,
            next: 0,
            writable: 0,
            wanted: 0,
            asks_until: Instant::now(),
            building: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            applied: BTreeMap::new(),
        })
    }

    pub(super) fn address(&self) -> u64 {
        self.slots.address(0)
    }

    /// Takes requests in the order of their tickets, until one does not fit its batch. Returns whether there
    /// were any.
    pub(super) fn collect(&mut self, messages: &mut ActiveMessages<'_>) -> bool {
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
                let pending = PendingBatch {
                    first: ticket,
                    reads: Vec::new(),
                    since: Instant::now(),
                    has_only_puts: request.fetches != DIRECT,
                    direct: (request.fetches == DIRECT).then_some(request),
                    transfers: Vec::new(),
                };
                (BatchBuilder::new(messages.take_buffer()), pending)
            };
            let (builder, pending) = self.building.entry(request.pe as usize).or_insert_with(fresh);
            let added = builder.add(request, payload);
            // A full batch has nothing to wait for either.
            pending.has_only_puts &=
                request.kind == Kind::Put as u32 && request.signal_kind == 0 && added.is_some();
            let Some(result) = added else { break };
            if [TO_SLOT, TO_HEAP].contains(&request.fetches) {
                let heap_offset = (request.fetches == TO_HEAP).then_some(request.operand);
                pending.reads.push(OutstandingRead { ticket, result, heap_offset });
            }
            if request.fetches != TO_SLOT {
                slot.sequence.store(4 * (ticket + SLOTS as u64), Relaxed);
            }
            self.next += 1;
        }
        self.next != first
    }

    /// Sends the batches that are due, and asks for the replies that are.
    pub(super) fn send(
        &mut self,
        status: &Status,
        inbox: &mut Inbox,
        messages: &mut ActiveMessages<'_>,
        direct: Option<&DirectLinks>,
    ) -> Result<()> {
        let (now, wanted) = (Instant::now(), status.wanted.load(Relaxed));
        if wanted > self.wanted {
            (self.wanted, self.asks_until) = (wanted, now + REPLY_DELAY);
        }
        let is_due = |rank: &usize, pending: &PendingBatch| {
            let lingers =
                pending.has_only_puts && pending.first >= self.wanted && now < pending.since + LINGER;
            !lingers && self.in_flight.get(rank).is_none_or(|sent| sent.batches.len() < MOST_IN_FLIGHT)
        };
        let due = self.building.iter().filter(|(rank, (_, pending))| is_due(rank, pending));
        let due: Vec<usize> = due.map(|(&rank, _)| rank).collect();
        for (rank, (builder, pending)) in due.iter().filter_map(|rank| self.building.remove_entry(rank)) {
            let sent = self.in_flight.entry(rank).or_default();
            sent.has_asked =
                pending.first < self.wanted || now < self.asks_until || !pending.reads.is_empty();
            sent.batches.push_back(PendingBatch { since: now, ..pending });
            messages.send(rank, builder.seal(sent.has_asked, inbox.report_to(rank)))?;
            if let (Some(PendingBatch { direct: Some(request), transfers, .. }), Some(direct)) =
                (sent.batches.back_mut(), direct)
            {
                // SAFETY: the kernel has checked its own range.
                unsafe { direct.start(request, (Role::Origin, rank), transfers) }?;
            }
        }
        for (&rank, sent) in self.in_flight.iter_mut().filter(|(_, sent)| !sent.has_asked) {
            let oldest = &sent.batches[0];
            if oldest.first < self.wanted || now > oldest.since + REPLY_DELAY {
                sent.has_asked = true;
                messages.send(
                    rank,
                    bytemuck::bytes_of(&BatchHeader::bare(true, inbox.report_to(rank))).to_vec(),
                )?;
            }
        }
        Ok(())
    }

    /// Notes that `rank` has applied so many batches. `results` are those of the last, if it has any.
    pub(super) fn complete(
        &mut self,
        rank: usize,
        applied: u64,
        results: &[u8],
        inbox: &mut Inbox,
    ) -> Result<()> {
        for _ in std::mem::replace(self.applied.entry(rank).or_default(), applied)..applied {
            let batch = self.in_flight.get_mut(&rank).and_then(|sent| sent.batches.pop_front());
            let mut batch =
                batch.ok_or_else(|| error!(Mismatch, "rank {rank} replied to no request").with_rank(rank))?;
            // The target has finished with them, so they are about to end.
            for transfer in &mut batch.transfers {
                while !transfer.test()? {}
            }
            self.hand_over(&batch, results, inbox);
        }
        if self.in_flight.get(&rank).is_some_and(|sent| sent.batches.is_empty()) {
            self.in_flight.remove(&rank);
        }
        Ok(())
    }

    /// Copies the results of `batch` into the slots that await them. Those for the heap become puts to this PE.
    fn hand_over(&self, batch: &PendingBatch, results: &[u8], inbox: &mut Inbox) {
        let mut puts: Vec<BatchBuilder> = Vec::new();
        for OutstandingRead { ticket, result, heap_offset } in &batch.reads {
            let result = &results[result.clone()];
            if let &Some(offset) = heap_offset {
                let put = Request {
                    kind: Kind::Put as u32,
                    bytes: result.len() as u32,
                    offset,
                    ..Request::zeroed()
                };
                if puts.last_mut().and_then(|builder| builder.add(put, result)).is_none() {
                    let mut builder = BatchBuilder::new(Vec::new());
                    builder.add(put, result).expect("one result fits a batch");
                    puts.push(builder);
                }
                continue;
            }
            let slot = slot(&self.slots, *ticket);
            // SAFETY: the slot is ours until we change its sequence number.
            unsafe { (&mut *slot.payload.get())[..result.len()].copy_from_slice(result) };
            // Acquired by `has_result` in the header's `submit`.
            slot.sequence.store(4 * ticket + 2, Release);
        }
        for builder in puts {
            inbox.add(Source::Gets(batch.first), builder.seal(false, 0));
        }
    }

    /// Whether a direct request is under way.
    pub(super) fn has_transfers(&self) -> bool {
        self.in_flight.values().flat_map(|sent| &sent.batches).any(|batch| !batch.transfers.is_empty())
    }

    /// Makes progress on the messages of direct requests.
    pub(super) fn poll_transfers(&mut self, poller: &mut Poller) -> Result<()> {
        let mut batches = self.in_flight.values_mut().flat_map(|sent| &mut sent.batches);
        batches.try_for_each(|batch| poller.poll(&mut batch.transfers).map(drop))
    }

    /// The PEs for which requests are outstanding.
    pub(super) fn targets(&self) -> impl Iterator<Item = usize> {
        self.in_flight.keys().chain(self.building.keys()).copied()
    }

    /// Tells the kernels which tickets have a free slot, and which have taken effect.
    pub(super) fn publish(&mut self, status: &Status, inbox: &Inbox) {
        // Acquires the fence in the header's `submit`.
        while slot(&self.slots, self.writable).sequence.load(Acquire) >= 4 * self.writable {
            self.writable += 1;
        }
        let sent = self.in_flight.values().map(|sent| sent.batches[0].first);
        let open = sent.chain(self.building.values().map(|(_, pending)| pending.first));
        let completed = open.chain(inbox.first_unwritten_get()).min().unwrap_or(self.next);
        for (word, value) in [(&status.writable, self.writable), (&status.completed, completed)] {
            if word.load(Relaxed) != value {
                // Acquired by the header's `is_writable` and `await_requests`.
                word.store(value, Release);
            }
        }
    }
}
