//! The timeout of start-up, its cancellation, and its warnings about late ranks.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allfold_core::{Context, Result, Settings, check_interrupt, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// How often a rank warns that it is still waiting for another.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The longest that start-up sleeps before it checks its [`Deadline`] again.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The conditions under which one rank's start-up gives up.
pub struct Deadline<'a> {
    started: Instant,
    limit: Duration,
    cancel: Option<&'a AtomicBool>,
    cancel_check: Option<CancelCheck<'a>>,
    connect_check: Option<CancelCheck<'a>>,
    warnings: AtomicU64,
}

type CancelCheck<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl<'a> Deadline<'a> {
    /// Starts the clock. Setting `cancel` ends the start-up from another thread.
    pub fn new(settings: &Settings, cancel: Option<&'a AtomicBool>) -> Self {
        Self {
            started: Instant::now(),
            limit: settings.startup_timeout(),
            cancel,
            cancel_check: None,
            connect_check: None,
            warnings: AtomicU64::new(0),
        }
    }

    /// Gives up as soon as `cancel_check` fails.
    #[must_use]
    pub fn abandon_if(self, cancel_check: CancelCheck<'a>) -> Self {
        Self { cancel_check: Some(cancel_check), ..self }
    }

    /// Gives up if `connect_check` fails before the overlay is connected. After that, a rank that has gone
    /// may simply have finished first, and its connections show whether it has.
    #[must_use]
    pub fn abandon_before_connected_if(self, connect_check: CancelCheck<'a>) -> Self {
        Self { connect_check: Some(connect_check), ..self }
    }

    /// As [`check`](Self::check), for a rank that is not yet connected.
    pub(crate) fn check_unconnected(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        self.connect_check.map_or(Ok(()), |connect_check| connect_check()).and_then(|()| self.check(awaited))
    }

    /// Fails if it is time to give up on `awaited`, and otherwise warns once a minute.
    pub fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        ensure!(!self.cancel.is_some_and(|cancel| cancel.load(Relaxed)), Aborted, "start-up was aborted");
        self.cancel_check.map_or(Ok(()), |cancel_check| cancel_check())?;
        let waited = self.started.elapsed();
        check_interrupt(waited)?;
        let limit = self.limit.as_secs_f64();
        ensure!(
            waited < self.limit,
            Timeout,
            "start-up gave up on {} after {limit} s (ALLFOLD_TIMEOUT)",
            awaited()
        );
        let due = waited.as_secs() / WARNING_INTERVAL.as_secs();
        if self.warnings.fetch_max(due, Relaxed) < due {
            allfold_core::warn!(target: "allfold", "start-up has waited {} s for {}", waited.as_secs(), awaited());
        }
        Ok(())
    }
}

/// Sleeps until one of `descriptors` is ready, for at most `timeout`.
pub(crate) fn poll_timeout(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    match poll(descriptors, Timespec::try_from(timeout).ok().as_ref()) {
        Err(Errno::INTR) => Ok(()),
        polled => polled.map(drop).context("wait on a socket"),
    }
}

/// Whether `descriptor` has input now.
pub(crate) fn is_readable(descriptor: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// "rank 3", or "rank 3, rank 5 and 12 more".
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    let named: Vec<String> = ranks.by_ref().take(8).map(|rank| format!("rank {rank}")).collect();
    match ranks.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
