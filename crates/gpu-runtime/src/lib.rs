//! What the GPU collectives, the calls in kernels and the linear algebra share: pinned and peer memory,
//! GPUDirect RDMA, the messages and the supervision of proxy threads, and the watchdog of kernels' waits.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod active_messages;
mod gdr;
mod host_memory;
mod host_message;
mod messenger;
mod peer_access;
mod peer_memory;
mod supervise;
mod watchdog;

pub use active_messages::ActiveMessages;
pub use gdr::{GdrBuffer, GdrRegistration};
pub use host_memory::HostMemory;
pub use host_message::{Direction, Endpoint, HostMessage, Poller, duplicate};
pub use messenger::{DeviceMessenger, DeviceRequest};
pub use peer_access::PeerAccess;
pub use peer_memory::{Region, SharedMemory};
pub use supervise::supervise;
pub use watchdog::{WaitTimer, Watchdog};
