//! How long start-up waits, and what it says meanwhile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allfold_base::{Context, Result, Settings, ensure};
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

/// How often a wait for a late rank says so.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The longest that start-up sleeps before it looks at its [`Patience`] again.
pub(crate) const SLICE: Duration = Duration::from_millis(50);

/// The limit on one rank's start-up.
pub struct Patience<'a> {
    started: Instant,
    limit: Duration,
    cancel: Option<&'a AtomicBool>,
    hopeless: Option<Doubt<'a>>,
    gone: Option<Doubt<'a>>,
    warnings: AtomicU64,
}

type Doubt<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl<'a> Patience<'a> {
    /// Starts the clock. Setting `cancel` ends the start-up from another thread.
    pub fn new(settings: &Settings, cancel: Option<&'a AtomicBool>) -> Self {
        Self {
            started: Instant::now(),
            limit: settings.startup_timeout(),
            cancel,
            hopeless: None,
            gone: None,
            warnings: AtomicU64::new(0),
        }
    }

    /// For a start-up in mid-job, where a late rank is an error only if `ALLFOLD_TIMEOUT` says so.
    pub fn in_mid_job(settings: &Settings) -> Self {
        Self { limit: settings.timeout.unwrap_or(Duration::MAX), ..Self::new(settings, None) }
    }

    /// Gives up as soon as `hopeless` fails.
    #[must_use]
    pub fn unless(self, hopeless: Doubt<'a>) -> Self {
        Self { hopeless: Some(hopeless), ..self }
    }

    /// Gives up if `gone` fails while the ranks connect. Later, one that has gone may merely have
    /// finished first, and its connections tell which.
    #[must_use]
    pub fn unless_gone(self, gone: Doubt<'a>) -> Self {
        Self { gone: Some(gone), ..self }
    }

    /// As [`check`](Self::check), for a rank that is not yet connected.
    pub(crate) fn check_unconnected(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        self.gone.map_or(Ok(()), |gone| gone()).and_then(|()| self.check(awaited))
    }

    /// Fails if it is time to give up on `awaited`, and otherwise warns once a minute.
    pub fn check(&self, awaited: impl FnOnce() -> String) -> Result<()> {
        ensure!(!self.cancel.is_some_and(|cancel| cancel.load(Relaxed)), Aborted, "start-up was aborted");
        self.hopeless.map_or(Ok(()), |hopeless| hopeless())?;
        let waited = self.started.elapsed();
        let limit = self.limit.as_secs_f64();
        ensure!(
            waited < self.limit,
            Timeout,
            "start-up gave up on {} after {limit} s (ALLFOLD_TIMEOUT)",
            awaited()
        );
        let due = waited.as_secs() / WARNING_INTERVAL.as_secs();
        if self.warnings.fetch_max(due, Relaxed) < due {
            allfold_base::warn!(target: "allfold", "start-up has waited {} s for {}", waited.as_secs(), awaited());
        }
        Ok(())
    }
}

/// Sleeps until one of `descriptors` is ready, for at most `timeout`.
pub(crate) fn doze(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    match poll(descriptors, Timespec::try_from(timeout).ok().as_ref()) {
        Err(Errno::INTR) => Ok(()),
        polled => polled.map(drop).context("wait on a socket"),
    }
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
