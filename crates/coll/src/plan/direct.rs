//! Linear algorithms: one round, in which every block is sent straight to the rank that needs it.

use allfold_engine::Buffer::{Input, Output, Scratch};
use allfold_engine::{Operation, VirtualChannel};

use super::blocks::part;
use super::builder::{FanOut, Pipeline};
use super::{Blocks, Problem, ScheduleBuilder};

/// With fewer ranks, too few would share the work of [`reduce`].
pub(super) const MIN_REDUCE_RANKS: usize = 5;

/// Any collective on a communicator of one rank.
pub(super) fn alone(plan: &mut ScheduleBuilder<'_>, problem: &Problem<'_>) {
    let [sent, received] = problem.blocks.map(|blocks| blocks.of(0));
    if problem.signature.operation != Operation::Barrier {
        plan.copy(Input.at(sent.start), Output.at(received.start), sent.len(), None);
    }
}

/// Receives every other rank's block, in the order in which they send.
fn gather_linear(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, channels: FanOut) {
    for peer in plan.later_ranks().rev() {
        plan.receive(peer, Output.at(blocks.of(peer).start), blocks.count(peer), channels, None);
    }
}

/// Sends every other rank its block.
fn scatter_linear(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>) {
    for peer in plan.later_ranks() {
        plan.send(Input.at(blocks.of(peer).start), blocks.count(peer), peer, VirtualChannel::Inputs, None);
    }
}

pub(super) fn all_gather(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>) {
    let own = blocks.of(plan.rank);
    let fan_out = plan.fan_out(0..plan.size, VirtualChannel::Inputs);
    plan.multicast(Input.at(0), own.len(), plan.later_ranks(), fan_out, None);
    plan.copy(Input.at(0), Output.at(own.start), own.len(), None);
    gather_linear(plan, blocks, fan_out);
}

pub(super) fn reduce_scatter(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>) {
    scatter_linear(plan, blocks);
    let own = blocks.of(plan.rank);
    plan.reduce(
        plan.operands_of_all(Input.at(own.start), VirtualChannel::Inputs),
        Output.at(0),
        own.len(),
        None,
    );
}

/// Each rank but the root reduces a share, and sends it to the root. The root has none, because gathering the
/// result takes it as long.
pub(super) fn reduce(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    let (rank, size) = (plan.rank, plan.size);
    plan.in_slices(count, Pipeline::overlapped(plan.slice, 1), |plan, whole| {
        let share_of = |owner: usize| part(&whole, size - 1, owner - usize::from(owner > root));
        let mut sends = Vec::new();
        for owner in plan.later_ranks().filter(|&owner| owner != root && !share_of(owner).is_empty()) {
            let share = share_of(owner);
            sends.push((
                owner,
                plan.send(Input.at(share.start), share.len(), owner, VirtualChannel::Inputs, None),
            ));
        }
        if rank == root {
            for (owner, send) in sends {
                let (share, depends_on) = (share_of(owner), send.filter(|_| plan.in_place));
                plan.receive(owner, Output.at(share.start), share.len(), VirtualChannel::Results, depends_on);
            }
        } else if !share_of(rank).is_empty() {
            let (own, result) = (share_of(rank), plan.reserve(Scratch, share_of(rank).len()));
            let reduction = plan.reduce(
                plan.operands_of_all(Input.at(own.start), VirtualChannel::Inputs),
                result,
                own.len(),
                None,
            );
            plan.send(result, own.len(), root, VirtualChannel::Results, reduction);
        }
    });
}

pub(super) fn all_to_all(plan: &mut ScheduleBuilder<'_>, sent: Blocks<'_>, received: Blocks<'_>) {
    let peers = plan.later_ranks();
    let send = |peer| {
        (peer, plan.send(Input.at(sent.of(peer).start), sent.count(peer), peer, VirtualChannel::Inputs, None))
    };
    let sends: Vec<_> = peers.map(send).collect();
    let own = plan.rank;
    plan.copy(Input.at(sent.of(own).start), Output.at(received.of(own).start), sent.count(own), None);
    for (peer, send) in sends.into_iter().rev() {
        let overwrites = plan.in_place && sent.of(peer) == received.of(peer);
        let depends_on = send.filter(|_| overwrites);
        plan.receive(
            peer,
            Output.at(received.of(peer).start),
            received.count(peer),
            VirtualChannel::Inputs,
            depends_on,
        );
    }
}

pub(super) fn gather(plan: &mut ScheduleBuilder<'_>, count: usize, blocks: Blocks<'_>, root: usize) {
    if plan.rank == root {
        plan.copy(Input.at(0), Output.at(blocks.of(root).start), count, None);
        gather_linear(plan, blocks, VirtualChannel::Inputs.into());
    } else {
        plan.send(Input.at(0), count, root, VirtualChannel::Inputs, None);
    }
}

pub(super) fn scatter(plan: &mut ScheduleBuilder<'_>, blocks: Blocks<'_>, count: usize, root: usize) {
    if plan.rank == root {
        scatter_linear(plan, blocks);
        plan.copy(Input.at(blocks.of(root).start), Output.at(0), count, None);
    } else {
        plan.receive(root, Output.at(0), count, VirtualChannel::Inputs, None);
    }
}
