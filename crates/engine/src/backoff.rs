//! How a thread waits: it spins, then offers its CPU to others, then sleeps.

use std::time::{Duration, Instant};

/// Looks at the channels before the first yield: some tens of microseconds.
const SPINS: u32 = 1000;
/// Waking a sleeper takes so long that it is not worth it for shorter waits.
const YIELDING: Duration = Duration::from_millis(2);

pub(crate) struct Backoff {
    /// None when ranks outnumber CPUs: the awaited one may need this very CPU.
    spins: u32,
    idle: u32,
    since: Option<Instant>,
}

impl Backoff {
    #[inline]
    pub(crate) fn new(crowded: bool) -> Self {
        Self { spins: if crowded { 0 } else { SPINS }, idle: 0, since: None }
    }

    /// Something has moved.
    #[inline]
    pub(crate) fn reset(&mut self) {
        (self.idle, self.since) = (0, None);
    }

    /// Spins once, unless it has spun enough.
    #[inline]
    pub(crate) fn spin(&mut self) -> bool {
        let spinning = self.idle < self.spins;
        if spinning {
            self.idle += 1;
            std::hint::spin_loop();
        }
        spinning
    }

    /// Spins or yields once. When it is time to sleep instead, says how long nothing has moved.
    pub(crate) fn pause(&mut self) -> Option<Duration> {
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
}
