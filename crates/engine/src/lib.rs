//! Requests and their progress: running a schedule, the one wait loop, and the first cause of failure.
//!
//! The engine knows no algorithm. It is handed a [`Schedule`], and callers drive it: any thread
//! that waits moves every pending request of the process.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod api_call;
mod backoff;
mod busy;
mod engine;
mod family;
mod finalize;
mod health;
mod mismatch;
mod queue;
mod schedule;
mod shortcut;
mod signature;
mod stall;
mod survey;
mod task;
mod threads;
mod trace;
mod window;

pub use allfold_fabric::{Access, Atomic, Lane, Mapping, Target, Update, Window, anonymous_file, copy_whole};
pub use api_call::{ApiCallScope, current_api_call};
pub use engine::{Engine, Request};
pub use health::Health;
pub use queue::Order;
pub use schedule::{Action, Buffer, Operand, Place, Progress, Schedule, Step};
pub use signature::{Operation, Signature};
pub use stall::Awaited;
pub use survey::{RankStatus, Sighting, survey};
pub use trace::trace_has_failed;
pub use window::Until;
