//! A symmetric heap on GPUs, which running kernels put to, get from and update.
//!
//! All that kernels do is in the headers under `include/`, which have rocSHMEM's interface. This crate
//! allocates their memory, tells each module where it is, times their waits, and has a proxy thread for the
//! heaps that they cannot address.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod access;
mod calls;
mod heap;
mod kernels;
mod layout;
mod memory;
mod monitor;
mod proxy;
mod safe;

pub use heap::{Config, DeviceMemory};
pub use kernels::{compile_ahead, program};
pub use layout::{Kind, LAYOUT, MOST_TEAMS, Operation, State, TeamFields, team_handle};
pub use monitor::Release;
pub use safe::{DeviceHeap, DeviceKernel, DeviceSymmetric};
