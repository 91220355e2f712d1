//! Ends a process that goes on after a failed GPU call without ever being given the error.
//!
//! A failure releases the kernels, so a program that only synchronises its stream, or only replays
//! graphs, sees no hang. It must not pass for a success either.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::time::Duration;

use allfold_base::Error;

use crate::board::Board;

/// How long a program may go on replaying graphs before it must have asked for the error.
const REPLAY_LIMIT: Duration = Duration::from_secs(10);
/// How long ending waits for C's streams, whose locks a blocked thread may hold.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Of the live communicators, and of those that were destroyed with an unreported failed call.
static BOARDS: Mutex<Vec<Arc<Board>>> = Mutex::new(Vec::new());
static IS_ENDING: AtomicBool = AtomicBool::new(false);

fn boards() -> MutexGuard<'static, Vec<Arc<Board>>> {
    BOARDS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a line to stderr, in one piece.
pub(crate) fn print(message: &str) {
    let _ = std::io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}

/// Has the process's exit look at a communicator that has started.
pub(crate) fn track(board: &Arc<Board>) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| allfold_boot::at_exit(judge_exit));
    boards().push(board.clone());
}

/// Forgets a communicator whose kernels have all run, unless it has a failed call to answer for.
pub(crate) fn untrack(board: &Arc<Board>) {
    if unreported_failure(board).is_none() {
        boards().retain(|other| !Arc::ptr_eq(other, board));
    }
}

/// Notes that the program has been given an error, or has aborted or shrunk a communicator. That
/// answers for every communicator of the process that has failed so far, but for no later failure.
#[cold]
pub fn mark_failures_reported() {
    boards().retain(|board| {
        if board.check().is_err() {
            board.health.mark_reported();
        }
        board.own().left.load(Relaxed) == 0 || unreported_failure(board).is_some()
    });
}

fn unreported_failure(board: &Board) -> Option<Error> {
    board.failed_call().filter(|_| !board.health.is_reported())
}

fn judge_exit() {
    let unreported = boards().iter().find_map(|board| Some((board.rank(), unreported_failure(board)?)));
    let Some((rank, cause)) = unreported else { return };
    if !IS_ENDING.swap(true, Relaxed) {
        print(&format!(
            "rank {rank} exits with status 1, since it was never given the error of a failed GPU call: {cause}"
        ));
        // SAFETY: in an exit handler, glibc's `exit` runs the remaining handlers and ends with the new status.
        unsafe { libc::exit(1) }
    }
}

/// For a graph's call that has just failed, `elapsed` after the first call that did.
pub(crate) fn judge_replay(board: &Board, cause: &Error, elapsed: Duration) {
    if elapsed < REPLAY_LIMIT || board.health.is_reported() || IS_ENDING.swap(true, Relaxed) {
        return;
    }
    let (rank, seconds) = (board.rank(), elapsed.as_secs());
    // The program's threads are still running, so its exit handlers must not. Its output is kept.
    let (flushed, has_flushed) = mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || {
        // SAFETY: any thread may flush all of C's streams.
        flushed.send(unsafe { libc::fflush(std::ptr::null_mut()) })
    });
    let _ = has_flushed.recv_timeout(FLUSH_LIMIT);
    print(&format!(
        "rank {rank} ends with status 1, since it still replays graphs {seconds} s after a GPU call failed, and \
         was never given the error: {cause}"
    ));
    // SAFETY: any thread may end the process.
    unsafe { libc::_exit(1) }
}
