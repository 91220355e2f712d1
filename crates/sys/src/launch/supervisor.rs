//! The launcher's event loop: passes output and signals on, and ends a job that has failed.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use allfold_core::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use super::Outcome;
use super::lines::Relay;
use super::processes::POLL_INTERVAL;
use super::running::Running;
use super::signals::Signals;

/// After a rank has failed, the others have `TERM_AFTER` to report their errors. They then get SIGTERM, and
/// `KILL_AFTER` to act on it.
const TERM_AFTER: Duration = Duration::from_millis(300);
const KILL_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Supervisor<'a> {
    running: Running,
    relays: Vec<Relay<'a>>,
    signals: &'a Signals,
    /// The first failure.
    failure: Option<Outcome>,
    /// Whether the launcher has had a signal that asks it to end.
    is_interrupted: bool,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(running: Running, relays: Vec<Relay<'a>>, signals: &'a Signals) -> Self {
        Self { running, relays, signals, failure: None, is_interrupted: false }
    }

    /// Returns when every rank has ended.
    pub(super) fn run(mut self, keep_going: bool) -> Result<Outcome> {
        while self.running.has_ranks() && (keep_going || self.failure.is_none()) {
            self.handle_events(None)?;
        }
        if self.failure.is_some() || self.is_interrupted {
            self.end_job()?;
        }
        for relay in std::mem::take(&mut self.relays) {
            if let Err(cause) = relay.drain() {
                self.note_lost_output(cause);
            }
        }
        Ok(self.failure.unwrap_or(Outcome::Success))
    }

    /// Ends the remaining ranks, and the programs that have outlived their wrapper scripts.
    fn end_job(&mut self) -> Result<()> {
        let start = Instant::now();
        if self.ends_by(start + TERM_AFTER)? {
            return Ok(());
        }
        self.running.signal_all(Signal::TERM);
        if self.ends_by(start + KILL_AFTER)? {
            return Ok(());
        }
        self.running.kill_all();
        while self.running.has_ranks() {
            self.handle_events(None)?;
        }
        Ok(())
    }

    /// Waits for the job's last process, and returns whether it ended before `deadline`.
    fn ends_by(&mut self, deadline: Instant) -> Result<bool> {
        while self.running.has_processes() {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            // Only the end of a rank wakes the launcher.
            self.handle_events(Some(POLL_INTERVAL))?;
        }
        Ok(true)
    }

    /// Waits for output or a signal, and deals with all that has come.
    fn handle_events(&mut self, timeout: Option<Duration>) -> Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut polled: Vec<_> = self.relays.iter().map(|relay| PollFd::new(relay, PollFlags::IN)).collect();
        polled.push(PollFd::new(self.signals, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).context("wait for the ranks")?;
        let ready: Vec<bool> = polled.iter().map(|entry| !entry.revents().is_empty()).collect();
        for (mut relay, is_ready) in std::mem::take(&mut self.relays).into_iter().zip(ready) {
            // Dropping a relay closes the pipe, so the rank learns that its output goes nowhere.
            match if is_ready { relay.pass_on() } else { Ok(true) } {
                Ok(true) => self.relays.push(relay),
                Ok(false) => {}
                Err(cause) => self.note_lost_output(cause),
            }
        }
        while let Some(received) = self.signals.next() {
            if received.signal == Signal::CHILD {
                self.reap();
                continue;
            }
            if ![Signal::USR1, Signal::USR2].contains(&received.signal) {
                self.is_interrupted = true;
                self.running.note_descendants();
            }
            if self.running.grouped || !received.from_terminal {
                self.running.forward(received.signal);
            }
        }
        Ok(())
    }

    /// Of ranks that fail together, one that a signal has killed is likeliest to be the cause.
    fn reap(&mut self) {
        let failed = self.running.reap().into_iter().filter(|(_, status)| !status.success());
        if let Some((rank, status)) = failed.min_by_key(|(_, status)| status.signal().is_none()) {
            self.failure.get_or_insert(Outcome::Failed(rank, status));
        }
    }

    /// A reader that has gone, as after `| head`, is no failure. A full disk is.
    fn note_lost_output(&mut self, cause: io::Error) {
        if cause.kind() != io::ErrorKind::BrokenPipe {
            self.failure.get_or_insert(Outcome::OutputLost(cause));
        }
    }
}
