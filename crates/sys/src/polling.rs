//! The back-off of a thread that polls on behalf of others, such as a GPU's proxy thread.
//!
//! Those others often spin while they wait for it. If the scheduler wakes it on the CPU of one of them, then each
//! yield costs a time slice, until the load is balanced some tens of milliseconds later. So a thread that has lost a
//! time slice moves itself to the idlest CPU.

use std::time::{Duration, Instant};

use allfold_core::Backoff;

use crate::{allowed_cpus, bind_thread, without_signals};

/// A yield that takes this long has given the CPU to a thread that does not yield.
const LOST_SLICE: Duration = Duration::from_micros(500);
/// The time from one move to the next doubles up to this, since on a crowded node no CPU is idle.
const LONGEST_INTERVAL: Duration = Duration::from_millis(128);
/// The longest wait for the thread that finds the idlest CPU.
const PROBE_TIME: Duration = Duration::from_millis(1);

/// The state of a polling loop.
pub struct PollingBackoff {
    backoff: Backoff,
    last_move: Instant,
    interval: Duration,
}

impl Default for PollingBackoff {
    fn default() -> Self {
        Self { backoff: Backoff::yielding(), last_move: Instant::now(), interval: Duration::ZERO }
    }
}

impl PollingBackoff {
    /// Puts off sleeping, because work is about to come.
    pub fn stay_awake(&mut self) {
        self.backoff.reset();
    }

    /// Call it after each poll, with whether that made progress, and whether a call is waiting for this thread. If it
    /// sleeps, [`unpark`](std::thread::Thread::unpark) wakes it.
    pub fn after_poll(&mut self, made_progress: bool, is_awaited: bool) {
        if made_progress {
            return self.backoff.reset();
        }
        let start = Instant::now();
        if self.backoff.pause().is_some() {
            std::thread::park_timeout(Backoff::POLLING_SLEEP);
        }
        let since_move = start - self.last_move;
        if is_awaited && start.elapsed() > LOST_SLICE && since_move >= self.interval {
            move_to_idlest_cpu();
            let has_helped = since_move > 4 * self.interval + LONGEST_INTERVAL / 16;
            self.interval = if has_helped {
                Duration::ZERO
            } else {
                (2 * self.interval).clamp(LOST_SLICE, LONGEST_INTERVAL)
            };
            self.last_move = Instant::now();
        }
    }
}

/// The kernel searches all CPUs of the mask only for a new thread. So one is started to find out where it runs.
fn move_to_idlest_cpu() {
    let probe = without_signals(|| std::thread::Builder::new().spawn(rustix::thread::sched_getcpu));
    let Ok(probe) = probe else { return };
    // A new thread can wait for the dynamic loader's lock, whose holder may be waiting for this one.
    let start = Instant::now();
    while !probe.is_finished() {
        if start.elapsed() > PROBE_TIME {
            return;
        }
        std::thread::sleep(PROBE_TIME / 50);
    }
    if let Ok(cpu) = probe.join() {
        let mask = allowed_cpus();
        let _ = bind_thread(&[cpu]).and_then(|()| bind_thread(&mask));
    }
}

#[test]
fn a_move_leaves_the_mask_as_it_was() {
    let mask = allowed_cpus();
    move_to_idlest_cpu();
    assert_eq!(allowed_cpus(), mask);
}
