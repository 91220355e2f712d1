//! Deadlines for a launcher's library, whose calls wait for ever for a rank that has not started.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};

use allfold_core::{Result, error};

use crate::Deadline;
use crate::deadline::POLL_INTERVAL;
use crate::event_loop::spawn_without_signals;

/// What a launcher's fence waits for.
pub(super) const ALL_RANKS: &str = "the launcher, which waits for every rank to start";

static STUCK: AtomicBool = AtomicBool::new(false);

/// Whether a call has been given up, and still blocks inside the library.
pub(super) fn is_stuck() -> bool {
    STUCK.load(Relaxed)
}

/// Runs `call` on a thread of its own, and gives it up at the deadline.
pub(super) fn with_deadline<T: Send + 'static>(
    deadline: &Deadline<'_>,
    awaited: &str,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = channel();
    spawn_without_signals("allfold-pmi", move || _ = sender.send(call()))?;
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(error!(Internal, "a call to the launcher panicked"));
            }
            Err(RecvTimeoutError::Timeout) => {
                deadline.check(|| awaited.into()).inspect_err(|_| STUCK.store(true, Relaxed))?
            }
        }
    }
}
