//! Bootstrap: who is in the job, and whether they are still alive.
//!
//! Each process opens a listener. A rank's address reaches the others through the root of a unique id, a
//! launcher's key-value store, or the caller's own all-gather. A rank needs only the addresses of its log P
//! neighbours in the control overlay. That overlay carries the rest of start-up. Its connections then pass to
//! the process's [`ControlPlane`], which carries reports of death and failure.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod address;
mod connect;
mod connection;
mod control;
mod deadline;
mod event_loop;
pub mod exit;
mod fd_passing;
mod fork_and_exit;
mod handshake;
mod interfaces;
mod job;
mod launcher;
mod listener;
mod oob;
mod overlay;
mod process_watch;
mod request;
mod root;
mod topology;
mod unique_id;

pub use address::{BootstrapAddress, digest, random_id};
pub use connect::ConnectError;
pub use connection::{CUT_OFF, Stream, is_cut_off};
pub use control::{ControlPlane, Notice, NoticeCallback};
pub use deadline::{Deadline, WARNING_INTERVAL, name_ranks};
pub use event_loop::{
    PanicCallback, Registration, Timer, on_helper_panic, spawn_without_signals, watch, watch_edges,
};
pub use fd_passing::{exchange_descriptors, share_descriptors};
pub use fork_and_exit::{Socket, at_exit};
pub use job::{AddressBook, Bootstrap, LocalEndpoint, check_place};
pub use launcher::{Launcher, local_job_variable, pmix_version};
pub use oob::{OobCollective, all_gather_result, decode, encode};
pub use overlay::predecessors;
pub use process_watch::{ExitCallback, LivenessPipe, ProcessWatch};
pub use request::{Request, ask, serve_requests};
pub use topology::Topology;
pub use unique_id::UniqueId;
