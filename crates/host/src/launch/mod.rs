//! Starts ranks on this machine and stays until the last has ended.

mod lines;
mod signals;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, io};

use allfold_base::{Context, Result, ensure, error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Resource, Rlimit, Signal};

use crate::topology::{cores, deal, mask_of};
use lines::Relay;
use signals::Signals;

/// The most ranks that one machine is asked to start.
const MAX_RANKS: usize = 4096;
/// After a rank has failed: time for the others to say why, then time to act on SIGTERM.
const ESCALATION: [(Duration, Signal); 2] =
    [(Duration::from_millis(300), Signal::TERM), (Duration::from_secs(3), Signal::KILL)];

/// A job to start.
#[derive(Debug)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// How many copies to start.
    pub ranks: usize,
    /// Variables to set beside the rank variables.
    pub environment: Vec<(OsString, OsString)>,
    /// Whether to pass output on line by line. Otherwise ranks write to ours directly.
    pub whole_lines: bool,
    /// Whether to give each rank its own cores, where there are enough.
    pub bind: bool,
    /// Whether to let the other ranks run on when one has failed.
    pub keep_going: bool,
}

/// How a job ended.
#[derive(Debug)]
pub enum Outcome {
    /// Every rank exited with 0.
    Success,
    /// This rank was the first that did not.
    Failed(usize, ExitStatus),
}

impl Outcome {
    /// The status that a shell would report for the rank that failed.
    pub fn code(&self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed(_, status) => status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => write!(f, "every rank succeeded"),
            Self::Failed(rank, status) => write!(f, "rank {rank} ended with {status}"),
        }
    }
}

/// The ranks that have not been reaped. Dropping this kills them.
struct Running {
    children: Vec<(usize, Child)>,
    /// Whether each rank leads a process group, so that signals reach its descendants too.
    grouped: bool,
}

impl Running {
    fn signal(&self, signal: Signal) {
        let send =
            if self.grouped { rustix::process::kill_process_group } else { rustix::process::kill_process };
        for (_, child) in &self.children {
            // An unreaped child keeps its id, so this cannot reach a stranger.
            let _ = send(Pid::from_child(child), signal);
        }
    }

    /// Reaps the ranks that have ended, and returns the failure likeliest to be the cause.
    fn reap(&mut self) -> Option<Outcome> {
        let mut failures = Vec::new();
        self.children.retain_mut(|(rank, child)| match child.try_wait() {
            Ok(Some(status)) => {
                failures.extend((!status.success()).then_some((*rank, status)));
                false
            }
            Ok(None) => true,
            Err(_) => false,
        });
        let cause = failures.into_iter().min_by_key(|(_, status)| status.signal().is_none());
        cause.map(|(rank, status)| Outcome::Failed(rank, status))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for (_, child) in &mut self.children {
            let _ = child.wait();
        }
    }
}

impl Launch {
    /// Runs the job. It takes over the process's signals meanwhile, so run one job at a time.
    pub fn run(&self) -> Result<Outcome> {
        ensure!(!self.command.is_empty(), InvalidArgument, "no program was given");
        let ranks = self.ranks;
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            InvalidArgument,
            "cannot start {ranks} ranks: give 1 to {MAX_RANKS}"
        );
        let files = rustix::process::getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let signals = Signals::take_over()?;
        let shares = self.bind.then(|| deal(&cores(), ranks)).flatten();
        // A process outside the terminal's group would be stopped on reading from it.
        let mut running = Running { children: Vec::new(), grouped: !io::stdin().is_terminal() };
        let mut relays = Vec::new();
        for rank in 0..ranks {
            let cpus = shares.as_ref().map(|shares| shares[rank].as_slice());
            let mut child = self.spawn(rank, cpus, running.grouped, &signals, files)?;
            relays.extend(child.stdout.take().map(|pipe| Relay::new(pipe.into(), Box::new(io::stdout()))));
            relays.extend(child.stderr.take().map(|pipe| Relay::new(pipe.into(), Box::new(io::stderr()))));
            running.children.push((rank, child));
        }
        supervise(running, relays, &signals, if self.keep_going { &[] } else { &ESCALATION })
    }

    fn spawn(
        &self,
        rank: usize,
        cpus: Option<&[usize]>,
        grouped: bool,
        signals: &Signals,
        files: Rlimit,
    ) -> Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.environment.iter().cloned());
        for name in
            ["ALLFOLD_RANK", "RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"]
        {
            command.env(name, rank.to_string());
        }
        for name in [
            "ALLFOLD_SIZE",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ] {
            command.env(name, self.ranks.to_string());
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if self.whole_lines {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        if grouped {
            command.process_group(0);
        }
        let (mask, restore_signals, launcher) =
            (cpus.map(mask_of), signals.restorer(), rustix::process::getpid());
        let prepare = move || {
            restore_signals();
            rustix::process::setrlimit(Resource::Nofile, files)?;
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() != Some(launcher) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(mask.map_or(Ok(()), |mask| rustix::thread::sched_setaffinity(None, &mask))?)
        };
        // SAFETY: `prepare` makes system calls only: it neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        let program = self.command[0].display();
        match command.spawn() {
            Err(cause)
                if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) =>
            {
                Err(error!(InvalidArgument, "cannot start {program}: {cause}"))
            }
            started => started.context(format_args!("start rank {rank} of {program}")),
        }
    }
}

fn supervise(
    mut running: Running,
    mut relays: Vec<Relay>,
    signals: &Signals,
    escalation: &[(Duration, Signal)],
) -> Result<Outcome> {
    let mut failure: Option<(Outcome, Instant)> = None;
    let mut escalation = escalation.iter().peekable();
    while !running.children.is_empty() {
        let next_step = failure.as_ref().zip(escalation.peek()).map(|((_, at), (delay, _))| *at + *delay);
        let timeout =
            next_step.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        let mut polled: Vec<_> = relays.iter().map(|relay| PollFd::new(relay, PollFlags::IN)).collect();
        polled.push(PollFd::new(signals, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).context("wait for the ranks")?;
        let ready: Vec<bool> = polled.iter().map(|entry| !entry.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        relays.retain_mut(|relay| ready.next() != Some(true) || relay.pass_on());
        while let Some(received) = signals.next() {
            if received.signal == Signal::CHILD {
                let failed = running.reap();
                failure = failure.or(failed.map(|outcome| (outcome, Instant::now())));
            } else if running.grouped || !received.from_terminal {
                running.signal(received.signal);
            }
        }
        if let Some((_, signal)) = escalation.next_if(|_| next_step.is_some_and(|at| at <= Instant::now())) {
            running.signal(*signal);
        }
    }
    relays.into_iter().for_each(Relay::drain);
    Ok(failure.map_or(Outcome::Success, |(outcome, _)| outcome))
}
