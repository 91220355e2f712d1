//! The launcher's signals, as a descriptor that it can poll.

use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use allfold_base::{Context, Result};
use rustix::process::Signal;

const TAKEN: [Signal; 7] =
    [Signal::CHILD, Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub(super) struct Signals {
    descriptor: OwnedFd,
    previous_mask: libc::sigset_t,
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
            Ok(Self { descriptor: OwnedFd::from_raw_fd(descriptor), previous_mask })
        }
    }

    /// A function that gives its thread the mask from before. It is safe to call after `fork`.
    pub(super) fn restorer(&self) -> impl Fn() + Send + Sync + 'static {
        let mask = self.previous_mask;
        // SAFETY: `mask` was filled by `pthread_sigmask`.
        move || _ = unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) }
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
