//! Reductions around a circle that crosses each node's link once, however the ranks are placed.
//! They cannot keep the fixed order.

use allfold_engine::Buffer::{Input, Output, Partials};
use allfold_engine::{Lane, Operand};

use super::Draft;
use super::blocks::part;

/// Elements that each rank forwards in one round, at most.
pub(super) const PIECE: usize = 256 << 10;

/// The place of `rank` in the circle, and the ranks before and after it.
fn neighbours(plan: &Draft<'_>, rank: usize) -> (usize, usize, usize) {
    let (site, circle) = (plan.site, plan.site.circle());
    let place = circle.partition_point(|&other| (site.node_of(other), other) < (site.node_of(rank), rank));
    (place, circle[(place + plan.size - 1) % plan.size], circle[(place + 1) % plan.size])
}

pub(super) fn all_reduce(plan: &mut Draft<'_>, count: usize) {
    let ((place, before, after), size) = (neighbours(plan, plan.rank), plan.size);
    let depth = 2 * (size - 1);
    plan.in_slices(count, [PIECE * size, depth, depth], |plan, whole| {
        // The piece that this rank passes on in a round. It gets the next round's meanwhile.
        let piece = |round: usize| part(&whole, size, (place + 2 * size - round) % size);
        let spares = [0; 2].map(|_| plan.lease(Partials, whole.len().div_ceil(size)));
        let mut held = Input.at(piece(0).start);
        for round in 0..depth {
            let next = piece(round + 1);
            plan.at(round).send(held, piece(round).len(), after, Lane::Up, None);
            held = if round + 2 < size { spares[round % 2] } else { Output.at(next.start) };
            if round + 1 < size {
                let theirs = Operand::Peer { rank: before, partial: round > 0 };
                plan.reduce(vec![theirs, Operand::Local(Input.at(next.start))], held, next.len(), None);
            } else {
                plan.receive(before, held, next.len(), Lane::Up, None);
            }
        }
    });
}

/// A chain that starts after the root and ends at it.
pub(super) fn reduce(plan: &mut Draft<'_>, count: usize, root: usize) {
    let ((_, before, after), (_, _, first)) = (neighbours(plan, plan.rank), neighbours(plan, root));
    plan.in_slices(count, [plan.slice, 1, 1], |plan, run| {
        let (mut held, mut lead) = (Input.at(run.start), None);
        if plan.rank != first {
            let operands =
                vec![Operand::Peer { rank: before, partial: before != first }, Operand::Local(held)];
            held = if plan.rank == root { Output.at(run.start) } else { plan.lease(Partials, run.len()) };
            lead = plan.reduce(operands, held, run.len(), None);
        }
        if plan.rank != root {
            plan.send(held, run.len(), after, Lane::Up, lead);
        }
    });
}
