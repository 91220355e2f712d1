//! Bruck's all-to-all. A block travels in hops of 1, 2, 4, … ranks, according to the bits of its distance.

use allfold_engine::Buffer::{Input, Output, Scratch};
use allfold_engine::VirtualChannel;

use super::ScheduleBuilder;

pub(super) fn all_to_all(plan: &mut ScheduleBuilder<'_>, count: usize) {
    let (rank, size) = (plan.rank, plan.size);
    // Slot `i` holds a block that travels `i` ranks in all.
    let slots = plan.reserve(Scratch, size * count);
    let [outgoing, incoming] = [0; 2].map(|_| plan.reserve(Scratch, size / 2 * count));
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
        plan.at(round + 1).send(outgoing, packed, (rank + hop) % size, VirtualChannel::Inputs, None);
        plan.receive((rank + size - hop) % size, incoming, packed, VirtualChannel::Inputs, None);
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
