//! Binds a schedule to a lane's buffers. The result is a pure function of the call, and is cached.
//!
//! The schedule is made in *units* of [`UNIT_BYTES`], so that every step of an aligned buffer is aligned. A
//! piece's last unit may be short. Messages carry whole units, but only real elements are read and written.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use allfold_coll::plan::{self, Problem, RankLayout};
use allfold_engine::{self as engine, Action, Buffer, Place, Schedule, VirtualChannel};
use smallvec::SmallVec;

use super::fusion::fuse_sends;
use super::resources::{CHANNELS, GDR_PART_BYTES, INBOX_BYTES, LANE_BYTES, LANES, NETWORK_BYTES};
use crate::call::{Kind, Signature};

const UNIT_BYTES: usize = 128;
/// A call gets a lane for each this many bytes of a piece.
const BYTES_PER_LANE: usize = 512 << 10;

/// Where an operand is. Offsets are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    Input(usize),
    Output(usize),
    /// In the lane's part of the arena.
    Scratch(usize),
    /// A message that `peer` writes into the lane's inbox.
    Inbox {
        peer: usize,
        channel: usize,
        offset: usize,
    },
    /// A message into the inbox of `peer`, which says where it goes.
    PeerInbox {
        peer: usize,
        channel: usize,
    },
    /// A message from or to another node, in the channel's staging buffer.
    Staging {
        peer: usize,
        channel: usize,
        offset: usize,
        bytes: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub location: Location,
    /// Whether its elements are partial results.
    pub is_partial: bool,
    /// Bytes in an element.
    pub width: usize,
}

/// A reduction of several sources, or a copy of one, into each of the targets. A send is a copy into a message, and a
/// receive a copy out of one.
#[derive(Debug, Default)]
pub(super) struct Step {
    pub sources: SmallVec<[Operand; 1]>,
    pub targets: SmallVec<[Operand; 1]>,
    /// The messages to other nodes that leave when the step is done. Their data is among its targets, unless an
    /// earlier step has [written it](super::fusion).
    pub sends: SmallVec<[Location; 1]>,
    pub reduces: bool,
    /// Elements.
    pub count: usize,
    /// An earlier step of the round, which the GPU must have completed first.
    pub depends_on: Option<usize>,
}

impl Step {
    pub(super) fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain(&self.targets)
    }

    pub(super) fn uses_gpu(&self) -> bool {
        !self.targets.is_empty()
    }
}

/// One lane's rounds of steps.
pub(super) type Program = Vec<Vec<Step>>;

pub(super) struct CallPlan {
    pub signature: Signature,
    /// The most units in a step. It is a power of two, and all ranks must have the same.
    pub slice: usize,
    /// Each lane's program: out of place, and in place. Ranks may differ in that, and the same slice fits both.
    programs: [OnceCell<Vec<Rc<Program>>>; 2],
}

/// How a call's pieces are divided among its lanes.
struct LaneShares {
    lanes: usize,
    /// Elements in a unit, and in a lane's part of a piece.
    unit: usize,
    share: usize,
}

impl LaneShares {
    fn of(signature: Signature) -> Self {
        let unit = UNIT_BYTES / signature.data_type.size();
        let lanes = (signature.piece() / BYTES_PER_LANE).clamp(1, LANES);
        Self { lanes, unit, share: signature.count.div_ceil(lanes).next_multiple_of(unit) }
    }
}

impl CallPlan {
    /// The plan with the longest slice that fits the buffers, up to `limit`.
    pub(super) fn new(
        layout: &RankLayout,
        rank: usize,
        signature: Signature,
        in_place: bool,
        limit: usize,
    ) -> Option<Self> {
        let LaneShares { unit, share, .. } = LaneShares::of(signature);
        // Only an all-to-all fills a slice with several pieces.
        let useful = if signature.kind == Kind::AllToAll { layout.size() } else { 1 } * (share / unit);
        let longest = useful.next_power_of_two().min(INBOX_BYTES / UNIT_BYTES).min(limit);
        (0..=longest.ilog2()).rev().find_map(|exponent| {
            let mut plan = Self { signature, slice: 1 << exponent, programs: Default::default() };
            plan.programs[usize::from(in_place)] = plan.bind(layout, rank, in_place)?.into();
            Some(plan)
        })
    }

    /// The program of each lane.
    pub(super) fn programs(&self, layout: &RankLayout, rank: usize, in_place: bool) -> &[Rc<Program>] {
        let bind = || self.bind(layout, rank, in_place).expect("being in place changes no message");
        self.programs[usize::from(in_place)].get_or_init(bind)
    }

    /// `None` if the slice does not fit.
    fn bind(&self, layout: &RankLayout, rank: usize, in_place: bool) -> Option<Vec<Rc<Program>>> {
        let (signature, LaneShares { lanes, unit, share }) = (self.signature, LaneShares::of(self.signature));
        let program = |lane: usize| {
            let elements = lane * share..signature.count.min((lane + 1) * share);
            let units = elements.len().div_ceil(unit);
            let problem = Problem::even(Signature { count: units, ..signature }.into(), in_place);
            let schedule = plan::device_schedule(layout, rank, &problem, self.slice);
            let partials_offset = INBOX_BYTES + schedule.scratch * UNIT_BYTES;
            let binder = Binder {
                layout,
                rank,
                signature,
                unit,
                elements,
                units,
                partials_offset,
                used: RoundUsage::default(),
            };
            binder.bind(schedule).map(Rc::new)
        };
        (0..lanes).map(program).collect()
    }
}

/// The bytes of each buffer that the messages of the current round have taken.
#[derive(Default)]
struct RoundUsage {
    /// The round's number, modulo 2.
    parity: usize,
    inbox: usize,
    sent: [usize; CHANNELS],
    received: [usize; CHANNELS],
}

/// Takes `bytes` of a buffer, and returns their offset. `None` means that the buffer is full.
fn take(used: &mut usize, bytes: usize, capacity: usize) -> Option<usize> {
    *used += bytes;
    (*used <= capacity).then(|| *used - bytes)
}

/// The room that a message takes in a staging buffer.
pub(super) fn padded(bytes: usize) -> usize {
    if bytes < GDR_PART_BYTES { bytes } else { bytes.next_multiple_of(GDR_PART_BYTES) }
}

fn channel_of(vchannel: VirtualChannel) -> usize {
    usize::from(vchannel == VirtualChannel::Results)
}

struct Binder<'a> {
    layout: &'a RankLayout,
    rank: usize,
    signature: Signature,
    /// Elements in a unit.
    unit: usize,
    /// The lane's part of each piece, and how many units that is.
    elements: Range<usize>,
    units: usize,
    partials_offset: usize,
    used: RoundUsage,
}

impl Binder<'_> {
    /// `None` if the schedule does not fit.
    fn bind(mut self, schedule: Schedule) -> Option<Program> {
        if self.partials_offset + schedule.partials * self.unit * self.width(true) > LANE_BYTES {
            return None;
        }
        let mut program = Program::new();
        for round in schedule.rounds.iter().filter(|round| !round.is_empty()) {
            self.used = RoundUsage { parity: program.len() % 2, ..RoundUsage::default() };
            program.push(self.round(round)?);
        }
        fuse_sends(&mut program);
        Some(program)
    }

    /// A multicast to other nodes is a step for each receiver. They all send the first one's copy of the data.
    fn round(&mut self, round: &[engine::Step]) -> Option<Vec<Step>> {
        let (mut steps, mut first) = (Vec::<Step>::new(), 0);
        for (index, step) in round.iter().enumerate() {
            let staged = steps.get(first).and_then(|first| first.sends.first());
            match (self.further_receiver(&round[first], step), staged) {
                (Some(peer), Some(&Location::Staging { channel, offset, bytes, .. })) => {
                    steps[first].sends.push(Location::Staging { peer, channel, offset, bytes });
                    // An empty step keeps the indices, on which others may depend.
                    steps.push(Step { depends_on: Some(first), ..Step::default() });
                }
                _ => {
                    steps.push(self.step(step)?);
                    first = index;
                }
            }
        }
        Some(steps)
    }

    /// The rank of another node to which `step` sends, if it differs from the send `first` in nothing else.
    fn further_receiver(&self, first: &engine::Step, step: &engine::Step) -> Option<usize> {
        let Action::Send { from, vchannel, .. } = first.action else { return None };
        let Action::Send { ref to, .. } = step.action else { return None };
        let alike = engine::Step { action: Action::Send { from, to: vec![to[0]], vchannel }, ..*first };
        (*step == alike && !self.is_on_this_node(to[0])).then_some(to[0])
    }

    fn step(&mut self, step: &engine::Step) -> Option<Step> {
        let (whole, mut count) = (step.count * self.unit, step.count * self.unit);
        let (mut sources, mut targets) = (SmallVec::new(), SmallVec::<[Operand; 1]>::new());
        match step.action {
            Action::Send { from, ref to, vchannel } => {
                sources.push(self.local(from, &mut count));
                for &peer in to {
                    targets.push(self.outgoing(peer, vchannel, from.buffer == Buffer::Partials, whole)?);
                }
            }
            Action::Receive { from, to, vchannel } => {
                sources.push(self.incoming(from, vchannel, to.buffer == Buffer::Partials, whole)?);
                targets.push(self.local(to, &mut count));
            }
            Action::Copy { from, to } => {
                sources.push(self.local(from, &mut count));
                targets.push(self.local(to, &mut count));
            }
            Action::Reduce { ref operands, to } => {
                for operand in operands {
                    sources.push(match *operand {
                        engine::Operand::Local(place) => self.local(place, &mut count),
                        engine::Operand::Peer { rank, partial, vchannel } => {
                            self.incoming(rank, vchannel, partial, whole)?
                        }
                    });
                }
                targets.push(self.local(to, &mut count));
            }
        }
        let reduces = matches!(step.action, Action::Reduce { .. });
        let locations = targets.iter().map(|target| target.location);
        let sends = locations.filter(|location| matches!(location, Location::Staging { .. })).collect();
        Some(Step { sources, targets, sends, reduces, count, depends_on: step.depends_on })
    }

    fn width(&self, is_partial: bool) -> usize {
        let data_type = self.signature.data_type;
        if is_partial { data_type.accumulator() } else { data_type }.size()
    }

    fn operand(&self, location: Location, is_partial: bool) -> Operand {
        Operand { location, is_partial, width: self.width(is_partial) }
    }

    /// If `place` is in one of the caller's buffers, this cuts `count` off at the end of the lane's part.
    fn local(&self, Place { buffer, offset }: Place, count: &mut usize) -> Operand {
        let is_partial = buffer == Buffer::Partials;
        let location = match buffer {
            Buffer::Scratch => Location::Scratch(INBOX_BYTES + offset * UNIT_BYTES),
            Buffer::Partials => {
                Location::Scratch(self.partials_offset + offset * self.unit * self.width(true))
            }
            Buffer::Input | Buffer::Output => {
                let (piece, first) =
                    (offset / self.units, self.elements.start + offset % self.units * self.unit);
                *count = (*count).min(self.elements.end - first);
                let offset = (piece * self.signature.count + first) * self.width(false);
                if buffer == Buffer::Input { Location::Input(offset) } else { Location::Output(offset) }
            }
        };
        self.operand(location, is_partial)
    }

    fn is_on_this_node(&self, peer: usize) -> bool {
        self.layout.node_of(peer) == self.layout.node_of(self.rank)
    }

    fn outgoing(
        &mut self,
        peer: usize,
        vchannel: VirtualChannel,
        is_partial: bool,
        count: usize,
    ) -> Option<Operand> {
        let (channel, bytes) = (channel_of(vchannel), count * self.width(is_partial));
        let location = if self.is_on_this_node(peer) {
            Location::PeerInbox { peer, channel }
        } else {
            let start = self.used.parity * NETWORK_BYTES;
            let offset = start + take(&mut self.used.sent[channel], padded(bytes), NETWORK_BYTES)?;
            Location::Staging { peer, channel, offset, bytes }
        };
        Some(self.operand(location, is_partial))
    }

    fn incoming(
        &mut self,
        peer: usize,
        vchannel: VirtualChannel,
        is_partial: bool,
        count: usize,
    ) -> Option<Operand> {
        let (channel, bytes) = (channel_of(vchannel), count * self.width(is_partial));
        let location = if self.is_on_this_node(peer) {
            Location::Inbox { peer, channel, offset: take(&mut self.used.inbox, bytes, INBOX_BYTES)? }
        } else {
            let start = (2 + self.used.parity) * NETWORK_BYTES;
            let offset = start + take(&mut self.used.received[channel], padded(bytes), NETWORK_BYTES)?;
            Location::Staging { peer, channel, offset, bytes }
        };
        Some(self.operand(location, is_partial))
    }
}

#[cfg(test)]
mod tests {
    use allfold_coll::plan::LinkModel;
    use allfold_core::{DataType, ReduceOp};

    use super::*;

    fn plan(
        nodes: usize,
        each: usize,
        rank: usize,
        kind: Kind,
        count: usize,
        data_type: DataType,
    ) -> CallPlan {
        let placement = (0..nodes * each).map(|rank| (rank / each) as u32).collect();
        let layout = RankLayout::new(placement, LinkModel::MEMORY, LinkModel::RDMA, false);
        let signature = Signature { kind, count, data_type, op: ReduceOp::Sum, root: 0 };
        let [plan, in_place] = [false, true]
            .map(|in_place| CallPlan::new(&layout, rank, signature, in_place, usize::MAX).unwrap());
        assert_eq!(plan.slice, in_place.slice);
        plan
    }

    fn rounds(plan: &CallPlan) -> impl Iterator<Item = &Vec<Step>> {
        plan.programs[0].get().unwrap().iter().flat_map(|program| program.iter())
    }

    fn bytes_sent(plan: &CallPlan) -> Vec<usize> {
        let bytes = |message: &Location| match *message {
            Location::Staging { bytes, .. } => bytes,
            _ => unreachable!(),
        };
        rounds(plan).flatten().flat_map(|step| &step.sends).map(bytes).collect()
    }

    #[test]
    fn slices_stay_long_on_1024_nodes() {
        for kind in Kind::ALL {
            let count = if kind.scatters() || kind.gathers() { 1 << 18 } else { 1 << 26 };
            for rank in [0, 4099] {
                let slice = plan(1024, 8, rank, kind, count, DataType::BF16).slice * UNIT_BYTES;
                assert!(slice >= 128 << 10, "{kind:?} on rank {rank} has slices of {slice} bytes");
            }
        }
    }

    #[test]
    fn an_all_to_all_of_short_pieces_has_many_in_a_round() {
        assert_eq!(rounds(&plan(8, 8, 0, Kind::AllToAll, 32 << 10, DataType::U8)).count(), 2);
    }

    /// The operands in staging buffers, and the commands, of a call that is a single slice.
    fn staged_and_commands(nodes: usize, each: usize, rank: usize, kind: Kind) -> (usize, usize) {
        let plan = plan(nodes, each, rank, kind, 1 << 16, DataType::F32);
        let is_staged = |operand: &&Operand| matches!(operand.location, Location::Staging { .. });
        let steps = || rounds(&plan).flatten();
        (
            steps().flat_map(Step::operands).filter(is_staged).count(),
            steps().filter(|it| it.uses_gpu()).count(),
        )
    }

    #[test]
    fn a_forwarded_message_takes_one_command_and_one_copy_for_all_receivers() {
        // Node 1 receives from the root, and has two children.
        assert_eq!(staged_and_commands(5, 1, 1, Kind::Broadcast), (2, 1));
        // Three sends, a reduction that also stages its result for all, and three receives.
        assert_eq!(staged_and_commands(4, 1, 2, Kind::AllReduce), (3 + 3 + 1 + 3, 3 + 1 + 3));
        // A send within the node, and a reduction into the staging buffer.
        assert_eq!(staged_and_commands(2, 2, 3, Kind::Reduce), (1, 2));
    }

    #[test]
    fn only_partial_sums_travel_wide() {
        // It divides evenly among the lanes, and then among the ranks.
        let count = LANES << 21;
        let sent =
            |each, kind| bytes_sent(&plan(2, each, 1, kind, count, DataType::BF16)).iter().sum::<usize>();
        assert_eq!(sent(1, Kind::AllReduce), 2 * count);
        assert_eq!(sent(1, Kind::ReduceScatter), 2 * count);
        assert_eq!(sent(1, Kind::Reduce), 2 * count);
        // Half of a rank's quarter leaves as f32, and the other half's result as bf16.
        assert_eq!(sent(4, Kind::AllReduce), (4 + 2) * count / 8);
        assert_eq!(sent(4, Kind::ReduceScatter), 4 * count);
    }
}
