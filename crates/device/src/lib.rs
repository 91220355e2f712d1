//! Collectives on device buffers: ordered on the caller's stream, and capturable in graphs.
//!
//! The host only plans a call and launches a kernel. All that changes from call to call, such as step
//! numbers, lives in device memory. The protocols are in `kernels/`. Ranks that cannot map each other's
//! memory go through pinned host memory, where a proxy thread runs the host's collectives.
//! Between nodes it hands the network long messages in device memory, where that can take them.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod alertness;
mod board;
mod call;
mod depot;
mod device;
mod group;
mod host_memory;
mod kernels;
mod launch;
mod layout;
mod order;
mod peer_access;
mod peers;
mod plan;
mod poison;
mod proxy;
mod route;
mod safe;
mod shared;
mod supervise;
mod transfers;
mod unreported;
mod watchdog;
mod window;
mod window_memory;

pub use alertness::Alertness;
pub use call::{Call, Factor, Kind, Signature, Transfer};
pub use device::Device;
pub use group::{Batch, enqueue_group};
pub use host_memory::HostMemory;
pub use safe::DeviceCommunicator;
pub use shared::SharedMemory;
pub use supervise::supervise;
pub use unreported::mark_failures_reported;
pub use watchdog::{Clock, Watchdog};
pub use window_memory::WindowView;
