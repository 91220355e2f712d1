//! Finds every process of a job: the ranks, and whatever they have started.
//!
//! A process group is not enough. On a terminal the ranks stay in the launcher's group, and wrappers
//! such as `timeout` and `setsid` make groups of their own. So each launch also puts a marker into
//! the environment, which descendants inherit, and looks for it in `/proc`.

use std::collections::HashSet;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgrp, getpid, kill_process};

/// How the name of a marker begins. The launcher's id follows, so nested launches keep each other's.
const MARKER: &str = "ALLFOLD_JOB_LAUNCHER_";
/// The interval between scans of `/proc` for processes that are ending.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A process that is stuck in the kernel, or belongs to another user, is given up after this many signals.
const MOST_KILLS: usize = 200;

/// What `/proc/PID/stat` says of a live process.
struct Process {
    id: i32,
    parent: i32,
    group: i32,
    /// In clock ticks since boot. Together with the id, it is unique.
    started: u64,
}

impl Process {
    fn read(name: &str) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{name}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The command's name stands in brackets, and may contain anything. Field 3 follows it.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        if matches!(field(3)?, "Z" | "X") {
            return None;
        }
        Some(Self {
            id: stat.split_once(' ')?.0.parse().ok()?,
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
        })
    }

    fn has_variable(&self, assignment: &str) -> bool {
        let environment = std::fs::read(format!("/proc/{}/environ", self.id)).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == assignment.as_bytes())
    }

    fn signal(&self, signal: Signal) {
        if let Some(id) = Pid::from_raw(self.id) {
            let _ = kill_process(id, signal);
        }
    }
}

pub(super) struct JobProcesses {
    launcher: Process,
    /// The ids of the ranks that have not been reaped. No other process or group can have one of them.
    pub(super) ranks: HashSet<i32>,
    /// The processes that earlier scans found, by id and start time. They may since have lost their parents.
    known: HashSet<(i32, u64)>,
}

impl JobProcesses {
    /// For a job that this process is about to start. There is none if `/proc` is missing, or belongs to
    /// another PID namespace, where the same ids mean other processes.
    pub(super) fn new() -> Option<Self> {
        let launcher = Process::read("self").filter(|own| own.id == getpid().as_raw_pid())?;
        Some(Self { launcher, ranks: HashSet::new(), known: HashSet::new() })
    }

    /// The variable that the ranks must have, and its value.
    pub(super) fn marker(&self) -> (String, String) {
        (format!("{MARKER}{}", self.launcher.id), self.launcher.started.to_string())
    }

    /// The processes that have the marker or are in a rank's group, and their descendants.
    fn find(&mut self) -> Vec<Process> {
        let (name, value) = self.marker();
        let marker = format!("{name}={value}");
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let (mut found, mut others): (Vec<_>, Vec<_>) = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with(|first: char| first.is_ascii_digit()))
            .filter_map(|name| Process::read(&name))
            .filter(|process| process.started >= self.launcher.started)
            .partition(|process| {
                self.ranks.contains(&process.id)
                    || self.ranks.contains(&process.group)
                    || self.known.contains(&(process.id, process.started))
                    || process.has_variable(&marker)
            });
        loop {
            let parents: HashSet<i32> = found.iter().map(|process| process.id).collect();
            found.extend(others.extract_if(.., |process| parents.contains(&process.parent)));
            if found.len() == parents.len() {
                break;
            }
        }
        self.known = found.iter().map(|process| (process.id, process.started)).collect();
        found
    }

    /// Records which processes belong to the job now.
    pub(super) fn refresh(&mut self) {
        self.find();
    }

    pub(super) fn any_lives(&mut self) -> bool {
        !self.find().is_empty()
    }

    pub(super) fn signal_all(&mut self, signal: Signal) {
        for process in self.find().iter() {
            process.signal(signal);
        }
    }

    /// Signals those that share this process's group, as the ranks do on a terminal.
    pub(super) fn signal_own_group(&mut self, signal: Signal) {
        let own = getpgrp().as_raw_pid();
        for process in self.find().iter().filter(|process| process.group == own) {
            process.signal(signal);
        }
    }

    /// Kills them all, and those that they start meanwhile.
    pub(super) fn kill_all(&mut self) {
        for round in 0..MOST_KILLS {
            let found = self.find();
            // A process shows no environment while it is in `execve`, so one scan could miss it.
            if found.is_empty() && round > 0 {
                return;
            }
            for process in found.iter() {
                process.signal(Signal::KILL);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
