//! Ring all-reduce and chain reduce. The ring crosses each node's link once, however the ranks are placed.
//! These cannot keep the fixed order of reduction.

use allfold_engine::Buffer::{Input, Output, Partials};
use allfold_engine::{Operand, VirtualChannel};

use super::ScheduleBuilder;
use super::blocks::part;
use super::builder::Pipeline;

/// Elements that each rank forwards in one round, at most.
pub(super) const PIECE: usize = 256 << 10;

/// The position of `rank` in the ring, its predecessor and its successor.
fn neighbours(plan: &ScheduleBuilder<'_>, rank: usize) -> (usize, usize, usize) {
    let (layout, ring_order) = (plan.layout, plan.layout.ring_order());
    let place =
        ring_order.partition_point(|&other| (layout.node_of(other), other) < (layout.node_of(rank), rank));
    (place, ring_order[(place + plan.size - 1) % plan.size], ring_order[(place + 1) % plan.size])
}

pub(super) fn all_reduce(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let ((place, before, after), size) = (neighbours(plan, plan.rank), plan.size);
    let depth = 2 * (size - 1);
    plan.in_slices(count, Pipeline { slice_length: PIECE * size, depth, stride: depth }, |plan, whole| {
        // The piece that this rank sends in a round. It receives the next round's piece meanwhile.
        let piece = |round: usize| part(&whole, size, (place + 2 * size - round) % size);
        let spares = [0; 2].map(|_| plan.reserve(Partials, whole.len().div_ceil(size)));
        let mut held = Input.at(piece(0).start);
        for round in 0..depth {
            let next = piece(round + 1);
            plan.at(round).send(held, piece(round).len(), after, VirtualChannel::Inputs, None);
            held = if round + 2 < size { spares[round % 2] } else { Output.at(next.start) };
            if round + 1 < size {
                let theirs =
                    Operand::Peer { rank: before, partial: round > 0, vchannel: VirtualChannel::Inputs };
                plan.reduce(vec![theirs, Operand::Local(Input.at(next.start))], held, next.len(), None);
            } else {
                plan.receive(before, held, next.len(), VirtualChannel::Inputs, None);
            }
        }
    });
}

/// A chain that starts after the root and ends at it.
pub(super) fn reduce(plan: &mut ScheduleBuilder<'_>, count: usize, root: usize) {
    let ((_, before, after), (_, _, first)) = (neighbours(plan, plan.rank), neighbours(plan, root));
    plan.in_slices(count, Pipeline::overlapped(plan.slice, 1), |plan, run| {
        let (mut held, mut dependency) = (Input.at(run.start), None);
        if plan.rank != first {
            let operands = vec![
                Operand::Peer { rank: before, partial: before != first, vchannel: VirtualChannel::Inputs },
                Operand::Local(held),
            ];
            held = if plan.rank == root { Output.at(run.start) } else { plan.reserve(Partials, run.len()) };
            dependency = plan.reduce(operands, held, run.len(), None);
        }
        if plan.rank != root {
            plan.send(held, run.len(), after, VirtualChannel::Inputs, dependency);
        }
    });
}
