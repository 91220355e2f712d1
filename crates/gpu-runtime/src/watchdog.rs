//! Times the waits of kernels, which have no thread of their own on the host.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allfold_bootstrap::{Registration, WARNING_INTERVAL, watch};
use allfold_coll::raw::Health;
use allfold_core::sync::lock;
use allfold_core::{Context, Result, Settings, error};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::supervise;

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Calls a check ten times a second, on the helper thread.
pub struct Watchdog {
    _watch: Registration,
    _timer: Arc<OwnedFd>,
}

impl Watchdog {
    /// An error or a panic of `check`, which must not block, fails `health`. The calls stop once one fails
    /// that began after `health` had failed.
    pub fn new(
        health: Arc<Health>,
        check: impl FnMut(&mut WaitTimer) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Arc::new(timerfd_create(TimerfdClockId::Monotonic, flags).context("make a timer")?);
        let period = Itimerspec { it_interval: TICK, it_value: TICK };
        timerfd_settime(&timer, TimerfdTimerFlags::empty(), &period).context("start a timer")?;
        let wait_timer =
            WaitTimer { since: Instant::now(), warnings: 0, timeout: Settings::from_env()?.timeout };
        let (ticks, state) = (timer.clone(), Mutex::new((check, wait_timer)));
        let watch = watch(&timer, move || {
            let _ = rustix::io::read(&ticks, &mut [0; 8]);
            let (check, wait_timer) = &mut *lock(&state);
            let was_healthy = health.failure().is_none();
            supervise("watchdog", &[&health], || check(wait_timer)) || was_healthy
        })?;
        Ok(Self { _watch: watch, _timer: timer })
    }
}

/// Times a kernel's wait.
pub struct WaitTimer {
    since: Instant,
    warnings: u64,
    timeout: Option<Duration>,
}

impl WaitTimer {
    /// Restarts the timer: the wait is over, or there is none.
    pub fn restart(&mut self) {
        (self.since, self.warnings) = (Instant::now(), 0);
    }

    /// Warns each minute that `who` waits for `whom`, and fails at `ALLFOLD_TIMEOUT`.
    pub fn check(&mut self, who: &str, whom: &str) -> Result<()> {
        let waited = self.since.elapsed();
        if let Some(limit) = self.timeout.filter(|&limit| waited >= limit).map(|limit| limit.as_secs_f64()) {
            return Err(error!(Timeout, "{who} gave up on {whom} after {limit} s (ALLFOLD_TIMEOUT)"));
        }
        if waited.as_secs() / WARNING_INTERVAL.as_secs() > self.warnings {
            self.warnings += 1;
            allfold_core::warn!(target: "allfold", "{who} has waited {} s for {whom}", waited.as_secs());
        }
        Ok(())
    }
}
