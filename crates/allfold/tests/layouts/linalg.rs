//! GEMM and LU.

use allfold::linalg::{Layout, Linalg, Matrix, MatrixMut};

use crate::rank::Rank;

const N: usize = 70;

/// Small integers, so that products are exact. The large elements are off the diagonal, so LU must pivot.
fn element(round: usize, (row, col): (usize, usize)) -> f64 {
    let large = if (row + 37) % N == col { 1000 } else { 0 };
    ((row * 7 + col * 13 + round) % 11 + large) as f64 - 5.0
}

pub(crate) fn gemm_and_lu(rank: &Rank) {
    let (me, size) = (rank.comm.rank(), rank.comm.size());
    let rows = (1..=size.isqrt()).rfind(|&rows| size.is_multiple_of(rows)).unwrap();
    let layout = Layout::block_cyclic([N, N], [8, 8], [rows, size / rows]).unwrap();
    let mut linalg = Linalg::new(&rank.comm).unwrap();
    rank.with_each_delay(|round| {
        let a: Vec<f64> = layout.indices(me).map(|index| element(round, index)).collect();
        let b: Vec<f64> = layout.indices(me).map(|index| element(round + 3, index)).collect();
        let (matrix, mut c) = (Matrix::new(&layout, &a), vec![f64::NAN; a.len()]);

        rank.enter();
        linalg.gemm(1.0, matrix, Matrix::new(&layout, &b), 0.0, MatrixMut::new(&layout, &mut c)).unwrap();
        let product =
            |(row, col)| (0..N).map(|k| element(round, (row, k)) * element(round + 3, (k, col))).sum();
        assert_eq!(c, layout.indices(me).map(product).collect::<Vec<f64>>());

        rank.enter();
        let factors = linalg.factor(matrix).unwrap();
        rank.enter();
        linalg.solve(&factors, MatrixMut::new(&layout, &mut c)).unwrap();
        assert!(c.iter().zip(&b).all(|(got, wanted)| (got - wanted).abs() < 1e-9));
    });
}
