//! Four threads as ranks: a blocking collective, then sends and receives that overlap with work.
//!
//!     cargo run --package allfold --example threads

use allfold::{Communicator, ReduceOp, Result};

fn rank_main(comm: Communicator) -> Result<String> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut mean = [rank as f64];
    comm.all_reduce_in_place(&mut mean, ReduceOp::Average)?;

    let (outgoing, mut incoming) = ([rank as u32], [0u32]);
    let squares = comm.scope(|scope| {
        scope.send(&outgoing, (rank + 1) % size)?;
        scope.recv(&mut incoming, (rank + size - 1) % size)?;
        Ok((0..=rank).map(|i| i * i).sum::<usize>())
    })?;
    Ok(format!(
        "rank {rank}: the mean is {}, rank {} comes before, and my squares sum to {squares}",
        mean[0], incoming[0]
    ))
}

fn main() -> Result<()> {
    for line in allfold::with_threads(4, rank_main)? {
        println!("{}", line?);
    }
    Ok(())
}
