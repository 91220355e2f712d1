//! Collectives of one node, through its exchange buffers. In each round every rank sends to every other, even if
//! that is no elements. A round begins with its sends.

use std::ops::Range;

use allfold_engine::Buffer::{Input, Output};
use allfold_engine::VirtualChannel::{ExchangeAllGather, ExchangeAllToAll};
use allfold_engine::{EXCHANGE_BYTES, EXCHANGE_RANKS, Operation, Place, VirtualChannel};

use super::blocks::part;
use super::builder::StepDep;
use super::{Problem, RankLayout, ScheduleBuilder};

/// The most bytes of a call's largest buffer for each rank, in an all-reduce and in other calls. A longer call is
/// faster through the rings, where ranks need not keep in step.
const MAX_ALL_REDUCE_SHARE: usize = 16 << 10;
const MAX_SHARE: usize = 4 << 10;

/// Whether the exchange buffers serve a call of `operation` whose largest buffer has `bytes`.
pub(super) fn suits(layout: &RankLayout, operation: Operation, bytes: usize) -> bool {
    use Operation::{AllGather, AllReduce, AllToAll, Barrier, ReduceScatter};
    let is_one_node =
        layout.has_multicast && layout.node_count() == 1 && EXCHANGE_RANKS.contains(&layout.size());
    let share = match operation {
        AllReduce => MAX_ALL_REDUCE_SHARE,
        Barrier | ReduceScatter | AllGather | AllToAll => MAX_SHARE,
        _ => return false,
    };
    is_one_node && bytes <= share * layout.size()
}

/// The most bytes that one of so many `ranks` can send to another in a round of all-to-all.
fn part_bytes(ranks: usize) -> usize {
    EXCHANGE_BYTES / ranks / 64 * 64
}

/// Cuts `count` elements into slices of at most `limit`. There is always one.
fn slices(count: usize, limit: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let slices = count.div_ceil(limit).max(1);
    (0..slices).map(move |slice| (slice, part(&(0..count), slices, slice)))
}

/// Each operation in one round for each slice. In an all-reduce, every rank reduces all inputs.
pub(super) fn one_shot(plan: &mut ScheduleBuilder<'_>, problem: &Problem<'_>) {
    let (signature, rank) = (problem.signature, plan.rank);
    let block = |owner: usize, run: &Range<usize>| {
        owner * signature.count + run.start..owner * signature.count + run.end
    };
    for (round, run) in slices(signature.count, part_bytes(plan.size) / signature.data_type.size()) {
        let plan = plan.at(round);
        match signature.operation {
            Operation::Barrier | Operation::AllReduce => {
                let send = send_to_all(plan, Input.at(run.start), run.len());
                reduce(plan, ExchangeAllGather, &run, Output.at(run.start), send.filter(|_| plan.in_place));
            }
            Operation::ReduceScatter => {
                send_to_each(plan, |peer| block(peer, &run));
                reduce(plan, ExchangeAllToAll, &block(rank, &run), Output.at(run.start), None);
            }
            Operation::AllGather => {
                send_to_all(plan, Input.at(run.start), run.len());
                plan.copy(Input.at(run.start), Output.at(block(rank, &run).start), run.len(), None);
                receive_from_each(plan, |peer| block(peer, &run));
            }
            Operation::AllToAll => {
                let (sends, own) = (send_to_each(plan, |peer| block(peer, &run)), block(rank, &run));
                plan.copy(Input.at(own.start), Output.at(own.start), own.len(), None);
                for (peer, send) in plan.later_ranks().zip(sends) {
                    let (to, depends_on) =
                        (Output.at(block(peer, &run).start), send.filter(|_| plan.in_place));
                    plan.receive(peer, to, run.len(), ExchangeAllToAll, depends_on);
                }
            }
            other => unreachable!("{} has no one-shot form", other.name()),
        }
    }
}

/// An all-reduce, as a reduce-scatter and an all-gather of each slice.
pub(super) fn two_shot(plan: &mut ScheduleBuilder<'_>, problem: &Problem<'_>) {
    let (signature, rank, size) = (problem.signature, plan.rank, plan.size);
    for (slice, run) in slices(signature.count, size * (part_bytes(size) / signature.data_type.size())) {
        let (share_of, own) = (|owner| part(&run, size, owner), part(&run, size, rank));
        send_to_each(plan.at(2 * slice), share_of);
        reduce(plan, ExchangeAllToAll, &own, Output.at(own.start), None);
        send_to_all(plan.at(2 * slice + 1), Output.at(own.start), own.len());
        receive_from_each(plan, share_of);
    }
}

fn send_to_all(plan: &mut ScheduleBuilder<'_>, from: Place, count: usize) -> StepDep {
    plan.multicast_chained(from, count, plan.later_ranks().collect(), ExchangeAllGather.into())
}

/// Sends each other rank its `run` of the input.
fn send_to_each(plan: &mut ScheduleBuilder<'_>, run: impl Fn(usize) -> Range<usize>) -> Vec<StepDep> {
    let peers = plan.later_ranks();
    peers
        .map(|peer| plan.send(Input.at(run(peer).start), run(peer).len(), peer, ExchangeAllToAll, None))
        .collect()
}

/// Receives each other rank's `run` of the output.
fn receive_from_each(plan: &mut ScheduleBuilder<'_>, run: impl Fn(usize) -> Range<usize>) {
    for peer in plan.later_ranks() {
        plan.receive(peer, Output.at(run(peer).start), run(peer).len(), ExchangeAllGather, None);
    }
}

/// Reduces the other ranks' messages with this rank's `run` of the input.
fn reduce(
    plan: &mut ScheduleBuilder<'_>,
    vchannel: VirtualChannel,
    run: &Range<usize>,
    to: Place,
    depends_on: StepDep,
) {
    plan.reduce(plan.operands_of_all(Input.at(run.start), vchannel), to, run.len(), depends_on);
}
