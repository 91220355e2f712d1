//! This PE's requests: from the kernels' slots into letters, and the answers back into the slots.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use allfold_base::{Result, error};
use allfold_device::HostMemory;
use allfold_gpu::Context;

use super::letter::Draft;
use super::{Mail, Side};
use crate::layout::{Kind, SLOTS, Slot, Status};

/// A put's signal follows within this time, and in a letter of its own would cost a round trip.
const LINGER: Duration = Duration::from_micros(12);

/// What a letter stands for.
struct Debt {
    /// Its first ticket.
    first: u64,
    /// The tickets that await answers, and where those are in the reply.
    questions: Vec<(u64, Range<usize>)>,
    /// While it holds only puts: when to stop waiting for their signal.
    lingers_until: Option<Instant>,
}

pub(super) struct Outbox {
    slots: HostMemory,
    /// The first ticket that is in no letter.
    next: u64,
    /// Both by the PE that they are for.
    drafts: BTreeMap<usize, (Draft, Debt)>,
    sent: BTreeMap<usize, Debt>,
    /// The memory of earlier letters, whose pages need no faulting in.
    spare: Vec<Vec<u8>>,
}

fn slot(slots: &HostMemory, ticket: u64) -> &Slot {
    // SAFETY: the memory holds so many slots, in which any bits are valid.
    unsafe { &*slots.at(ticket as usize % SLOTS * size_of::<Slot>()).cast() }
}

impl Outbox {
    pub(super) fn new(context: Context) -> Result<Self> {
        let slots = HostMemory::new(context, SLOTS * size_of::<Slot>())?;
        (0..SLOTS as u64).for_each(|ticket| slot(&slots, ticket).turn.store(4 * ticket, Relaxed));
        Ok(Self { slots, next: 0, drafts: BTreeMap::new(), sent: BTreeMap::new(), spare: Vec::new() })
    }

    pub(super) fn address(&self) -> u64 {
        self.slots.address(0)
    }

    /// Takes requests in the order of their tickets, until one's letter is full. Says whether there were any.
    pub(super) fn collect(&mut self) -> bool {
        let first = self.next;
        for ticket in first..first + SLOTS as u64 {
            let slot = slot(&self.slots, ticket);
            // Acquires the fence in the header's `ask`.
            if slot.turn.load(Acquire) != 4 * ticket + 1 {
                break;
            }
            // SAFETY: the slot is ours until we change its turn.
            let (request, payload) = unsafe { (*slot.request.get(), &*slot.payload.get()) };
            let fresh = || {
                (
                    Draft::new(self.spare.pop().unwrap_or_default()),
                    Debt {
                        first: ticket,
                        questions: Vec::new(),
                        lingers_until: Some(Instant::now() + LINGER),
                    },
                )
            };
            let (draft, debt) = self.drafts.entry(request.pe as usize).or_insert_with(fresh);
            debt.lingers_until.take_if(|_| request.kind != Kind::Put as u32);
            match draft.add(request, payload) {
                None => break,
                Some(answer) if request.answers != 0 => debt.questions.push((ticket, answer)),
                // Acquired by `has_turn` in the header's `ask`.
                Some(_) => slot.turn.store(4 * (ticket + SLOTS as u64), Release),
            }
            self.next += 1;
        }
        self.next != first
    }

    /// Sends a letter to each PE that has replied to the last.
    pub(super) fn send(&mut self, mail: &Mail<'_>) -> Result<()> {
        let is_due =
            |rank, debt: &Debt| !self.sent.contains_key(rank) && debt.lingers_until < Some(Instant::now());
        let due: Vec<usize> =
            self.drafts.iter().filter(|(rank, (_, debt))| is_due(rank, debt)).map(|it| *it.0).collect();
        for (rank, (draft, debt)) in due.iter().filter_map(|rank| self.drafts.remove_entry(rank)) {
            self.sent.insert(rank, debt);
            let letter = draft.seal();
            mail.send(rank, Side::Letter, &letter)?;
            self.spare.push(letter);
        }
        Ok(())
    }

    /// Hands out the reply that `rank` has sent.
    pub(super) fn settle(&mut self, rank: usize, mail: &Mail<'_>) -> Result<()> {
        let debt = self.sent.remove(&rank);
        let debt =
            debt.ok_or_else(|| error!(Mismatch, "rank {rank} replied to no request").with_rank(rank))?;
        for (ticket, place) in debt.questions {
            let slot = slot(&self.slots, ticket);
            // SAFETY: the reply has arrived, and the slot is ours until we change its turn.
            unsafe {
                (&mut *slot.payload.get())[..place.len()]
                    .copy_from_slice(&mail.read(rank, Side::Reply)[place])
            };
            // Acquired by `has_turn` in the header's `ask`.
            slot.turn.store(4 * ticket + 2, Release);
        }
        Ok(())
    }

    /// Tells the kernels which tickets have taken effect.
    pub(super) fn publish(&self, status: &Status) {
        let open = self.sent.values().chain(self.drafts.values().map(|(_, debt)| debt));
        let completed = open.map(|debt| debt.first).min().unwrap_or(self.next);
        if status.completed.load(Relaxed) != completed {
            // Acquired by the header's `await_requests`.
            status.completed.store(completed, Release);
        }
    }
}
