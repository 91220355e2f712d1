//! Heat spreads round a ring, of which each rank has an arc. Neighbours put their edges straight
//! into each other's memory, and say so with a signal. No step has a barrier.

use allfold::{Communicator, Comparison, Heap, ReduceOp, Result};

const CELLS: usize = 240;
const STEPS: u64 = 500;

fn main() -> Result<()> {
    let world = Communicator::world()?;
    let (rank, size) = (world.rank(), world.size());
    assert!(size <= CELLS, "there are more ranks than cells");
    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
    let own = CELLS * rank / size..CELLS * (rank + 1) / size;
    let mut arc: Vec<f64> = own.map(|cell| if cell == 0 { 1.0 } else { 0.0 }).collect();

    // A neighbour can be one step ahead, so even and odd steps each have their own two edges.
    let heap = Heap::new(&world)?;
    let (edges, arrivals) = (heap.allocate::<f64>(4)?, heap.allocate::<u64>(2)?);
    for step in 1..=STEPS {
        let pair = 2 * (step % 2) as usize;
        edges.put_signal(right, pair, &arc[arc.len() - 1..], &arrivals, 0)?;
        edges.put_signal(left, pair + 1, &arc[..1], &arrivals, 1)?;
        arrivals.wait_until(0, Comparison::GreaterOrEqual, step)?;
        arrivals.wait_until(1, Comparison::GreaterOrEqual, step)?;
        let mut halo = [0.0; 2];
        edges.get(rank, pair, &mut halo)?;
        let padded = [&halo[..1], &arc, &halo[1..]].concat();
        arc = padded.windows(3).map(|cells| (cells[0] + 2.0 * cells[1] + cells[2]) / 4.0).collect();
    }

    let mut heat = [arc.iter().sum::<f64>()];
    world.reduce_in_place(&mut heat, ReduceOp::Sum, 0)?;
    if rank == 0 {
        println!("the heat sums to {:.6}, and peaks at {:.6}", heat[0], arc[0]);
    }
    Ok(())
}
