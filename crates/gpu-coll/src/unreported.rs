//! Ends a process that goes on after a failed GPU call without ever being given the error.
//!
//! A failure releases the kernels, so a program that only synchronises its stream, or only replays
//! graphs, sees no hang. It must not pass for a success either.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::Duration;

use allfold_bootstrap::exit;
use allfold_core::Error;
use allfold_core::sync::lock;

use crate::monitor::KernelMonitor;

/// How long a program may go on replaying graphs before it must have asked for the error.
const REPLAY_LIMIT: Duration = Duration::from_secs(10);

/// The monitors of the live communicators, and of those that were destroyed with an unreported failed call.
static MONITORS: Mutex<Vec<Arc<KernelMonitor>>> = Mutex::new(Vec::new());

fn monitors() -> MutexGuard<'static, Vec<Arc<KernelMonitor>>> {
    lock(&MONITORS)
}

/// Writes a line to stderr, in one piece.
pub(crate) fn print(message: &str) {
    let _ = std::io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}

/// Registers a communicator that has started, to be checked when the process exits.
pub(crate) fn track(monitor: &Arc<KernelMonitor>) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| allfold_bootstrap::at_exit(check_at_exit));
    monitors().push(monitor.clone());
}

/// Forgets a communicator whose kernels have all run, unless it has an unreported failed call.
pub(crate) fn untrack(monitor: &Arc<KernelMonitor>) {
    if unreported_failure(monitor).is_none() {
        monitors().retain(|other| !Arc::ptr_eq(other, monitor));
    }
}

/// Notes that the program has been given an error, or has aborted, revoked or shrunk a communicator. That
/// covers every communicator of the process that has failed so far, but no later failure.
#[cold]
pub fn mark_failures_reported() {
    monitors().retain(|monitor| {
        if monitor.check().is_err() {
            monitor.health.mark_reported();
        }
        monitor.own().left.load(Relaxed) == 0 || unreported_failure(monitor).is_some()
    });
}

fn unreported_failure(monitor: &KernelMonitor) -> Option<Error> {
    monitor.failed_call().filter(|_| !monitor.health.is_reported())
}

fn check_at_exit() {
    let unreported =
        monitors().iter().find_map(|monitor| Some((monitor.rank(), unreported_failure(monitor)?)));
    let Some((rank, cause)) = unreported else { return };
    if exit::try_begin(1) {
        print(&format!(
            "rank {rank} exits with status 1, since it was never given the error of a failed GPU call: {cause}"
        ));
        exit::normally()
    }
}

/// Called when a graph's call has failed, `elapsed` after the first that did. Past `REPLAY_LIMIT` it ends the
/// process.
pub(crate) fn check_replay(monitor: &KernelMonitor, cause: &Error, elapsed: Duration) {
    if elapsed < REPLAY_LIMIT || monitor.health.is_reported() || !exit::try_begin(1) {
        return;
    }
    let (rank, seconds) = (monitor.rank(), elapsed.as_secs());
    exit::abruptly(|| {
        print(&format!(
            "rank {rank} ends with status 1, since it still replays graphs {seconds} s after a GPU call failed, and \
             was never given the error: {cause}"
        ));
    })
}
