//! Errors. Most of rocSHMEM's calls cannot return one, so they print it and end the job.

use std::ffi::c_int;
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use allfold_base::{Error, Result, error};
use allfold_coll::raw::Health;

/// What the other PEs are told of a global exit, before the status.
const EXIT: &str = "a PE called rocshmem_global_exit with status ";
/// A failed job's kernels end within this time. Under MPS a process must not end before its kernels.
const GRACE: Duration = Duration::from_millis(50);

/// The job's health, and what was printed last.
static WATCHED: Mutex<(Weak<Health>, String)> = Mutex::new((Weak::new(), String::new()));

/// Prints the job's failure as soon as it is known, since kernels go on with wrong data from then on.
pub(crate) fn watch(health: &Arc<Health>) {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner).0 = Arc::downgrade(health);
    health.on_failure(say);
}

fn say(cause: &Error) {
    let (mut watched, text) = (WATCHED.lock().unwrap_or_else(PoisonError::into_inner), cause.to_string());
    if watched.1 != text && !text.starts_with(EXIT) {
        let _ = std::io::stderr().write_all(format!("allfold: rocSHMEM: {text}\n").as_bytes());
        watched.1 = text;
    }
}

/// `ROCSHMEM_SUCCESS`, or `ROCSHMEM_ERROR` with the cause printed.
pub(crate) fn status_of(outcome: Result<()>) -> c_int {
    outcome.inspect_err(say).is_err().into()
}

#[inline]
pub(crate) fn or_end<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|cause| end(&cause))
}

/// Ends every PE with `status`.
pub(crate) fn end_job(status: c_int) -> ! {
    end(&error!(Aborted, "{EXIT}{status}"))
}

#[cold]
fn end(cause: &Error) -> ! {
    let health = WATCHED.lock().unwrap_or_else(PoisonError::into_inner).0.upgrade();
    let first = health.inspect(|health| health.fail(cause)).and_then(|health| health.failure());
    let first = first.as_ref().unwrap_or(cause);
    say(first);
    std::thread::sleep(GRACE);
    let status = first.to_string().strip_prefix(EXIT).and_then(|status| status.parse().ok());
    // SAFETY: glibc allows this inside an exit handler too, which `std::process::exit` does not.
    unsafe { libc::exit(status.unwrap_or(1)) }
}
