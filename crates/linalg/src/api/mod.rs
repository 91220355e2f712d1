//! The public interface. It is safe, and every rank checks the arguments before any data moves.

mod matrix;

use std::fmt;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Result, ensure, error};

use self::matrix::Place;
pub use self::matrix::{Matrix, MatrixMut};
use crate::backend::Backend;
use crate::cpu::{Blas, Cpu};
use crate::gemm::Plan;
use crate::layout::Layout;
use crate::lu::Factors;
use crate::view::Op;
use crate::{Diag, GpuBackend, Scalar, Session, Side, Triangular, Uplo};

/// The LU factors of a matrix, from [`Linalg::factor`]. They are in the same kind of memory as the matrix
/// was.
///
/// The example of [`Linalg::solve`] uses one.
pub struct Lu<T: 'static> {
    factors: Factors<T>,
    place: Place,
}

/// Distributed linear algebra on the ranks of a communicator.
///
/// Every rank makes the same calls in the same order, and a call has finished when it returns. Each rank
/// computes with one thread for each core that it has to itself, or with `OMP_NUM_THREADS` threads. The
/// matrices of a call are either all in host memory or all on the rank's GPU.
///
/// # Errors
/// A wrong argument on one rank is an error on all ranks, and the object stays usable:
///
/// - `InvalidArgument`: shapes that do not fit, elements whose length is not [`Layout::local_len`], or
///   matrices in different memories.
/// - `Mismatch`: the ranks differ in the call, sizes, layouts, element type or memory limit.
/// - `OutOfMemory`: the buffers do not fit the limit or the free memory.
///
/// If a rank fails in the middle of a call, that call and all later ones fail as a communicator's do.
///
/// [`Self::gemm`], [`Self::redistribute`] and [`Self::solve`] each have an example.
pub struct Linalg {
    session: Session,
    cpu: Cpu,
    /// The GPU back end. The first call with device matrices creates it.
    device: Option<GpuBackend>,
}

/// Evaluates an expression with the back end for `place`, which [`Linalg::begin`] must have accepted.
macro_rules! on_backend {
    ($linalg:ident, $place:expr, |$backend:ident| $body:expr) => {
        match ($place.and($linalg.device.as_ref()), &$linalg.cpu) {
            (Some($backend), _) => $body,
            (None, $backend) => $body,
        }
    };
}

impl Linalg {
    /// Collective. It duplicates `comm`, so its messages cannot match the program's.
    ///
    /// Fails if `ALLFOLD_BLAS` names a library that cannot be loaded, or `OMP_NUM_THREADS` is invalid.
    pub fn new(comm: &Communicator) -> Result<Self> {
        let _call = raw::api_call(comm, "Linalg::new");
        let cpu = Cpu::for_rank(comm, agree(comm, Blas::from_env())?)?;
        let session = Session::new(raw::split(comm, Some(0))?.expect("this rank has a colour"), &cpu)?;
        Ok(Self { session, cpu, device: None })
    }

    /// The name of the BLAS that ran the last product of host matrices, or that would run a small one.
    pub fn backend(&self) -> String {
        self.cpu.name()
    }

    /// Limits the bytes of buffers that a product takes on each rank, besides its matrices. All ranks must
    /// set the same limit.
    ///
    /// Without a limit, the ranks of a node use at most half of its free memory. The example of
    /// [`Self::product_layouts`] sets one.
    pub fn set_memory_limit(&mut self, bytes: Option<u64>) {
        self.session.set_limit(bytes);
    }

    /// The layouts of A, B and C in which an m x k by k x n product communicates least. For an operand that
    /// is stored transposed, use [`Layout::transposed`].
    ///
    /// Fails with `InvalidArgument` if a size is 0, and with `OutOfMemory` if no plan fits the memory limit.
    ///
    /// # Example
    /// ```
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// let world = Communicator::world()?;
    /// let mut linalg = Linalg::new(&world)?;
    /// linalg.set_memory_limit(Some(256 << 20));
    /// let [a, b, c] = linalg.product_layouts::<f64>(200, 300, 5000)?;
    /// assert_eq!([a.shape(), b.shape(), c.shape()], [[200, 5000], [5000, 300], [200, 300]]);
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn product_layouts<T: Scalar>(&self, m: usize, n: usize, k: usize) -> Result<[Layout; 3]> {
        let problem = self.session.problem::<T, _>(&self.cpu, [m, n, k], [Op::None; 2]);
        Ok(Plan::new(problem, None)?.layouts())
    }

    fn rank(&self) -> usize {
        self.session.comm().rank()
    }

    /// Checks that all ranks make this call with valid `operands`, and prepares the back end for their
    /// `places`. `ops` are the operations on the inputs. For a product, `shape` is m, n and k.
    fn begin<V>(
        &mut self,
        call: &str,
        ops: &[Option<Op>],
        places: &[Place],
        shape: Option<[usize; 3]>,
        operands: Result<V>,
    ) -> Result<V> {
        let (place, comm) = (places[0], self.session.comm());
        let known = self.device.as_ref().map(GpuBackend::context);
        let ready = operands.and_then(|operands| {
            let together = places.iter().all(|&other| other == place);
            ensure!(together, InvalidArgument, "the matrices of {call} are in different memories");
            let same = place.zip(known).is_none_or(|(new, old)| new == old);
            ensure!(
                same,
                InvalidArgument,
                "{call} was given another GPU than before: each needs its own Linalg"
            );
            Ok(operands)
        });
        // A host product keeps its shape only if it is to be offloaded.
        let shape = shape.filter(|&shape| place.is_none() && self.cpu.wants_gpu(shape, comm.size()));
        let operands = self.session.confirm((call, ops, place.is_some(), shape.is_some()), ready)?;
        self.cpu.prepare(comm, shape)?;
        if let Some(context) = place
            && known.is_none()
        {
            self.device = Some(GpuBackend::connected(comm, context, Cpu::for_rank(comm, Blas::Builtin)?)?);
        }
        Ok(operands)
    }

    /// C = alpha A B + beta C, in any layouts. With beta = 0, C is not read.
    ///
    /// A large product of host matrices is computed on GPUs if every rank has one, unless `ALLFOLD_DEVICE` is
    /// `cpu`.
    ///
    /// Fails with `InvalidArgument` unless A is m x k, B is k x n and C is m x n, and for [the reasons
    /// that all calls share](Linalg#errors).
    ///
    /// # Example
    /// ```
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// let world = Communicator::world()?;
    /// let mut linalg = Linalg::new(&world)?;
    /// let tall = Layout::block_cyclic([50, 4], [8, 8], [world.size(), 1])?;
    /// let square = Layout::block_cyclic([4, 4], [2, 2], [1, world.size()])?;
    /// let ones = vec![1.0; tall.local_len(world.rank())];
    /// let mut c = vec![0.0; square.local_len(world.rank())];
    ///
    /// // C = 2 Aᵀ A
    /// let a = Matrix::new(&tall, &ones);
    /// linalg.gemm(2.0, a.transposed(), a, 0.0, MatrixMut::new(&square, &mut c))?;
    /// assert!(c.iter().all(|&element| element == 100.0));
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn gemm<T: Scalar>(
        &mut self,
        alpha: T,
        a: Matrix<'_, T>,
        b: Matrix<'_, T>,
        beta: T,
        c: MatrixMut<'_, T>,
    ) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "gemm");
        let (rank, ops, places) = (self.rank(), [a.op(), b.op()], [a.place, b.place, c.place]);
        let ([m, n], [_, k]) = (c.shape(), a.shape());
        let matrices = a.input(rank).and_then(|a| Ok((a, b.input(rank)?, c.matrix(rank)?)));
        let (mut a, mut b, c) = self.begin("gemm", &ops, &places, Some([m, n, k]), matrices)?;
        on_backend!(self, places[0], |backend| {
            let (a, op_a) = a.operand(&mut self.session, backend)?;
            let (b, op_b) = b.operand(&mut self.session, backend)?;
            self.session.gemm(backend, [alpha, beta], [(&a, op_a), (&b, op_b)], c).map(drop)
        })
    }

    /// Copies a matrix, or its transpose or adjoint, into another layout, as ScaLAPACK's `p?gemr2d` and
    /// `p?tran` do.
    ///
    /// Fails with `InvalidArgument` if the shapes differ, and for [the reasons that all calls
    /// share](Linalg#errors).
    ///
    /// # Example
    /// ```
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// let world = Communicator::world()?;
    /// let mut linalg = Linalg::new(&world)?;
    /// let cyclic = Layout::block_cyclic([2, 3], [1, 1], [1, world.size()])?;
    /// let from: Vec<f32> = cyclic.indices(world.rank()).map(|(row, col)| (10 * row + col) as f32).collect();
    ///
    /// // Gathers the transpose on rank 0.
    /// let on_root = Layout::blocks(&[0, 3], &[0, 2], |_, _| 0)?;
    /// let mut to = vec![0.0; on_root.local_len(world.rank())];
    /// linalg.redistribute(Matrix::new(&cyclic, &from).transposed(), MatrixMut::new(&on_root, &mut to))?;
    /// if world.rank() == 0 {
    ///     assert_eq!(to, [0.0, 1.0, 2.0, 10.0, 11.0, 12.0]);
    /// }
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn redistribute<T: Scalar>(&mut self, from: Matrix<'_, T>, to: MatrixMut<'_, T>) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "redistribute");
        let (rank, op, places) = (self.rank(), from.op(), [from.place, to.place]);
        let matrices = from.input(rank).and_then(|from| Ok((from, to.matrix(rank)?)));
        let (mut from, to) = self.begin("redistribute", &[op], &places, None, matrices)?;
        on_backend!(self, places[0], |backend| {
            let (from, op) = from.operand(&mut self.session, backend)?;
            self.session.copy(backend, [T::ONE, T::ZERO], (&from, op), to)
        })
    }

    /// Replaces the triangle `uplo` of a symmetric or Hermitian matrix by its Cholesky factor, as `p?potrf` does:
    /// A = L Lᴴ, or A = Uᴴ U. The other triangle is ignored, and stays as it is. The example of
    /// [`Self::solve_triangular`] calls it.
    ///
    /// Fails with `Singular` if the matrix is not positive definite, and then leaves the triangle partly factored.
    /// Also fails with `InvalidArgument` if it is not square, and for [the reasons that all calls
    /// share](Linalg#errors).
    pub fn cholesky<T: Scalar>(&mut self, uplo: Uplo, a: MatrixMut<'_, T>) -> Result<()> {
        let (_call, place) = (raw::api_call(self.session.comm(), "cholesky"), a.place);
        let a = self.begin("cholesky", &[], &[place], None, a.matrix(self.rank()))?;
        match on_backend!(self, place, |backend| self.session.potrf(backend, uplo, a))? {
            Some(column) => Err(error!(
                Singular,
                "the matrix is not positive definite: column {column} has no positive pivot"
            )),
            None => Ok(()),
        }
    }

    /// Replaces B by A⁻¹ B, or by B A⁻¹ for `Side::Right`, as `p?trsm` does. `uplo` is the triangle in which A is
    /// stored, before any transposition. Its other triangle is ignored.
    ///
    /// Fails with `InvalidArgument` unless A is square and fits B, and for [the reasons that all calls
    /// share](Linalg#errors).
    ///
    /// # Example
    /// ```
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// let world = Communicator::world()?;
    /// let mut linalg = Linalg::new(&world)?;
    /// let layout = Layout::block_cyclic([40, 40], [8, 8], [1, world.size()])?;
    /// let diagonal = |(row, col)| if row == col { 4.0 } else { 0.0 };
    /// let mut a: Vec<f64> = layout.indices(world.rank()).map(diagonal).collect();
    /// let mut b = vec![1.0; a.len()];
    ///
    /// // Solves L Lᵀ X = B, for the first three columns of B.
    /// linalg.cholesky(Uplo::Lower, MatrixMut::new(&layout, &mut a))?;
    /// for factor in [Matrix::new(&layout, &a), Matrix::new(&layout, &a).transposed()] {
    ///     let x = MatrixMut::new(&layout, &mut b).submatrix(0..40, 0..3);
    ///     linalg.solve_triangular(Side::Left, Uplo::Lower, Diag::NonUnit, factor, x)?;
    /// }
    /// assert!(layout.indices(world.rank()).zip(b).all(|((_, col), x)| x == if col < 3 { 0.25 } else { 1.0 }));
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn solve_triangular<T: Scalar>(
        &mut self,
        side: Side,
        uplo: Uplo,
        diag: Diag,
        a: Matrix<'_, T>,
        b: MatrixMut<'_, T>,
    ) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "solve_triangular");
        let (rank, op, places) = (self.rank(), a.op(), [a.place, b.place]);
        let matrices = a.input(rank).and_then(|a| Ok((a, b.matrix(rank)?)));
        let (mut a, b) = self.begin("solve_triangular", &[op], &places, None, matrices)?;
        // A conjugate becomes the transpose of a copy of the adjoint.
        let uplo = uplo.transposed_if(op.is_none());
        on_backend!(self, places[0], |backend| {
            let (matrix, op) = a.operand(&mut self.session, backend)?;
            self.session.trsm(backend, side, T::ONE, Triangular { matrix: &matrix, uplo, op, diag }, b)
        })
    }

    /// Factors a copy of a square matrix, with partial pivoting, as `p?getrf` does. The example of
    /// [`Self::solve`] calls it.
    ///
    /// Fails with `Singular` if a pivot is zero, with `InvalidArgument` if the matrix is not square, and for
    /// [the reasons that all calls share](Linalg#errors).
    pub fn factor<T: Scalar>(&mut self, a: Matrix<'_, T>) -> Result<Lu<T>> {
        let _call = raw::api_call(self.session.comm(), "factor");
        let mut input = self.begin("factor", &[a.op()], &[a.place], None, a.input(self.rank()))?;
        let factors = on_backend!(self, a.place, |backend| {
            let (matrix, op) = input.operand(&mut self.session, backend)?;
            Factors::new(&mut self.session, backend, (&matrix, op))
        })?;
        Ok(Lu { factors, place: a.place })
    }

    /// Solves A X = B and overwrites B with X, as `p?getrs` does. `lu` is the result of
    /// [`Self::factor`] for A.
    ///
    /// Fails with `InvalidArgument` if B has another number of rows than A, or if `lu` comes from another
    /// group of ranks, and for [the reasons that all calls share](Linalg#errors).
    ///
    /// # Example
    /// ```
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// let world = Communicator::world()?;
    /// let mut linalg = Linalg::new(&world)?;
    /// let square = Layout::block_cyclic([40, 40], [8, 8], [world.size(), 1])?;
    /// let column = Layout::block_cyclic([40, 1], [8, 8], [world.size(), 1])?;
    /// let diagonal = |(row, col)| if row == col { 4.0 } else { 0.0 };
    /// let a: Vec<f64> = square.indices(world.rank()).map(diagonal).collect();
    /// let mut b = vec![1.0; column.local_len(world.rank())];
    ///
    /// let lu = linalg.factor(Matrix::new(&square, &a))?;
    /// linalg.solve(&lu, MatrixMut::new(&column, &mut b))?;
    /// assert!(b.iter().all(|&x| x == 0.25));
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn solve<T: Scalar>(&mut self, lu: &Lu<T>, b: MatrixMut<'_, T>) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "solve");
        let b = self.begin("solve", &[], &[lu.place, b.place], None, b.matrix(self.rank()))?;
        on_backend!(self, lu.place, |backend| lu.factors.solve(&mut self.session, backend, b))
    }
}

impl<T> fmt::Debug for Lu<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lu").field("on_device", &self.place.is_some()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Linalg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Linalg")
            .field("comm", self.session.comm())
            .field("backend", &self.backend())
            .finish_non_exhaustive()
    }
}
