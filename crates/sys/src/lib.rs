//! This machine: topology, binding, memory limits, worker threads, and starting local ranks.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

pub mod inventory;
mod launch;
mod locality;
mod memory;
mod polling;
mod signals;
mod topology;
mod worker_pool;

pub use launch::{Launch, MAX_LOCAL_RANKS, Outcome};
pub use locality::Locality;
pub use memory::{Resident, UsableMemory, resident_memory};
pub use polling::PollingBackoff;
pub use signals::without_signals;
pub use topology::{
    Core, allowed_cpus, bind_thread, cores, hostname, last_level_caches, machine_cores, processor,
    requested_threads, usable_cores,
};
pub use worker_pool::{WORKER_NAME, WorkerPool, in_parts};

/// The trimmed text of a file of `/proc` or `/sys`, if it is there.
fn read_text(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}
