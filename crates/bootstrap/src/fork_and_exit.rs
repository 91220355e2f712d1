//! Handlers for `fork` and `exit`. A forked child keeps none of our sockets, and runs none of our exit
//! handlers.
//!
//! A peer learns of our death from a reset. A child that held a copy of the socket would hide it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use allfold_core::sync::{PerProcess, lock};

/// One bit for each descriptor that is a [`Socket`]. The fork handler can take no lock.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// The words of [`SOCKETS`] that have ever been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    pub(crate) fn new(descriptor: OwnedFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes system calls only, and this library is never unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) });
        let number = descriptor.as_raw_fd() as usize;
        if let Some(word) = SOCKETS.get(number / 64) {
            WORDS.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self(descriptor)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = SOCKETS.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Replaces each socket by a placeholder. Closing it would free a descriptor number that a `Socket` still
/// owns.
extern "C" fn forget_in_child() {
    let Ok(placeholder) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for (index, word) in SOCKETS[..WORDS.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the number belongs to a `Socket`, and stays open.
            unsafe { libc::dup3(placeholder.as_raw_fd(), (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
}

type ExitHandler = fn();
static EXIT_HANDLERS: PerProcess<Mutex<Vec<ExitHandler>>> = PerProcess::new();

/// Runs `handler` when this process calls `exit`, but not when a child that it forked does.
pub fn at_exit(handler: fn()) {
    extern "C" fn on_exit() {
        run_latest();
    }
    lock(EXIT_HANDLERS.get()).push(handler);
    // SAFETY: this library is never unloaded.
    unsafe { libc::atexit(on_exit) };
}

/// Runs the exit handlers now, for a process that is about to end without calling `exit`.
pub(crate) fn run_exit_handlers() {
    while run_latest() {}
}

/// Runs the most recently registered handler. Returns false if there was none.
fn run_latest() -> bool {
    let latest = EXIT_HANDLERS.get().try_lock().ok().and_then(|mut handlers| handlers.pop());
    let Some(handler) = latest else { return false };
    handler();
    true
}
