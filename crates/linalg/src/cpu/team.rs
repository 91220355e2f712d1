//! A rank's threads. The calling thread is number 0, because it alone drives communication.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use allfold_base::{Context, Result};

/// How long an idle thread stays awake, to bridge the gaps between the steps of an algorithm.
const PATIENCE: Duration = Duration::from_micros(300);

/// Where one thread runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Seat {
    /// Empty if it may run anywhere.
    pub(super) cpus: Vec<usize>,
    pub(super) numa_node: usize,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct Mailbox {
    job: AtomicPtr<()>,
    closed: AtomicBool,
}

pub(super) struct Team {
    workers: Vec<(Arc<Mailbox>, JoinHandle<()>)>,
    /// For each thread, its NUMA node's number among those that the team uses.
    domains: Vec<usize>,
    /// A mailbox holds one job, so only one thread may hand out work.
    not_sync: PhantomData<std::cell::Cell<()>>,
}

impl Team {
    /// Starts a thread for each seat but the first, which is the caller's.
    pub(super) fn new(seats: &[Seat]) -> Result<Self> {
        let mut nodes: Vec<usize> = seats.iter().map(|seat| seat.numa_node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let domains = seats.iter().map(|seat| nodes.partition_point(|&node| node < seat.numa_node));
        let mut team = Self { workers: Vec::new(), domains: domains.collect(), not_sync: PhantomData };
        for (index, seat) in seats.iter().enumerate().skip(1) {
            let mailbox = Arc::new(Mailbox::default());
            let (theirs, cpus) = (mailbox.clone(), seat.cpus.clone());
            let builder = thread::Builder::new().name(format!("allfold-blas-{index}"));
            let handle = builder.spawn(move || serve(&theirs, index, &cpus)).context("start a thread")?;
            team.workers.push((mailbox, handle));
        }
        Ok(team)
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
        for (mailbox, handle) in &self.workers[..threads - 1] {
            // Release: pairs with the worker's Acquire in `serve`.
            mailbox.job.store(ptr::from_ref(&job).cast_mut().cast(), Ordering::Release);
            handle.thread().unpark();
        }
        or_abort(lead);
        // Acquire: pairs with each worker's Release in `serve`.
        wait_until(|| job.unfinished.load(Ordering::Acquire) == 0);
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        for (mailbox, handle) in self.workers.drain(..) {
            mailbox.closed.store(true, Ordering::Relaxed);
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

fn serve(mailbox: &Mailbox, index: usize, cpus: &[usize]) {
    if !cpus.is_empty() {
        super::bind(cpus);
    }
    let mut idle_since = Instant::now();
    while !mailbox.closed.load(Ordering::Relaxed) {
        // SAFETY: `run` keeps a job that it has posted alive until `unfinished` falls to 0.
        if let Some(job) = unsafe { mailbox.job.load(Ordering::Acquire).cast::<Job<'_>>().as_ref() } {
            mailbox.job.store(ptr::null_mut(), Ordering::Relaxed);
            or_abort(|| (job.work)(index));
            job.unfinished.fetch_sub(1, Ordering::Release);
            idle_since = Instant::now();
        } else if idle_since.elapsed() < PATIENCE {
            thread::yield_now();
        } else {
            thread::park();
        }
    }
}

/// Unwinding would free what other threads are using, or leave them at a barrier for ever.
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

/// A barrier for waits too short to sleep through.
pub(super) struct Barrier {
    threads: usize,
    arrivals: Line,
    /// The number of barriers passed.
    passed: Line,
}

#[repr(align(128))]
#[derive(Default)]
struct Line(AtomicUsize);

impl Barrier {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, arrivals: Line::default(), passed: Line::default() }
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
