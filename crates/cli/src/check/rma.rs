//! The rows of `allfold check` for symmetric memory.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::Result;
use allfold_shmem::Heap;
use clap::ValueEnum;
use serde_json::json;

use super::{BUDGET, Row};
use crate::bench::rma::RmaOp;
use crate::survey::injected;
use crate::values::name_of;

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let heap = Heap::new(world)?;
    let row = |&access: &RmaOp| {
        let sizes: &[usize] = if access == RmaOp::Atomic { &[8] } else { &[8, 8 << 20] };
        let samples =
            sizes.iter().map(|&bytes| access.measure(world, &heap, bytes, injected::budget(BUDGET)));
        Ok(Row::of_samples(name_of(access), &samples.collect::<Result<Vec<_>>>()?))
    };
    let mut rows = RmaOp::value_variants().iter().map(row).collect::<Result<Vec<Row>>>()?;
    rows.push(puts_before_a_barrier(world, &heap)?);
    Ok(rows)
}

/// How long a late rank keeps the others waiting.
const DELAY: Duration = Duration::from_millis(10);

/// Up to 8 ranks, from the first to the last, that are late in turn.
fn late_ranks(world: &Communicator) -> Vec<usize> {
    let count = world.size().min(8);
    (0..count).map(|round| round * (world.size() - 1) / (count - 1).max(1)).collect()
}

/// Checks that no rank leaves a barrier before a late rank has entered it. Each rank that leaves signals the
/// late one, which must have received no signal by the time it enters.
pub(super) fn barrier_waits_for_late_ranks(world: &Communicator) -> Result<bool> {
    let (heap, mut passed) = (Heap::new(world)?, true);
    let departures = heap.allocate::<u64>(1)?;
    for late in late_ranks(world) {
        if world.rank() == late {
            std::thread::sleep(DELAY);
            passed &= departures.load(late, 0)? == 0;
        }
        world.barrier()?;
        departures.add(late, 0, 1)?;
    }
    heap.barrier().map(|()| passed)
}

/// A late rank puts to every rank just before a barrier, after which each must have the data.
fn puts_before_a_barrier(world: &Communicator, heap: &Heap) -> Result<Row> {
    let (turns, mut stale) = (late_ranks(world), 0);
    let tokens = heap.allocate::<u64>(turns.len())?;
    for (round, &late) in turns.iter().enumerate() {
        if world.rank() == late {
            std::thread::sleep(DELAY);
            (0..world.size()).try_for_each(|rank| tokens.put(rank, round, &[1]))?;
        }
        heap.barrier()?;
        stale += usize::from(tokens.load(world.rank(), round)? != 1);
    }
    Ok(Row {
        name: "put and barrier".into(),
        summary: format!("with each of {} ranks late in turn", turns.len()),
        passed: stale == 0,
        figures: json!({ "late_ranks": turns }),
    })
}
