//! Threads that take parts of a long copy or reduction off the calling thread.
//!
//! The program's own threads may be using the same cores. So the caller waits only for parts that a worker has
//! begun, and does any other itself. An idle worker yields its CPU, and soon sleeps.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use allfold_core::Backoff;

use crate::{bind_thread, without_signals};

/// The name of each worker thread.
pub const WORKER_NAME: &str = "allfold-reduce";
/// Handing over fewer bytes takes longer than copying them.
const MIN_PART_BYTES: usize = 8 << 10;
/// Parts begin at multiples of this many elements, so that few cache lines have two writers.
const PART_UNIT: usize = 64;
/// An idle worker spins for this many polls, which bridges the gaps within a call. It then yields until it has
/// been idle for `AWAKE_TIME`.
const SPINS: u32 = 200;
const AWAKE_TIME: Duration = Duration::from_micros(300);

// The states of a slot. The caller posts a part, and either the worker claims it or the caller takes it back.
const EMPTY: u8 = 0;
const POSTED: u8 = 1;
const CLAIMED: u8 = 2;

type Work<'a> = dyn Fn(Range<usize>) + 'a;

#[derive(Default)]
#[repr(align(128))]
struct Slot {
    state: AtomicU8,
    /// The caller's while the slot is `EMPTY`, and the worker's while it is `CLAIMED`.
    part: UnsafeCell<Option<(*const Work<'static>, Range<usize>)>>,
    is_closed: AtomicBool,
}

// SAFETY: `state` passes `part` from thread to thread, and `in_parts` requires work that any thread may do.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

struct Worker {
    slot: Arc<Slot>,
    thread: Thread,
}

/// Worker threads, which end when this is dropped.
pub struct WorkerPool(Mutex<Vec<Worker>>);

impl WorkerPool {
    /// Starts `workers` threads that may run on any of `cpus`, or as many as the system allows.
    pub fn new(workers: usize, cpus: &[usize]) -> Self {
        let start = |_| {
            let slot = Arc::new(Slot::default());
            let (theirs, cpus) = (slot.clone(), cpus.to_vec());
            let builder = thread::Builder::new().name(WORKER_NAME.into());
            let handle = without_signals(|| builder.spawn(move || theirs.serve(&cpus))).ok()?;
            Some(Worker { slot, thread: handle.thread().clone() })
        };
        Self(Mutex::new((0..workers).map_while(start).collect()))
    }

    #[inline(never)]
    unsafe fn split(&self, count: usize, width: usize, work: &Work<'_>) {
        // Another thread is using the workers.
        let Ok(workers) = self.0.try_lock() else { return work(0..count) };
        let parts = (count * width / MIN_PART_BYTES).clamp(1, workers.len() + 1);
        let each = count.div_ceil(parts).next_multiple_of(PART_UNIT);
        let part = |index: usize| count.min(index * each)..count.min((index + 1) * each);
        // SAFETY: only the lifetime changes. Each slot is empty again before this function returns.
        let erased = unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) };
        for (index, Worker { slot, .. }) in workers[..parts - 1].iter().enumerate() {
            // SAFETY: the slot is empty, and this thread holds the lock.
            unsafe { *slot.part.get() = Some((erased, part(index + 1))) };
            // Pairs with the Acquire in `Slot::serve`.
            slot.state.store(POSTED, Release);
        }
        work(part(0));
        for (index, Worker { slot, thread }) in workers[..parts - 1].iter().enumerate() {
            let is_unclaimed = slot.state.load(Relaxed) == POSTED;
            if is_unclaimed && slot.state.compare_exchange(POSTED, EMPTY, Relaxed, Relaxed).is_ok() {
                thread.unpark();
                work(part(index + 1));
            }
        }
        let mut backoff = Backoff::new(false);
        // Pairs with the Release in `Slot::serve`.
        while workers[..parts - 1].iter().any(|worker| worker.slot.state.load(Acquire) != EMPTY) {
            backoff.after_poll(false);
        }
    }
}

/// Calls `work` on ranges that together cover `count` elements of `width` bytes. With a `pool`, several threads
/// do so at once.
///
/// # Safety
/// Any threads may call `work` at the same time on disjoint ranges, and it does not panic.
#[inline(always)]
pub unsafe fn in_parts(pool: Option<&WorkerPool>, count: usize, width: usize, work: impl Fn(Range<usize>)) {
    match pool {
        // SAFETY: the caller guarantees that `work` can run on other threads.
        Some(pool) => unsafe { pool.split(count, width, &work) },
        None => work(0..count),
    }
}

impl Slot {
    fn serve(&self, cpus: &[usize]) {
        // The thread that started this one may since have been bound to a single core.
        let _ = bind_thread(cpus);
        let (mut polls, mut idle_since) = (0, None);
        while !self.is_closed.load(Relaxed) {
            let is_posted = self.state.load(Relaxed) == POSTED;
            if is_posted && self.state.compare_exchange(POSTED, CLAIMED, Acquire, Relaxed).is_ok() {
                // SAFETY: the slot is claimed, and the caller keeps the work alive until it is empty.
                unsafe {
                    if let Some((work, range)) = (*self.part.get()).clone() {
                        (*work)(range);
                    }
                }
                self.state.store(EMPTY, Release);
                (polls, idle_since) = (0, None);
            } else if polls < SPINS {
                polls += 1;
                std::hint::spin_loop();
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < AWAKE_TIME {
                thread::yield_now();
            } else {
                thread::park();
                (polls, idle_since) = (0, None);
            }
        }
    }
}

impl Drop for WorkerPool {
    /// It does not wait, since a forked child has none of the threads.
    fn drop(&mut self) {
        for Worker { slot, thread } in self.0.get_mut().into_iter().flatten() {
            slot.is_closed.store(true, Relaxed);
            thread.unpark();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;
    use crate::allowed_cpus;

    #[test]
    fn every_element_is_handled_once_by_callers_that_share_a_pool() {
        let pool = WorkerPool::new(3, &allowed_cpus());
        let call_repeatedly = || {
            for count in [0, 1, 4096, 4097, 6200, 100_003].repeat(30) {
                let visits: Vec<AtomicU8> = (0..count).map(|_| AtomicU8::new(0)).collect();
                let visit =
                    |range: Range<usize>| visits[range].iter().for_each(|it| _ = it.fetch_add(1, Relaxed));
                // SAFETY: it only touches atomics.
                unsafe { in_parts(Some(&pool), count, 4, visit) };
                assert!(visits.iter().all(|it| it.load(Relaxed) == 1), "{count}");
            }
        };
        thread::scope(|threads| {
            threads.spawn(call_repeatedly);
            call_repeatedly();
        });
    }

    #[test]
    fn a_sleeping_worker_is_woken_and_takes_parts() {
        let (pool, by_worker) = (WorkerPool::new(1, &allowed_cpus()), AtomicUsize::new(0));
        thread::sleep(100 * AWAKE_TIME);
        let work = |_| {
            thread::sleep(AWAKE_TIME / 10);
            by_worker.fetch_add(usize::from(thread::current().name() == Some(WORKER_NAME)), Relaxed);
        };
        for _ in (0..100_000).take_while(|_| by_worker.load(Relaxed) == 0) {
            // SAFETY: it only touches an atomic.
            unsafe { in_parts(Some(&pool), 1 << 20, 1, work) };
        }
        assert!(by_worker.into_inner() > 0);
    }
}
