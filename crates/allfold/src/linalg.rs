//! Distributed matrices: products, redistribution, triangular solves, and LU and Cholesky factorisation.
//!
//! ```
//! use allfold::Communicator;
//! use allfold::linalg::{Layout, Linalg, Matrix, MatrixMut};
//!
//! let world = Communicator::world()?;
//! let mut linalg = Linalg::new(&world)?;
//! let layout = Layout::block_cyclic([100, 100], [16, 16], [1, world.size()])?;
//! let element = |(row, col)| if row == col { 2.0 } else { 0.0 };
//! let a: Vec<f64> = layout.indices(world.rank()).map(element).collect();
//!
//! // C = A Aᵀ, and then C = A⁻¹ C.
//! let (matrix, mut c) = (Matrix::new(&layout, &a), vec![0.0; a.len()]);
//! linalg.gemm(1.0, matrix, matrix.transposed(), 0.0, MatrixMut::new(&layout, &mut c))?;
//! let factors = linalg.factor(matrix)?;
//! linalg.solve(&factors, MatrixMut::new(&layout, &mut c))?;
//! assert_eq!(c, a);
//! # Ok::<(), allfold::Error>(())
//! ```

pub use allfold_linalg::{Diag, Layout, Linalg, Lu, Matrix, MatrixMut, Scalar, Side, Uplo};
