//! The name of the program's call that a thread is in, for messages. The header sets it at the start of each
//! call.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

thread_local!(static CURRENT: Cell<*const c_char> = const { Cell::new(c"rocSHMEM".as_ptr()) });

/// # Safety
/// `name` is a C string that lasts until the call is over.
#[inline]
pub(crate) unsafe fn set(name: *const c_char) {
    CURRENT.set(name);
}

/// For a call that has an entry point of its own.
pub(crate) fn set_fixed(name: &'static CStr) {
    CURRENT.set(name.as_ptr());
}

/// Such as `rocshmem_long_put`. It must not be kept beyond the call.
#[inline]
pub(crate) fn current() -> &'static str {
    // SAFETY: each call sets a C string that outlasts it.
    unsafe { CStr::from_ptr(CURRENT.get()) }.to_str().unwrap_or_default()
}
