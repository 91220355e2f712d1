//! Collectives on device buffers: ordered on the caller's stream, and capturable in graphs.
//!
//! The host only plans a call and launches a kernel. All that changes from call to call, such as step
//! numbers, lives in device memory. Each protocol (LL, Simple, Ring and Direct) has a file in
//! `kernels/`. Ranks that cannot map each other's memory go through pinned host memory, where a
//! proxy thread runs the host's collectives. Between nodes, long collectives are hierarchical, and long
//! messages use GPUDirect RDMA where the network has it.
//!
//! [`GpuComm`] has the calls on raw addresses. [`DeviceCommunicator`] is the safe interface on top of it, and
//! [`AsyncComm`] adds what bindings need: groups, non-blocking start-up, and abort from any thread.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod async_comm;
mod call;
mod comm;
mod group_launch;
mod hierarchical;
mod kernels;
mod launch;
mod layout;
mod ll_group;
mod monitor;
mod one_sided;
mod order;
mod peers;
mod plan;
mod poison;
mod proxy;
mod ring;
mod safe;
mod transfers;
mod unreported;
mod window;
mod window_memory;

pub use async_comm::{AsyncComm, AsyncConfig, InUse, Progress, Started, group};
pub use call::{Call, Kind, Pieces, PreMulScalar, Signature, Transfer};
pub use comm::GpuComm;
pub use one_sided::{OneSided, Put};
pub use proxy::HostTraffic;
pub use safe::{DeviceCommunicator, DeviceGroup};
pub use unreported::mark_failures_reported;
pub use window_memory::{Strided, WindowView};
