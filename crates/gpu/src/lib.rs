//! CUDA and HIP behind one interface: memory, streams, peer mapping, kernel compilation and its cache,
//! and the vendors' BLAS.
//!
//! Both runtimes are loaded when first asked for, so nothing here is linked at build time.
//! [`Context`] and what it makes deal in raw addresses. [`Gpu`], [`Stream`] and [`DeviceBuffer`] are
//! the safe types on top.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod api;
mod blas;
mod cache;
mod choice;
mod compile;
mod context;
mod library;
mod memory;
mod module;
mod safe;
mod stream;

pub use api::Vendor;
pub use blas::{Blas, BlasMatrix, BlasTriangle};
pub use cache::{image, images};
pub use choice::as_chosen;
pub use compile::{Program, Source, Target, compile};
pub use context::{Context, Properties};
pub use memory::{Allocation, Export, Mapping, Pinned};
pub use module::{Kernel, Module, module_variable};
pub use safe::{DeviceBuffer, Gpu, Stream};
pub use stream::{Event, Graph, RawStream};
