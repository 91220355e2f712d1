//! The [`Runtime`] of a job, and the progress [`Engine`] of each of its communicators. An engine executes
//! schedules, waits for them, and detects failures and stalls.
//!
//! The engine knows no algorithm, and is given a [`Schedule`]. It has no thread of its own. Any thread that
//! waits makes progress on every pending request of the process.
//!
//! Internal to allfold: programs depend on the `allfold` crate.

mod active_engines;
mod api_call;
mod engine;
mod exchange_round;
mod fast_path;
mod finalize;
mod formation;
mod health;
mod inspect;
mod mismatch;
mod queue;
mod recovery;
mod related;
mod rma;
mod runtime;
mod schedule;
mod scratch;
mod signature;
mod stall;
mod step;
mod task;
mod threads;
mod trace;
mod workers;

pub use allfold_transport::{
    AmoOp, Atomic, EXCHANGE_BYTES, EXCHANGE_RANKS, Mapping, RecvBuffer, RmaOp, VirtualChannel, Window,
    anonymous_file, copy_untorn, has_fast_network,
};
pub use api_call::{ApiCallScope, current_api_call};
pub use engine::{Engine, RecordedCall, Request};
pub use formation::{Reservation, Ticket};
pub use health::Health;
pub use inspect::{CommSnapshot, RankStatus, inspect};
pub use queue::CollArgs;
pub use rma::Completion;
pub use runtime::Runtime;
pub use schedule::{Action, Buffer, Operand, Place, Progress, Schedule, Step};
pub use signature::{Operation, Signature};
pub use stall::{Awaited, PolledWait};
pub use trace::{TraceSpan, trace_has_failed};
