//! DLPack's structures, as in `dlpack.h` 1.3, and the capsules that carry them.

use std::any::Any;
use std::ffi::{CStr, c_void};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

/// Values of `DLDeviceType`.
pub(crate) mod device {
    pub(crate) const CPU: i32 = 1;
    pub(crate) const CUDA: i32 = 2;
    pub(crate) const CUDA_HOST: i32 = 3;
    pub(crate) const ROCM: i32 = 10;
    pub(crate) const ROCM_HOST: i32 = 11;
    pub(crate) const CUDA_MANAGED: i32 = 13;
}

pub(crate) const VERSION: (u32, u32) = (1, 1);
const FLAG_READ_ONLY: u64 = 1;
const FLAG_IS_COPIED: u64 = 2;

const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

/// `DLTensor`, with the fields of its `DLDevice` and `DLDataType` in line.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    /// In elements. Null means C order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

/// The pointer in `capsule`, if that is a capsule called `name`.
///
/// # Safety
/// The thread holds the GIL, and `capsule` is a live object.
unsafe fn contents<T>(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: the first call accepts any object, and after it the second cannot fail.
    unsafe {
        let is_valid = ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0;
        is_valid.then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

/// The tensor in `capsule`, and whether writing it changes the producer's array.
///
/// The capsule is not renamed, so it goes on owning the tensor, and must outlive the result.
pub(crate) fn borrow(capsule: &Bound<'_, PyAny>) -> PyResult<(Tensor, bool)> {
    // SAFETY: a capsule with either name holds that structure. The version is the same in every major version.
    unsafe {
        if let Some(managed) = contents::<Versioned>(capsule.as_ptr(), VERSIONED)
            && (*managed).major == VERSION.0
        {
            return Ok(((*managed).tensor, (*managed).flags & (FLAG_READ_ONLY | FLAG_IS_COPIED) == 0));
        }
        if let Some(managed) = contents::<Unversioned>(capsule.as_ptr(), UNVERSIONED) {
            return Ok(((*managed).tensor, true));
        }
    }
    Err(PyTypeError::new_err("__dlpack__ has not returned a capsule of DLPack 0 or 1"))
}

/// Keeps an exported tensor's memory, shape and strides alive.
type Owner = Box<dyn Any + Send>;

/// A capsule for `tensor`, which keeps `owner` until the consumer has finished.
pub(crate) fn export(
    py: Python<'_>,
    tensor: Tensor,
    owner: Owner,
    versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    let context = Box::into_raw(Box::new(owner)).cast();
    let (managed, name): (*mut c_void, _) = if versioned {
        let (major, minor) = VERSION;
        let managed = Versioned { major, minor, context, deleter: delete_versioned, flags: 0, tensor };
        (Box::into_raw(Box::new(managed)).cast(), VERSIONED)
    } else {
        let managed = Unversioned { tensor, context, deleter: delete_unversioned };
        (Box::into_raw(Box::new(managed)).cast(), UNVERSIONED)
    };
    // SAFETY: the name is static, and the destructor suits the contents.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(managed, name.as_ptr(), Some(delete_unused)))
    }
}

unsafe extern "C" fn delete_versioned(managed: *mut Versioned) {
    // SAFETY: `export` has boxed both, and a deleter is called once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Owner>()) });
}

unsafe extern "C" fn delete_unversioned(managed: *mut Unversioned) {
    // SAFETY: `export` has boxed both, and a deleter is called once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Owner>()) });
}

/// A capsule's destructor. A consumer that has taken the tensor has renamed the capsule.
unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL, on a capsule that `export` has made.
    unsafe {
        if let Some(managed) = contents(capsule, VERSIONED) {
            delete_versioned(managed);
        } else if let Some(managed) = contents(capsule, UNVERSIONED) {
            delete_unversioned(managed);
        }
    }
}
