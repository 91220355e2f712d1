//! Bootstrap: who is in the job, and whether they are still alive.
//!
//! Each rank opens a listener. Its address reaches the others through the root of a unique id, a launcher's
//! key-value store, or the caller's own all-gather. A rank needs only the addresses of its log P neighbours
//! in the [`ControlOverlay`]. That overlay carries the rest of start-up and, between nodes, reports of
//! failure.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod address;
mod connect;
mod connection;
mod deadline;
mod event_loop;
mod fd_passing;
mod fork_and_exit;
mod interfaces;
mod job;
mod launcher;
mod listener;
mod oob;
mod overlay;
mod process_watch;
mod topology;
mod unique_id;

pub use address::BootstrapAddress;
pub use deadline::{Deadline, WARNING_INTERVAL, name_ranks};
pub use event_loop::{PanicCallback, Registration, on_helper_panic, watch};
pub use fd_passing::{exchange_descriptors, share_descriptors};
pub use fork_and_exit::{at_exit, run_exit_handlers};
pub use job::{Bootstrap, LocalEndpoint, SubgroupFactory, check_place};
pub use launcher::{Launcher, local_job_variable, pmix_version};
pub use oob::{OobCollective, all_gather_result, decode, encode};
pub use overlay::ControlOverlay;
pub use process_watch::{LivenessPipe, ProcessWatch};
pub use topology::Topology;
pub use unique_id::UniqueId;
