//! The ranks of a running job: signalling them, reaping them, and leaving nothing behind.

use std::process::{Child, ExitStatus};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::processes::JobProcesses;
use super::watchdog::Watchdog;

/// The ranks that have not been reaped. Dropping this kills them.
pub(super) struct Running {
    children: Vec<(usize, Child)>,
    /// Whether each rank leads a process group, so that signals reach its descendants too.
    pub(super) grouped: bool,
    /// For a program that may start others.
    descendants: Option<(JobProcesses, Watchdog)>,
}

impl Running {
    /// With `has_descendants`, call it before starting any thread.
    pub(super) fn new(grouped: bool, has_descendants: bool) -> std::io::Result<Self> {
        let mut descendants = None;
        if let Some(mut job) = JobProcesses::new().filter(|_| has_descendants) {
            let watchdog = Watchdog::start(&mut job)?;
            descendants = Some((job, watchdog));
        }
        Ok(Self { children: Vec::new(), grouped, descendants })
    }

    /// A variable that each rank must have, and its value.
    pub(super) fn marker(&self) -> Option<(String, String)> {
        self.descendants.as_ref().map(|(job, _)| job.marker())
    }

    pub(super) fn add(&mut self, rank: usize, child: Child) {
        if let Some((job, watchdog)) = &mut self.descendants {
            job.ranks.insert(child.id() as i32);
            watchdog.rank_started(child.id() as i32);
        }
        self.children.push((rank, child));
    }

    pub(super) fn has_ranks(&self) -> bool {
        !self.children.is_empty()
    }

    /// Whether a rank lives, or anything that one has started.
    pub(super) fn has_processes(&mut self) -> bool {
        self.has_ranks() || self.descendants.as_mut().is_some_and(|(job, _)| job.any_lives())
    }

    /// Signals each rank, and those of its descendants that have stayed in its process group.
    pub(super) fn forward(&mut self, signal: Signal) {
        match &mut self.descendants {
            Some((job, _)) if !self.grouped => job.signal_own_group(signal),
            _ => self.signal_ranks(signal),
        }
    }

    /// Signals every process of the job.
    pub(super) fn signal_all(&mut self, signal: Signal) {
        match &mut self.descendants {
            Some((job, _)) => job.signal_all(signal),
            None => self.signal_ranks(signal),
        }
    }

    /// Kills every process of the job.
    pub(super) fn kill_all(&mut self) {
        if let Some((job, _)) = &mut self.descendants {
            job.kill_all();
        }
        self.signal_ranks(Signal::KILL);
    }

    fn signal_ranks(&self, signal: Signal) {
        let send = if self.grouped { kill_process_group } else { kill_process };
        for (_, child) in &self.children {
            // An unreaped child keeps its id, so this cannot reach another process.
            let _ = send(Pid::from_child(child), signal);
        }
    }

    /// Reaps the ranks that have ended, and returns them with their statuses.
    pub(super) fn reap(&mut self) -> Vec<(usize, ExitStatus)> {
        let (mut ended, mut ids) = (Vec::new(), Vec::new());
        self.children.retain_mut(|(rank, child)| {
            match child.try_wait() {
                Ok(None) => return true,
                Ok(Some(status)) => ended.push((*rank, status)),
                Err(_) => {}
            }
            ids.push(child.id() as i32);
            false
        });
        if ended.iter().any(|(_, status)| !status.success()) {
            self.note_descendants();
        }
        if let Some((job, watchdog)) = &mut self.descendants {
            for id in ids {
                job.ranks.remove(&id);
                watchdog.rank_reaped(id);
            }
        }
        ended
    }

    /// Records the job's processes, while the ranks' process groups still identify them.
    pub(super) fn note_descendants(&mut self) {
        if let Some((job, _)) = &mut self.descendants {
            job.refresh();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.has_ranks() {
            self.kill_all();
        }
        for (_, child) in &mut self.children {
            let _ = child.wait();
        }
    }
}
