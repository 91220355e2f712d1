//! The public interface: safe, and checked on every rank before anything moves.

use allfold_base::{Result, ensure};
use allfold_coll::Communicator;

use crate::backend::Backend;
use crate::cpu::{Blas, Cpu};
use crate::gemm::Plan;
use crate::layout::{Layout, Spread};
use crate::lu::Factors;
use crate::post::agree;
use crate::view::{Op, View, ViewMut};
use crate::{Scalar, Session};

/// A distributed matrix that is read: its layout, and the elements that this rank stores.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    layout: &'a Layout,
    /// One column.
    elements: View<'a, T>,
    op: Op,
}

impl<'a, T: Scalar> Matrix<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a [T]) -> Self {
        Self { layout, elements: View::new(elements, elements.len(), 1, elements.len()), op: Op::None }
    }

    /// The transpose of the stored matrix.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { op: Op::Transpose, ..self }
    }

    /// The conjugate transpose of the stored matrix.
    #[must_use]
    pub fn adjoint(self) -> Self {
        Self { op: Op::Adjoint, ..self }
    }

    fn spread(self, rank: usize) -> Result<Spread<View<'a, T>>> {
        check_len(self.layout, rank, self.elements.rows())?;
        Ok(Spread::packed_view(self.layout.clone(), rank, self.elements))
    }
}

/// A distributed matrix that is written.
#[derive(Debug)]
pub struct MatrixMut<'a, T> {
    layout: &'a Layout,
    /// One column.
    elements: ViewMut<'a, T>,
}

impl<'a, T: Scalar> MatrixMut<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a mut [T]) -> Self {
        let len = elements.len();
        Self { layout, elements: ViewMut::new(elements, len, 1, len) }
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
        "rank {rank} gave {len} elements of a matrix whose layout gives it {expected}"
    );
    Ok(())
}

/// The factors of a matrix, from [`Linalg::factor`].
pub struct Lu<T: 'static>(Factors<T>);

/// Distributed linear algebra on the ranks of a communicator.
///
/// Every rank makes the same calls in the same order. A wrong argument on one is an error on all, and
/// leaves this usable. Each rank computes with one thread for each core that it has to itself, or with
/// `OMP_NUM_THREADS`.
pub struct Linalg {
    session: Session,
    cpu: Cpu,
}

impl Linalg {
    /// Collective. Its traffic is separate from that of `comm`.
    pub fn new(comm: &Communicator) -> Result<Self> {
        let cpu = Cpu::for_rank(comm, agree(comm, Blas::from_env())?, None)?;
        let session = Session::new(comm.split(Some(0), 0)?.expect("this rank has a colour"), &cpu)?;
        Ok(Self { session, cpu })
    }

    /// The BLAS that multiplies host matrices.
    pub fn backend(&self) -> String {
        self.cpu.name()
    }

    /// Limits the bytes that a product takes on each rank besides its matrices. All ranks set the same.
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

    /// C = alpha A B + beta C, in any layouts. With beta = 0, C is not read.
    pub fn gemm<T: Scalar>(
        &mut self,
        alpha: T,
        a: Matrix<'_, T>,
        b: Matrix<'_, T>,
        beta: T,
        c: MatrixMut<'_, T>,
    ) -> Result<()> {
        let (rank, ops) = (self.rank(), [a.op, b.op]);
        let spreads = a.spread(rank).and_then(|a| Ok((a, b.spread(rank)?, c.spread(rank)?)));
        let (a, b, c) = self.session.confirm("gemm", spreads)?;
        self.session.gemm(&self.cpu, [alpha, beta], [(&a, ops[0]), (&b, ops[1])], c).map(drop)
    }

    /// Copies a matrix, or its transpose or adjoint, into another layout.
    pub fn redistribute<T: Scalar>(&mut self, from: Matrix<'_, T>, to: MatrixMut<'_, T>) -> Result<()> {
        let (rank, op) = (self.rank(), from.op);
        let spreads = from.spread(rank).and_then(|from| Ok((from, to.spread(rank)?)));
        let (from, to) = self.session.confirm("redistribute", spreads)?;
        self.session.copy(&self.cpu, [T::ONE, T::ZERO], (&from, op), to)
    }

    /// Factors a copy of a square matrix, with partial pivoting. A zero pivot is an error of the kind
    /// `Singular`.
    pub fn factor<T: Scalar>(&mut self, a: Matrix<'_, T>) -> Result<Lu<T>> {
        let spread = self.session.confirm("factor", a.spread(self.rank()))?;
        Factors::new(&mut self.session, &self.cpu, (&spread, a.op)).map(Lu)
    }

    /// Replaces B by the X for which A X = B, where `lu` is what [`Self::factor`] made of A.
    pub fn solve<T: Scalar>(&mut self, lu: &Lu<T>, b: MatrixMut<'_, T>) -> Result<()> {
        let b = self.session.confirm("solve", b.spread(self.rank()))?;
        lu.0.solve(&mut self.session, &self.cpu, b)
    }
}
