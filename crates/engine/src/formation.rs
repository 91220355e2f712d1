//! Makes a communicator within a running job. That needs no connection, descriptor or thread.
//!
//! Each member first reserves a context id, which all compute alike. The members of a node must then learn
//! which context slot each has taken. A split sends that along with the colours. Members that have no
//! communicator in common search each other's slots for the id instead.

use std::sync::Arc;

use allfold_bootstrap::{OobCollective, Topology, all_gather_result, digest, predecessors};
use allfold_core::sync::lock;
use allfold_core::{DataType, ReduceOp, Result};
use allfold_transport::{NetReservation, Slot, SlotId};
use serde::{Deserialize, Serialize};

use crate::{Awaited, CollArgs, Engine, Operation, Request, Runtime, Schedule, Signature};

/// A context id for which this rank has taken a slot, and under which it accepts messages.
pub struct Reservation {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) id: u64,
    pub(crate) slot: Slot,
    pub(crate) net: Option<NetReservation>,
}

/// What the other members must know of a [`Reservation`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Ticket {
    slot: u32,
    /// How many extents of the segment it takes to reach the slot, and how many the rank has mapped.
    extents_needed: u16,
    extents_mapped: u16,
}

impl Ticket {
    /// The ticket as one word, for an all-gather.
    pub fn to_word(self) -> u64 {
        u64::from(self.slot) << 32 | u64::from(self.extents_needed) << 16 | u64::from(self.extents_mapped)
    }

    /// The inverse of [`to_word`](Self::to_word).
    pub fn from_word(word: u64) -> Self {
        Self { slot: (word >> 32) as u32, extents_needed: (word >> 16) as u16, extents_mapped: word as u16 }
    }

    pub(crate) fn slot(self) -> usize {
        self.slot as usize
    }
}

/// Who is in a new communicator.
pub(crate) struct Membership {
    /// By rank: its rank in the job.
    pub job_ranks: Arc<[usize]>,
    pub topology: Arc<Topology>,
    /// By local rank: the index of its slot.
    pub slots: Vec<usize>,
    /// Whether ranks on other nodes may not have made their reservations yet.
    pub is_forming: bool,
}

impl Reservation {
    pub(crate) fn new(runtime: &Arc<Runtime>, id: u64) -> Result<Self> {
        // Threads of one process can be on different nodes, and still share a segment.
        let key = id.wrapping_add(runtime.topology.node_of(runtime.topology.rank()) as u64);
        let slot = Slot::reserve(&runtime.segment, key)?;
        let net = runtime.network.as_ref().map(|network| NetReservation::new(network, id));
        Ok(Self { runtime: runtime.clone(), id, slot, net })
    }

    /// What to tell the other members.
    pub fn ticket(&self) -> Ticket {
        Ticket {
            slot: self.slot.index() as u32,
            extents_needed: self.slot.extents_needed() as u16,
            extents_mapped: self.runtime.segment.mapped_extents() as u16,
        }
    }
}

impl Runtime {
    /// Makes sure that every rank of `oob` can reach the slots of `tickets`, or else fails alike on all. Ranks
    /// communicate only if the segment has had to grow.
    pub fn map_slots(&self, oob: &dyn OobCollective, tickets: &[Ticket]) -> Result<()> {
        let needed = tickets.iter().map(|ticket| ticket.extents_needed).max().unwrap_or(0);
        if tickets.iter().any(|ticket| ticket.extents_mapped < needed) {
            all_gather_result(oob, self.segment.map_extents(needed.into()))?;
        }
        Ok(())
    }

    /// The slot with this index of a rank of this node.
    pub(crate) fn slot_of(&self, job_rank: usize, index: usize) -> SlotId {
        SlotId { member: self.member_of(job_rank), index }
    }

    fn member_of(&self, job_rank: usize) -> usize {
        self.members[self.topology.local_index(job_rank).expect("the rank is on this node")]
    }
}

impl Engine {
    /// Reserves the context of the part with this `colour`, for a split that is this rank's next collective.
    pub fn reserve_part(&self, colour: u32) -> Result<Reservation> {
        Reservation::new(self.runtime(), digest((self.health().context_id(), self.shm.own().calls(), colour)))
    }

    /// Opens a communicator of `members`, which are ranks of this one with the tickets of their reservations.
    /// An internal one carries out calls on this one: it fails with it, and its messages use the same ranks.
    pub fn open_part(
        &self,
        reservation: Reservation,
        members: &[(usize, Ticket)],
        is_internal: bool,
    ) -> Result<Arc<Self>> {
        let ranks: Vec<usize> = members.iter().map(|&(rank, _)| rank).collect();
        let topology = Arc::new(self.topology().subset(&ranks, is_internal));
        let slots = topology.local_ranks().iter().map(|&rank| members[rank].1.slot()).collect();
        let membership =
            Membership { job_ranks: self.job_ranks_of(&ranks), topology, slots, is_forming: false };
        let part = Self::open(reservation, membership)?;
        if is_internal {
            part.make_internal_to(self);
        }
        Ok(part)
    }

    /// Opens an internal communicator of `members`, which alone call this. Those that have the same members
    /// need different tags if they may form at the same time.
    pub fn open_group(&self, members: &[usize], tag: u64) -> Result<Arc<Self>> {
        let group = digest((members, tag));
        let earlier = *lock(&self.groups_formed).entry(group).and_modify(|count| *count += 1).or_default();
        let reservation =
            Reservation::new(self.runtime(), digest((self.health().context_id(), group, earlier)))?;
        let (topology, job_ranks) =
            (Arc::new(self.topology().subset(members, true)), self.job_ranks_of(members));
        let call = crate::current_api_call().unwrap_or("the first call on a team");
        let mut slots = Vec::new();
        for &rank in topology.local_ranks() {
            let (member, mut found) = (self.runtime().member_of(job_ranks[rank]), Ok(None));
            self.wait_until(call, Awaited::Rank(members[rank]), || {
                found = reservation.slot.find_peer(member);
                !matches!(found, Ok(None))
            })?;
            slots.extend(found?);
        }
        let group = Self::open(reservation, Membership { job_ranks, topology, slots, is_forming: true })?;
        group.make_internal_to(self);
        // A member of this node can find this rank's slot only until it is released.
        self.await_members(call, &group, members)?;
        if let Some(net) = &group.net {
            net.finish_forming();
        }
        Ok(group)
    }

    /// Waits until all members of a new `group` have opened it, with a dissemination barrier of empty messages.
    /// It waits in this communicator, which can tell whether a member has left or is finalising instead.
    fn await_members(&self, call: &str, group: &Arc<Self>, members: &[usize]) -> Result<()> {
        let (own, size) = (group.topology().rank(), members.len());
        for from in predecessors(own, size) {
            let to = (2 * own + size - from) % size;
            let (send, mut receive) =
                (start_empty(group, Operation::Send, to)?, start_empty(group, Operation::Receive, from)?);
            let mut outcome = Ok(false);
            let waited = self.wait_until(call, Awaited::Rank(members[from]), || {
                outcome = receive.poll();
                outcome != Ok(false)
            });
            // The requests wait when they are dropped, unless the group has failed.
            waited.inspect_err(|cause| group.health().fail(cause))?;
            outcome.and_then(|_| send.wait())?;
        }
        Ok(())
    }

    fn job_ranks_of(&self, ranks: &[usize]) -> Arc<[usize]> {
        ranks.iter().map(|&rank| self.health().job_ranks()[rank]).collect()
    }
}

fn start_empty(engine: &Arc<Engine>, operation: Operation, peer: usize) -> Result<Request> {
    let signature = Signature { operation, count: 0, data_type: DataType::U8, op: ReduceOp::Sum, root: peer };
    let args = CollArgs {
        signature,
        input: std::ptr::dangling(),
        output: std::ptr::dangling_mut(),
        counts_id: None,
    };
    // SAFETY: a message of no elements touches no memory.
    unsafe { engine.start(&args, || Schedule::point_to_point(&signature)) }
}
