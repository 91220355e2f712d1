//! How an OpenSHMEM or rocSHMEM job ends early: by a failure, by a global exit, or by a PE's own `exit`.
//!
//! Most of their calls cannot return an error. So a failure prints its cause and ends every PE with status 1,
//! whatever its program is doing.

use std::ffi::c_void;
use std::io::Write;
use std::sync::{Arc, Once};

use allfold_bootstrap::exit;
pub use allfold_bootstrap::exit::{EXIT_DELAY, has_begun};
use allfold_core::{Error, ErrorKind, exit_status_of, job_exit};
use allfold_engine::Health;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
}

/// The one job of a process, as its C interface keeps it. Any thread may ask at any time.
pub trait Job: 'static {
    /// This PE's number and the job's health, once it has started.
    fn pe() -> Option<(usize, Arc<Health>)>;

    /// Whether the program is between its initialisation and its last barrier.
    fn is_live() -> bool;

    /// Runs when the program itself calls `exit`. If that ends the job, [`has_begun`] is true by then.
    fn at_exit();

    /// Whether the program's exit handlers may wait for kernels that never end, so that they must not run.
    fn holds_kernels() -> bool {
        false
    }

    /// The last thing that a process does which ends without the program's exit handlers.
    fn before_abrupt_exit() {}

    /// The call in which a thread waits that no failure wakes, or "".
    fn blocked_call() -> &'static str {
        ""
    }
}

fn begin<J: Job>(status: i32) {
    exit::begin(status, J::before_abrupt_exit);
}

fn leave<J: Job>() -> ! {
    if J::holds_kernels() { exit::abruptly(J::before_abrupt_exit) } else { exit::normally() }
}

/// The other PEs then end with `status` too, in silence.
fn tell_the_others<J: Job>(status: i32) {
    if let Some((pe, health)) = J::pe() {
        health.fail(&job_exit(pe, status));
    }
}

fn first_cause<J: Job>() -> Option<Error> {
    J::pe()?.1.failure()
}

/// Prints why `call`, which may be "", has failed.
pub fn report<J: Job>(call: &str, cause: &Error) {
    let pe = J::pe()
        .map_or(String::new(), |(pe, _)| format!("{}PE {pe}", if call.is_empty() { "" } else { " on " }));
    let _ = std::io::stderr().write_all(format!("allfold: {call}{pe}: {cause}\n").as_bytes());
}

/// Ends every PE with `status`.
pub fn end_job<J: Job>(status: i32) -> ! {
    begin::<J>(status);
    tell_the_others::<J>(status);
    leave::<J>()
}

/// Ends every PE because `call` has failed.
#[cold]
pub fn fail<J: Job>(call: &str, cause: &Error) -> ! {
    // A team's failure may only follow from the job's.
    let first = first_cause::<J>();
    let own =
        matches!(cause.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidUsage | ErrorKind::Mismatch);
    let cause = first.as_ref().filter(|_| !own).unwrap_or(cause);
    let asked = exit_status_of(cause);
    let status = asked.unwrap_or(1);
    begin::<J>(status);
    if asked.is_none() {
        report::<J>(call, cause);
        tell_the_others::<J>(status);
    }
    if !own {
        std::thread::sleep(EXIT_DELAY);
    }
    leave::<J>()
}

/// Ends this PE when `health` fails, whatever it is doing, and the job when this PE exits with an error.
pub fn watch<J: Job>(health: &Health) {
    static EXIT_HANDLER: Once = Once::new();
    health.on_failure(|_| {
        let _ = std::thread::Builder::new().spawn(end_after_failure::<J>);
    });
    let owner = std::ptr::without_provenance_mut(std::process::id() as usize);
    // SAFETY: this library is never unloaded.
    EXIT_HANDLER.call_once(|| _ = unsafe { on_exit(exiting::<J>, owner) });
}

fn end_after_failure<J: Job>() {
    // A thread that is in a call reports first, since it can name the call.
    std::thread::sleep(EXIT_DELAY);
    let Some(cause) = first_cause::<J>().filter(|_| J::is_live()) else { return };
    let asked = exit_status_of(&cause);
    begin::<J>(asked.unwrap_or(1));
    if asked.is_none() {
        report::<J>(J::blocked_call(), &cause);
    }
    exit::abruptly(J::before_abrupt_exit);
}

/// The `on_exit` handler. `owner` is the process that registered it, so that a forked child does nothing.
extern "C" fn exiting<J: Job>(status: i32, owner: *mut c_void) {
    if owner.addr() != std::process::id() as usize || exit::is_ending_thread() {
        return;
    }
    if has_begun() || (status != 0 && J::is_live()) {
        begin::<J>(status);
        tell_the_others::<J>(status);
    }
    J::at_exit();
}
