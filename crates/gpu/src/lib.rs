//! CUDA and HIP behind one interface: memory, streams, peer mapping, kernel compilation and its cache,
//! and the vendors' BLAS and eigensolvers.
//!
//! Both runtimes are loaded when first asked for, so nothing here is linked at build time.
//! [`Context`] and what it makes deal in raw addresses. [`Gpu`], [`Stream`], [`DeviceBuffer`] and its
//! views are the safe types on top.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod api;
mod blas;
mod buffer;
mod cache;
mod choice;
mod compile;
mod context;
mod dependent_launch;
mod eigensolver;
mod library;
mod memory;
mod module;
mod nvml;
mod safe;
mod stream;
mod topology;
mod view;
mod virtual_memory;

pub use api::Vendor;
pub use blas::{Blas, BlasMatrix, BlasTriangle, Widening};
pub use buffer::DeviceBuffer;
pub use cache::{image, images};
pub use choice::{as_chosen, as_chosen_for_buffers};
pub use compile::{Program, Source, Target, compile};
pub use context::{Context, Properties};
pub use eigensolver::Eigensolver;
pub use memory::{Allocation, Export, Mapping, Pinned};
pub use module::{Kernel, Module, module_variable};
pub use nvml::nvml_index;
pub use safe::{BorrowedStream, Gpu, Stream, StreamEvent};
pub use stream::{Event, Graph, RawStream};
pub use topology::{Distance, Location};
pub use view::{DevicePtr, DevicePtrMut, DeviceView, DeviceViewMut};
pub use virtual_memory::{AddressRange, PhysicalMemory};
