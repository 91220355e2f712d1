//! Linear algorithms: one round, in which every block is sent straight to the rank that needs it.

use allfold_engine::Buffer::{Input, Output};
use allfold_engine::{Operand, Operation, VirtualChannel};

use super::builder::FanOut;
use super::{Blocks, Problem, ScheduleBuilder};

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
    let operand = |rank| match rank == plan.rank {
        true => Operand::Local(Input.at(own.start)),
        false => Operand::Peer { rank, partial: false, vchannel: VirtualChannel::Inputs },
    };
    plan.reduce((0..plan.size).map(operand).collect(), Output.at(0), own.len(), None);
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
