//! The polling back-off of a proxy thread.

use std::time::{Duration, Instant};

/// The thread polls for `POLL_TIME` after its last work, and then sleeps for `SLEEP_TIME` between polls.
const POLL_TIME: Duration = Duration::from_millis(5);
const SLEEP_TIME: Duration = Duration::from_micros(200);

/// How a thread waits for kernels, which cannot wake it.
pub struct ProxyBackoff(Instant);

impl Default for ProxyBackoff {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl ProxyBackoff {
    /// Call it after each poll, with whether that found work.
    pub fn after_poll(&mut self, worked: bool) {
        if worked {
            self.0 = Instant::now();
        } else if self.0.elapsed() < POLL_TIME {
            std::thread::yield_now();
        } else {
            std::thread::sleep(SLEEP_TIME);
        }
    }
}
