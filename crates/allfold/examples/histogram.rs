//! Counts how many steps numbers take to reach 1 in Collatz's sequence. The bins are dealt among
//! the ranks, and any rank adds to any bin without its owner taking part.

use allfold::{Communicator, Heap, Result};

const NUMBERS: u64 = 20_000;
const BINS: usize = 300;

fn steps(start: u64) -> usize {
    let next = |&n: &u64| (n > 1).then(|| if n.is_multiple_of(2) { n / 2 } else { 3 * n + 1 });
    std::iter::successors(Some(start), next).count() - 1
}

fn main() -> Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());
    let heap = Heap::new(&world)?;
    let bins = heap.allocate::<u64>(BINS.div_ceil(size))?;
    for bin in (1..=NUMBERS).skip(rank).step_by(size).map(steps) {
        bins.add(bin % size, bin / size, 1)?;
    }
    heap.barrier()?;

    if rank == 0 {
        let counts = (0..BINS).map(|bin| bins.load(bin % size, bin / size)).collect::<Result<Vec<u64>>>()?;
        let commonest = (0..BINS).max_by_key(|&bin| counts[bin]).expect("there are bins");
        println!("{} of {} numbers take {commonest} steps", counts[commonest], counts.iter().sum::<u64>());
    }
    // A rank on another node must stay until its bins have been read.
    heap.barrier()
}
