//! A schedule that is being written.
//!
//! Round numbers mean the same on every rank, and a message is sent and received in the same
//! round. So no schedule deadlocks, however little the channels can hold.

use std::ops::Range;

use allfold_engine::{Action, Buffer, Lane, Operand, Place, Schedule, Step};

use super::{Problem, Site};

/// Bytes in a slice of a pipeline, unless that would leave a rank less than [`LEAST_SHARE`].
const SLICE: usize = 4 << 20;
const LEAST_SHARE: usize = 16 << 10;

/// Elements in one slice, where a partial result has `width` bytes.
pub(super) fn slice_length(ranks: usize, width: usize) -> usize {
    SLICE.max(ranks * LEAST_SHARE) / width
}

/// A step of the round that is being written, for others to stay behind.
pub(super) type Lead = Option<usize>;

/// Part of the engine's memory, and the round from which it may be used again.
struct Lease {
    place: Place,
    count: usize,
    ends: usize,
}

pub(super) struct Draft<'a> {
    pub site: &'a Site,
    pub rank: usize,
    pub size: usize,
    pub in_place: bool,
    pub slice: usize,
    schedule: Schedule,
    /// The rounds that the current slice has.
    rounds: Range<usize>,
    round: usize,
    leases: Vec<Lease>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(site: &'a Site, rank: usize, problem: &Problem<'_>) -> Self {
        Self {
            site,
            rank,
            size: site.size(),
            in_place: problem.in_place,
            slice: slice_length(site.size(), problem.signature.data_type.accumulator().size()),
            schedule: Schedule::default(),
            rounds: 0..usize::MAX,
            round: 0,
            leases: Vec::new(),
        }
    }

    pub(super) fn finish(self) -> Schedule {
        self.schedule
    }

    /// Plans `count` elements in slices of `length`. Each takes `depth` rounds and starts `stride`
    /// rounds after the last, so that with a stride of 1 all levels of a hierarchy work at once.
    pub(super) fn in_slices(
        &mut self,
        count: usize,
        [length, depth, stride]: [usize; 3],
        mut plan: impl FnMut(&mut Self, Range<usize>),
    ) {
        let slices = count.div_ceil(length).max(1);
        for slice in 0..slices {
            self.rounds = slice * stride..slice * stride + depth;
            plan(self.at(0), super::blocks::part(&(0..count), slices, slice));
        }
    }

    /// Directs the steps that follow to a round of the current slice.
    pub(super) fn at(&mut self, round: usize) -> &mut Self {
        self.round = self.rounds.start + round;
        debug_assert!(self.rounds.contains(&self.round));
        self
    }

    /// Room for `count` elements in `buffer`, until the current slice is over.
    pub(super) fn lease(&mut self, buffer: Buffer, count: usize) -> Place {
        let Range { start, end } = self.rounds;
        let fits =
            |lease: &&mut Lease| lease.place.buffer == buffer && lease.count >= count && lease.ends <= start;
        if let Some(lease) = self.leases.iter_mut().filter(fits).min_by_key(|lease| lease.count) {
            lease.ends = end;
            return lease.place;
        }
        let used =
            if buffer == Buffer::Partials { &mut self.schedule.partials } else { &mut self.schedule.scratch };
        let place = buffer.at(*used);
        *used += count.next_multiple_of(64);
        self.leases.push(Lease { place, count, ends: end });
        place
    }

    fn push(&mut self, action: Action, count: usize, behind: Lead) -> Lead {
        let rounds = &mut self.schedule.rounds;
        if rounds.len() <= self.round {
            rounds.resize_with(self.round + 1, Vec::new);
        }
        rounds[self.round].push(Step { action, count, behind });
        Some(rounds[self.round].len() - 1)
    }

    pub(super) fn send(&mut self, from: Place, count: usize, to: usize, lane: Lane, behind: Lead) -> Lead {
        self.push(Action::Send { from, to: vec![to], lane }, count, behind)
    }

    /// The ranks of `to` as the audiences of sends: each remote one alone, then all on this node.
    fn audiences(&self, to: impl IntoIterator<Item = usize>) -> Vec<Vec<usize>> {
        let here = self.site.node_of(self.rank);
        let (near, far): (Vec<usize>, Vec<usize>) =
            to.into_iter().partition(|&rank| self.site.node_of(rank) == here);
        far.into_iter().map(|rank| vec![rank]).chain(Some(near).filter(|near| !near.is_empty())).collect()
    }

    pub(super) fn multicast(
        &mut self,
        from: Place,
        count: usize,
        to: impl IntoIterator<Item = usize>,
        lane: Lane,
        behind: Lead,
    ) {
        for to in self.audiences(to) {
            self.push(Action::Send { from, to, lane }, count, behind);
        }
    }

    /// A multicast whose data may be overwritten by a step that stays behind the result.
    pub(super) fn multicast_and_lead(
        &mut self,
        from: Place,
        count: usize,
        to: Vec<usize>,
        lane: Lane,
    ) -> Lead {
        self.audiences(to)
            .into_iter()
            .fold(None, |behind, to| self.push(Action::Send { from, to, lane }, count, behind))
    }

    pub(super) fn receive(&mut self, from: usize, to: Place, count: usize, lane: Lane, behind: Lead) -> Lead {
        self.push(Action::Receive { from, to, lane }, count, behind)
    }

    pub(super) fn copy(&mut self, from: Place, to: Place, count: usize, behind: Lead) {
        self.push(Action::Copy { from, to }, count, behind);
    }

    pub(super) fn reduce(&mut self, operands: Vec<Operand>, to: Place, count: usize, behind: Lead) -> Lead {
        self.push(Action::Reduce { operands, to }, count, behind)
    }

    /// The other ranks, starting after this one so that not all turn to rank 0 first.
    pub(super) fn later_ranks(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }
}
