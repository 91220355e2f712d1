//! Loads UCX, once in each process.
//!
//! A forked child cannot use its parent's copy, which believes that its event thread is running, and shares an
//! epoll instance with the parent. So the child loads another copy, in a linker namespace of its own.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use allfold_core::library::{self, Library};
use allfold_core::sync::PerProcess;

use crate::net::c_library::keeping_signal_handlers;

const LIBRARY: &str = "libucp.so.0";

type UseLocale = unsafe extern "C" fn(libc::locale_t) -> libc::locale_t;

/// The address of `uselocale` in the C library of a second copy, or 0.
static USE_LOCALE: AtomicUsize = AtomicUsize::new(0);

pub(super) fn library() -> Result<&'static Library, String> {
    static WAS_LOADED: AtomicBool = AtomicBool::new(false);
    static LOADED: PerProcess<OnceLock<Result<&'static Library, String>>> = PerProcess::new();
    // SAFETY: UCX's initialisers change nothing outside it but the signal handlers, and `uselocale` has this type.
    let load = || unsafe {
        if !WAS_LOADED.swap(true, Relaxed) {
            return library::open(&[LIBRARY]);
        }
        let copy = library::open_copy(LIBRARY)?;
        USE_LOCALE.store(
            *copy.get::<UseLocale>(b"uselocale").map_err(|cause| cause.to_string())? as usize,
            Relaxed,
        );
        Ok(copy)
    };
    LOADED.get().get_or_init(|| keeping_signal_handlers(load)).clone()
}

/// Must be called on a thread before it uses UCX. A second copy has its own C library, which has not set up its
/// character tables for threads that it did not start.
#[inline]
pub(in crate::net) fn prepare_thread() {
    let address = USE_LOCALE.load(Relaxed);
    if address != 0 {
        // SAFETY: the address is that of `uselocale`, and -1 is `LC_GLOBAL_LOCALE`.
        unsafe { std::mem::transmute::<usize, UseLocale>(address)(-1isize as libc::locale_t) };
    }
}
