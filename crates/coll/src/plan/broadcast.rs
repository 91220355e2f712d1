//! Broadcast: one stream, down a tree of nodes and then a tree within each. A radix of 1 is a ring.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output};
use allfold_engine::Lane;

use super::{Draft, Radix};

/// The parent and the children of `index` in a tree of `count` whose levels are filled in order.
fn family(index: usize, count: usize, radix: usize) -> (Option<usize>, Range<usize>) {
    (index.checked_sub(1).map(|before| before / radix), index * radix + 1..count.min((index + 1) * radix + 1))
}

pub(super) fn broadcast(plan: &mut Draft<'_>, count: usize, root: usize, radix: Radix) {
    let (site, rank) = (plan.site, plan.rank);
    // Nodes are counted from the root's, and a node's ranks from the one through which data enters.
    let (nodes, origin) = (site.node_count(), site.node_of(root));
    let gate = |index: usize| if index == 0 { root } else { site.ranks_on((origin + index) % nodes)[0] };
    let node = (site.node_of(rank) + nodes - origin) % nodes;
    let locals = site.ranks_on(site.node_of(rank));
    let place = |of: usize| locals.partition_point(|&other| other < of);
    let local = |index: usize| locals[(place(gate(node)) + index) % locals.len()];

    let (near_parent, near) =
        family((place(rank) + locals.len() - place(gate(node))) % locals.len(), locals.len(), radix.near);
    let (parent, far) = match near_parent {
        Some(parent) => (Some(local(parent)), 0..0),
        None => {
            let (parent, far) = family(node, nodes, radix.far);
            (parent.map(gate), far)
        }
    };
    let children = far.map(gate).chain(near.map(local));
    match parent {
        Some(parent) => {
            let lead = plan.receive(parent, Output.at(0), count, Lane::Up, None);
            plan.multicast(Output.at(0), count, children, Lane::Up, lead);
        }
        None => {
            plan.multicast(Input.at(0), count, children, Lane::Up, None);
            if !plan.in_place {
                plan.copy(Input.at(0), Output.at(0), count, None);
            }
        }
    }
}
