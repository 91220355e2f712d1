//! Holds back other threads' writes to the executable's variables while those are being moved.
//!
//! The pages are made read-only, and a `SIGSEGV` handler makes a writer wait and then try again. A process
//! with one thread needs neither. The handler stays installed, because a fault may be delivered after the
//! move is over. It passes every other fault on to the program's handler.

use std::ffi::{c_int, c_void};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use rustix::mm::{MprotectFlags, mprotect};

use crate::executable::image;

static IS_RAISED: AtomicBool = AtomicBool::new(false);
/// How many more faults on variables are retried after the barrier is gone. Each thread has at most one
/// from before, and the limit keeps a fault with another cause from repeating for ever.
static LATE_RETRIES: AtomicU32 = AtomicU32::new(0);
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Runs `body`, which must write no variable of the executable, while no other thread does.
pub(crate) fn around(body: impl FnOnce() -> rustix::io::Result<()>) -> rustix::io::Result<()> {
    // A folder has two links, and one for each folder in it.
    let is_alone = std::fs::metadata("/proc/self/task").is_ok_and(|threads| threads.nlink() == 3);
    // A signal handler on this thread could write a variable too.
    allfold_sys::without_signals(|| {
        if is_alone {
            return body();
        }
        PREVIOUS_ACTION.get_or_init(install_handler);
        LATE_RETRIES.store(1 << 16, Relaxed);
        IS_RAISED.store(true, Release);
        let outcome = protect(MprotectFlags::READ).and_then(|()| body());
        let restored = protect(MprotectFlags::READ | MprotectFlags::WRITE);
        // Pairs with the Acquire in `on_fault`.
        IS_RAISED.store(false, Release);
        outcome.and(restored)
    })
}

fn protect(flags: MprotectFlags) -> rustix::io::Result<()> {
    // SAFETY: the pages stay readable, and `on_fault` deals with writes.
    image()
        .variables
        .iter()
        .try_for_each(|pages| unsafe { mprotect(pages.start as *mut _, pages.len(), flags) })
}

/// Returns the action that it replaces.
fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid action, the handler is async-signal-safe, and this library is never unloaded.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(libc::SIGSEGV, &action, &mut previous);
        previous
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid information to a handler that has `SA_SIGINFO`.
    let (address, is_fault) = unsafe { ((*info).si_addr().addr(), (*info).si_code > 0) };
    if is_fault && image().span().contains(&address) {
        while IS_RAISED.load(Acquire) {
            rustix::thread::sched_yield();
        }
        if LATE_RETRIES.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return;
        }
    }
    let Some(previous) = PREVIOUS_ACTION.get() else { return };
    let is_handler = ![libc::SIG_DFL, libc::SIG_IGN].contains(&previous.sa_sigaction);
    // SAFETY: the previous action is one that the program had installed, and its flags give its type.
    unsafe {
        if !is_handler || previous.sa_flags & libc::SA_RESETHAND != 0 {
            // A fault happens again on return, and then meets that action.
            libc::sigaction(signal, previous, std::ptr::null_mut());
            if !is_fault {
                libc::raise(signal);
            }
        } else if previous.sa_flags & libc::SA_SIGINFO != 0 {
            let handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) =
                std::mem::transmute(previous.sa_sigaction);
            handler(signal, info, context);
        } else {
            let handler: extern "C" fn(c_int) = std::mem::transmute(previous.sa_sigaction);
            handler(signal);
        }
    }
}
