//! Deadlock detection within this process: whether any other thread can still end a wait.
//!
//! `/proc/self/task` shows each thread's system call. A thread cannot act if it sleeps on a futex with no
//! timeout, as in a join or an idle thread pool. Nor does the event loop of a library (ours, UCX's or
//! PMIx's), which polls with all signals blocked, or a worker of ours. Any other thread, or one that cannot be read, may.

use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use allfold_core::sync::lock;
use rustix::thread::{Pid, gettid};

/// The threads that have a [`StuckThread`].
static STUCK: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

fn stuck_threads() -> MutexGuard<'static, Vec<Pid>> {
    lock(&STUCK)
}

/// How many looks in a row must agree. A stuck thread tests its own condition between any two of its
/// looks, so one that is about to go on is gone by then.
const LOOKS: u32 = 5;

#[derive(PartialEq)]
enum Blocked {
    /// With how often it has been woken, which shows whether it has run between two looks.
    OnFutex {
        wakeups: String,
    },
    InEventLoop,
    Stuck,
}

/// Marks the calling thread as in a wait that only another thread of this process can end.
pub(crate) struct StuckThread {
    id: Pid,
    /// The other threads at the last look at which all were blocked, and how many looks have found them so.
    last_seen: Vec<(Pid, Blocked)>,
    agreeing_looks: u32,
}

impl StuckThread {
    pub(crate) fn enter() -> Self {
        stuck_threads().push(gettid());
        Self { id: gettid(), last_seen: Vec::new(), agreeing_looks: 0 }
    }

    /// Looks at the other threads, and says whether all have stayed blocked over the last looks.
    pub(crate) fn others_are_blocked(&mut self) -> bool {
        match all_threads() {
            Some(threads) if threads == self.last_seen => self.agreeing_looks += 1,
            Some(threads) => (self.last_seen, self.agreeing_looks) = (threads, 1),
            None => self.agreeing_looks = 0,
        }
        self.agreeing_looks >= LOOKS
    }
}

impl Drop for StuckThread {
    fn drop(&mut self) {
        stuck_threads().retain(|&id| id != self.id);
    }
}

/// Whether the program has no thread but the calling one.
pub(crate) fn is_only_thread() -> bool {
    all_threads().is_some_and(|threads| {
        threads.iter().all(|(id, state)| *id == gettid() || *state == Blocked::InEventLoop)
    })
}

/// `None` if any thread may run.
fn all_threads() -> Option<Vec<(Pid, Blocked)>> {
    let stuck = stuck_threads().clone();
    let mut threads = Vec::new();
    for entry in std::fs::read_dir("/proc/self/task").ok()? {
        let entry = entry.ok()?;
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        threads.push((id, if stuck.contains(&id) { Blocked::Stuck } else { blocked(&entry.path())? }));
    }
    Some(threads)
}

fn blocked(thread: &Path) -> Option<Blocked> {
    let status = std::fs::read_to_string(thread.join("status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let blocks =
        |signal: i32| field("SigBlk:").and_then(hex).is_some_and(|mask| mask >> (signal - 1) & 1 == 1);
    let blocks_signals = [libc::SIGINT, libc::SIGSEGV, libc::SIGUSR1].into_iter().all(blocks);

    // The call's number and its arguments, or "running".
    let syscall = std::fs::read_to_string(thread.join("syscall")).ok()?;
    let words: Vec<&str> = syscall.split_whitespace().collect();
    let number: libc::c_long = words.first()?.parse().ok()?;
    if number == libc::SYS_futex {
        let (operation, timeout) = (hex(words.get(2)?)? as i32 & libc::FUTEX_CMD_MASK, hex(words.get(4)?)?);
        let waits_for_ever = [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&operation) && timeout == 0;
        if field("Name:") == Some(allfold_sys::WORKER_NAME) {
            return Some(Blocked::InEventLoop);
        }
        return waits_for_ever
            .then_some(Blocked::OnFutex { wakeups: field("voluntary_ctxt_switches:")?.into() });
    }
    (blocks_signals && EPOLL_CALLS.contains(&number)).then_some(Blocked::InEventLoop)
}

const EPOLL_CALLS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
];
