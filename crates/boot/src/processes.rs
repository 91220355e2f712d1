//! The kernel's word that a process of this node has ended.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use allfold_base::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::{Watch, watch};

/// Told the id of a process that has ended.
type Mourner = dyn Fn(u32) + Send + Sync;

/// A peer process. Communicators share it, so a process holds one descriptor for each peer.
pub struct Process {
    watch: OnceLock<Watch>,
    descriptor: OwnedFd,
    mourners: Mutex<Vec<Weak<Mourner>>>,
}

impl Process {
    /// Calls `mourner` on the helper thread when process `id` ends, if it and the result still exist.
    ///
    /// Returns `None` if the process has ended already, or the kernel is older than Linux 5.3.
    pub fn watch(id: u32, mourner: &Arc<Mourner>) -> Result<Option<Arc<Self>>> {
        type Table = BTreeMap<(u32, u32), Weak<Process>>;
        static KNOWN: Mutex<Table> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|_, process| process.strong_count() > 0);
        let key = (std::process::id(), id);
        if let Some(process) = known.get(&key).and_then(Weak::upgrade).filter(|process| !process.has_ended())
        {
            let mut mourners = process.mourners();
            mourners.retain(|other| other.strong_count() > 0);
            mourners.push(Arc::downgrade(mourner));
            drop(mourners);
            return Ok(Some(process));
        }
        let descriptor = match pidfd_open(Pid::from_raw(id as i32).unwrap_or(Pid::INIT), PidfdFlags::empty())
        {
            Err(Errno::SRCH | Errno::NOSYS | Errno::PERM) => return Ok(None),
            opened => opened.context("watch a peer process")?,
        };
        let mourners = Mutex::new(vec![Arc::downgrade(mourner)]);
        let process = Arc::new(Self { watch: OnceLock::new(), descriptor, mourners });
        let weak = Arc::downgrade(&process);
        let watch = watch(&process.descriptor, move || {
            let mourners = weak.upgrade().map(|process| process.mourners().clone()).unwrap_or_default();
            mourners.iter().filter_map(Weak::upgrade).for_each(|mourner| mourner(id));
            false
        })?;
        let _ = process.watch.set(watch);
        known.insert(key, Arc::downgrade(&process));
        Ok(Some(process))
    }

    fn mourners(&self) -> MutexGuard<'_, Vec<Weak<Mourner>>> {
        self.mourners.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the process has ended.
    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}
