//! Sockets that a forked child does not keep, and exit handlers that it does not run.
//!
//! A peer learns of our death from a reset. A child that held a copy of the socket would hide it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, Once, PoisonError};

/// One bit for each descriptor that is a [`Socket`]. The fork handler can take no lock.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// The words of [`SOCKETS`] that have ever been used.
static WORDS: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug)]
pub(crate) struct Socket(OwnedFd);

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

/// Replaces each socket by a stand-in. Closing it would free a number that a `Socket` still owns.
extern "C" fn forget_in_child() {
    let Ok(stand_in) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for (index, word) in SOCKETS[..WORDS.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the number belongs to a `Socket`, and stays open.
            unsafe { libc::dup3(stand_in.as_raw_fd(), (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
}

/// With the process that each belongs to.
type ExitHandlers = Vec<(u32, fn())>;
static EXIT_HANDLERS: Mutex<ExitHandlers> = Mutex::new(Vec::new());

/// Runs `handler` when this process calls `exit`, but not when a child that it forked does.
pub fn at_exit(handler: fn()) {
    extern "C" fn on_exit() {
        run_latest();
    }
    EXIT_HANDLERS.lock().unwrap_or_else(PoisonError::into_inner).push((std::process::id(), handler));
    // SAFETY: this library is never unloaded.
    unsafe { libc::atexit(on_exit) };
}

/// Runs them now, for a process that is about to end without `exit`.
pub fn run_exit_handlers() {
    while run_latest() {}
}

/// Says whether there was one.
fn run_latest() -> bool {
    let latest = EXIT_HANDLERS.try_lock().ok().and_then(|mut handlers| handlers.pop());
    latest.iter().filter(|(owner, _)| *owner == std::process::id()).for_each(|(_, handler)| handler());
    latest.is_some()
}
