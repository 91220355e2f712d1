//! Distributed products, redistribution and solves.

use std::any::Any;

use allfold::linalg::{self, Scalar};
use allfold::{Complex, DeviceView, DeviceViewMut, Gpu};
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyComplex;

use crate::array::{Access, Array, Elements, Order};
use crate::communicator::{Communicator, wait_or_abort};
use crate::data_type::{Dtype, with_type};
use crate::error::{invalid, to_exception};
use crate::gil::{DropWithoutGil, without_gil};
use crate::stream::{StreamArgument, StreamHandle};

type Object<'py> = Bound<'py, PyAny>;

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`, if that is one of BLAS's four.
macro_rules! with_scalar {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!(
            $dtype.data_type, $T => $body, [F32 f32, F64 f64, C32 Complex<f32>, C64 Complex<f64>],
            Err(PyTypeError::new_err(format!(
                "a matrix has float32, float64, complex64 or complex128 elements, not {}", $dtype.name
            )))
        )
    };
}

/// A scalar type into which a Python number can be converted.
trait FromNumber: Sized {
    fn from_number(number: &Object<'_>) -> PyResult<Self>;
}

macro_rules! from_number {
    ($($real:ty),*) => {$(
        impl FromNumber for $real {
            fn from_number(number: &Object<'_>) -> PyResult<Self> {
                number.extract()
            }
        }

        impl FromNumber for Complex<$real> {
            fn from_number(number: &Object<'_>) -> PyResult<Self> {
                let number = number.py().get_type::<PyComplex>().call1((number,))?.cast_into::<PyComplex>()?;
                Ok(Self::new(number.real() as $real, number.imag() as $real))
            }
        }
    )*};
}
from_number!(f32, f64);

/// How a matrix is distributed over ranks. Every rank describes the whole matrix, and in the same way.
///
/// A rank stores its blocks one after another, and each is column-major. In a block-cyclic layout all that a
/// rank holds is one block: ScaLAPACK's local array.
#[pyclass(frozen, eq, hash, module = "allfold.linalg")]
#[derive(Clone, PartialEq, Hash)]
pub(crate) struct Layout(linalg::Layout);

#[pymethods]
impl Layout {
    /// A 2-D block-cyclic layout, with blocks of `block` rows and columns, on a `grid` of ranks in row-major order.
    #[staticmethod]
    fn block_cyclic(
        py: Python<'_>,
        shape: [usize; 2],
        block: [usize; 2],
        grid: [usize; 2],
    ) -> PyResult<Self> {
        linalg::Layout::block_cyclic(shape, block, grid).map(Self).map_err(|cause| to_exception(py, &cause))
    }

    /// Any grid of blocks. Block (i, j) has the rows `row_cuts[i]:row_cuts[i + 1]` and the columns
    /// `col_cuts[j]:col_cuts[j + 1]`, and is held by the rank `owners[i][j]`.
    #[staticmethod]
    fn blocks(
        py: Python<'_>,
        row_cuts: Vec<usize>,
        col_cuts: Vec<usize>,
        owners: Vec<Vec<usize>>,
    ) -> PyResult<Self> {
        if owners.len() + 1 != row_cuts.len() || owners.iter().any(|row| row.len() + 1 != col_cuts.len()) {
            return Err(PyValueError::new_err(
                "owners needs a row for each row of blocks, with a rank for each block",
            ));
        }
        let layout = linalg::Layout::blocks(&row_cuts, &col_cuts, |row, col| owners[row][col]);
        layout.map(Self).map_err(|cause| to_exception(py, &cause))
    }

    /// The numbers of rows and columns.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        self.0.shape().into()
    }

    /// The layout of the transpose in which every element stays on its rank.
    fn transposed(&self) -> Self {
        Self(self.0.transposed())
    }

    /// How many elements `rank` stores.
    fn local_len(&self, rank: usize) -> usize {
        self.0.local_len(rank)
    }

    /// The rows and the columns of the elements that `rank` stores, in the order of storage.
    ///
    /// With NumPy, `whole[layout.indices(rank)]` is therefore that rank's local array.
    fn indices(&self, rank: usize) -> (Vec<usize>, Vec<usize>) {
        self.0.indices(rank).unzip()
    }

    fn __repr__(&self) -> String {
        format!("<allfold.linalg.Layout of shape {:?}>", self.shape())
    }
}

/// A distributed matrix: its `layout`, and the `array` of the elements that this rank stores.
///
/// The array has one dimension or is in Fortran order, and is on the host or on a GPU. It is not copied.
#[pyclass(frozen, module = "allfold.linalg")]
pub(crate) struct Matrix {
    /// The layout in which it is stored.
    #[pyo3(get)]
    layout: Layout,
    /// This rank's elements.
    #[pyo3(get)]
    array: Py<PyAny>,
    is_transposed: bool,
    is_conjugated: bool,
}

#[pymethods]
impl Matrix {
    #[new]
    fn new(layout: &Layout, array: Py<PyAny>) -> Self {
        Self { layout: layout.clone(), array, is_transposed: false, is_conjugated: false }
    }

    /// The transpose, as an input of a call. Nothing is moved.
    fn transposed(&self, py: Python<'_>) -> Self {
        let (layout, array) = (self.layout.clone(), self.array.clone_ref(py));
        Self { layout, array, is_transposed: !self.is_transposed, is_conjugated: self.is_conjugated }
    }

    /// The conjugate transpose, as an input of a call. Nothing is moved.
    fn adjoint(&self, py: Python<'_>) -> Self {
        Self { is_conjugated: !self.is_conjugated, ..self.transposed(py) }
    }
}

/// A matrix whose array has been borrowed for a call.
struct Operand<'a> {
    matrix: &'a Matrix,
    name: &'static str,
    array: Array,
}

impl<'a> Operand<'a> {
    fn borrow<'py>(
        py: Python<'py>,
        matrix: &'a Matrix,
        name: &'static str,
        access: Access,
        stream: &mut StreamArgument<'_, 'py>,
    ) -> PyResult<Self> {
        if access == Access::Write && (matrix.is_transposed || matrix.is_conjugated) {
            return Err(PyValueError::new_err(format!(
                "{name} is written, so it cannot be a transpose or an adjoint"
            )));
        }
        let array = Array::borrow_in_order(matrix.array.bind(py), name, access, Order::Fortran, stream)?;
        Ok(Self { matrix, name, array })
    }

    fn elements(&self) -> Elements {
        self.array.elements
    }

    /// Fails unless one call can read this and write `output`.
    fn check_against(&self, output: &Self) -> PyResult<()> {
        self.elements().check_alike(self.name, output.elements(), output.name)?;
        if self.elements().overlap(output.elements()) {
            return Err(PyValueError::new_err(format!(
                "{} overlaps {}, which is written",
                self.name, output.name
            )));
        }
        Ok(())
    }

    /// The Rust matrix. If it is on `gpu`, it borrows a view, which is kept in `view`.
    ///
    /// # Safety
    /// `T` is the array's type, and `gpu` its place.
    unsafe fn input<'b, T: Scalar>(
        &'b self,
        gpu: Option<Gpu>,
        view: &'b mut Option<DeviceView<'b, T>>,
    ) -> linalg::Matrix<'b, T> {
        let Matrix { layout: Layout(layout), is_transposed, is_conjugated, .. } = self.matrix;
        // SAFETY: `self` holds the array, and a call on matrices has finished when it returns.
        let stored = unsafe {
            match gpu {
                None => linalg::Matrix::new(layout, self.elements().as_slice()),
                Some(gpu) => linalg::Matrix::on_device(layout, view.insert(self.elements().as_view(&gpu))),
            }
        };
        match (is_transposed, is_conjugated) {
            (false, false) => stored,
            (true, false) => stored.transposed(),
            (true, true) => stored.adjoint(),
            (false, true) => stored.adjoint().transposed(),
        }
    }

    /// # Safety
    /// As for [`input`](Self::input). The array has been borrowed for writing, and overlaps no input.
    unsafe fn output<'b, T: Scalar>(
        &'b self,
        gpu: Option<Gpu>,
        view: &'b mut Option<DeviceViewMut<'b, T>>,
    ) -> linalg::MatrixMut<'b, T> {
        let layout = &self.matrix.layout.0;
        // SAFETY: `self` holds the array, and a call on matrices has finished when it returns.
        unsafe {
            match gpu {
                None => linalg::MatrixMut::new(layout, self.elements().as_slice_mut()),
                Some(gpu) => {
                    linalg::MatrixMut::on_device(layout, view.insert(self.elements().as_view_mut(&gpu)))
                }
            }
        }
    }
}

/// The LU factors of a matrix, from `Linalg.factor`.
#[pyclass(frozen, module = "allfold.linalg")]
pub(crate) struct Lu {
    /// It holds a `linalg::Lu<T>`.
    factors: DropWithoutGil<Mutex<Box<dyn Any + Send>>>,
    dtype: &'static Dtype,
}

/// Distributed linear algebra on the ranks of `comm`, which all make it.
///
/// Every rank makes the same calls in the same order, and a call has finished when it returns. Its matrices may
/// have different layouts, but have the same element type, and are all on the host or all on the rank's GPU.
/// There it first waits for `stream`.
#[pyclass(frozen, module = "allfold.linalg")]
pub(crate) struct Linalg {
    linalg: DropWithoutGil<Mutex<linalg::Linalg>>,
    comm: DropWithoutGil<allfold::Communicator>,
}

impl Linalg {
    fn with_linalg<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut linalg::Linalg) -> allfold::Result<R> + Send,
    ) -> PyResult<R> {
        let busy = || invalid("another thread is using this Linalg");
        without_gil(py, || call(&mut *self.linalg.try_lock().ok_or_else(busy)?))
    }

    /// The GPU of `operand`, if it has one, once the stream's work on it has run.
    fn await_gpu<'py>(
        &self,
        py: Python<'py>,
        operand: &Operand<'_>,
        stream: &mut StreamArgument<'_, 'py>,
    ) -> PyResult<Option<Gpu>> {
        let Some(index) = operand.elements().gpu else { return Ok(None) };
        let stream: StreamHandle = stream.resolve(py, index, None)?;
        without_gil(py, || {
            let gpu = Gpu::open(index)?;
            wait_or_abort(&self.comm, &stream.on(&gpu).record()?).map(|()| Some(gpu))
        })
    }
}

#[pymethods]
impl Linalg {
    #[new]
    fn new(py: Python<'_>, comm: &Communicator) -> PyResult<Self> {
        let (linalg, comm) = comm.with_host(py, |comm| Ok((linalg::Linalg::new(comm)?, comm.clone())))?;
        Ok(Self { linalg: DropWithoutGil::new(Mutex::new(linalg)), comm: DropWithoutGil::new(comm) })
    }

    /// The name of the BLAS that ran the last product on the host, or that would run a small one.
    #[getter]
    fn backend(&self, py: Python<'_>) -> PyResult<String> {
        self.with_linalg(py, |linalg| Ok(linalg.backend()))
    }

    /// Limits the bytes of buffers that a product takes on each rank. All ranks set the same limit. With None,
    /// the ranks of a node use at most half of its free memory.
    fn set_memory_limit(&self, py: Python<'_>, bytes: Option<u64>) -> PyResult<()> {
        self.with_linalg(py, |linalg| {
            linalg.set_memory_limit(bytes);
            Ok(())
        })
    }

    /// The layouts of A, B and C in which an m x k by k x n product communicates least.
    fn product_layouts(
        &self,
        m: usize,
        n: usize,
        k: usize,
        dtype: &Object<'_>,
    ) -> PyResult<(Layout, Layout, Layout)> {
        let (py, dtype) = (dtype.py(), Dtype::from_object(dtype)?);
        let layouts =
            with_scalar!(dtype, T => self.with_linalg(py, |linalg| linalg.product_layouts::<T>(m, n, k)))?;
        Ok(layouts.map(Layout).into())
    }

    /// C = alpha A B + beta C. With beta = 0, C is not read.
    #[pyo3(signature = (alpha, a, b, beta, c, *, stream = None))]
    fn gemm<'py>(
        &self,
        alpha: &Object<'py>,
        a: &Matrix,
        b: &Matrix,
        beta: &Object<'py>,
        c: &Matrix,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        let (py, stream) = (alpha.py(), &mut StreamArgument::new(stream.as_ref()));
        let a = Operand::borrow(py, a, "a", Access::Read, stream)?;
        let b = Operand::borrow(py, b, "b", Access::Read, stream)?;
        let c = Operand::borrow(py, c, "c", Access::Write, stream)?;
        a.check_against(&c)?;
        b.check_against(&c)?;
        let gpu = self.await_gpu(py, &c, stream)?;
        with_scalar!(c.elements().dtype, T => {
            let (alpha, beta) = (T::from_number(alpha)?, T::from_number(beta)?);
            // SAFETY: all three have this type and place, and `c` overlaps neither input.
            self.with_linalg(py, |linalg| unsafe {
                linalg.gemm(alpha, a.input(gpu, &mut None), b.input(gpu, &mut None), beta, c.output(gpu, &mut None))
            })
        })
    }

    /// Copies `source`, which may be a transpose or an adjoint, into the layout of `target`.
    #[pyo3(signature = (source, target, *, stream = None))]
    fn redistribute<'py>(
        &self,
        py: Python<'py>,
        source: &Matrix,
        target: &Matrix,
        stream: Option<Object<'py>>,
    ) -> PyResult<()> {
        let stream = &mut StreamArgument::new(stream.as_ref());
        let source = Operand::borrow(py, source, "source", Access::Read, stream)?;
        let target = Operand::borrow(py, target, "target", Access::Write, stream)?;
        source.check_against(&target)?;
        let gpu = self.await_gpu(py, &target, stream)?;
        // SAFETY: both have this type and place, and do not overlap.
        with_scalar!(target.elements().dtype, T => self.with_linalg(py, |linalg| unsafe {
            linalg.redistribute::<T>(source.input(gpu, &mut None), target.output(gpu, &mut None))
        }))
    }

    /// Factors a copy of the square matrix `a`, with partial pivoting. A zero pivot is an `allfold.Error` of
    /// kind "Singular".
    #[pyo3(signature = (a, *, stream = None))]
    fn factor<'py>(&self, py: Python<'py>, a: &Matrix, stream: Option<Object<'py>>) -> PyResult<Lu> {
        let stream = &mut StreamArgument::new(stream.as_ref());
        let a = Operand::borrow(py, a, "a", Access::Read, stream)?;
        let (gpu, dtype) = (self.await_gpu(py, &a, stream)?, a.elements().dtype);
        let factors = with_scalar!(dtype, T => self.with_linalg(py, |linalg| {
            // SAFETY: the array has this type and place.
            let factors = unsafe { linalg.factor::<T>(a.input(gpu, &mut None)) }?;
            Ok(Box::new(factors) as Box<dyn Any + Send>)
        }))?;
        Ok(Lu { factors: DropWithoutGil::new(Mutex::new(factors)), dtype })
    }

    /// Solves A X = B and overwrites `b` with X. `lu` is the result of `factor` for A.
    #[pyo3(signature = (lu, b, *, stream = None))]
    fn solve<'py>(&self, py: Python<'py>, lu: &Lu, b: &Matrix, stream: Option<Object<'py>>) -> PyResult<()> {
        let stream = &mut StreamArgument::new(stream.as_ref());
        let b = Operand::borrow(py, b, "b", Access::Write, stream)?;
        b.elements().check_alike("b", Elements { dtype: lu.dtype, ..b.elements() }, "lu")?;
        let gpu = self.await_gpu(py, &b, stream)?;
        with_scalar!(lu.dtype, T => self.with_linalg(py, |linalg| {
            let factors = lu.factors.lock();
            let factors = factors.downcast_ref().expect("the factors have this element type");
            // SAFETY: the array has this type and place, and the factors are a copy.
            unsafe { linalg.solve::<T>(factors, b.output(gpu, &mut None)) }
        }))
    }
}
