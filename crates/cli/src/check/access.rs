//! The rows of `allfold check` for symmetric memory.

use std::time::Duration;

use allfold_base::Result;
use allfold_coll::Communicator;
use allfold_shmem::Heap;
use clap::ValueEnum;
use serde_json::json;

use super::{BUDGET, Row};
use crate::bench::access::Access;
use crate::values::name_of;

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let heap = Heap::new(world)?;
    let row = |&access: &Access| {
        let sizes: &[usize] = if access == Access::Atomic { &[8] } else { &[8, 8 << 20] };
        let samples = sizes.iter().map(|&bytes| access.measure(world, &heap, bytes, BUDGET));
        Ok(Row::of_samples(name_of(access), samples.collect::<Result<_>>()?))
    };
    let mut rows = Access::value_variants().iter().map(row).collect::<Result<Vec<Row>>>()?;
    rows.push(puts_before_a_barrier(world, &heap)?);
    Ok(rows)
}

/// How long a late rank keeps the others waiting.
const LATENESS: Duration = Duration::from_millis(10);

/// Up to 8 ranks, from the first to the last, that are late in turn.
fn late_ranks(world: &Communicator) -> Vec<usize> {
    let count = world.size().min(8);
    (0..count).map(|turn| turn * (world.size() - 1) / (count - 1).max(1)).collect()
}

/// Whether no rank leaves a barrier before a late one has entered it. Each rank that leaves says so to
/// the late one, which must have heard nothing by the time it enters.
pub(super) fn barrier_waits_for_late_ranks(world: &Communicator) -> Result<bool> {
    let (heap, mut passed) = (Heap::new(world)?, true);
    let departures = heap.allocate::<u64>(1)?;
    for late in late_ranks(world) {
        if world.rank() == late {
            std::thread::sleep(LATENESS);
            passed &= departures.load(late, 0)? == 0;
        }
        world.barrier()?;
        departures.add(late, 0, 1)?;
    }
    heap.barrier().map(|()| passed)
}

/// A late rank puts to every rank just before a barrier, after which each must have the data.
fn puts_before_a_barrier(world: &Communicator, heap: &Heap<'_>) -> Result<Row> {
    let (turns, mut stale) = (late_ranks(world), 0);
    let tokens = heap.allocate::<u64>(turns.len())?;
    for (turn, &late) in turns.iter().enumerate() {
        if world.rank() == late {
            std::thread::sleep(LATENESS);
            (0..world.size()).try_for_each(|rank| tokens.put(rank, turn, &[1]))?;
        }
        heap.barrier()?;
        stale += usize::from(tokens.load(world.rank(), turn)? != 1);
    }
    Ok(Row {
        name: "put and barrier".into(),
        summary: format!("{} of the ranks late in turn", turns.len()),
        passed: stale == 0,
        figures: json!({ "late_ranks": turns }),
    })
}
