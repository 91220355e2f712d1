//! This machine: topology, binding, memory limits, and starting local ranks.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

pub mod inventory;
mod launch;
mod memory;
mod signals;
mod topology;

pub use launch::{Launch, MAX_LOCAL_RANKS, Outcome};
pub use memory::{Resident, UsableMemory, resident_memory};
pub use signals::without_signals;
pub use topology::{
    Core, allowed_cpus, bind_thread, cores, hostname, last_level_caches, machine_cores, processor,
};

/// The trimmed text of a file of `/proc` or `/sys`, if it is there.
fn read_text(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}
