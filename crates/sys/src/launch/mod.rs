//! Starts ranks on this machine and stays until the last has ended.

mod lines;
mod processes;
mod running;
mod signals;
mod supervisor;
mod watchdog;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fmt, io};

use allfold_core::{Context, Result, ensure, error};
use rustix::process::{Resource, Rlimit, Signal};

use crate::topology::{cores, divide_cores, mask_of};
use lines::{Relay, Sink};
use running::Running;
use signals::Signals;
use supervisor::Supervisor;

/// The most ranks that one machine is asked to start.
pub const MAX_LOCAL_RANKS: usize = 4096;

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
    /// Whether the program may start others, as a wrapper script does. Those end with a job that fails
    /// or is killed.
    pub has_descendants: bool,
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
    /// The ranks' output could not be passed on.
    OutputLost(io::Error),
}

impl Outcome {
    /// The status that a shell would report for the rank that failed.
    pub fn code(&self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failed(_, status) => status.code().or(status.signal().map(|n| 128 + n)).unwrap_or(1) as u8,
            Self::OutputLost(_) => 1,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => write!(f, "every rank succeeded"),
            Self::Failed(rank, status) => write!(f, "rank {rank} ended with {status}"),
            Self::OutputLost(cause) => write!(f, "cannot write the ranks' output: {cause}"),
        }
    }
}

impl Launch {
    /// Runs the job. It takes over the process's signals meanwhile, so run one job at a time.
    /// With `has_descendants` it forks, so call it before starting any thread.
    pub fn run(&self) -> Result<Outcome> {
        ensure!(!self.command.is_empty(), InvalidArgument, "no program was given");
        let ranks = self.ranks;
        ensure!(
            (1..=MAX_LOCAL_RANKS).contains(&ranks),
            InvalidArgument,
            "cannot start {ranks} ranks: give 1 to {MAX_LOCAL_RANKS}"
        );
        let files = rustix::process::getrlimit(Resource::Nofile);
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let signals = Signals::take_over()?;
        let shares = self.bind.then(|| divide_cores(&cores(), ranks)).flatten();
        // A process outside the terminal's group would be stopped on reading from it.
        let grouped = !io::stdin().is_terminal();
        let mut running = Running::new(grouped, self.has_descendants).context("start the job's watchdog")?;
        let stdout = Sink::new(io::stdout()).context("open stdout")?;
        let stderr = Sink::new(io::stderr()).context("open stderr")?;
        let mut relays = Vec::new();
        for rank in 0..ranks {
            let cpus = shares.as_ref().map(|shares| shares[rank].as_slice());
            let mut child = self.spawn(rank, cpus, &running, &signals, files)?;
            relays.extend(child.stdout.take().map(|pipe| Relay::new(pipe.into(), &stdout)));
            relays.extend(child.stderr.take().map(|pipe| Relay::new(pipe.into(), &stderr)));
            running.add(rank, child);
        }
        Supervisor::new(running, relays, &signals).run(self.keep_going)
    }

    fn spawn(
        &self,
        rank: usize,
        cpus: Option<&[usize]>,
        running: &Running,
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
        command.envs(running.marker());
        if running.grouped {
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
