//! How a job ends early: by a failure, by `shmem_global_exit`, or by a PE's own `exit`.

use std::cell::Cell;
use std::ffi::c_void;
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

use allfold_base::{Error, ErrorKind, Result, error};
use allfold_coll::{Communicator, raw};

use crate::runtime;
use crate::table::Name;

/// How a PE that ends the job tells the others, which then end in silence. The status follows.
const NOTICE: &str = " ended the job with status ";
/// The others wait this long, so that a launcher names the PE that was the cause.
const COURTESY: Duration = Duration::from_millis(100);
/// Ending may need a lock that a blocked thread holds. After this many seconds a signal ends the process.
const LAST_RESORT: u32 = 10;

/// The status with which this process is ending.
static STATUS: OnceLock<i32> = OnceLock::new();
thread_local!(static IS_ENDING_THREAD: Cell<bool> = const { Cell::new(false) });

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
}

pub(crate) trait OrEnd<T> {
    /// The value, or else the end of the job.
    fn or_end(self, call: Name) -> T;
}

impl<T> OrEnd<T> for Result<T> {
    #[inline(always)]
    fn or_end(self, call: Name) -> T {
        self.unwrap_or_else(|cause| fail(call, &cause))
    }
}

pub(crate) fn has_begun() -> bool {
    STATUS.get().is_some()
}

/// Returns only to the first thread that comes, and only the first time.
fn begin(status: i32) {
    if STATUS.set(status).is_ok() {
        IS_ENDING_THREAD.set(true);
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(LAST_RESORT) };
        return;
    }
    while !IS_ENDING_THREAD.get() {
        std::thread::park();
    }
    // An exit handler of the program has called us again.
    leave_abruptly(*STATUS.wait())
}

/// Ends without the program's exit handlers, for when its threads are still running.
fn leave_abruptly(status: i32) -> ! {
    // SAFETY: any thread may flush the streams and end the process.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        allfold_boot::run_exit_handlers();
        libc::_exit(status)
    }
}

fn tell_the_others(status: i32) {
    if let Some(world) = runtime::world() {
        raw::health(world)
            .fail(&error!(Aborted, "PE {}{NOTICE}{status}", world.rank()).with_rank(world.rank()));
    }
}

/// The status that another PE has asked for, if `cause` is its notice.
fn asked_status(cause: &Error) -> Option<i32> {
    cause.to_string().split_once(NOTICE).filter(|_| cause.kind() == ErrorKind::Aborted)?.1.parse().ok()
}

fn report(place: &str, cause: &Error) {
    let pe = runtime::world().map_or(String::new(), |world| {
        format!("{}PE {}", if place.is_empty() { "" } else { " on " }, world.rank())
    });
    let _ = std::io::stderr().write_all(format!("allfold: {place}{pe}: {cause}\n").as_bytes());
}

/// Ends every PE with `status`.
pub(crate) fn end_job(status: i32) -> ! {
    begin(status);
    tell_the_others(status);
    std::process::exit(status)
}

/// Ends every PE because `call` has failed.
#[cold]
pub(crate) fn fail(call: Name, cause: &Error) -> ! {
    // A team's failure may only follow from the job's.
    let first = runtime::world().and_then(|world| raw::health(world).failure());
    let own =
        matches!(cause.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidUsage | ErrorKind::Mismatch);
    let cause = first.as_ref().filter(|_| !own).unwrap_or(cause);
    let asked = asked_status(cause);
    let status = asked.unwrap_or(1);
    begin(status);
    if asked.is_none() {
        report(call, cause);
        tell_the_others(status);
    }
    if !own {
        std::thread::sleep(COURTESY);
    }
    // SAFETY: glibc allows this inside an exit handler too, which `std::process::exit` does not.
    unsafe { libc::exit(status) }
}

/// Ends this PE when the job fails, whatever it is doing, and the job when this PE exits with an error.
pub(crate) fn watch(world: &'static Communicator) {
    raw::health(world).on_failure(|cause| {
        let cause = cause.clone();
        // A thread that is in a call gets to speak first, since it can name the call.
        let _ = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(COURTESY);
            if runtime::live().is_some() {
                let asked = asked_status(&cause);
                begin(asked.unwrap_or(1));
                asked.is_none().then(|| report("", &cause));
                leave_abruptly(asked.unwrap_or(1));
            }
        });
    });
    extern "C" fn exiting(status: i32, owner: *mut c_void) {
        if owner.addr() != std::process::id() as usize || IS_ENDING_THREAD.get() {
            return;
        }
        if has_begun() || (status != 0 && runtime::live().is_some()) {
            begin(status);
            tell_the_others(status);
        }
        runtime::finalise(&"exit", true);
    }
    // SAFETY: this library is never unloaded.
    unsafe { on_exit(exiting, std::ptr::without_provenance_mut(std::process::id() as usize)) };
}
