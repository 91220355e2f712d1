//! Ending the process, for the interfaces that cannot return an error. Any number of threads may want to at
//! once, also from exit handlers. The first decides the status.

use std::cell::Cell;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

/// A rank that ends because of another waits this long, so that a launcher names the one that was the cause.
pub const EXIT_DELAY: Duration = Duration::from_millis(100);
/// Ending may need a lock that a blocked thread holds. After this many seconds a signal ends the process.
const LAST_RESORT: u32 = 10;
/// How long an abrupt exit waits for C's streams, which another thread may have locked.
const FLUSH_TIME: Duration = Duration::from_secs(5);

static STATUS: OnceLock<i32> = OnceLock::new();
thread_local!(static IS_ENDING_THREAD: Cell<bool> = const { Cell::new(false) });

/// Whether this process is ending.
pub fn has_begun() -> bool {
    STATUS.get().is_some()
}

/// Whether the calling thread is the one that ends it.
pub fn is_ending_thread() -> bool {
    IS_ENDING_THREAD.get()
}

/// Claims the ending of this process with `status`, and returns false if it had been claimed already.
pub fn try_begin(status: i32) -> bool {
    let is_first = STATUS.set(status).is_ok();
    if is_first {
        IS_ENDING_THREAD.set(true);
    }
    is_first
}

/// As [`try_begin`], but it returns only if it succeeds. Another thread blocks for ever. If an exit handler of
/// the ending thread has come here again, that ends [`abruptly`], with `last`.
pub fn begin(status: i32, last: fn()) {
    if try_begin(status) {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(LAST_RESORT) };
        return;
    }
    while !is_ending_thread() {
        std::thread::park();
    }
    abruptly(last)
}

/// Ends the process with the status that has been claimed, after the program's exit handlers.
pub fn normally() -> ! {
    // SAFETY: glibc allows this inside an exit handler too, and then runs the remaining handlers.
    unsafe { libc::exit(*STATUS.wait()) }
}

/// Ends the process without the program's exit handlers, for when its threads or kernels are still running. Its
/// output is kept. `last` runs just before the end.
pub fn abruptly(last: impl FnOnce()) -> ! {
    let (flushed, has_flushed) = mpsc::channel();
    // SAFETY: any thread may flush all of C's streams.
    let flush = move || flushed.send(unsafe { libc::fflush(std::ptr::null_mut()) });
    let _ = std::thread::Builder::new().spawn(flush);
    let _ = has_flushed.recv_timeout(FLUSH_TIME);
    crate::fork_and_exit::run_exit_handlers();
    last();
    // SAFETY: any thread may end the process.
    unsafe { libc::_exit(*STATUS.wait()) }
}
