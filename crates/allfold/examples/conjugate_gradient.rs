//! Solves Poisson's equation on a square, of which each rank has a band of rows.
//!
//! It runs unchanged alone, under `allfold run -n 4` and under `srun --mpi=pmix`.

use allfold::{Communicator, ReduceOp, Result};

const SIDE: usize = 96;

fn dot(world: &Communicator, a: &[f64], b: &[f64]) -> Result<f64> {
    let mut sum = [a.iter().zip(b).map(|(a, b)| a * b).sum()];
    world.all_reduce_in_place(&mut sum, ReduceOp::Sum)?;
    Ok(sum[0])
}

/// The five-point Laplacian of a band, for which each neighbour lends one row.
fn laplacian(world: &Communicator, band: &[f64]) -> Result<Vec<f64>> {
    let (rank, len) = (world.rank(), band.len());
    let (mut above, mut below) = ([0.0; SIDE], [0.0; SIDE]);
    world.scope(|scope| {
        if rank > 0 {
            scope.send(&band[..SIDE], rank - 1)?;
            scope.recv(&mut above, rank - 1)?;
        }
        if rank + 1 < world.size() {
            scope.send(&band[len - SIDE..], rank + 1)?;
            scope.recv(&mut below, rank + 1)?;
        }
        Ok(())
    })?;
    let padded = [&above, band, &below].concat();
    let point = |at: usize| {
        let left = if at.is_multiple_of(SIDE) { 0.0 } else { padded[at - 1] };
        let right = if at % SIDE < SIDE - 1 { padded[at + 1] } else { 0.0 };
        4.0 * padded[at] - left - right - padded[at - SIDE] - padded[at + SIDE]
    };
    Ok((SIDE..SIDE + len).map(point).collect())
}

fn main() -> Result<()> {
    let world = Communicator::world()?;
    assert!(world.size() <= SIDE, "there are more ranks than rows");
    let rows = SIDE * (world.rank() + 1) / world.size() - SIDE * world.rank() / world.size();
    let mut residual = vec![1.0 / ((SIDE + 1) as f64).powi(2); rows * SIDE];
    let (mut solution, mut direction) = (vec![0.0; rows * SIDE], residual.clone());
    let mut norm = dot(&world, &residual, &residual)?;
    while norm > 1e-24 {
        let image = laplacian(&world, &direction)?;
        let step = norm / dot(&world, &direction, &image)?;
        solution.iter_mut().zip(&direction).for_each(|(x, d)| *x += step * d);
        residual.iter_mut().zip(&image).for_each(|(r, a)| *r -= step * a);
        let next = dot(&world, &residual, &residual)?;
        direction.iter_mut().zip(&residual).for_each(|(d, r)| *d = r + next / norm * *d);
        norm = next;
    }
    let mut peak = [solution.into_iter().fold(0.0, f64::max)];
    world.reduce_in_place(&mut peak, ReduceOp::Max, 0)?;
    if world.rank() == 0 {
        println!("{} ranks: the solution peaks at {:.5}", world.size(), peak[0]);
    }
    Ok(())
}
