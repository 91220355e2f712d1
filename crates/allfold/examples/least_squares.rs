//! Fits a Fourier series to samples, through the normal equations AᵀA x = Aᵀb.
//!
//!     cargo build --package allfold --example least_squares
//!     allfold run -n 4 target/debug/examples/least_squares

use std::f64::consts::TAU;

use allfold::linalg::{Layout, Linalg, Matrix, MatrixMut};
use allfold::{Communicator, Result};

const SAMPLES: usize = 20_000;
const TERMS: usize = 100;

fn wave(sample: usize, term: usize) -> f64 {
    (TAU * (term * sample) as f64 / SAMPLES as f64).cos()
}

fn main() -> Result<()> {
    let world = Communicator::world()?;
    let (rank, ranks, mut linalg) = (world.rank(), world.size(), Linalg::new(&world)?);

    // Each rank has some of the samples. The small matrices are on rank 0.
    let tall = |cols| Layout::block_cyclic([SAMPLES, cols], [500, cols], [ranks, 1]);
    let small = |cols| Layout::blocks(&[0, TERMS], &[0, cols], |_, _| 0);
    let (of_a, of_b, of_normal, of_x) = (tall(TERMS)?, tall(1)?, small(TERMS)?, small(1)?);
    let a: Vec<f64> = of_a.indices(rank).map(|(sample, term)| wave(sample, term)).collect();
    let b: Vec<f64> = of_b.indices(rank).map(|(at, _)| 2.0 * wave(at, 3) - 0.5 * wave(at, 40)).collect();
    let (a, b) = (Matrix::new(&of_a, &a), Matrix::new(&of_b, &b));

    let (mut normal, mut x) = (vec![0.0; of_normal.local_len(rank)], vec![0.0; of_x.local_len(rank)]);
    linalg.gemm(1.0, a.transposed(), a, 0.0, MatrixMut::new(&of_normal, &mut normal))?;
    linalg.gemm(1.0, a.transposed(), b, 0.0, MatrixMut::new(&of_x, &mut x))?;
    let factors = linalg.factor(Matrix::new(&of_normal, &normal))?;
    linalg.solve(&factors, MatrixMut::new(&of_x, &mut x))?;

    if rank == 0 {
        let found: Vec<_> = (0..TERMS).filter(|&term| x[term].abs() > 1e-9).collect();
        assert_eq!(found, [3, 40]);
        println!("the samples are {:.3} of wave 3 and {:.3} of wave 40", x[3], x[40]);
    }
    Ok(())
}
