//! Turns an error or a panic of a proxy or a watchdog into a failure of its communicators, so that nobody
//! waits for a dead thread.

use std::panic::{AssertUnwindSafe, catch_unwind};

use allfold_coll::raw::Health;
use allfold_core::{Result, error};

/// Runs `work` for the thread named `role`. If it fails or panics, each of `communicators` fails with that
/// cause, which releases their kernels. Returns whether `work` succeeded.
pub fn supervise(role: &str, communicators: &[&Health], work: impl FnOnce() -> Result<()>) -> bool {
    // Nothing that `work` leaves half done is trusted again, since its communicators have failed.
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(error!(Internal, "the GPU {role} of process {} panicked: {message}", std::process::id()))
    });
    if let Err(cause) = &outcome {
        for health in communicators {
            health.fail(cause);
        }
    }
    outcome.is_ok()
}
