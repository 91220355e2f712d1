//! The public interface: safe, and checked on every rank before anything moves.

use allfold_base::{Result, ensure};
use allfold_coll::{Communicator, raw};
use allfold_gpu::{Context, DeviceBuffer};

use crate::agreement::agree;
use crate::backend::Backend;
use crate::cpu::{Blas, Cpu};
use crate::dense::Dense;
use crate::gemm::Plan;
use crate::layout::{Layout, Spread};
use crate::lu::Factors;
use crate::view::{Op, View, ViewMut};
use crate::{Device, Scalar, Session};

/// The GPU that holds a matrix, or `None` for the host.
type Place = Option<Context>;

/// A distributed matrix that is read: its layout, and the elements that this rank stores.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    layout: &'a Layout,
    /// One column.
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
    pub fn on_device(layout: &'a Layout, elements: &'a DeviceBuffer<T>) -> Self {
        // SAFETY: the buffer is borrowed, and `place` keeps the host from looking at it.
        let view = unsafe { View::from_raw(elements.as_ptr(), elements.len(), 1, 0) };
        Self {
            layout,
            elements: view,
            is_transposed: false,
            is_conjugated: false,
            place: Some(elements.context()),
        }
    }

    /// The transpose of this matrix. Nothing is moved.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The conjugate transpose of this matrix. Nothing is moved.
    ///
    /// Together with [`Self::transposed`] it gives the conjugate. BLAS has no letter for that, so a call
    /// makes a temporary copy of such a complex matrix, which no memory limit counts.
    #[must_use]
    pub fn adjoint(self) -> Self {
        Self { is_transposed: !self.is_transposed, is_conjugated: !self.is_conjugated, ..self }
    }

    /// Its rows and columns.
    fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.layout.shape();
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// How BLAS takes the stored matrix, or `None` for the conjugate of a complex one.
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
        let stored = Spread::packed_view(self.layout.clone(), rank, self.elements);
        Ok(Input { stored, op: self.op(), adjoint: None })
    }
}

/// A [`Matrix`] whose length has been checked.
struct Input<'a, T: 'static> {
    stored: Spread<View<'a, T>>,
    /// As [`Matrix::op`].
    op: Option<Op>,
    /// The copy that a conjugate needs.
    adjoint: Option<Dense<T>>,
}

impl<T: Scalar> Input<'_, T> {
    /// The matrix in BLAS's terms. A conjugate becomes the transpose of a copy of the adjoint, for which no
    /// element changes its rank. Collective.
    fn operand(
        &mut self,
        session: &mut Session,
        backend: &impl Backend,
    ) -> Result<(Spread<View<'_, T>>, Op)> {
        if let Some(op) = self.op {
            let Spread { layout, blocks } = &self.stored;
            return Ok((Spread { layout: layout.clone(), blocks: blocks.clone() }, op));
        }
        let (rank, layout) = (session.comm().rank(), self.stored.layout.transposed());
        let copy = self.adjoint.insert(agree(session.comm(), backend.allocate(layout.local_len(rank), 1))?);
        let target = Spread::packed(layout.clone(), rank, &mut copy.view_mut());
        session.copy(backend, [T::ONE, T::ZERO], (&self.stored, Op::Adjoint), target)?;
        Ok((Spread::packed_view(layout, rank, copy.view()), Op::Transpose))
    }
}

/// A distributed matrix that is written.
pub struct MatrixMut<'a, T> {
    layout: &'a Layout,
    /// One column.
    elements: ViewMut<'a, T>,
    place: Place,
}

impl<'a, T: Scalar> MatrixMut<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a mut [T]) -> Self {
        let len = elements.len();
        Self { layout, elements: ViewMut::new(elements, len, 1, len), place: None }
    }

    /// A matrix in a GPU's memory. Work that uses it must have finished.
    pub fn on_device(layout: &'a Layout, elements: &'a mut DeviceBuffer<T>) -> Self {
        // SAFETY: the buffer is borrowed exclusively, and `place` keeps the host from looking at it.
        let view = unsafe { ViewMut::from_raw(elements.as_ptr(), elements.len(), 1, 0) };
        Self { layout, elements: view, place: Some(elements.context()) }
    }

    fn spread(mut self, rank: usize) -> Result<Spread<ViewMut<'a, T>>> {
        check_len(self.layout, rank, self.elements.rows())?;
        Ok(Spread::packed(self.layout.clone(), rank, &mut self.elements))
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

/// The factors of a matrix, from [`Linalg::factor`]. They are where the matrix was.
pub struct Lu<T: 'static>(Factors<T>, Place);

/// Distributed linear algebra on the ranks of a communicator.
///
/// Every rank makes the same calls in the same order. A wrong argument on one is an error on all, and
/// leaves this usable. Each rank computes with one thread for each core that it has to itself, or with
/// `OMP_NUM_THREADS`. The matrices of a call are all in host memory, or all on the rank's GPU, and
/// the call has finished when it returns.
pub struct Linalg {
    session: Session,
    cpu: Cpu,
    /// The GPU of the first device matrix.
    device: Option<Device>,
}

/// Evaluates an expression with the back end for a place that [`Linalg::begin`] has accepted.
macro_rules! at {
    ($linalg:ident, $place:expr, |$backend:ident| $body:expr) => {
        match ($place.and($linalg.device.as_ref()), &$linalg.cpu) {
            (Some($backend), _) => $body,
            (None, $backend) => $body,
        }
    };
}

impl Linalg {
    /// Collective. Its traffic is separate from that of `comm`.
    pub fn new(comm: &Communicator) -> Result<Self> {
        let _call = raw::api_call(comm, "Linalg::new");
        let cpu = Cpu::for_rank(comm, agree(comm, Blas::from_env())?)?;
        let session = Session::new(raw::split(comm, Some(0))?.expect("this rank has a colour"), &cpu)?;
        Ok(Self { session, cpu, device: None })
    }

    /// The BLAS that multiplied host matrices last, or else would for small ones.
    pub fn backend(&self) -> String {
        self.cpu.name()
    }

    /// Limits the bytes that a product takes on each rank besides its matrices. All ranks set the same.
    ///
    /// Without a limit, a node's ranks keep to half of its free memory.
    pub fn set_memory_limit(&mut self, bytes: Option<u64>) {
        self.session.set_limit(bytes);
    }

    /// The layouts of A, B and C in which an m x k by k x n product moves least. For an operand that is
    /// stored transposed, use [`Layout::transposed`].
    pub fn product_layouts<T: Scalar>(&self, m: usize, n: usize, k: usize) -> Result<[Layout; 3]> {
        let problem = self.session.problem::<T, _>(&self.cpu, [m, n, k], [Op::None; 2]);
        Ok(Plan::new(problem, None)?.layouts())
    }

    fn rank(&self) -> usize {
        self.session.comm().rank()
    }

    /// Confirms that all ranks make this call with good `operands`, and readies the back end for their
    /// `places`. `ops` are those of the inputs. A product gives its m, n and k.
    fn begin<V>(
        &mut self,
        call: &str,
        ops: &[Option<Op>],
        places: &[Place],
        shape: Option<[usize; 3]>,
        operands: Result<V>,
    ) -> Result<V> {
        let (place, comm) = (places[0], self.session.comm());
        let known = self.device.as_ref().map(Device::context);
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
        let shape = shape.filter(|&shape| place.is_none() && self.cpu.wants_gpu(shape, comm.size()));
        let operands = self.session.confirm((call, ops, place.is_some(), shape.is_some()), ready)?;
        self.cpu.prepare(comm, shape)?;
        if let Some(context) = place.filter(|_| known.is_none()) {
            self.device = Some(agree(comm, Device::new(context, Cpu::for_rank(comm, Blas::Builtin)?))?);
        }
        Ok(operands)
    }

    /// C = alpha A B + beta C, in any layouts. With beta = 0, C is not read.
    ///
    /// A large product of host matrices passes through a GPU if every rank has one, unless
    /// `ALLFOLD_DEVICE` is `cpu`.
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
        let matrices = a.input(rank).and_then(|a| Ok((a, b.input(rank)?, c.spread(rank)?)));
        let (mut a, mut b, c) = self.begin("gemm", &ops, &places, Some([m, n, k]), matrices)?;
        at!(self, places[0], |backend| {
            let (a, op_a) = a.operand(&mut self.session, backend)?;
            let (b, op_b) = b.operand(&mut self.session, backend)?;
            self.session.gemm(backend, [alpha, beta], [(&a, op_a), (&b, op_b)], c).map(drop)
        })
    }

    /// Copies a matrix, or its transpose or adjoint, into another layout.
    pub fn redistribute<T: Scalar>(&mut self, from: Matrix<'_, T>, to: MatrixMut<'_, T>) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "redistribute");
        let (rank, op, places) = (self.rank(), from.op(), [from.place, to.place]);
        let matrices = from.input(rank).and_then(|from| Ok((from, to.spread(rank)?)));
        let (mut from, to) = self.begin("redistribute", &[op], &places, None, matrices)?;
        at!(self, places[0], |backend| {
            let (from, op) = from.operand(&mut self.session, backend)?;
            self.session.copy(backend, [T::ONE, T::ZERO], (&from, op), to)
        })
    }

    /// Factors a copy of a square matrix, with partial pivoting. A zero pivot is an error of the kind
    /// `Singular`.
    pub fn factor<T: Scalar>(&mut self, a: Matrix<'_, T>) -> Result<Lu<T>> {
        let _call = raw::api_call(self.session.comm(), "factor");
        let mut input = self.begin("factor", &[a.op()], &[a.place], None, a.input(self.rank()))?;
        let factors = at!(self, a.place, |backend| {
            let (spread, op) = input.operand(&mut self.session, backend)?;
            Factors::new(&mut self.session, backend, (&spread, op))
        })?;
        Ok(Lu(factors, a.place))
    }

    /// Replaces B by the X for which A X = B, where `lu` is what [`Self::factor`] made of A.
    pub fn solve<T: Scalar>(&mut self, lu: &Lu<T>, b: MatrixMut<'_, T>) -> Result<()> {
        let _call = raw::api_call(self.session.comm(), "solve");
        let b = self.begin("solve", &[], &[lu.1, b.place], None, b.spread(self.rank()))?;
        at!(self, lu.1, |backend| lu.0.solve(&mut self.session, backend, b))
    }
}
