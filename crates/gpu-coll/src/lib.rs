//! Collectives on device buffers: ordered on the caller's stream, and capturable in graphs.
//!
//! The host only plans a call and launches a kernel. All that changes from call to call, such as step
//! numbers, lives in device memory. Each protocol (LL, Simple, Ring and Direct) has a file in
//! `kernels/`. Ranks that cannot map each other's memory go through pinned host memory, where a
//! proxy thread runs the host's collectives. Between nodes, long messages use GPUDirect RDMA where the
//! network has it.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod backoff;
mod call;
mod comm;
mod gdr;
mod group;
mod host_memory;
mod kernels;
mod launch;
mod layout;
mod monitor;
mod order;
mod peer_access;
mod peers;
mod plan;
mod poison;
mod proxy;
mod ring;
mod safe;
mod shared;
mod supervise;
mod transfers;
mod unreported;
mod watchdog;
mod window;
mod window_memory;

pub use backoff::ProxyBackoff;
pub use call::{Call, Kind, PreMulScalar, Signature, Transfer};
pub use comm::GpuComm;
pub use group::{Batch, enqueue_group};
pub use host_memory::HostMemory;
pub use safe::DeviceCommunicator;
pub use shared::SharedMemory;
pub use supervise::supervise;
pub use unreported::mark_failures_reported;
pub use watchdog::{WaitTimer, Watchdog};
pub use window_memory::WindowView;
