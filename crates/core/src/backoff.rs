//! The back-off of a waiting thread: it spins, then yields its CPU, and then sleeps.

use std::time::{Duration, Instant};

/// The number of polls before the first yield. They take some tens of microseconds.
const SPINS: u32 = 1000;
/// How long a thread yields before it sleeps. Waking a sleeper is too slow to be worth it for shorter waits.
const YIELDING: Duration = Duration::from_millis(2);

/// The state of one wait.
pub struct Backoff {
    /// 0 if the node is oversubscribed, because the awaited rank may need this CPU.
    spins: u32,
    idle: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// How long an idle thread sleeps between polls, if it cannot count on being woken.
    pub const POLLING_SLEEP: Duration = Duration::from_micros(200);

    /// A thread on an `oversubscribed` node does not spin.
    #[inline]
    pub fn new(oversubscribed: bool) -> Self {
        Self { spins: if oversubscribed { 0 } else { SPINS }, idle: 0, since: None }
    }

    /// Starts again, after progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.idle, self.since) = (0, None);
    }

    /// Spins once. Returns false if the spins are used up.
    #[inline]
    pub fn spin(&mut self) -> bool {
        let spinning = self.idle < self.spins;
        if spinning {
            self.idle += 1;
            std::hint::spin_loop();
        }
        spinning
    }

    /// Spins or yields once. If it is time to sleep instead, returns how long there has been no progress.
    pub fn pause(&mut self) -> Option<Duration> {
        if self.spin() {
            return None;
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < YIELDING {
            std::thread::yield_now();
            return None;
        }
        Some(waited)
    }

    /// A back-off that does not spin, for a thread that is not on the critical path or shares a core with it.
    pub fn yielding() -> Self {
        Self::new(true)
    }

    /// For a thread that nothing can wake, such as one that waits for a kernel. Call it after each poll, with
    /// whether that made progress.
    pub fn after_poll(&mut self, made_progress: bool) {
        if made_progress {
            self.reset();
        } else if self.pause().is_some() {
            std::thread::sleep(Self::POLLING_SLEEP);
        }
    }
}
