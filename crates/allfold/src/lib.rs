//! Programs that run as many ranks, from a laptop to a cluster.
//!
//! ```
//! use allfold::{Communicator, ReduceOp};
//!
//! // All ranks that `allfold run`, srun or mpirun started; or this process alone.
//! let world = Communicator::world()?;
//! let mut total = [world.rank() as u64 + 1];
//! world.all_reduce_in_place(&mut total, ReduceOp::Sum)?;
//! assert_eq!(total[0], (1..=world.size() as u64).sum::<u64>());
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! A reduction has the same bits wherever its ranks are. A rank that dies, leaves or disagrees is
//! an [`Error`] that names it, never a hang.

pub use allfold_coll::{
    Blocking, Buffer, Communicator, Config, NonBlocking, Pending, Request, Scope, UniqueId, with_threads,
};
pub use allfold_core::{
    Complex, DataType, Element, Error, ErrorKind, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, ReduceOp, Result,
    bf16, f16, with_interrupt_check,
};
pub use allfold_gpu::{
    BorrowedStream, DeviceBuffer, DevicePtr, DevicePtrMut, DeviceView, DeviceViewMut, Gpu, Stream,
    StreamEvent,
};
pub use allfold_gpu_coll::{DeviceCommunicator, DeviceGroup};
pub use allfold_gpu_shmem::{DeviceHeap, DeviceKernel, DeviceSymmetric};
pub use allfold_shmem::{Comparison, Heap, Symmetric, Word};

pub mod linalg;

/// The manual's examples run as tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../../../README.md"), include_str!("../../../docs/rust.md"))]
struct Manual;
