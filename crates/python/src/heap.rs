//! Symmetric heaps, on the host and on GPUs.

use std::sync::Arc;

use allfold::{Gpu, Stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::communicator::{Communicator, wait_or_abort};
use crate::data_type::{Dtype, with_element};
use crate::gil::{DropWithoutGil, without_gil};
use crate::stream::StreamArgument;
use crate::symmetric::{Storage, Symmetric};

/// A `shape` argument.
#[derive(FromPyObject)]
enum Shape {
    Length(usize),
    Lengths(Vec<usize>),
}

impl Shape {
    /// The length of each dimension, and the number of elements.
    fn resolve(self) -> PyResult<(Vec<usize>, usize)> {
        let shape = match self {
            Self::Length(len) => vec![len],
            Self::Lengths(shape) => shape,
        };
        let len = shape.iter().try_fold(1usize, |product, &len| product.checked_mul(len));
        let len =
            len.ok_or_else(|| PyValueError::new_err(format!("an array of shape {shape:?} cannot exist")))?;
        Ok((shape, len))
    }
}

/// A symmetric heap in host memory, as in OpenSHMEM: every rank allocates the same arrays, and can access those
/// of the others.
///
/// Every rank of `comm` makes it. Its size is SHMEM_SYMMETRIC_SIZE, or else a share of the node's memory.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct Heap {
    heap: DropWithoutGil<allfold::Heap>,
    size: usize,
}

#[pymethods]
impl Heap {
    #[new]
    fn new(py: Python<'_>, comm: &Communicator) -> PyResult<Self> {
        Ok(Self {
            heap: DropWithoutGil::new(comm.with_host(py, allfold::Heap::new)?),
            size: comm.shared.size,
        })
    }

    /// Allocates an array of zeros. Every rank calls this with the same arguments.
    fn allocate<'py>(&self, shape: Shape, dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Symmetric>> {
        let (py, (shape, len), dtype) = (dtype.py(), shape.resolve()?, Dtype::from_object(dtype)?);
        let storage = without_gil(
            py,
            || with_element!(dtype.data_type, T => Ok(Storage::OnHost(Box::new(self.heap.allocate::<T>(len)?)))),
        )?;
        Symmetric::wrap(py, storage, shape, dtype, self.size)
    }

    /// Orders this rank's later puts and atomics after its earlier ones to the same rank.
    fn fence(&self, py: Python<'_>) {
        py.detach(|| self.heap.fence());
    }

    /// Waits until this rank's puts and atomics have reached their targets.
    fn quiet(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.heap.quiet())
    }

    /// Waits until the puts and atomics of all ranks have reached their targets. Every rank calls this.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.heap.barrier())
    }
}

/// What a GPU's heap shares with its arrays.
pub(crate) struct GpuHeap {
    heap: allfold::DeviceHeap,
    comm: allfold::Communicator,
    pub gpu: Gpu,
}

impl GpuHeap {
    /// Waits until `stream` is idle, unless it is interrupted, and fails if the communicator has.
    pub(crate) fn synchronize(&self, stream: &Stream) -> allfold::Result<()> {
        wait_or_abort(&self.comm, &stream.record()?)?;
        self.heap.synchronize(stream)
    }
}

/// A symmetric heap of `bytes` in GPU memory. Every rank of `comm` makes it, each with the number of its own GPU.
///
/// Its arrays take a multiple of 256 bytes each, and are freed only with the whole heap. Call `barrier` before
/// the program ends, unless the other ranks are known to have finished with this one's arrays.
#[pyclass(frozen, module = "allfold")]
pub(crate) struct DeviceHeap(Arc<DropWithoutGil<GpuHeap>>);

#[pymethods]
impl DeviceHeap {
    #[new]
    fn new(py: Python<'_>, comm: &Communicator, gpu: usize, bytes: usize) -> PyResult<Self> {
        let heap = comm.with_host(py, |comm| {
            let gpu = Gpu::open(gpu)?;
            Ok(GpuHeap { heap: allfold::DeviceHeap::new(comm, &gpu, bytes)?, comm: comm.clone(), gpu })
        })?;
        Ok(Self(Arc::new(DropWithoutGil::new(heap))))
    }

    /// Allocates an array of zeros. Every rank calls this with the same arguments.
    fn allocate<'py>(&self, shape: Shape, dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Symmetric>> {
        let (py, (shape, len), dtype) = (dtype.py(), shape.resolve()?, Dtype::from_object(dtype)?);
        let storage = without_gil(py, || {
            with_element!(dtype.data_type, T => {
                Ok(Storage::OnGpu(Box::new(self.0.heap.allocate::<T>(len)?), self.0.clone()))
            })
        })?;
        Symmetric::wrap(py, storage, shape, dtype, self.0.comm.size())
    }

    /// Waits until the work on `stream` has run, and raises if the communicator has failed.
    #[pyo3(signature = (stream = None))]
    fn synchronize(&self, py: Python<'_>, stream: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = StreamArgument::new(stream.as_ref()).resolve(py, self.0.gpu.index(), None)?;
        without_gil(py, || self.0.synchronize(&stream.on(&self.0.gpu)))
    }

    /// Waits for `stream`, and then until the puts, atomics and stores of all ranks have arrived. Every rank
    /// calls this.
    #[pyo3(signature = (stream = None))]
    fn barrier(&self, py: Python<'_>, stream: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        self.synchronize(py, stream)?;
        without_gil(py, || self.0.heap.barrier())
    }
}
