//! Pipelined broadcast, down a k-ary tree of nodes and then a k-ary tree within each node. A radix of 1 gives
//! a chain. A short message is multicast within each node instead.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output};
use allfold_engine::VirtualChannel;

use super::{Radix, ScheduleBuilder};

/// The parent and the children of `index` in a complete k-ary tree of `count` members.
fn parent_and_children(index: usize, count: usize, radix: usize) -> (Option<usize>, Range<usize>) {
    (index.checked_sub(1).map(|before| before / radix), index * radix + 1..count.min((index + 1) * radix + 1))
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
    let place = |of: usize| locals.partition_point(|&other| other < of);
    let local = |index: usize| locals[(place(entry_rank(node)) + index) % locals.len()];

    let fan_out = plan.fan_out(locals.iter().copied(), VirtualChannel::Inputs);
    let is_multicast = plan.channel(fan_out, rank, count) == VirtualChannel::Multicast;
    let (intra_parent, intra) = parent_and_children(
        (place(rank) + locals.len() - place(entry_rank(node))) % locals.len(),
        locals.len(),
        if is_multicast { locals.len() } else { radix.intra },
    );
    let (parent, inter) = match intra_parent {
        Some(parent) => (Some(local(parent)), 0..0),
        None => {
            let (parent, inter) = parent_and_children(node, nodes, radix.inter);
            (parent.map(entry_rank), inter)
        }
    };
    let children = inter.map(entry_rank).chain(intra.map(local));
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
