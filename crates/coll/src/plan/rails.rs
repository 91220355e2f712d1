//! Rail-optimised algorithms, for ranks that each have a network adapter, as GPUs do. A *rail* is the ranks
//! that have the same index on their nodes. Data crosses the network only along rails, and changes rail
//! within a node.
//!
//! ```text
//!            node 0   node 1   node 2
//! rail 0       0 ------ 2 ------ 4        ---  network
//!              |        |        |         |   NVLink or xGMI
//! rail 1       1 ------ 3 ------ 5
//! ```
//!
//! There are as many rails as the smallest node has ranks. A larger node moves its ranks' blocks in several
//! passes. Each algorithm is a pipeline: while one slice crosses the network, another moves within the nodes.
//! A message is one slice of one block, however many ranks there are.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output, Scratch};
use allfold_engine::Place;
use allfold_engine::VirtualChannel::{Inputs, Results};

use super::ScheduleBuilder;
use super::blocks::part;

/// This rank's place among the rails.
struct Rails<'a> {
    nodes: usize,
    node: usize,
    /// The ranks of this node. This rank is `locals[index]`.
    locals: &'a [usize],
    index: usize,
    count: usize,
    passes: usize,
}

impl<'a> Rails<'a> {
    fn new(plan: &ScheduleBuilder<'a>) -> Self {
        let layout = plan.layout;
        let (nodes, node) = (layout.node_count(), layout.node_of(plan.rank));
        let locals = layout.ranks_on(node);
        let count = (0..nodes).map(|node| layout.ranks_on(node).len()).min().unwrap_or(1);
        let index = locals.partition_point(|&other| other < plan.rank);
        Self { nodes, node, locals, index, count, passes: layout.max_ppn.div_ceil(count) }
    }

    /// Those of a node's `ranks` whose blocks move in `pass`, each with its rail.
    fn in_pass(&self, ranks: &'a [usize], pass: usize) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        ranks.iter().copied().skip(pass * self.count).take(self.count).enumerate()
    }

    fn other_locals(&self) -> impl Iterator<Item = usize> + use<'a> {
        self.locals[self.index + 1..].iter().chain(&self.locals[..self.index]).copied()
    }
}

/// Each rank sends its block along its rail to every node in turn, where the receiver passes it on to the
/// node's other ranks.
pub(super) fn all_gather(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let (rails, layout, rank) = (Rails::new(plan), plan.layout, plan.rank);
    let mut round = 0;
    for run in plan.slices(count) {
        let (input, len) = (Input.at(run.start), run.len());
        let block_of = |origin: usize| Output.at(origin * count + run.start);
        plan.at(round + 1).copy(input, block_of(rank), len, None);
        plan.multicast(input, len, rails.other_locals(), Results, None);
        for origin in rails.other_locals() {
            plan.receive(origin, block_of(origin), len, Results, None);
        }
        round += 1;

        for shift in 1..rails.nodes {
            let receivers = layout.ranks_on((rails.node + shift) % rails.nodes);
            let origins = layout.ranks_on((rails.node + rails.nodes - shift) % rails.nodes);
            for pass in 0..rails.passes {
                if rails.index / rails.count == pass {
                    plan.at(round).send(input, len, receivers[rails.index % rails.count], Inputs, None);
                }
                for (rail, origin) in rails.in_pass(origins, pass) {
                    let block = block_of(origin);
                    if rail == rails.index {
                        plan.at(round).receive(origin, block, len, Inputs, None);
                        plan.at(round + 1).multicast(block, len, rails.other_locals(), Results, None);
                    } else {
                        plan.at(round + 1).receive(rails.locals[rail], block, len, Results, None);
                    }
                }
                round += 1;
            }
        }
    }
}

/// The root scatters a slice over the rails. Each rail broadcasts its share down a tree of the nodes, and
/// every node all-gathers the shares.
pub(super) fn broadcast(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    let (rails, layout, is_root) = (Rails::new(plan), plan.layout, plan.rank == root);
    // A chain sends each share once, and a binary tree has fewer hops.
    let radix = if plan.slices(count).len() >= rails.nodes { 1 } else { 2 };
    // Nodes are numbered from the root's.
    let first = layout.node_of(root);
    let own = (rails.node + rails.nodes - first) % rails.nodes;
    let on_own_rail = |node: usize| layout.ranks_on((first + node) % rails.nodes)[rails.index];
    let parent_of = |&node: &usize| node.checked_sub(1).map(|before| before / radix);
    let depth = std::iter::successors(parent_of(&own), parent_of).count();
    let children = own * radix + 1..rails.nodes.min((own + 1) * radix + 1);

    for (slice, run) in plan.slices(count).enumerate() {
        let round = slice + depth;
        for rail in 0..rails.count.min(run.len()) {
            let share = part(&run, rails.count, rail);
            let (held, len) = (if is_root { Input } else { Output }.at(share.start), share.len());
            if rail == rails.index {
                if !is_root {
                    plan.at(round).receive(
                        parent_of(&own).map_or(root, on_own_rail),
                        held,
                        len,
                        Inputs,
                        None,
                    );
                }
                plan.at(round + 1).multicast(held, len, children.clone().map(on_own_rail), Inputs, None);
                plan.multicast(held, len, rails.other_locals().filter(|&other| other != root), Results, None);
            } else if is_root {
                plan.at(round).send(held, len, rails.locals[rail], Inputs, None);
            } else {
                plan.at(round + 1).receive(rails.locals[rail], held, len, Results, None);
            }
        }
        // No rank waits for this, so it comes last.
        if is_root && !plan.in_place {
            plan.at(round + 1).copy(Input.at(run.start), Output.at(run.start), run.len(), None);
        }
    }
}

/// The way of one slice of a block, in two rounds. The relay may be either end.
struct Route {
    origin: usize,
    relay: usize,
    destination: usize,
    from: Place,
    to: Place,
}

impl Route {
    fn plan(&self, plan: &mut ScheduleBuilder<'_>, len: usize, round: usize) {
        let &Self { origin, relay, destination, from, to } = self;
        match (plan.rank == origin, plan.rank == relay, plan.rank == destination) {
            (true, _, true) => plan.at(round).copy(from, to, len, None),
            (true, false, false) => _ = plan.at(round).send(from, len, relay, Inputs, None),
            (true, true, false) => _ = plan.at(round + 1).send(from, len, destination, Results, None),
            (false, true, true) => _ = plan.at(round).receive(origin, to, len, Inputs, None),
            (false, false, true) => _ = plan.at(round + 1).receive(relay, to, len, Results, None),
            (false, true, false) => {
                let held = plan.at(round).acquire(Scratch, len);
                plan.receive(origin, held, len, Inputs, None);
                plan.at(round + 1).send(held, len, destination, Results, None);
                plan.release(held);
            }
            (false, false, false) => {}
        }
    }
}

/// Plans `route(rank, relay, run)` for each slice of every rank's block. The relay is on the root's node, so
/// that all of that node's adapters are used.
fn via_root_node(
    plan: &mut ScheduleBuilder<'_>,
    count: usize,
    root: usize,
    route: impl Fn(usize, usize, &Range<usize>) -> Route,
) {
    let (rails, layout) = (Rails::new(plan), plan.layout);
    let root_node = layout.node_of(root);
    let nodes = if rails.node == root_node { 0..rails.nodes } else { rails.node..rails.node + 1 };
    for (slice, run) in plan.slices(count).enumerate() {
        for node in nodes.clone() {
            for pass in 0..rails.passes {
                let round = (slice * rails.nodes + node) * rails.passes + pass;
                for (rail, rank) in rails.in_pass(layout.ranks_on(node), pass) {
                    let relay = if node == root_node { rank } else { layout.ranks_on(root_node)[rail] };
                    route(rank, relay, &run).plan(plan, run.len(), round);
                }
            }
        }
    }
}

pub(super) fn gather(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    via_root_node(plan, count, root, |origin, relay, run| {
        let (from, to) = (Input.at(run.start), Output.at(origin * count + run.start));
        Route { origin, relay, destination: root, from, to }
    });
}

pub(super) fn scatter(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    via_root_node(plan, count, root, |destination, relay, run| {
        let (from, to) = (Input.at(destination * count + run.start), Output.at(run.start));
        Route { origin: root, relay, destination, from, to }
    });
}
