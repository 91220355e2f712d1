//! The pace of a thread that serves kernels.

use std::time::{Duration, Instant};

/// How long the thread stays awake after its last work, and how long it then sleeps between looks.
const ALERT: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_micros(200);

/// How a thread waits for kernels, which cannot wake it.
pub struct Alertness(Instant);

impl Default for Alertness {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl Alertness {
    /// Ends a turn, in which the thread found work or not.
    pub fn rest(&mut self, worked: bool) {
        if worked {
            self.0 = Instant::now();
        } else if self.0.elapsed() < ALERT {
            std::thread::yield_now();
        } else {
            std::thread::sleep(NAP);
        }
    }
}
