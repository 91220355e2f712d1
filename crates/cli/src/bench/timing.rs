//! Times what all ranks do together.

use std::time::{Duration, Instant};

use allfold_coll::Communicator;
use allfold_core::{ReduceOp, Result};
use serde::Serialize;

/// One row of a sweep.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Sample {
    /// In the largest buffer.
    pub bytes: usize,
    /// The `count` argument of the call.
    pub count: usize,
    pub seconds: f64,
    /// The algorithm and bus bandwidths of nccl-tests, in GB/s.
    pub algbw: f64,
    pub busbw: f64,
    /// Wrong elements, on all ranks together.
    pub errors: u64,
}

const BATCHES: u32 = 5;

/// Seconds for one call: the median over some batches of the slowest rank's mean. It takes about
/// `budget`. `calls(n)` makes that many calls, and returns when they are over.
pub(crate) fn seconds(
    world: &Communicator,
    budget: Duration,
    mut calls: impl FnMut(usize) -> Result<()>,
) -> Result<f64> {
    let mut batch = |count: usize| -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        calls(count)?;
        let mut slowest = [start.elapsed().as_secs_f64()];
        world.all_reduce_in_place(&mut slowest, ReduceOp::Max).map(|()| slowest[0])
    };
    let (mut count, enough) = (1, (budget / (2 * BATCHES)).as_secs_f64());
    while batch(count)? < enough {
        count *= 2;
    }
    let mut times = (0..BATCHES).map(|_| batch(count)).collect::<Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / count as f64)
}

/// The sum over all ranks.
pub(crate) fn total(world: &Communicator, own: usize) -> Result<u64> {
    let mut sum = [own as u64];
    world.all_reduce_in_place(&mut sum, ReduceOp::Sum).map(|()| sum[0])
}
