//! Builds one rank's schedule.
//!
//! Round numbers mean the same on every rank, and a message is sent and received in the same round. So no
//! schedule deadlocks, however little the channels can hold.

use std::ops::{Range, RangeInclusive};

use allfold_engine::{Action, Buffer, Operand, Place, Schedule, Step, VirtualChannel};

use super::{Problem, RankLayout};

/// Bytes in a slice of a pipeline, unless that would leave a rank less than [`MIN_SHARE`].
const SLICE: usize = 4 << 20;
const MIN_SHARE: usize = 16 << 10;

/// Elements in one slice, where a partial result has `width` bytes.
pub(super) fn slice_length(ranks: usize, width: usize) -> usize {
    SLICE.max(ranks * MIN_SHARE) / width
}

/// The longest message on [`VirtualChannel::Multicast`]. A longer one is better off in a chunk.
const MAX_MULTICAST_BYTES: usize = 8 << 10;

/// The channels of a *fan-out*, in which a rank sends the same data to all others of a group.
#[derive(Clone, Copy)]
pub(super) struct FanOut {
    vchannel: VirtualChannel,
    /// Whether short messages within this node go on [`VirtualChannel::Multicast`] instead.
    may_multicast: bool,
}

impl From<VirtualChannel> for FanOut {
    fn from(vchannel: VirtualChannel) -> Self {
        Self { vchannel, may_multicast: false }
    }
}

/// The index of a step in the current round, which another step can depend on.
pub(super) type StepDep = Option<usize>;

/// A piece of scratch memory, and the round from which it can be reused.
struct ScratchSlot {
    place: Place,
    count: usize,
    ends: usize,
}

/// How a vector is cut into slices, and how those overlap in time.
pub(super) struct Pipeline {
    /// The most elements in a slice.
    pub slice_length: usize,
    /// The rounds that one slice takes.
    pub depth: usize,
    /// The rounds from the start of one slice to that of the next.
    pub stride: usize,
}

impl Pipeline {
    /// Starts a slice in every round, so that all levels of a hierarchy work at once.
    pub(super) fn overlapped(slice_length: usize, depth: usize) -> Self {
        Self { slice_length, depth, stride: 1 }
    }
}

pub(super) struct ScheduleBuilder<'a> {
    pub layout: &'a RankLayout,
    pub rank: usize,
    pub size: usize,
    pub in_place: bool,
    /// The most elements in a slice.
    pub slice: usize,
    /// Whether no message may be longer than a slice, since the executor moves each in one piece.
    pub limits_messages: bool,
    element_bytes: usize,
    schedule: Schedule,
    /// The rounds that the current slice has.
    rounds: Range<usize>,
    round: usize,
    slots: Vec<ScratchSlot>,
}

impl<'a> ScheduleBuilder<'a> {
    pub(super) fn new(layout: &'a RankLayout, rank: usize, problem: &Problem<'_>) -> Self {
        Self {
            layout,
            rank,
            size: layout.size(),
            in_place: problem.in_place,
            slice: slice_length(layout.size(), problem.signature.data_type.accumulator().size()),
            limits_messages: false,
            element_bytes: problem.signature.data_type.size(),
            schedule: Schedule::default(),
            rounds: 0..usize::MAX,
            round: 0,
            slots: Vec::new(),
        }
    }

    pub(super) fn finish(self) -> Schedule {
        self.schedule
    }

    /// Cuts `count` elements into equal slices.
    pub(super) fn slices(&self, count: usize) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let slices = count.div_ceil(self.slice);
        (0..slices).map(move |slice| super::blocks::part(&(0..count), slices, slice))
    }

    /// Plans `count` elements as a pipeline of slices.
    pub(super) fn in_slices(
        &mut self,
        count: usize,
        Pipeline { slice_length: length, depth, stride }: Pipeline,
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

    /// Reserves room for `count` elements in `buffer`, until the current slice has ended.
    pub(super) fn reserve(&mut self, buffer: Buffer, count: usize) -> Place {
        self.reserve_for(self.rounds.clone(), buffer, count)
    }

    /// Reserves room for only some `rounds` of the current slice.
    pub(super) fn reserve_during(
        &mut self,
        rounds: RangeInclusive<usize>,
        buffer: Buffer,
        count: usize,
    ) -> Place {
        let first = self.rounds.start;
        self.reserve_for(first + rounds.start()..first + rounds.end() + 1, buffer, count)
    }

    /// Reserves room from the current round until it is [released](Self::release).
    pub(super) fn acquire(&mut self, buffer: Buffer, count: usize) -> Place {
        self.reserve_for(self.round..usize::MAX, buffer, count)
    }

    /// If `place` is scratch memory, lets the rounds after the current one reuse it.
    pub(super) fn release(&mut self, place: Place) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.place == place) {
            slot.ends = self.round + 1;
        }
    }

    fn reserve_for(&mut self, Range { start, end }: Range<usize>, buffer: Buffer, count: usize) -> Place {
        let fits = |slot: &&mut ScratchSlot| {
            slot.place.buffer == buffer && slot.count >= count && slot.ends <= start
        };
        if let Some(slot) = self.slots.iter_mut().filter(fits).min_by_key(|slot| slot.count) {
            slot.ends = end;
            return slot.place;
        }
        let used =
            if buffer == Buffer::Partials { &mut self.schedule.partials } else { &mut self.schedule.scratch };
        let place = buffer.at(*used);
        *used += count.next_multiple_of(64);
        self.slots.push(ScratchSlot { place, count, ends: end });
        place
    }

    fn push(&mut self, action: Action, count: usize, depends_on: StepDep) -> StepDep {
        let rounds = &mut self.schedule.rounds;
        if rounds.len() <= self.round {
            rounds.resize_with(self.round + 1, Vec::new);
        }
        rounds[self.round].push(Step { action, count, depends_on });
        Some(rounds[self.round].len() - 1)
    }

    pub(super) fn send(
        &mut self,
        from: Place,
        count: usize,
        to: usize,
        vchannel: VirtualChannel,
        depends_on: StepDep,
    ) -> StepDep {
        self.push(Action::Send { from, to: vec![to], vchannel }, count, depends_on)
    }

    /// The fan-out within `group`, which includes the senders. Its usual channel is `vchannel`.
    pub(super) fn fan_out(&self, group: impl IntoIterator<Item = usize>, vchannel: VirtualChannel) -> FanOut {
        let on_node = self.layout.ranks_on(self.layout.node_of(self.rank)).len();
        let covers_node = || group.into_iter().filter(|&rank| self.is_local(rank)).count() == on_node;
        // Two ranks have only one reader each, and the ring of a pair is longer.
        let has_multicast = self.layout.has_multicast && !self.limits_messages && on_node > 2;
        FanOut { vchannel, may_multicast: has_multicast && covers_node() }
    }

    pub(super) fn is_local(&self, rank: usize) -> bool {
        self.layout.node_of(rank) == self.layout.node_of(self.rank)
    }

    /// The channel on which `count` elements of a fan-out pass between this rank and `peer`.
    pub(super) fn channel(&self, fan_out: FanOut, peer: usize, count: usize) -> VirtualChannel {
        let is_short = count * self.element_bytes <= MAX_MULTICAST_BYTES;
        if fan_out.may_multicast && is_short && self.is_local(peer) {
            VirtualChannel::Multicast
        } else {
            fan_out.vchannel
        }
    }

    /// Groups the ranks of `to` into sends: one for each rank on another node, and one for all ranks on this
    /// node.
    fn destination_sets(&self, to: impl IntoIterator<Item = usize>) -> Vec<Vec<usize>> {
        let (intra, inter): (Vec<usize>, Vec<usize>) = to.into_iter().partition(|&rank| self.is_local(rank));
        inter
            .into_iter()
            .map(|rank| vec![rank])
            .chain(Some(intra).filter(|intra| !intra.is_empty()))
            .collect()
    }

    pub(super) fn multicast(
        &mut self,
        from: Place,
        count: usize,
        to: impl IntoIterator<Item = usize>,
        channels: impl Into<FanOut> + Copy,
        depends_on: StepDep,
    ) {
        for to in self.destination_sets(to) {
            let vchannel = self.channel(channels.into(), to[0], count);
            self.push(Action::Send { from, to, vchannel }, count, depends_on);
        }
    }

    /// A multicast whose sends depend on each other. A step that depends on the result may overwrite the
    /// data.
    pub(super) fn multicast_chained(
        &mut self,
        from: Place,
        count: usize,
        to: Vec<usize>,
        channels: FanOut,
    ) -> StepDep {
        let mut depends_on = None;
        for to in self.destination_sets(to) {
            let vchannel = self.channel(channels, to[0], count);
            depends_on = self.push(Action::Send { from, to, vchannel }, count, depends_on);
        }
        depends_on
    }

    pub(super) fn receive(
        &mut self,
        from: usize,
        to: Place,
        count: usize,
        channels: impl Into<FanOut>,
        depends_on: StepDep,
    ) -> StepDep {
        let vchannel = self.channel(channels.into(), from, count);
        self.push(Action::Receive { from, to, vchannel }, count, depends_on)
    }

    pub(super) fn copy(&mut self, from: Place, to: Place, count: usize, depends_on: StepDep) {
        self.push(Action::Copy { from, to }, count, depends_on);
    }

    pub(super) fn reduce(
        &mut self,
        operands: Vec<Operand>,
        to: Place,
        count: usize,
        depends_on: StepDep,
    ) -> StepDep {
        self.push(Action::Reduce { operands, to }, count, depends_on)
    }

    /// The operands of a reduction over all ranks: this rank's `own`, and a message from each other.
    pub(super) fn operands_of_all(&self, own: Place, vchannel: VirtualChannel) -> Vec<Operand> {
        let mut operands: Vec<Operand> =
            (0..self.size).map(|rank| Operand::Peer { rank, partial: false, vchannel }).collect();
        operands[self.rank] = Operand::Local(own);
        operands
    }

    /// The other ranks, starting after this one, so that the ranks do not all begin with rank 0.
    pub(super) fn later_ranks(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }
}
