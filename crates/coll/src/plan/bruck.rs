//! Bruck's all-to-all: a block reaches its rank in hops of 1, 2, 4, … ranks, by the bits of the distance.

use allfold_engine::Buffer::{Input, Output, Scratch};
use allfold_engine::Lane;

use super::Draft;

pub(super) fn all_to_all(plan: &mut Draft<'_>, count: usize) {
    let (rank, size) = (plan.rank, plan.size);
    // Slot `i` has a block whose whole way is `i` ranks long.
    let slots = plan.lease(Scratch, size * count);
    let [outgoing, incoming] = [0; 2].map(|_| plan.lease(Scratch, size / 2 * count));
    plan.copy(Input.at(rank * count), slots, (size - rank) * count, None);
    plan.copy(Input.at(0), slots.plus((size - rank) * count), rank * count, None);
    let mut round = 1;
    for hop in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        let mut packed = 0;
        for first in (hop..size).step_by(2 * hop) {
            let (run, length) = (slots.plus(first * count), hop.min(size - first) * count);
            plan.at(round).copy(run, outgoing.plus(packed), length, None);
            plan.at(round + 2).copy(incoming.plus(packed), run, length, None);
            packed += length;
        }
        plan.at(round + 1).send(outgoing, packed, (rank + hop) % size, Lane::Up, None);
        plan.receive((rank + size - hop) % size, incoming, packed, Lane::Up, None);
        round += 3;
    }
    for slot in 0..size {
        plan.at(round).copy(
            slots.plus(slot * count),
            Output.at((rank + size - slot) % size * count),
            count,
            None,
        );
    }
}
