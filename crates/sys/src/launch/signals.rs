//! The launcher's signals, as a `signalfd` that it can poll.

use std::ffi::c_int;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{io, ptr};

use allfold_core::{Context, Result};
use rustix::process::Signal;

const TAKEN: [Signal; 7] =
    [Signal::CHILD, Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

/// The thread that polls the descriptor.
static POLLER: AtomicI32 = AtomicI32::new(0);

/// Runs on a thread that a tool such as a profiler has put into the process. Such a thread does not
/// block our signals, so the kernel gives them to it instead of leaving them for the descriptor.
extern "C" fn pass_to_poller(signal: c_int) {
    // SAFETY: this only sends a signal within the process. The poller has it blocked.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), POLLER.load(Relaxed), signal) };
}

pub(super) struct Signals {
    descriptor: OwnedFd,
    previous_mask: libc::sigset_t,
    previous_actions: [libc::sigaction; TAKEN.len()],
}

pub(super) struct Received {
    pub signal: Signal,
    /// The terminal signals its whole foreground group, so such a signal needs no forwarding there.
    pub from_terminal: bool,
}

impl Signals {
    pub(super) fn take_over() -> Result<Self> {
        // SAFETY: the sets are plain data that these calls fill, and the descriptor is new.
        unsafe {
            let (mut taken, mut previous_mask) = (zeroed(), zeroed());
            libc::sigemptyset(&mut taken);
            for signal in TAKEN {
                libc::sigaddset(&mut taken, signal.as_raw());
            }
            let descriptor = libc::signalfd(-1, &taken, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
            if descriptor < 0 {
                return Err(io::Error::last_os_error()).context("watch for signals");
            }
            // An inherited "ignore" would have the kernel discard the ranks' statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &taken, &mut previous_mask);
            POLLER.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
            let previous_actions = TAKEN.map(|signal| {
                let (mut action, mut previous): (libc::sigaction, _) = (zeroed(), zeroed());
                action.sa_sigaction = pass_to_poller as extern "C" fn(c_int) as usize;
                action.sa_flags = libc::SA_RESTART;
                libc::sigaction(signal.as_raw(), &action, &mut previous);
                previous
            });
            Ok(Self { descriptor: OwnedFd::from_raw_fd(descriptor), previous_mask, previous_actions })
        }
    }

    /// A function that puts back the actions, and the mask of its thread. It is safe to call after `fork`.
    pub(super) fn restorer(&self) -> impl Fn() + Send + Sync + 'static {
        let (mask, actions) = (self.previous_mask, self.previous_actions);
        // SAFETY: the same calls filled `actions` and `mask`.
        move || unsafe {
            for (signal, action) in TAKEN.iter().zip(&actions) {
                libc::sigaction(signal.as_raw(), action, ptr::null_mut());
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
        }
    }

    pub(super) fn next(&self) -> Option<Received> {
        let mut bytes = [0u8; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.descriptor, &mut bytes).ok()?;
        // SAFETY: the kernel wrote one such record, and all its fields are integers.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
        let signal = Signal::from_named_raw(info.ssi_signo as i32)?;
        Some(Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.restorer()();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
