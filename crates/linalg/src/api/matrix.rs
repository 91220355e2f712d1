//! The matrices that a program lends to a call.

use std::fmt;
use std::ops::Range;

use allfold_coll::agree;
use allfold_core::{Result, ensure};
use allfold_gpu::{Context, DevicePtr, DevicePtrMut};

use crate::backend::Backend;
use crate::dense::Dense;
use crate::layout::{DistMatrix, Layout};
use crate::view::{Op, View, ViewMut, extent};
use crate::{Scalar, Session};

/// The GPU that holds a matrix, or `None` for the host.
pub(super) type Place = Option<Context>;

/// A distributed input matrix: its layout, and the elements that this rank stores.
///
/// The length of the elements is checked by the call that uses the matrix. The example of
/// [`Linalg::gemm`](crate::Linalg::gemm) uses one.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    layout: &'a Layout,
    /// The local elements, viewed as a single column.
    elements: View<'a, T>,
    is_transposed: bool,
    is_conjugated: bool,
    storage: Storage,
    pub(super) place: Place,
}

impl<'a, T: Scalar> Matrix<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a [T]) -> Self {
        Self {
            layout,
            elements: View::new(elements, elements.len(), 1, elements.len()),
            is_transposed: false,
            is_conjugated: false,
            storage: Storage::packed(layout),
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
            storage: Storage::packed(layout),
            place: Some(elements.gpu().context()),
        }
    }

    /// The same matrix, whose local columns are this many elements apart, as ScaLAPACK's `LLD` says. The layout
    /// must give each rank at most one block, as a block-cyclic one does.
    #[must_use]
    pub fn with_leading_dimension(self, elements: usize) -> Self {
        Self { storage: Storage { leading_dimension: Some(elements), ..self.storage }, ..self }
    }

    /// These rows and columns of the matrix, counted after any transposition. Nothing is moved. The example of
    /// [`Linalg::solve_triangular`](crate::Linalg::solve_triangular) takes one.
    #[must_use]
    pub fn submatrix(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            storage: self.storage.narrowed(if self.is_transposed { [cols, rows] } else { [rows, cols] }),
            ..self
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
    pub(super) fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.storage.shape();
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }

    /// The BLAS operation on the stored matrix, or `None` for the conjugate of a complex one.
    pub(super) fn op(&self) -> Option<Op> {
        match (self.is_transposed, self.is_conjugated && T::PARTS == 2) {
            (false, false) => Some(Op::None),
            (true, false) => Some(Op::Transpose),
            (true, true) => Some(Op::Adjoint),
            (false, true) => None,
        }
    }

    pub(super) fn input(self, rank: usize) -> Result<Input<'a, T>> {
        self.storage.check(self.layout, rank, self.elements.rows())?;
        let mut elements = self.elements;
        let whole = DistMatrix::new(self.layout.clone(), rank, |_, [rows, cols]| {
            match self.storage.leading_dimension {
                Some(stride) => elements.with_stride(rows, cols, stride),
                None => elements.take(rows, cols),
            }
        });
        let stored = whole.part(self.storage.part());
        Ok(Input { stored, op: self.op(), adjoint: None })
    }
}

/// A [`Matrix`] whose length has been checked.
pub(super) struct Input<'a, T: 'static> {
    stored: DistMatrix<View<'a, T>>,
    /// As [`Matrix::op`].
    op: Option<Op>,
    /// The copy that a conjugate needs.
    adjoint: Option<Dense<T>>,
}

impl<T: Scalar> Input<'_, T> {
    /// The matrix with a BLAS operation. A conjugate is expressed as the transpose of a local copy of the
    /// adjoint. Collective.
    pub(super) fn operand(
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
/// The example of [`Linalg::gemm`](crate::Linalg::gemm) uses one.
pub struct MatrixMut<'a, T> {
    layout: &'a Layout,
    /// The local elements, viewed as a single column.
    elements: ViewMut<'a, T>,
    storage: Storage,
    pub(super) place: Place,
}

impl<'a, T: Scalar> MatrixMut<'a, T> {
    /// A matrix in host memory.
    pub fn new(layout: &'a Layout, elements: &'a mut [T]) -> Self {
        let len = elements.len();
        Self {
            layout,
            elements: ViewMut::new(elements, len, 1, len),
            storage: Storage::packed(layout),
            place: None,
        }
    }

    /// A matrix in a GPU's memory. Work that uses it must have finished. See [`Matrix::on_device`] for an
    /// example.
    pub fn on_device(layout: &'a Layout, elements: &'a mut impl DevicePtrMut<T>) -> Self {
        let elements = elements.as_view_mut();
        // SAFETY: the buffer is borrowed exclusively for `'a`, and `place` sends every access to the GPU back
        // end.
        let view = unsafe { ViewMut::from_raw(elements.as_ptr(), elements.len(), 1, 0) };
        Self {
            layout,
            elements: view,
            storage: Storage::packed(layout),
            place: Some(elements.as_view().gpu().context()),
        }
    }

    /// As [`Matrix::with_leading_dimension`].
    #[must_use]
    pub fn with_leading_dimension(self, elements: usize) -> Self {
        Self { storage: Storage { leading_dimension: Some(elements), ..self.storage }, ..self }
    }

    /// These rows and columns of the matrix. A call leaves all other elements as they are.
    #[must_use]
    pub fn submatrix(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { storage: self.storage.narrowed([rows, cols]), ..self }
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        self.storage.shape()
    }

    pub(super) fn matrix(self, rank: usize) -> Result<DistMatrix<ViewMut<'a, T>>> {
        let Self { layout, mut elements, storage, .. } = self;
        storage.check(layout, rank, elements.rows())?;
        let whole =
            DistMatrix::new(layout.clone(), rank, |_, [rows, cols]| match storage.leading_dimension {
                Some(stride) => elements.take(elements.rows(), 1).with_stride(rows, cols, stride),
                None => elements.take(rows, cols),
            });
        Ok(whole.into_part(storage.part()))
    }
}

/// Which part of the stored matrix is meant, and how its columns lie in memory.
#[derive(Clone, Copy)]
struct Storage {
    /// The first row and column, and their numbers. `None` after a submatrix that does not fit.
    window: Option<[[usize; 2]; 2]>,
    /// `None` if the columns follow one another.
    leading_dimension: Option<usize>,
}

impl Storage {
    fn packed(layout: &Layout) -> Self {
        Self { window: Some([[0; 2], layout.shape()]), leading_dimension: None }
    }

    fn shape(&self) -> [usize; 2] {
        self.window.unwrap_or_default()[1]
    }

    fn part(&self) -> [Range<usize>; 2] {
        let [start, shape] = self.window.unwrap_or_default();
        [0, 1].map(|side| start[side]..start[side] + shape[side])
    }

    fn narrowed(self, ranges: [Range<usize>; 2]) -> Self {
        let fits = |[_, shape]: &[[usize; 2]; 2]| {
            (0..2).all(|side| ranges[side].start <= ranges[side].end && ranges[side].end <= shape[side])
        };
        let narrow = |[start, _]: [[usize; 2]; 2]| {
            [[0, 1].map(|side| start[side] + ranges[side].start), [0, 1].map(|side| ranges[side].len())]
        };
        Self { window: self.window.filter(fits).map(narrow), ..self }
    }

    /// Fails unless it describes the `len` elements that `rank` has.
    fn check(&self, layout: &Layout, rank: usize, len: usize) -> Result<()> {
        ensure!(self.window.is_some(), InvalidArgument, "a submatrix does not lie within its matrix");
        let Some(stride) = self.leading_dimension else {
            let expected = layout.local_len(rank);
            ensure!(
                len == expected,
                InvalidArgument,
                "a matrix has {len} elements here, but its layout has {expected}"
            );
            return Ok(());
        };
        ensure!(
            layout.blocks_of(rank).count() <= 1,
            InvalidArgument,
            "a matrix with a leading dimension has several blocks here"
        );
        for [rows, cols] in layout.blocks_of(rank).map(|block| layout.block_shape(block)) {
            ensure!(
                stride >= rows,
                InvalidArgument,
                "a leading dimension of {stride} is less than the {rows} local rows"
            );
            let fits = extent(rows, cols, stride).is_some_and(|extent| extent <= len);
            ensure!(
                fits,
                InvalidArgument,
                "{len} elements do not hold {cols} columns that are {stride} apart"
            );
        }
        Ok(())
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
