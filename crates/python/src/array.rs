//! Borrows the memory of a Python array, through the buffer protocol or DLPack.

use std::ops::Range;

use allfold::{DeviceView, DeviceViewMut, Element, Gpu};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffer::Buffer;
use crate::data_type::Dtype;
use crate::dlpack::{self, device};
use crate::stream::StreamArgument;

/// Contiguous elements. They stay valid for as long as the [`Array`] that they belong to.
#[derive(Clone, Copy)]
pub(crate) struct Elements {
    pub address: usize,
    pub len: usize,
    pub dtype: &'static Dtype,
    /// The number of the GPU that holds them, or `None` for the host.
    pub gpu: Option<usize>,
}

impl Elements {
    /// Stands in for a buffer that this rank's call does not use.
    pub(crate) fn empty_like(self) -> Self {
        Self { len: 0, ..self }
    }

    pub(crate) fn bytes(self) -> Range<usize> {
        self.address..self.address + self.len * self.dtype.size()
    }

    pub(crate) fn overlap(self, other: Self) -> bool {
        let (own, other) = (self.bytes(), other.bytes());
        own.start.max(other.start) < own.end.min(other.end)
    }

    /// Fails unless one call can take both.
    pub(crate) fn check_alike(self, name: &str, other: Self, other_name: &str) -> PyResult<()> {
        if !std::ptr::eq(self.dtype, other.dtype) {
            let (own, others) = (self.dtype.name, other.dtype.name);
            return Err(PyTypeError::new_err(format!(
                "{name} has {own} elements, but {other_name} has {others}"
            )));
        }
        self.check_same_place(name, other, other_name)
    }

    pub(crate) fn check_same_place(self, name: &str, other: Self, other_name: &str) -> PyResult<()> {
        if self.gpu == other.gpu {
            return Ok(());
        }
        let place = |gpu: Option<usize>| gpu.map_or("the host".to_owned(), |index| format!("GPU {index}"));
        let (own, others) = (place(self.gpu), place(other.gpu));
        Err(PyValueError::new_err(format!("{name} is on {own}, but {other_name} is on {others}")))
    }

    /// # Safety
    /// They are on the host and of type `T`, and their array outlives the slice.
    pub(crate) unsafe fn as_slice<'a, T: Element>(self) -> &'a [T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: an array's elements are aligned, and valid while it lives.
        unsafe { std::slice::from_raw_parts(self.address as *const T, self.len) }
    }

    /// # Safety
    /// As for [`as_slice`](Self::as_slice). The array is writable, and no other slice overlaps it.
    pub(crate) unsafe fn as_slice_mut<'a, T: Element>(self) -> &'a mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: an array's elements are aligned, and valid while it lives.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }

    /// # Safety
    /// They are on `gpu` and of type `T`. Their memory stays allocated until the work on it has run, which the
    /// stream-ordered allocators of PyTorch and CuPy ensure for their current stream.
    pub(crate) unsafe fn as_view<'a, T: Element>(self, gpu: &Gpu) -> DeviceView<'a, T> {
        // SAFETY: an array's elements are aligned, and the caller guarantees the rest.
        unsafe { DeviceView::from_raw_parts(gpu, self.address as *const T, self.len) }
    }

    /// # Safety
    /// As for [`as_view`](Self::as_view), and the array is writable.
    pub(crate) unsafe fn as_view_mut<'a, T: Element>(self, gpu: &Gpu) -> DeviceViewMut<'a, T> {
        // SAFETY: an array's elements are aligned, and the caller guarantees the rest.
        unsafe { DeviceViewMut::from_raw_parts(gpu, self.address as *mut T, self.len) }
    }
}

/// What a call does with an array.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The order in which a call needs the elements of an array with several dimensions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    C,
    Fortran,
}

/// A Python array that has been checked for a call. Its memory can neither move nor be freed while this lives.
pub(crate) struct Array {
    pub elements: Elements,
    _owner: Owner,
}

#[expect(dead_code, reason = "they are only held")]
enum Owner {
    Buffer(Buffer),
    /// A DLPack capsule or a [`RawArray`].
    Object(Py<PyAny>),
}

/// What a protocol says about an array.
struct Export {
    array: Array,
    is_writable: bool,
    is_contiguous: bool,
}

impl Array {
    /// Borrows an array in C order. `name` is the argument's, for messages.
    pub(crate) fn borrow<'py>(
        object: &Bound<'py, PyAny>,
        name: &str,
        access: Access,
        stream: &mut StreamArgument<'_, 'py>,
    ) -> PyResult<Self> {
        Self::borrow_in_order(object, name, access, Order::C, stream)
    }

    pub(crate) fn borrow_in_order<'py>(
        object: &Bound<'py, PyAny>,
        name: &str,
        access: Access,
        order: Order,
        stream: &mut StreamArgument<'_, 'py>,
    ) -> PyResult<Self> {
        if let Ok(raw) = object.cast_exact::<RawArray>() {
            return Ok(Self { elements: raw.get().elements, _owner: Owner::Object(object.clone().unbind()) });
        }
        let Export { array, is_writable, is_contiguous } = export(object, name, order, stream)?;
        let Elements { address, len, dtype, .. } = array.elements;
        // A complex number is aligned as its parts are.
        let alignment = if dtype.kind == Some('c') { dtype.size() / 2 } else { dtype.size() };
        let fault = if access == Access::Write && !is_writable {
            "is read-only, but the call writes it"
        } else if !is_contiguous && order == Order::C {
            "is not contiguous in C order: pass a contiguous copy"
        } else if !is_contiguous {
            "is not contiguous in Fortran order: local blocks are column-major"
        } else if len > 0 && !address.is_multiple_of(alignment) {
            "is not aligned for its element type"
        } else {
            return Ok(array);
        };
        Err(PyValueError::new_err(format!("{name} {fault}")))
    }
}

/// The buffer protocol is tried first, since it is the faster.
fn export<'py>(
    object: &Bound<'py, PyAny>,
    name: &str,
    order: Order,
    stream: &mut StreamArgument<'_, 'py>,
) -> PyResult<Export> {
    let mut refusal = None;
    if Buffer::is_offered_by(object) {
        match Buffer::get(object) {
            Ok(buffer) => return from_buffer(buffer, name, order),
            Err(cause) => refusal = Some(cause),
        }
    }
    if object.hasattr(intern!(object.py(), "__dlpack__"))? {
        return from_dlpack(object, name, order, stream);
    }
    let class = object.get_type().name()?;
    let error = PyTypeError::new_err(format!(
        "{name} must be an array that offers the buffer protocol or DLPack, which this {class} does not"
    ));
    error.set_cause(object.py(), refusal);
    Err(error)
}

fn from_buffer(buffer: Buffer, name: &str, order: Order) -> PyResult<Export> {
    let Some(dtype) = Dtype::from_format(buffer.format().to_bytes(), buffer.item_size()) else {
        let format = buffer.format();
        return Err(PyTypeError::new_err(format!(
            "{name} has elements of the format {format:?}, which are not numbers in this machine's byte order"
        )));
    };
    let elements = Elements { address: buffer.address(), len: buffer.len(), dtype, gpu: None };
    Ok(Export {
        is_writable: buffer.is_writable(),
        is_contiguous: buffer.is_contiguous(order),
        array: Array { elements, _owner: Owner::Buffer(buffer) },
    })
}

fn from_dlpack<'py>(
    object: &Bound<'py, PyAny>,
    name: &str,
    order: Order,
    stream: &mut StreamArgument<'_, 'py>,
) -> PyResult<Export> {
    let py = object.py();
    let (device_type, device_id): (i32, usize) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let gpu = match device_type {
        device::CPU | device::CUDA_HOST | device::ROCM_HOST => None,
        device::CUDA | device::CUDA_MANAGED | device::ROCM => Some(device_id),
        other => {
            return Err(PyValueError::new_err(format!(
                "{name} is on a device of DLPack's type {other}, which is neither the host nor a CUDA or ROCm GPU"
            )));
        }
    };
    let options = PyDict::new(py);
    if let Some(gpu) = gpu {
        // The producer makes this stream wait for its own work. In DLPack, CUDA's default stream is 1.
        let handle = stream.resolve(py, gpu, Some(object))?.0;
        options.set_item("stream", if handle == 0 && device_type != device::ROCM { 1 } else { handle })?;
    }
    let capsule = request_capsule(object, name, &options)?;
    let (tensor, is_writable) = dlpack::borrow(&capsule)?;
    let Some(dtype) = Dtype::from_dlpack(tensor.code, tensor.bits).filter(|_| tensor.lanes == 1) else {
        let dlpack::Tensor { code, bits, lanes, .. } = tensor;
        return Err(PyTypeError::new_err(format!(
            "{name} has an element type that allfold lacks: DLPack's code {code}, with {lanes} x {bits} bits"
        )));
    };
    let list = |start: *const i64| {
        // SAFETY: a list that is not null has an entry for each dimension, and the capsule keeps it.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, tensor.ndim as usize) })
    };
    let shape = list(tensor.shape).unwrap_or_default();
    let len = shape.iter().product::<i64>() as usize;
    let elements = Elements { address: tensor.data as usize + tensor.byte_offset as usize, len, dtype, gpu };
    // JAX's arrays are immutable, but its capsules do not say so.
    let is_jax = object.get_type().module()?.to_str()?.starts_with("jaxlib");
    Ok(Export {
        is_writable: is_writable && !is_jax,
        is_contiguous: len == 0 || is_contiguous(shape, list(tensor.strides), order),
        array: Array { elements, _owner: Owner::Object(capsule.unbind()) },
    })
}

/// Calls `__dlpack__` with `options`.
fn request_capsule<'py>(
    object: &Bound<'py, PyAny>,
    name: &str,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let request = || object.call_method(intern!(py, "__dlpack__"), (), Some(options));
    options.set_item("max_version", dlpack::VERSION)?;
    let capsule = match request() {
        // A producer from before DLPack 1.0 does not know that argument.
        Err(cause) if cause.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version").and_then(|()| request())
        }
        outcome => outcome,
    };
    capsule.map_err(|cause| {
        if !cause.is_instance_of::<PyBufferError>(py) {
            return cause;
        }
        PyTypeError::new_err(format!("{name} does not share its memory: {}", cause.value(py)))
    })
}

fn is_contiguous(shape: &[i64], strides: Option<&[i64]>, order: Order) -> bool {
    let Some(strides) = strides else {
        return order == Order::C || shape.iter().filter(|&&len| len > 1).count() <= 1;
    };
    let mut expected = 1;
    for step in 0..shape.len() {
        let axis = if order == Order::C { shape.len() - 1 - step } else { step };
        if shape[axis] > 1 && strides[axis] != expected {
            return false;
        }
        expected *= shape[axis];
    }
    true
}

/// Contiguous, writable memory by its address, which `owner` keeps alive. Nothing is checked.
///
/// It is internal to allfold.torch, for which DLPack would cost more than a short call does.
#[pyclass(frozen, name = "_RawArray", module = "allfold._native")]
pub(crate) struct RawArray {
    elements: Elements,
    _owner: Py<PyAny>,
}

#[pymethods]
impl RawArray {
    #[new]
    fn new(address: usize, len: usize, dtype: &str, gpu: Option<usize>, owner: Py<PyAny>) -> PyResult<Self> {
        Ok(Self { elements: Elements { address, len, dtype: Dtype::from_name(dtype)?, gpu }, _owner: owner })
    }
}
