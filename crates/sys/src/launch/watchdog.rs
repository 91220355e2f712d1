//! A process that kills the job if the launcher is killed.
//!
//! The kernel does that for the ranks themselves (`PR_SET_PDEATHSIG`), but not for the programs that
//! wrapper scripts start. The watchdog reads a pipe from the launcher, and acts when that ends early.

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use rustix::process::{Pid, WaitOptions, setsid, waitpid};

use super::processes::JobProcesses;

/// A message is one `i32`: the id of a rank that has started, minus the id of one that has been reaped,
/// or this, when the job is over.
const DISMISSED: i32 = 0;

/// The launcher's end. Dropping it dismisses the watchdog.
pub(super) struct Watchdog(PipeWriter);

impl Watchdog {
    /// Call it before starting any thread.
    pub(super) fn start(job: &mut JobProcesses) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        // SAFETY: the caller has no other thread of ours, and glibc keeps `malloc` usable after `fork`.
        // Both new processes leave by `_exit`, so they run none of the launcher's code or exit handlers.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                drop(writer);
                // In its own session, and as a grandchild, it survives a kill of the launcher's process
                // group or children.
                let _ = setsid();
                let grandchild = libc::fork();
                if grandchild == 0 {
                    watch(reader, job);
                }
                libc::_exit(i32::from(grandchild < 0));
            }
            child
        };
        if child < 0 {
            return Err(io::Error::last_os_error());
        }
        let ended = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(child), WaitOptions::empty()))?;
        match ended.and_then(|(_, status)| status.exit_status()) {
            Some(0) => Ok(Self(writer)),
            _ => Err(io::Error::other("cannot fork")),
        }
    }

    pub(super) fn rank_started(&self, id: i32) {
        self.send(id);
    }

    pub(super) fn rank_reaped(&self, id: i32) {
        self.send(-id);
    }

    /// The job goes on if someone has killed the watchdog.
    fn send(&self, message: i32) {
        let _ = (&self.0).write_all(&message.to_ne_bytes());
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.send(DISMISSED);
    }
}

fn watch(mut pipe: PipeReader, job: &mut JobProcesses) {
    // Under this name it survives `killall -9 allfold`.
    let _ = rustix::thread::set_name(c"job-watchdog");
    let mut message = [0; size_of::<i32>()];
    while pipe.read_exact(&mut message).is_ok() {
        match i32::from_ne_bytes(message) {
            DISMISSED => return,
            id @ 1.. => job.ranks.insert(id),
            id => job.ranks.remove(&-id),
        };
    }
    job.kill_all();
}
