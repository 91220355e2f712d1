//! Lets a program end a thread's waits, for example on Ctrl-C.

use std::cell::Cell;
use std::time::Duration;

use crate::{Result, ensure};

/// A shorter wait is not checked, since the check may be slow. Python's takes the interpreter lock.
const SHORTEST_CHECKED_WAIT: Duration = Duration::from_millis(20);

/// Returns true if the wait should end.
type InterruptCheck = fn() -> bool;

thread_local!(static CHECK: Cell<Option<InterruptCheck>> = const { Cell::new(None) });

/// Restores the thread's previous check, also after a panic.
struct Restore(Option<InterruptCheck>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        CHECK.set(self.0);
    }
}

/// Runs `body`. Whenever that waits long for other ranks, this thread calls `is_interrupted` about ten times
/// a second.
///
/// If it returns true, the waiting call fails with [`Aborted`](crate::ErrorKind::Aborted). A call cannot be
/// withdrawn halfway, so its communicator then fails on every rank, with an error that names this one.
///
/// ```
/// # use allfold_core::with_interrupt_check;
/// use std::sync::atomic::{AtomicBool, Ordering};
///
/// // A signal handler would set this.
/// static STOP: AtomicBool = AtomicBool::new(false);
/// with_interrupt_check(|| STOP.load(Ordering::Relaxed), || { /* Calls that wait. */ });
/// ```
#[inline]
pub fn with_interrupt_check<R>(is_interrupted: fn() -> bool, body: impl FnOnce() -> R) -> R {
    let _restore = Restore(CHECK.replace(Some(is_interrupted)));
    body()
}

/// Fails if this thread's wait, which has lasted for `waited`, should end. The check may run any code of the
/// program's, so the caller should hold no lock.
pub fn check_interrupt(waited: Duration) -> Result<()> {
    let check = CHECK.get().filter(|_| waited >= SHORTEST_CHECKED_WAIT);
    ensure!(!check.is_some_and(|is_interrupted| is_interrupted()), Aborted, "a wait was interrupted");
    Ok(())
}
