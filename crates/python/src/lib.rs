//! `allfold._native`, the extension module of the Python package. It only translates to the public Rust API.
//!
//! The doc comments of classes and methods are their Python docstrings. Their types are in
//! `python/allfold/_native.pyi`.

mod array;
mod buffer;
mod call;
mod collectives;
mod communicator;
mod data_type;
mod dlpack;
mod error;
mod gil;
mod heap;
mod linalg;
mod on_gpu;
mod on_host;
mod request;
mod stream;
mod symmetric;
mod view;

use pyo3::prelude::*;

/// The extension module behind the package allfold.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", error::class(module.py())?)?;
    module.add_function(wrap_pyfunction!(communicator::unique_id, module)?)?;
    module.add_class::<array::RawArray>()?;
    module.add_class::<collectives::Collectives>()?;
    module.add_class::<collectives::NonBlocking>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<heap::Heap>()?;
    module.add_class::<heap::DeviceHeap>()?;
    module.add_class::<symmetric::Symmetric>()?;
    module.add_class::<view::View>()?;
    module.add_class::<linalg::Layout>()?;
    module.add_class::<linalg::Matrix>()?;
    module.add_class::<linalg::Lu>()?;
    module.add_class::<linalg::Linalg>()
}
