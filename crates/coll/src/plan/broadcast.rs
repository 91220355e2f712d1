//! Pipelined broadcast, down a k-ary tree of nodes and then a k-ary tree within each node. A radix of 1 gives
//! a chain. A short message is multicast within each node instead.

use std::collections::HashSet;
use std::ops::Range;

use allfold_engine::Buffer::{Input, Output};
use allfold_engine::VirtualChannel;

use super::domains::DomainLevel;
use super::{Radix, ScheduleBuilder};

/// The parent and the children of `index` in a complete k-ary tree of `count` members.
fn parent_and_children(index: usize, count: usize, radix: usize) -> (Option<usize>, Range<usize>) {
    (index.checked_sub(1).map(|before| before / radix), index * radix + 1..count.min((index + 1) * radix + 1))
}

/// The parent and the children of `rank` among the `members` of a node, the first of which has the data. Each level
/// has a tree of the first members of its domains, so the data enters every domain once.
fn place_in_node(
    rank: usize,
    mut members: Vec<usize>,
    levels: &[DomainLevel],
    radix: usize,
) -> (Option<usize>, Vec<usize>) {
    let (mut parent, mut children) = (None, Vec::new());
    // Below the last level, each rank is a domain.
    for level in levels.iter().map(Some).chain([None]) {
        let domain_of = |member: usize| level.map_or(member, |level| level.domains[member] as usize);
        let mut seen = HashSet::new();
        let leaders: Vec<usize> = members.iter().copied().filter(|&it| seen.insert(domain_of(it))).collect();
        if let Some(index) = leaders.iter().position(|&leader| leader == rank) {
            let (above, below) = parent_and_children(index, leaders.len(), radix);
            parent = parent.or(above.map(|index| leaders[index]));
            children.extend(below.map(|index| leaders[index]));
        }
        members.retain(|&member| domain_of(member) == domain_of(rank));
    }
    (parent, children)
}

pub(super) fn broadcast(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize, radix: Radix) {
    let (layout, rank) = (plan.layout, plan.rank);
    // Nodes are numbered from the root's node. A node's ranks are numbered from the one that receives from
    // the network.
    let (nodes, origin) = (layout.node_count(), layout.node_of(root));
    let entry_rank =
        |index: usize| if index == 0 { root } else { layout.ranks_on((origin + index) % nodes)[0] };
    let node = (layout.node_of(rank) + nodes - origin) % nodes;
    let locals = layout.ranks_on(layout.node_of(rank));
    let fan_out = plan.fan_out(locals.iter().copied(), VirtualChannel::Inputs);
    let mut members = locals.to_vec();
    members.rotate_left(locals.partition_point(|&other| other < entry_rank(node)));
    let (intra_parent, intra) = if plan.channel(fan_out, rank, count) == VirtualChannel::Multicast {
        place_in_node(rank, members, &[], locals.len())
    } else {
        place_in_node(rank, members, &layout.domain_levels, radix.intra)
    };
    let (parent, inter) = match intra_parent {
        Some(parent) => (Some(parent), 0..0),
        None => {
            let (parent, inter) = parent_and_children(node, nodes, radix.inter);
            (parent.map(entry_rank), inter)
        }
    };
    let children = inter.map(entry_rank).chain(intra);
    match parent {
        Some(parent) => {
            let dependency = plan.receive(parent, Output.at(0), count, fan_out, None);
            plan.multicast(Output.at(0), count, children, fan_out, dependency);
        }
        None => {
            plan.multicast(Input.at(0), count, children, fan_out, None);
            if !plan.in_place {
                plan.copy(Input.at(0), Output.at(0), count, None);
            }
        }
    }
}
