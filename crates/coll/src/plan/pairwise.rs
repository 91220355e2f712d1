//! Pairwise exchange: in turn t, each rank exchanges a slice with the rank whose number differs from its own
//! by an exclusive or with t.

use std::ops::Range;

use allfold_core::DataType;
use allfold_engine::Buffer::{Input, Output, Partials, Scratch};
use allfold_engine::VirtualChannel::{Inputs, Results};
use allfold_engine::{Operand, Place};

use super::blocks::part;
use super::{MAX_DEVICE_OPERANDS, ScheduleBuilder};

/// Short blocks take several turns in a round.
pub(super) fn all_to_all(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let (rank, size) = (plan.rank, plan.size);
    let (turns, turns_per_round) = (size.next_power_of_two(), (plan.slice / count).max(1));
    for (slice, run) in plan.slices(count).enumerate() {
        for turn in (0..turns).filter(|turn| rank ^ turn < size) {
            let (peer, len) = (rank ^ turn, run.len());
            let [from, to] = [Input, Output].map(|buffer| buffer.at(peer * count + run.start));
            plan.at((slice * turns + turn) / turns_per_round);
            if peer == rank {
                plan.copy(from, to, len, None);
            } else {
                let send = plan.send(from, len, peer, Inputs, None);
                plan.receive(peer, to, len, Inputs, send.filter(|_| plan.in_place));
            }
        }
    }
}

/// The ranks, in groups that are subtrees of the fixed order and lie within one node each. Only the last
/// group can be smaller than the others.
struct Groups {
    ranks: usize,
    width: usize,
    count: usize,
}

impl Groups {
    fn new(plan: &ScheduleBuilder<'_>) -> Self {
        let width = plan.layout.aligned.min(MAX_DEVICE_OPERANDS);
        Self { ranks: plan.size, width, count: plan.size.div_ceil(width) }
    }

    fn members(&self, group: usize) -> Range<usize> {
        group * self.width..self.ranks.min((group + 1) * self.width)
    }
}

/// The reduction over some consecutive groups, of one slice of this rank's block.
struct Subtree {
    groups: Range<usize>,
    value: Operand,
}

impl Subtree {
    /// Whether the two are siblings in the fixed order over `groups` groups.
    fn is_sibling_of(&self, other: &Self, groups: usize) -> bool {
        let is_left_sibling = |left: &Range<usize>, right: &Range<usize>| {
            left.len().is_power_of_two()
                && left.start.is_multiple_of(2 * left.len())
                && *right == (left.end..groups.min(left.end + left.len()))
        };
        is_left_sibling(&self.groups, &other.groups) || is_left_sibling(&other.groups, &self.groups)
    }

    /// Where it is, unless it is a message.
    fn place(&self) -> Option<Place> {
        match self.value {
            Operand::Local(place) => Some(place),
            Operand::Peer { .. } => None,
        }
    }
}

/// Reduces `subtree` with the top of `stack` for as long as the two are siblings, and pushes the result. In the order
/// of the turns, every subtree is complete before the next begins, so the stack stays short.
fn push_and_reduce(
    plan: &mut ScheduleBuilder<'_>,
    stack: &mut Vec<Subtree>,
    mut subtree: Subtree,
    groups: usize,
    output: &Range<usize>,
) {
    let mut dependency = None;
    while let Some(sibling) = stack.pop_if(|top| top.is_sibling_of(&subtree, groups)) {
        let mut pair = [sibling, subtree];
        pair.sort_by_key(|each| each.groups.start);
        let joined = pair[0].groups.start..pair[1].groups.end;
        let places = || pair.iter().filter_map(Subtree::place);
        let place = match places().find(|place| place.buffer == Partials) {
            _ if joined.len() == groups => Output.at(output.start),
            Some(partials) => partials,
            None => plan.acquire(Partials, output.len()),
        };
        dependency = plan.reduce(vec![pair[0].value, pair[1].value], place, output.len(), dependency);
        for operand in places().filter(|&operand| operand != place) {
            plan.release(operand);
        }
        subtree = Subtree { groups: joined, value: Operand::Local(place) };
    }
    // A message whose sibling comes in a later round must be stored.
    if let Operand::Peer { rank, partial, vchannel } = subtree.value {
        let place = plan.acquire(if partial { Partials } else { Scratch }, output.len());
        plan.receive(rank, place, output.len(), vchannel, None);
        subtree.value = Operand::Local(place);
    }
    stack.push(subtree);
}

/// The turns are between groups, over [rails](super::rails). In one round, a group reduces its blocks for the
/// other group, one on each rail. In the next, the partial results cross the network.
pub(super) fn reduce_scatter(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let (groups, rank) = (Groups::new(plan), plan.rank);
    let (own_group, index) = (rank / groups.width, rank % groups.width);
    let (members, rails) = (groups.members(own_group), groups.members(groups.count - 1).len());
    let (turns, passes) = (groups.count.next_power_of_two(), groups.width.div_ceil(rails));
    for (slice, run) in plan.slices(count).enumerate() {
        let (mut stack, len) = (Vec::new(), run.len());
        for turn in (0..turns).filter(|turn| own_group ^ turn < groups.count) {
            let other_group = own_group ^ turn;
            let others = groups.members(other_group);
            for pass in 0..passes {
                let round = (slice * turns + turn) * passes + pass;
                let mut kept = None;
                for (rail, owner) in others.clone().skip(pass * rails).take(rails).enumerate() {
                    let input = Input.at(owner * count + run.start);
                    if rail != index {
                        plan.at(round).send(input, len, members.start + rail, Inputs, None);
                        continue;
                    }
                    let partial = reduce_in_group(plan.at(round), &members, input, len);
                    if owner == rank {
                        kept = Some(partial);
                    } else {
                        plan.at(round + 1).send(partial, len, owner, Results, None);
                        plan.release(partial);
                    }
                }
                if index / rails != pass {
                    continue;
                }
                // A single rank's input is no partial result, and travels in its own type.
                let message = Operand::Peer {
                    rank: others.start + index % rails,
                    partial: others.len() > 1,
                    vchannel: Results,
                };
                let leaf = Subtree {
                    groups: other_group..other_group + 1,
                    value: kept.map_or(message, Operand::Local),
                };
                push_and_reduce(plan.at(round + 1), &mut stack, leaf, groups.count, &run);
            }
        }
    }
}

/// Whether [`reduce`] can plan a reduction of `count` elements, and is faster than recursive halving. It has
/// fewer rounds, but the root's node receives a whole vector from every other group.
pub(super) fn suits_reduce(plan: &ScheduleBuilder<'_>, count: usize) -> bool {
    let groups = Groups::new(plan);
    let most = if count <= plan.slice { MAX_DEVICE_OPERANDS / 2 } else { 2 };
    plan.size.is_multiple_of(groups.width) && (2..=most).contains(&groups.count)
}

/// In three rounds: each group reduces a share of a slice on each rail, the root's group reduces the shares of all
/// groups, and the root gathers them.
pub(super) fn reduce(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    let (groups, rank) = (Groups::new(plan), plan.rank);
    let (own_group, index, root_group) = (rank / groups.width, rank % groups.width, root / groups.width);
    let members = groups.members(own_group);
    for (round, run) in plan.slices(count).enumerate() {
        for rail in 0..groups.width.min(run.len()) {
            let (share, owner) = (part(&run, groups.width, rail), groups.members(root_group).start + rail);
            let (input, output, len) = (Input.at(share.start), Output.at(share.start), share.len());
            if rail != index {
                plan.at(round).send(input, len, members.start + rail, Inputs, None);
                if rank == root {
                    plan.at(round + 2).receive(owner, output, len, Results, None);
                }
                continue;
            }
            let partial = reduce_in_group(plan.at(round), &members, input, len);
            plan.at(round + 1);
            if rank == owner {
                let operand = |group| match group == own_group {
                    true => Operand::Local(partial),
                    false => Operand::Peer {
                        rank: groups.members(group).start + rail,
                        partial: groups.width > 1,
                        vchannel: Results,
                    },
                };
                let result = if rank == root { output } else { plan.acquire(Scratch, len) };
                plan.reduce((0..groups.count).map(operand).collect(), result, len, None);
                plan.release(partial);
                if rank != root {
                    plan.at(round + 2).send(result, len, root, Results, None);
                    plan.release(result);
                }
            } else {
                plan.send(partial, len, owner, Results, None);
                plan.release(partial);
            }
        }
    }
}

/// Whether [`all_reduce`] can plan `count` elements, and is faster than recursive halving. Between two groups it crosses
/// the network once instead of twice, with the same bytes unless partial results are wider than elements.
pub(super) fn suits_all_reduce(plan: &ScheduleBuilder<'_>, count: usize, data_type: DataType) -> bool {
    let groups = Groups::new(plan);
    let sends_more = groups.width > 1 && data_type.accumulator().size() > data_type.size();
    plan.size == 2 * groups.width && (!sends_more || count <= plan.slice)
}

/// For two groups, in three rounds: each group reduces a share of a slice on each rail, the two ranks of a rail
/// exchange their shares and both reduce them, and each group all-gathers.
pub(super) fn all_reduce(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let (groups, rank) = (Groups::new(plan), plan.rank);
    let (own_group, index, partner) = (rank / groups.width, rank % groups.width, rank ^ groups.width);
    let members = groups.members(own_group);
    for (round, run) in plan.slices(count).enumerate() {
        for rail in 0..groups.width.min(run.len()) {
            let share = part(&run, groups.width, rail);
            let (input, output, len) = (Input.at(share.start), Output.at(share.start), share.len());
            if rail != index {
                plan.at(round).send(input, len, members.start + rail, Inputs, None);
                plan.at(round + 2).receive(members.start + rail, output, len, Results, None);
                continue;
            }
            let partial = reduce_in_group(plan.at(round), &members, input, len);
            let send = plan.at(round + 1).send(partial, len, partner, Results, None);
            let mut operands =
                vec![Operand::Peer { rank: partner, partial: groups.width > 1, vchannel: Results }];
            operands.insert(own_group, Operand::Local(partial));
            plan.reduce(operands, output, len, send.filter(|_| plan.in_place && partial == input));
            plan.release(partial);
            plan.at(round + 2).multicast(
                output,
                len,
                members.clone().filter(|&other| other != rank),
                Results,
                None,
            );
        }
    }
}

/// Reduces this rank's `input` with what the other `members` send, and returns where the result is.
fn reduce_in_group(
    plan: &mut ScheduleBuilder<'_>,
    members: &Range<usize>,
    input: Place,
    len: usize,
) -> Place {
    if members.len() == 1 {
        return input;
    }
    let (own, partial) = (plan.rank, plan.acquire(Partials, len));
    let operand = |rank| {
        if rank == own {
            Operand::Local(input)
        } else {
            Operand::Peer { rank, partial: false, vchannel: Inputs }
        }
    };
    plan.reduce(members.clone().map(operand).collect(), partial, len, None);
    partial
}
