//! Collectives on a k-nomial tree, which follows the fixed order of reduction.
//!
//! The first rank of each subtree is its leader. The leaders of the top level all send to each other, or to
//! the root, which saves two hops through rank 0. With only one level, this is the one-shot algorithm.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output, Partials, Scratch};
use allfold_engine::{Operand, Place, VirtualChannel};

use super::builder::{Pipeline, StepDep};
use super::{Blocks, Radix, ScheduleBuilder};

/// One rank's place in the tree.
struct Tree {
    size: usize,
    /// For each level at which this rank is a leader: the size of a child's subtree, and the children.
    levels: Vec<(usize, Vec<usize>)>,
    /// `None` for a leader of the top level.
    parent: Option<usize>,
    /// The number of levels below the top. `top_span` is the size of the subtrees that the top level joins.
    depth: usize,
    top_span: usize,
    /// The ranks in its own subtree.
    own: Range<usize>,
}

impl Tree {
    fn new(plan: &ScheduleBuilder<'_>, radix: Radix) -> Self {
        let (rank, size, radices) = (plan.rank, plan.size, plan.layout.tree_levels(radix));
        let (mut levels, mut parent, mut span) = (Vec::new(), None, 1);
        for radix in &radices {
            let first = rank - rank % (span * radix);
            if first != rank {
                parent = Some(first);
                break;
            }
            levels.push((span, (rank + span..size.min(rank + span * radix)).step_by(span).collect()));
            span *= radix;
        }
        let (depth, top_span) = (radices.len(), radices.iter().product());
        Self { size, levels, parent, depth, top_span, own: rank..size.min(rank + span) }
    }

    fn subtree(&self, leader: usize, span: usize) -> Range<usize> {
        leader..self.size.min(leader + span)
    }

    fn leaders(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.size).step_by(self.top_span)
    }

    fn other_leaders(&self) -> Vec<usize> {
        let (earlier, later): (Vec<usize>, Vec<usize>) =
            self.leaders().partition(|&rank| rank <= self.own.start);
        later.into_iter().chain(earlier).filter(|&rank| rank != self.own.start).collect()
    }

    fn operand(&self, rank: usize, span: usize, vchannel: VirtualChannel) -> Operand {
        Operand::Peer { rank, partial: self.subtree(rank, span).len() > 1, vchannel }
    }

    /// The operands of the top level. `held` is where this rank has the result of its own subtree.
    fn top_operands(&self, held: Place, channel_of: impl Fn(usize) -> VirtualChannel) -> Vec<Operand> {
        let operand = |rank| {
            if rank == self.own.start {
                Operand::Local(held)
            } else {
                self.operand(rank, self.top_span, channel_of(rank))
            }
        };
        self.leaders().map(operand).collect()
    }

    /// Reduces `run` of the input up to the leaders of the top level. Returns where this rank has its
    /// subtree's result.
    fn reduce_up(&self, plan: &mut ScheduleBuilder<'_>, run: &Range<usize>) -> Place {
        let mut held = Input.at(run.start);
        for (level, (span, children)) in
            self.levels.iter().enumerate().filter(|(_, level)| !level.1.is_empty())
        {
            let operands = [Operand::Local(held)]
                .into_iter()
                .chain(children.iter().map(|&rank| self.operand(rank, *span, VirtualChannel::Inputs)));
            held = if held.buffer == Partials { held } else { plan.reserve(Partials, run.len()) };
            plan.at(level).reduce(operands.collect(), held, run.len(), None);
        }
        if let Some(parent) = self.parent {
            plan.at(self.levels.len()).send(held, run.len(), parent, VirtualChannel::Inputs, None);
        }
        held
    }

    /// Broadcasts `place` from the top level's leaders down their subtrees. On a leader, the step
    /// `dependency` may still be writing it.
    fn broadcast_down(
        &self,
        plan: &mut ScheduleBuilder<'_>,
        place: Place,
        count: usize,
        mut dependency: StepDep,
    ) {
        let children = self.levels.iter().rev().flat_map(|(_, children)| children.iter().copied());
        let (mut parent, mut children) = (self.parent, children.collect::<Vec<_>>());
        // If the node is a subtree, its leader can multicast to it, past the levels in between.
        let node = plan.layout.ranks_on(plan.layout.node_of(plan.rank));
        let is_subtree = node.len() == plan.layout.aligned && node.len() <= self.top_span;
        let fan_out = plan.fan_out(node.iter().copied().filter(|_| is_subtree), VirtualChannel::Results);
        if plan.channel(fan_out, plan.rank, count) == VirtualChannel::Multicast {
            children.retain(|&child| !plan.is_local(child));
            if plan.rank == node[0] {
                children.extend(&node[1..]);
            } else {
                parent = Some(node[0]);
            }
        }
        if let Some(parent) = parent {
            dependency = plan.receive(parent, place, count, fan_out, None);
        }
        plan.multicast(place, count, children, fan_out, dependency);
    }

    fn all_reduce(&self, plan: &mut ScheduleBuilder<'_>, run: &Range<usize>, result: Place) {
        let (held, mut dependency) = (self.reduce_up(plan, run), None);
        plan.at(self.depth);
        if self.parent.is_none() {
            let fan_out = plan.fan_out(self.leaders(), VirtualChannel::Inputs);
            if plan.in_place && held.buffer == Input {
                dependency = plan.multicast_chained(held, run.len(), self.other_leaders(), fan_out);
            } else {
                plan.multicast(held, run.len(), self.other_leaders(), fan_out, None);
            }
            let operands = self.top_operands(held, |rank| plan.channel(fan_out, rank, run.len()));
            dependency = plan.reduce(operands, result, run.len(), dependency);
        }
        self.broadcast_down(plan, result, run.len(), dependency);
    }

    /// Slices bound the memory for partial results, so a tree with one level needs none.
    fn slicing(&self, plan: &ScheduleBuilder<'_>) -> Pipeline {
        Pipeline::overlapped(if self.depth == 0 { usize::MAX } else { plan.slice }, self.depth + 1)
    }

    /// Gathers the blocks of each subtree at its leader, in rounds 1 to `depth`. This rank collects its
    /// subtree's at `held`.
    fn gather_up(&self, plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, held: Place) {
        let own = blocks.spanning(self.own.clone());
        plan.at(0).copy(Input.at(0), held, blocks.count(self.own.start), None);
        for (level, (span, children)) in self.levels.iter().enumerate() {
            for &child in children {
                let run = blocks.spanning(self.subtree(child, *span));
                plan.at(1 + level).receive(
                    child,
                    held.plus(run.start - own.start),
                    run.len(),
                    VirtualChannel::Inputs,
                    None,
                );
            }
        }
        if let Some(parent) = self.parent {
            plan.at(1 + self.levels.len()).send(held, own.len(), parent, VirtualChannel::Inputs, None);
        }
        plan.at(1 + self.depth);
    }

    /// Receives the blocks of the top level's other subtrees into the output.
    fn receive_subtrees(&self, plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>) {
        for leader in self.other_leaders().into_iter().rev() {
            let run = blocks.spanning(self.subtree(leader, self.top_span));
            plan.receive(leader, Output.at(run.start), run.len(), VirtualChannel::Inputs, None);
        }
    }
}

pub(super) fn all_reduce(plan: &mut ScheduleBuilder<'_>, count: usize, radix: Radix) {
    let tree = Tree::new(plan, radix);
    plan.in_slices(count, tree.slicing(plan), |plan, run| tree.all_reduce(plan, &run, Output.at(run.start)));
}

pub(super) fn reduce(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize, radix: Radix) {
    let tree = Tree::new(plan, radix);
    plan.in_slices(count, tree.slicing(plan), |plan, run| {
        let held = tree.reduce_up(plan, &run);
        if plan.rank == root {
            plan.at(tree.depth).reduce(
                tree.top_operands(held, |_| VirtualChannel::Inputs),
                Output.at(run.start),
                run.len(),
                None,
            );
        } else if tree.parent.is_none() {
            plan.at(tree.depth).send(held, run.len(), root, VirtualChannel::Inputs, None);
        }
    });
}

/// An all-reduce, of which each rank keeps its block.
pub(super) fn reduce_scatter(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, radix: Radix) {
    let (tree, all, own) = (Tree::new(plan, radix), blocks.spanning(0..plan.size), blocks.of(plan.rank));
    let result = plan.reserve(Scratch, all.len());
    tree.all_reduce(plan, &all, result);
    plan.at(tree.depth + 1).copy(result.plus(own.start), Output.at(0), own.len(), None);
}

pub(super) fn all_gather(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, radix: Radix) {
    let tree = Tree::new(plan, radix);
    let own = blocks.spanning(tree.own.clone());
    tree.gather_up(plan, blocks, Output.at(own.start));
    if tree.parent.is_none() {
        plan.multicast(Output.at(own.start), own.len(), tree.other_leaders(), VirtualChannel::Inputs, None);
        tree.receive_subtrees(plan, blocks);
    }
    let all = blocks.spanning(0..plan.size).len();
    tree.broadcast_down(plan.at(tree.depth + 2), Output.at(0), all, None);
}

pub(super) fn gather(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize, radix: Radix) {
    let (tree, blocks) = (Tree::new(plan, radix), Blocks::Even(count));
    let own = blocks.spanning(tree.own.clone());
    let held = if plan.rank == root { Output.at(own.start) } else { plan.reserve(Scratch, own.len()) };
    tree.gather_up(plan, blocks, held);
    if plan.rank == root {
        tree.receive_subtrees(plan, blocks);
    } else if tree.parent.is_none() {
        plan.send(held, own.len(), root, VirtualChannel::Inputs, None);
    }
}

pub(super) fn scatter(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize, radix: Radix) {
    let (tree, blocks) = (Tree::new(plan, radix), Blocks::Even(count));
    let own = blocks.spanning(tree.own.clone());
    if plan.rank == root {
        for leader in tree.other_leaders() {
            let run = blocks.spanning(tree.subtree(leader, tree.top_span));
            plan.send(Input.at(run.start), run.len(), leader, VirtualChannel::Inputs, None);
        }
    }
    let has_it = plan.rank == root && tree.parent.is_none();
    let held = if has_it { Input.at(own.start) } else { plan.reserve(Scratch, own.len()) };
    match tree.parent {
        Some(parent) => plan.at(tree.depth - tree.levels.len()).receive(
            parent,
            held,
            own.len(),
            VirtualChannel::Results,
            None,
        ),
        None if has_it => None,
        None => plan.receive(root, held, own.len(), VirtualChannel::Inputs, None),
    };
    for (level, (span, children)) in tree.levels.iter().enumerate() {
        for &child in children {
            let run = blocks.spanning(tree.subtree(child, *span));
            plan.at(tree.depth - level).send(
                held.plus(run.start - own.start),
                run.len(),
                child,
                VirtualChannel::Results,
                None,
            );
        }
    }
    plan.at(tree.depth + 1).copy(held, Output.at(0), count, None);
}
