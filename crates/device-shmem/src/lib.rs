//! A symmetric heap on GPUs, which running kernels put to, get from and update.
//!
//! All that kernels do is in the headers under `include/`, which have rocSHMEM's interface. This crate
//! makes the memory that they work on, tells each module where it is, judges their waits, and
//! carries their requests to the heaps that they cannot address.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod board;
mod calls;
mod kernels;
mod layout;
mod memory;
mod proxy;
mod safe;
mod space;

pub use board::Release;
pub use kernels::{compile_ahead, program};
pub use layout::{Kind, LAYOUT, MOST_TEAMS, Operation, State, team_handle, team_parts};
pub use safe::{DeviceHeap, DeviceKernel, DeviceSymmetric};
pub use space::{DeviceSpace, Wishes};
