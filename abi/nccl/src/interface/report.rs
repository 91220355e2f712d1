//! Result codes, and the diagnosis that goes with them.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use allfold_core::sync::lock;
use allfold_core::{Error, ErrorKind, Result, error};
use allfold_gpu_coll::Progress;

pub(crate) const IN_PROGRESS: c_int = 7;

/// The last error of the whole process, because PyTorch asks on another thread and names no communicator.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// Runs the body of the C function `name`. No panic gets past it.
#[inline(always)]
pub(crate) fn guard<T: Into<Progress>>(name: &str, body: impl FnOnce() -> Result<T>) -> c_int {
    match catch_unwind(AssertUnwindSafe(|| body().map(T::into))) {
        Ok(Ok(Progress::Done)) => 0,
        Ok(Ok(Progress::InProgress)) => IN_PROGRESS,
        Ok(Err(cause)) => record(name, &cause),
        Err(_) => record(name, &error!(Internal, "allfold has a bug, which it has described on stderr")),
    }
}

/// Keeps `cause` for `ncclGetLastError`, and gives its code. Some callers ignore codes, so it is printed too.
#[cold]
pub(crate) fn record(name: &str, cause: &Error) -> c_int {
    allfold_gpu_coll::mark_failures_reported();
    let text = format!("allfold: {name}: {cause}");
    let mut last = lock(&LAST_ERROR);
    if *last != text {
        let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
        *last = text;
    }
    match cause.kind() {
        ErrorKind::Gpu => 1,
        ErrorKind::System | ErrorKind::OutOfMemory | ErrorKind::Unavailable => 2,
        ErrorKind::InvalidArgument => 4,
        ErrorKind::InvalidUsage | ErrorKind::Mismatch | ErrorKind::Unsupported => 5,
        // Clients older than NCCL 2.30 do not know ncclTimeout.
        ErrorKind::PeerLost | ErrorKind::Aborted | ErrorKind::Timeout => 6,
        _ => 3,
    }
}

fn last_error() -> *const c_char {
    thread_local!(static COPY: RefCell<CString> = RefCell::default());
    let text = CString::new(lock(&LAST_ERROR).replace('\0', " "));
    let text = text.unwrap_or_default();
    let keep = |copy: &RefCell<CString>| {
        // An unchanged text keeps its address, which the caller may still hold.
        if text != *copy.borrow() {
            copy.replace(text.clone());
        }
        copy.borrow().as_ptr()
    };
    // In an exit handler the thread's copy is gone.
    COPY.try_with(keep).unwrap_or_else(|_| text.into_raw())
}

const MEANINGS: [&CStr; 9] = [
    c"no error",
    c"the GPU's runtime failed (ncclGetLastError has the cause)",
    c"the system refused something (ncclGetLastError has the cause)",
    c"internal error (ncclGetLastError has the cause)",
    c"invalid argument (ncclGetLastError has the cause)",
    c"invalid usage (ncclGetLastError has the cause)",
    c"another rank died, left or is late (ncclGetLastError has the cause)",
    c"still in progress",
    c"timed out",
];

infallible_exports! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        MEANINGS.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(_comm: *const c_void) -> *const c_char { last_error() }

    // `NCCL_DEBUG` is read at each start-up, so there is nothing to reset.
    fn ncclResetDebugInit() -> () {}
    fn ncclResetDebugInitInternal() -> () {}
}
