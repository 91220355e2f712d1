//! A call's programs: a schedule for each lane, bound to its buffers. They are a pure function of the call, and are cached.
//!
//! The schedule is made in *units* of [`UNIT_BYTES`], so that every step of an aligned buffer is aligned. A
//! piece's last unit may be short. Messages carry whole units, but only real elements are read and written.

use std::cell::OnceCell;
use std::rc::Rc;

use allfold_coll::plan::{self, Problem, RankLayout};
use smallvec::SmallVec;

use super::binder::{Binder, RoundUsage};
use super::resources::{INBOX_BYTES, LANES};
use crate::call::{Kind, Signature};

pub(super) const UNIT_BYTES: usize = 128;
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

impl Operand {
    /// Whether it is a message from or to another node.
    pub(super) fn is_staged(&self) -> bool {
        matches!(self.location, Location::Staging { .. })
    }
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
        let steps = || rounds(&plan).flatten();
        (
            steps().flat_map(Step::operands).filter(|it| it.is_staged()).count(),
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
