//! Detects that a process of this node has ended, or has called `exec`.
//!
//! Each process holds the write end of a close-on-exec pipe, and never writes to it. Peers open a read
//! end through `/proc`, and get a hang-up in either case. A process that is not dumpable cannot be
//! opened so. It is watched through a pidfd, which shows only its end.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use allfold_core::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::fork_and_exit::Socket;
use crate::{Registration, watch};

/// Where a process has the write end of its pipe.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LivenessPipe {
    descriptor: i32,
    inode: u64,
}

impl LivenessPipe {
    /// This process's, which is made on first use. A forked child drops its parent's.
    pub(crate) fn own() -> Option<Self> {
        static OWN: Mutex<Option<(u32, Socket)>> = Mutex::new(None);
        let mut own = OWN.lock().unwrap_or_else(PoisonError::into_inner);
        if own.as_ref().is_none_or(|(owner, _)| *owner != std::process::id()) {
            let (_, write_end) = pipe_with(PipeFlags::CLOEXEC).ok()?;
            *own = Some((std::process::id(), Socket::new(write_end)));
        }
        let (_, write_end) = own.as_ref()?;
        Some(Self { descriptor: write_end.as_fd().as_raw_fd(), inode: fstat(write_end).ok()?.st_ino })
    }

    fn open_in(self, process: u32) -> Option<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let read_end = open(format!("/proc/{process}/fd/{}", self.descriptor), flags, Mode::empty()).ok()?;
        (fstat(&read_end).ok()?.st_ino == self.inode).then_some(read_end)
    }
}

/// Receives the id of a process that has ended.
type ExitCallback = dyn Fn(u32) + Send + Sync;

/// A watch on one peer process. Communicators share it, so there is one descriptor for each peer.
pub struct ProcessWatch {
    watch: OnceLock<Registration>,
    id: u32,
    /// The read end of its pipe, or else its pidfd.
    descriptor: OwnedFd,
    is_pipe: bool,
    callbacks: Mutex<Vec<Weak<ExitCallback>>>,
}

impl ProcessWatch {
    /// Calls `on_exit` on the helper thread when process `id` ends, if it and the result still exist.
    ///
    /// Returns `None` if the process has ended already, or the kernel is older than Linux 5.3.
    pub fn watch(
        id: u32,
        pipe: Option<LivenessPipe>,
        on_exit: &Arc<ExitCallback>,
    ) -> Result<Option<Arc<Self>>> {
        type Table = BTreeMap<(u32, u32), Weak<ProcessWatch>>;
        static KNOWN: Mutex<Table> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|_, process| process.strong_count() > 0);
        let key = (std::process::id(), id);
        if let Some(process) = known.get(&key).and_then(Weak::upgrade).filter(|process| !process.has_ended())
        {
            let mut callbacks = process.callbacks();
            callbacks.retain(|other| other.strong_count() > 0);
            callbacks.push(Arc::downgrade(on_exit));
            drop(callbacks);
            return Ok(Some(process));
        }
        let read_end = pipe.and_then(|pipe| pipe.open_in(id));
        let is_pipe = read_end.is_some();
        let pid = Pid::from_raw(id as i32).unwrap_or(Pid::INIT);
        let descriptor = match read_end.map_or_else(|| pidfd_open(pid, PidfdFlags::empty()), Ok) {
            Err(Errno::SRCH | Errno::NOSYS | Errno::PERM) => return Ok(None),
            opened => opened.context("watch a peer process")?,
        };
        let callbacks = Mutex::new(vec![Arc::downgrade(on_exit)]);
        let process = Arc::new(Self { watch: OnceLock::new(), id, descriptor, is_pipe, callbacks });
        let weak = Arc::downgrade(&process);
        let watch = watch(&process.descriptor, move || {
            let callbacks = weak.upgrade().map(|process| process.callbacks().clone()).unwrap_or_default();
            for on_exit in callbacks.iter().filter_map(Weak::upgrade) {
                on_exit(id);
            }
            false
        })?;
        let _ = process.watch.set(watch);
        known.insert(key, Arc::downgrade(&process));
        Ok(Some(process))
    }

    fn callbacks(&self) -> MutexGuard<'_, Vec<Weak<ExitCallback>>> {
        self.callbacks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a call of `exec` counts as its end. If not, only a connection to it shows that.
    pub fn sees_exec(&self) -> bool {
        self.is_pipe
    }

    /// What the process did, for a message, once it has ended.
    pub fn describe_end(&self) -> String {
        // A dying process lets go of its executable before it closes its descriptors.
        match std::fs::read_link(format!("/proc/{}/exe", self.id)) {
            Ok(program) => format!("called exec, and now runs {program:?}"),
            Err(_) => "died".into(),
        }
    }

    /// Whether the process has ended.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}
