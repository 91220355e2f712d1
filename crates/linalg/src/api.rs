//! The public interface. It is safe, and every rank checks the arguments before any data moves.

use std::fmt;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Result, ensure};
use allfold_gpu::{Context, DevicePtr, DevicePtrMut};

use crate::backend::Backend;
use crate::cpu::{Blas, Cpu};
use crate::dense::Dense;
use crate::gemm::Plan;
use crate::layout::{DistMatrix, Layout};
use crate::lu::Factors;
use crate::view::{Op, View, ViewMut};
use crate::{GpuBackend, Scalar, Session};

/// The GPU that holds a matrix, or `None` for the host.
type Place = Option<Context>;

/// A distributed input matrix: its layout, and the elements that this rank stores.
///
/// The length of the elements is checked by the call that uses the matrix. The example of
/// [`Linalg::gemm`] uses one.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    layout: &'a Layout,
    /// The local elements, viewed as a single column.
    elements: View<'a, T>,
    is_transposed: bool,
    is_conjugated: bool,
    place: Place,
}

impl<'a, T: Scalar> Matrix<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a [T]) -> Self {
        Self {
            layout,
            elements: View::new(elements, elements.len(), 1, elements.len()),
            is_transposed: false,
            is_conjugated: false,
            place: None,
        }
    }

    /// A matrix in a GPU's memory. Work that writes it must have finished.
    ///
    /// # Example
    /// ```no_run
    /// # use allfold_coll::Communicator;
    /// # use allfold_linalg::*;
    /// # use allfold_gpu::{DeviceBuffer, Gpu, Stream};
    /// let world = Communicator::world()?;
    /// let stream = Stream::new(&Gpu::open(world.local_rank() % Gpu::count()?)?)?;
    /// let layout = Layout::block_cyclic([4096, 4096], [512, 512], [1, world.size()])?;
    /// let len = layout.local_len(world.rank());
    /// let a = DeviceBuffer::from_slice(&vec![1.0f64; len], &stream)?;
    /// let mut c = DeviceBuffer::zeroed(len, &stream)?;
    /// stream.synchronize()?;
    ///
    /// let a = Matrix::on_device(&layout, &a);
    /// Linalg::new(&world)?.gemm(1.0, a, a, 0.0, MatrixMut::on_device(&layout, &mut c))?;
    /// # Ok::<(), allfold_core::Error>(())
    /// ```
    pub fn on_device(layout: &'a Layout, elements: &'a impl DevicePtr<T>) -> Self {
        let elements = elements.as_view();
        // SAFETY: the buffer is borrowed for `'a`, and `place` sends every access to the GPU back end.
        let view = unsafe { View::from_raw(elements.as_ptr(), elements.len(), 1, 0) };
        Self {
            layout,
            elements: view,
            is_transposed: false,
            is_conjugated: false,
            place: Some(elements.gpu().context()),
        }
    }

    /// The transpose of this matrix. Nothing is moved.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The conjugate transpose of this matrix. Nothing is moved.
    ///
    /// Together with [`Self::transposed`] it gives the conjugate. BLAS has no operation for that, so a call
    /// makes a temporary copy of such a complex matrix. The memory limit does not count that copy.
    #[must_use]
    pub fn adjoint(self) -> Self {
        Self { is_transposed: !self.is_transposed, is_conjugated: !self.is_conjugated, ..self }
    }

    /// The numbers of rows and columns, after any transposition.
    fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.layout.shape();
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// The BLAS operation on the stored matrix, or `None` for the conjugate of a complex one.
    fn op(&self) -> Option<Op> {
        match (self.is_transposed, self.is_conjugated && T::PARTS == 2) {
            (false, false) => Some(Op::None),
            (true, false) => Some(Op::Transpose),
            (true, true) => Some(Op::Adjoint),
            (false, true) => None,
        }
    }

    fn input(self, rank: usize) -> Result<Input<'a, T>> {
        check_len(self.layout, rank, self.elements.rows())?;
        let stored = DistMatrix::packed_view(self.layout.clone(), rank, self.elements);
        Ok(Input { stored, op: self.op(), adjoint: None })
    }
}

/// A [`Matrix`] whose length has been checked.
struct Input<'a, T: 'static> {
    stored: DistMatrix<View<'a, T>>,
    /// As [`Matrix::op`].
    op: Option<Op>,
    /// The copy that a conjugate needs.
    adjoint: Option<Dense<T>>,
}

impl<T: Scalar> Input<'_, T> {
    /// The matrix with a BLAS operation. A conjugate is expressed as the transpose of a local copy of the
    /// adjoint. Collective.
    fn operand(
        &mut self,
        session: &mut Session,
        backend: &impl Backend,
    ) -> Result<(DistMatrix<View<'_, T>>, Op)> {
        if let Some(op) = self.op {
            let DistMatrix { layout, blocks } = &self.stored;
            return Ok((DistMatrix { layout: layout.clone(), blocks: blocks.clone() }, op));
        }
        let (rank, layout) = (session.comm().rank(), self.stored.layout.transposed());
        let copy = self.adjoint.insert(agree(session.comm(), backend.allocate(layout.local_len(rank), 1))?);
        let target = DistMatrix::packed(layout.clone(), rank, &mut copy.view_mut());
        session.copy(backend, [T::ONE, T::ZERO], (&self.stored, Op::Adjoint), target)?;
        Ok((DistMatrix::packed_view(layout, rank, copy.view()), Op::Transpose))
    }
}

/// A distributed output matrix: its layout, and the elements that this rank stores.
///
/// The example of [`Linalg::gemm`] uses one.
pub struct MatrixMut<'a, T> {
    layout: &'a Layout,
    /// The local elements, viewed as a single column.
    elements: ViewMut<'a, T>,
    place: Place,
}

impl<'a, T: Scalar> MatrixMut<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a mut [T]) -> Self {
        let len = elements.len();
        Self { layout, elements: ViewMut::new(elements, len, 1, len), place: None }
    }

    /// A matrix in a GPU's memory. Work that uses it must have finished. See [`Matrix::on_device`] for an
    /// example.
    pub fn on_device(layout: &'a Layout, elements: &'a mut impl DevicePtrMut<T>) -> Self {
        let elements = elements.as_view_mut();
        // SAFETY: the buffer is borrowed exclusively for `'a`, and `place` sends every access to the GPU back
        // end.
        let view = unsafe { ViewMut::from_raw(elements.as_ptr(), elements.len(), 1, 0) };
        Self { layout, elements: view, place: Some(elements.as_view().gpu().context()) }
    }

    fn matrix(mut self, rank: usize) -> Result<DistMatrix<ViewMut<'a, T>>> {
        check_len(self.layout, rank, self.elements.rows())?;
        Ok(DistMatrix::packed(self.layout.clone(), rank, &mut self.elements))
    }
}

fn check_len(layout: &Layout, rank: usize, len: usize) -> Result<()> {
    let expected = layout.local_len(rank);
    ensure!(
        len == expected,
        InvalidArgument,
        "a matrix has {len} elements here, but its layout has {expected}"
    );
    Ok(())
}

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
            self.device = Some(agree(comm, GpuBackend::new(context, Cpu::for_rank(comm, Blas::Builtin)?))?);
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
        let ([m, n], [_, k]) = (c.layout.shape(), a.shape());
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

impl<T> fmt::Debug for Matrix<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matrix")
            .field("stored_shape", &self.layout.shape())
            .field("is_transposed", &self.is_transposed)
            .field("is_conjugated", &self.is_conjugated)
            .field("on_device", &self.place.is_some())
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for MatrixMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MatrixMut")
            .field("shape", &self.layout.shape())
            .field("on_device", &self.place.is_some())
            .finish_non_exhaustive()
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
