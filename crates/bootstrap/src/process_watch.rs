//! Detects that a process of this node has ended, or has called `exec`.
//!
//! Each process holds the write end of a close-on-exec pipe, and never writes to it. Peers open a read
//! end through `/proc`, and get a hang-up in either case. A process that is not dumpable cannot be
//! opened so. It is watched through a pidfd, which shows only its end, and the control plane
//! notices its `exec`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold_core::sync::{PerProcess, WeakList, lock};
use allfold_core::{Context, Result};
use rustix::fs::{Mode, OFlags, fstat, open};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::deadline::is_readable;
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
        static OWN: PerProcess<Mutex<Option<Socket>>> = PerProcess::new();
        let mut own = lock(OWN.get());
        if own.is_none() {
            let (_, write_end) = pipe_with(PipeFlags::CLOEXEC).ok()?;
            *own = Some(Socket::new(write_end));
        }
        let write_end = own.as_ref()?;
        Some(Self { descriptor: write_end.as_fd().as_raw_fd(), inode: fstat(write_end).ok()?.st_ino })
    }

    fn open_in(self, process: u32) -> Option<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let read_end = open(format!("/proc/{process}/fd/{}", self.descriptor), flags, Mode::empty()).ok()?;
        (fstat(&read_end).ok()?.st_ino == self.inode).then_some(read_end)
    }
}

/// Receives the id of a process that has ended.
pub type ExitCallback = dyn Fn(u32) + Send + Sync;

/// A watch on one peer process. Jobs share it, so there is one descriptor for each peer.
pub struct ProcessWatch {
    watch: OnceLock<Registration>,
    id: u32,
    /// The read end of its pipe, or else its pidfd.
    descriptor: OwnedFd,
    callbacks: WeakList<ExitCallback>,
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
        static KNOWN: PerProcess<Mutex<BTreeMap<u32, Weak<ProcessWatch>>>> = PerProcess::new();
        let mut known = lock(KNOWN.get());
        known.retain(|_, process| process.strong_count() > 0);
        if let Some(process) = known.get(&id).and_then(Weak::upgrade).filter(|process| !process.has_ended()) {
            process.callbacks.add(on_exit);
            return Ok(Some(process));
        }
        let read_end = pipe.and_then(|pipe| pipe.open_in(id));
        let pid = Pid::from_raw(id as i32).unwrap_or(Pid::INIT);
        let descriptor = match read_end.map_or_else(|| pidfd_open(pid, PidfdFlags::empty()), Ok) {
            Err(Errno::SRCH | Errno::NOSYS | Errno::PERM) => return Ok(None),
            opened => opened.context("watch a peer process")?,
        };
        let process =
            Arc::new(Self { watch: OnceLock::new(), id, descriptor, callbacks: WeakList::default() });
        process.callbacks.add(on_exit);
        let weak = Arc::downgrade(&process);
        let watch = watch(&process.descriptor, move || {
            for on_exit in weak.upgrade().map(|process| process.callbacks.live()).unwrap_or_default() {
                on_exit(id);
            }
            false
        })?;
        let _ = process.watch.set(watch);
        known.insert(id, Arc::downgrade(&process));
        Ok(Some(process))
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
        is_readable(&self.descriptor)
    }
}

/// A pidfd does not show an `exec`.
#[test]
fn a_process_that_calls_exec_has_ended() {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    if allfold_testkit::jobs::role().is_some() {
        let LivenessPipe { descriptor, inode } = LivenessPipe::own().unwrap();
        eprintln!("{descriptor} {inode}");
        std::io::stdin().read_exact(&mut [0]).unwrap();
        panic!("{}", Command::new("cat").exec());
    }
    let mut child =
        allfold_testkit::jobs::copy("peer").stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let (descriptor, inode) = line.split_once(' ').unwrap();
    let pipe = LivenessPipe { descriptor: descriptor.parse().unwrap(), inode: inode.parse().unwrap() };
    let (sender, ended) = std::sync::mpsc::channel();
    let on_exit: Arc<ExitCallback> = Arc::new(move |id| _ = sender.send(id));
    let process = ProcessWatch::watch(child.id(), Some(pipe), &on_exit).unwrap().unwrap();
    assert!(!process.has_ended());
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert_eq!(ended.recv_timeout(std::time::Duration::from_secs(60)), Ok(child.id()));
    assert!(process.describe_end().starts_with("called exec"));
    assert!(child.wait().unwrap().success());
}
