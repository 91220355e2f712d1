//! A fork-join thread pool. The calling thread is thread 0, because it alone progresses communication.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use allfold_core::{Context, Result};

/// How long an idle worker spins before it parks. This bridges the gaps between the steps of an algorithm.
const SPIN_TIME: Duration = Duration::from_micros(300);

/// The CPUs that one thread is bound to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoreBinding {
    /// Empty if the thread is not bound.
    pub cpus: Vec<usize>,
    /// The NUMA node of those CPUs.
    pub numa_node: usize,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct WorkerSlot {
    job: AtomicPtr<()>,
    closed: AtomicBool,
}

pub(super) struct ThreadPool {
    workers: Vec<(Arc<WorkerSlot>, JoinHandle<()>)>,
    /// For each thread, the index of its NUMA node among those that the pool uses.
    domains: Vec<usize>,
    /// A worker's slot holds one job, so only one thread may submit work.
    not_sync: PhantomData<std::cell::Cell<()>>,
}

impl ThreadPool {
    /// Starts a thread for each binding but the first, which is the caller's.
    pub(super) fn new(bindings: &[CoreBinding]) -> Result<Self> {
        let mut nodes: Vec<usize> = bindings.iter().map(|binding| binding.numa_node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let domains = bindings.iter().map(|binding| nodes.partition_point(|&node| node < binding.numa_node));
        let mut pool = Self { workers: Vec::new(), domains: domains.collect(), not_sync: PhantomData };
        for (index, binding) in bindings.iter().enumerate().skip(1) {
            let slot = Arc::new(WorkerSlot::default());
            let (theirs, cpus) = (slot.clone(), binding.cpus.clone());
            let builder = thread::Builder::new().name(format!("allfold-blas-{index}"));
            let handle =
                builder.spawn(move || worker_loop(&theirs, index, &cpus)).context("start a thread")?;
            pool.workers.push((slot, handle));
        }
        Ok(pool)
    }

    pub(super) fn len(&self) -> usize {
        self.domains.len()
    }

    pub(super) fn domains(&self) -> &[usize] {
        &self.domains
    }

    /// Runs `lead` here and `work(i)` on each other thread below `threads`, and waits for them.
    pub(super) fn run(&self, threads: usize, lead: impl FnOnce(), work: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            return lead();
        }
        let job = Job { work, unfinished: AtomicUsize::new(threads - 1) };
        for (slot, handle) in &self.workers[..threads - 1] {
            // Release: pairs with the worker's Acquire in `worker_loop`.
            slot.job.store(ptr::from_ref(&job).cast_mut().cast(), Ordering::Release);
            handle.thread().unpark();
        }
        or_abort(lead);
        // Acquire: pairs with each worker's Release in `worker_loop`.
        wait_until(|| job.unfinished.load(Ordering::Acquire) == 0);
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        for (slot, handle) in self.workers.drain(..) {
            slot.closed.store(true, Ordering::Relaxed);
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

fn worker_loop(slot: &WorkerSlot, index: usize, cpus: &[usize]) {
    if !cpus.is_empty() {
        super::bind(cpus);
    }
    let mut idle_since = Instant::now();
    while !slot.closed.load(Ordering::Relaxed) {
        // SAFETY: `run` keeps a job that it has posted alive until `unfinished` falls to 0.
        if let Some(job) = unsafe { slot.job.load(Ordering::Acquire).cast::<Job<'_>>().as_ref() } {
            slot.job.store(ptr::null_mut(), Ordering::Relaxed);
            or_abort(|| (job.work)(index));
            job.unfinished.fetch_sub(1, Ordering::Release);
            idle_since = Instant::now();
        } else if idle_since.elapsed() < SPIN_TIME {
            thread::yield_now();
        } else {
            thread::park();
        }
    }
}

/// Aborts on a panic. Unwinding would free what other threads are using, or leave them at a barrier for ever.
fn or_abort(work: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(work)).is_err() {
        std::process::abort();
    }
}

fn wait_until(ready: impl Fn() -> bool) {
    let mut spins = 0;
    while !ready() {
        spins += 1;
        if spins < 200 { hint::spin_loop() } else { thread::yield_now() }
    }
}

/// A spinning barrier, for waits that are too short to sleep.
pub(super) struct Barrier {
    threads: usize,
    arrivals: PaddedCounter,
    /// The number of barriers passed.
    passed: PaddedCounter,
}

#[repr(align(128))]
#[derive(Default)]
struct PaddedCounter(AtomicUsize);

impl Barrier {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, arrivals: PaddedCounter::default(), passed: PaddedCounter::default() }
    }

    pub(super) fn wait(&self) {
        // AcqRel: the last to arrive sees what all the others wrote.
        let arrival = self.arrivals.0.fetch_add(1, Ordering::AcqRel);
        let number = arrival / self.threads + 1;
        if arrival + 1 == number * self.threads {
            // Release: pairs with the Acquire below.
            self.passed.0.store(number, Ordering::Release);
        } else {
            wait_until(|| self.passed.0.load(Ordering::Acquire) >= number);
        }
    }
}
