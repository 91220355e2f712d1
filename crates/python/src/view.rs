//! Lends symmetric memory to NumPy, PyTorch and CuPy.

use std::any::Any;
use std::sync::Arc;

use allfold::Gpu;
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::data_type::Dtype;
use crate::dlpack::{self, device};

/// One rank's copy of a symmetric array, as this process addresses it.
///
/// `numpy.asarray`, `cupy.asarray` and `torch.from_dlpack` wrap it without a copy, and keep it alive.
#[pyclass(frozen, subclass, module = "allfold")]
#[derive(Clone)]
pub(crate) struct View {
    /// The address of its first element, for a kernel.
    #[pyo3(get)]
    pub address: usize,
    pub shape: Vec<usize>,
    pub dtype: &'static Dtype,
    /// The GPU whose kernels can address it, or `None` for host memory.
    pub gpu: Option<Gpu>,
    pub owner: Arc<dyn Any + Send + Sync>,
}

impl View {
    /// The dictionary that NumPy's and CUDA's array interfaces share.
    fn array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let Some(kind) = self.dtype.kind else {
            return Err(PyTypeError::new_err(format!("NumPy has no {}: use from_dlpack", self.dtype.name)));
        };
        let (size, interface) = (self.dtype.size(), PyDict::new(py));
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", format!("{}{kind}{size}", if size == 1 { '|' } else { '<' }))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}

#[pymethods]
impl View {
    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the element type, such as "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.gpu.is_some() {
            return Err(PyTypeError::new_err("the array is on a GPU: use cupy.asarray or torch.from_dlpack"));
        }
        self.array_interface(py)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.gpu.is_none() {
            return Err(PyAttributeError::new_err("an array on the host has no __cuda_array_interface__"));
        }
        self.array_interface(py)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        match self.gpu {
            None => (device::CPU, 0),
            Some(gpu) => (if gpu.is_amd() { device::ROCM } else { device::CUDA }, gpu.index() as i32),
        }
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The array has no stream of its own that the consumer's would have to wait for.
        let _ = stream;
        let (device_type, device_id) = self.__dlpack_device__();
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != (device_type, device_id)) {
            return Err(PyBufferError::new_err(
                "a symmetric array is only shared where it is, and never copied",
            ));
        }
        let shape: Vec<i64> = self.shape.iter().map(|&len| len as i64).collect();
        let strides: Vec<i64> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        let tensor = dlpack::Tensor {
            data: self.address as *mut _,
            device_type,
            device_id,
            ndim: shape.len() as i32,
            code: self.dtype.dlpack_code,
            bits: (self.dtype.size() * 8) as u8,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let is_versioned = max_version.is_some_and(|(major, _)| major >= dlpack::VERSION.0);
        dlpack::export(py, tensor, Box::new((shape, strides, self.owner.clone())), is_versioned)
    }
}
