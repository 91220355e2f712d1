//! One rank's progress engine for one communicator: it starts operations, and waits for them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use allfold_bootstrap::Topology;
use allfold_core::sync::lock;
use allfold_core::{Backoff, Error, Result, Settings, check_interrupt};
use allfold_transport::{Channels, MatchTag, Net, RingHolder, ShmContext, ZeroCopy};
use rustc_hash::FxHashMap;

use crate::formation::{Membership, Reservation};
use crate::queue::{Attempt, Pending, Queue, Sequence};
use crate::recovery::Ancestry;
use crate::related::RelatedComms;
use crate::scratch::Scratch;
use crate::stall::{Awaited, StallDetector};
use crate::task::Fault;
use crate::trace::Trace;
use crate::{CollArgs, Health, Runtime, Schedule, Signature, active_engines, mismatch};

/// The longest sleep while other communicators have pending requests. Their peers may be unable to wake this thread.
const SHORT_SLEEP: Duration = Duration::from_micros(200);
/// The longest sleep while waiting for a put from the same node. That is a plain store, which wakes nobody.
const LONGEST_POLLING_SLEEP: Duration = Duration::from_millis(1);

/// Runs a communicator's operations. Any thread may call it.
pub struct Engine {
    queue: Mutex<Queue>,
    health: Arc<Health>,
    topology: Arc<Topology>,
    pub(crate) shm: Arc<ShmContext>,
    pub(crate) net: Option<Arc<Net>>,
    related: OnceLock<RelatedComms>,
    pub(crate) ancestry: OnceLock<Ancestry>,
    /// How often this rank has formed each [group](Self::open_group), by a digest of its members and tag.
    pub(crate) groups_formed: Mutex<FxHashMap<u64, u64>>,
    /// The latest collective that [`confirm_last_call`](Self::confirm_last_call) has been called for.
    pub(crate) confirmed_call: AtomicU64,
    has_left: AtomicBool,
    /// Whether it is on the [`active_engines`] list. Changes only while `queue` is locked.
    is_active: AtomicBool,
}

/// An operation that has been started. Dropping it waits for it.
#[must_use = "dropping a request waits for it"]
pub struct Request {
    /// `None` once it is complete.
    pending: Option<(Arc<Engine>, Sequence)>,
    /// Since when calls of `test` have seen no progress.
    stalled: Option<Box<(Instant, StallDetector)>>,
}

/// A collective from [`Engine::record_call`]: its number, its signature, and the digest of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordedCall(MatchTag);

/// The outcome of one poll of a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Poll {
    Complete,
    /// Not complete, but something has made progress.
    Progressed,
    Idle,
}

impl Engine {
    /// Opens the communicator that this rank has made `reservation` for.
    pub(crate) fn open(reservation: Reservation, membership: Membership) -> Result<Arc<Self>> {
        let Reservation { runtime, id, slot, net } = reservation;
        let Membership { job_ranks, topology, slots, is_forming } = membership;
        let slots = topology
            .local_ranks()
            .iter()
            .zip(slots)
            .map(|(&rank, index)| runtime.slot_of(job_ranks[rank], index));
        let shm = ShmContext::open(slot, slots.collect(), &topology)?;
        let net = net
            .filter(|_| topology.node_count() > 1)
            .map(|net| Net::open(net, job_ranks.clone(), topology.clone(), shm.clone(), is_forming));
        let trace = runtime.settings.trace.as_ref().map(|path| Trace::new(path, &topology)).transpose()?;
        let engine = Arc::new_cyclic(|weak: &Weak<Self>| {
            let channels = Channels::new(topology.clone(), shm.clone(), net.clone(), weak.clone());
            let scratch = Scratch::new(runtime.scratch.clone());
            Self {
                queue: Mutex::new(Queue::new(
                    channels,
                    shm.clone(),
                    topology.size(),
                    scratch,
                    runtime.workers.clone(),
                    trace,
                )),
                health: Health::new(runtime, id, topology.clone(), job_ranks, shm.clone(), net.clone()),
                topology,
                shm,
                net,
                related: OnceLock::new(),
                ancestry: OnceLock::new(),
                groups_formed: Mutex::default(),
                confirmed_call: AtomicU64::new(0),
                has_left: AtomicBool::new(false),
                is_active: AtomicBool::new(false),
            }
        });
        engine.runtime().register(id, &engine);
        Ok(engine)
    }

    /// The runtime of its job.
    #[inline]
    pub fn runtime(&self) -> &Arc<Runtime> {
        self.health.runtime()
    }

    /// The settings of its job.
    pub fn settings(&self) -> &Settings {
        &self.runtime().settings
    }

    /// Marks this new engine as an internal communicator of `parent`. Both must use the same user ranks.
    pub(crate) fn make_internal_to(&self, parent: &Self) {
        self.related.get_or_init(|| parent.related().clone()).add(&self.shm, &self.health);
    }

    pub(crate) fn related(&self) -> &RelatedComms {
        self.related.get_or_init(|| RelatedComms::new(&self.shm, &self.health))
    }

    /// Where the ranks are.
    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Whether the communicator has failed.
    #[inline]
    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// The transports in use, in words.
    pub fn transports(&self) -> String {
        let far = self.net.as_ref().map(|net| net.description().to_owned());
        let shares = far.is_none() || self.topology.node_count() < self.topology.size();
        shares.then(|| "shared memory".to_owned()).into_iter().chain(far).collect::<Vec<_>>().join(" and ")
    }

    /// The transport between nodes, if there are several.
    pub fn net(&self) -> Option<&Arc<Net>> {
        self.net.as_ref()
    }

    /// Whether the nodes are joined by more than TCP.
    pub fn has_rdma(&self) -> bool {
        self.net.as_ref().is_some_and(|net| net.is_rdma())
    }

    /// Polls the network, if there is one, and returns whether that may have helped.
    #[inline]
    fn poll_network(&self) -> bool {
        self.net.as_ref().is_some_and(|net| net.poll())
    }

    #[inline]
    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }

    /// Runs an operation to completion. `plan` is called only if its schedule is not cached.
    ///
    /// # Safety
    /// The buffers are as large as the schedule assumes. Until the operation is complete, nothing else writes
    /// them or reads the output.
    #[inline]
    pub unsafe fn run(&self, args: &CollArgs, plan: impl FnOnce() -> Schedule) -> Result<()> {
        self.health.check()?;
        let mut queue = self.queue();
        let mut backoff = Backoff::new(self.topology.is_oversubscribed());
        // SAFETY: the caller guarantees the buffers until the operation is complete, and this returns only
        // then.
        unsafe {
            let pending = match queue.try_fast_path(args, || backoff.spin()) {
                Attempt::Finished => return Ok(()),
                Attempt::Begun(pending) => pending,
                Attempt::NotBegun => queue.submit(args, plan, ZeroCopy::Auto),
            };
            self.run_blocking(queue, pending, backoff)
        }
    }

    /// Runs a submitted operation to completion.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn run_blocking(
        &self,
        mut queue: MutexGuard<'_, Queue>,
        mut pending: Pending,
        mut backoff: Backoff,
    ) -> Result<()> {
        let mut turns = 0u32;
        // If no other request is pending, a short wait does not need the queue.
        while queue.is_idle() {
            // Waking peers takes a memory fence, which stalls until our stores are visible. So it is done
            // only now and then.
            turns = turns.wrapping_add(1);
            if turns.is_multiple_of(16) {
                queue.channels.notify();
            }
            // SAFETY: the caller guarantees the buffers until the operation is complete.
            match unsafe { queue.advance(&mut pending) } {
                Err(fault) => return Err(self.fail_and_cancel(&mut queue, fault)),
                Ok(_) if pending.is_finished() => {
                    queue.retire(pending);
                    queue.channels.notify();
                    return Ok(());
                }
                Ok(true) => backoff.reset(),
                Ok(false) if self.poll_network() => {}
                Ok(false) if backoff.spin() => {}
                Ok(false) => break,
            }
        }
        let sequence = pending.sequence;
        queue.channels.notify();
        queue.enqueue(pending);
        drop(queue);
        self.wait(sequence, backoff)
    }

    /// Starts an operation without waiting for it.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The operation is complete when the request says so, or has been dropped.
    pub unsafe fn start(
        self: &Arc<Self>,
        args: &CollArgs,
        plan: impl FnOnce() -> Schedule,
    ) -> Result<Request> {
        self.health.check()?;
        let mut queue = self.queue();
        let pending = queue.submit(args, plan, ZeroCopy::Prefer);
        // SAFETY: the caller guarantees the buffers until the request is complete.
        unsafe { self.begin(&mut queue, pending) }
    }

    /// Counts a collective that the caller carries out itself, with [`start_within`](Self::start_within) or on another
    /// communicator. This sends nothing, but ranks that disagree on it find that out as for any other collective.
    /// No collective may be pending.
    pub fn record_call(&self, signature: &Signature) -> RecordedCall {
        RecordedCall(self.queue().record(signature))
    }

    /// Starts a send or a receive that is part of `call`, and matches only a message of the same call.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn start_within(self: &Arc<Self>, call: RecordedCall, args: &CollArgs) -> Result<Request> {
        self.health.check()?;
        let mut queue = self.queue();
        let pending = queue.submit(args, || Schedule::point_to_point(&args.signature), ZeroCopy::Prefer);
        // SAFETY: the caller guarantees the buffer until the request is complete.
        unsafe { self.begin(&mut queue, pending.with_tag(call.0)) }
    }

    /// Polls a submitted operation once, and queues it unless that has completed it.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    unsafe fn begin(self: &Arc<Self>, queue: &mut Queue, mut pending: Pending) -> Result<Request> {
        let sequence = pending.sequence;
        // SAFETY: the caller guarantees the buffers until the request is complete.
        unsafe { queue.advance(&mut pending) }.map_err(|fault| self.fail_and_cancel(queue, fault))?;
        queue.channels.notify();
        if pending.is_finished() {
            queue.retire(pending);
            return Ok(Request { pending: None, stalled: None });
        }
        queue.enqueue(pending);
        if !self.is_active.swap(true, Relaxed) {
            active_engines::register(self);
        }
        Ok(Request { pending: Some((self.clone(), sequence)), stalled: None })
    }

    /// Fails the communicator, cancels all operations so that no buffer is in use, and returns the first
    /// cause.
    #[cold]
    pub(crate) fn fail_and_cancel(&self, queue: &mut Queue, fault: Fault) -> Error {
        let cause = match fault {
            Fault::Failed(cause) => self.topology.local_error(cause),
            Fault::TagMismatch(mismatch) => mismatch::explain(self, queue, &mismatch),
        };
        self.health.fail(&cause);
        if let Some(net) = &self.net {
            net.cancel();
        }
        queue.cancel_all();
        self.health.check().err().unwrap_or(cause)
    }

    /// Polls the network and every pending operation once, and returns whether any made progress.
    fn progress_all(&self, queue: &mut Queue) -> Result<bool> {
        let arrived = self.poll_network();
        // Data that has arrived is still valid after a failure, and may be enough to complete the operation.
        let moved = queue.progress_all().and_then(|moved| Ok(moved || self.health.check().map(|()| false)?));
        let moved = moved.map_err(|fault| self.fail_and_cancel(queue, fault))?;
        if moved {
            // The operation may belong to another thread, which may be asleep.
            self.shm.wake();
        }
        Ok(moved || arrived)
    }

    /// Polls once, for a thread that is waiting on another engine. Returns whether requests are still
    /// pending.
    pub(crate) fn try_progress(&self, moved: &mut bool) -> bool {
        if self.shm.is_inherited() {
            return false;
        }
        let Ok(mut queue) = self.queue.try_lock() else { return true };
        *moved |= self.progress_all(&mut queue).unwrap_or(true);
        self.is_active.store(!queue.is_idle(), Relaxed);
        !queue.is_idle()
    }

    /// Polls this engine and the other active ones once, for the operation `sequence`.
    fn poll(&self, sequence: Sequence) -> Result<Poll> {
        let mut queue = self.queue();
        let moved = if queue.is_finished(sequence) { Ok(false) } else { self.progress_all(&mut queue) };
        if queue.is_finished(sequence) {
            return Ok(Poll::Complete);
        }
        drop(queue);
        let moved = moved? | (self.others_active() && active_engines::drive(Some(self)));
        Ok(if moved { Poll::Progressed } else { Poll::Idle })
    }

    /// As `MPI_Iprobe` from any source: makes progress once, and returns the next send of each rank for which no
    /// receive has been started. Its root is the sender.
    pub fn probe(&self) -> Result<Vec<Signature>> {
        let mut queue = self.queue();
        self.progress_all(&mut queue)?;
        Ok(queue.unexpected_sends())
    }

    fn others_active(&self) -> bool {
        active_engines::has_others(self.is_active.load(Relaxed))
    }

    /// Fails the communicator if the operation `sequence`, which has stalled for `waited`, can never
    /// complete.
    fn check_stall(&self, detector: &mut StallDetector, sequence: Sequence, waited: Duration) -> Result<()> {
        if !detector.is_due(waited) {
            return Ok(());
        }
        self.check_interrupt(waited)?;
        let mut queue = self.queue();
        let verdict = detector.check_operation(self, &mut queue, sequence, waited);
        verdict.map_err(|cause| self.fail_and_cancel(&mut queue, cause.into()))
    }

    /// Fails the communicator if the program has interrupted this thread's wait.
    fn check_interrupt(&self, waited: Duration) -> Result<()> {
        check_interrupt(waited).map_err(|cause| {
            let cause = self.topology.peer_error(self.topology.rank(), cause.kind(), "was interrupted");
            self.fail_and_cancel(&mut self.queue(), cause.into())
        })
    }

    fn wait(&self, sequence: Sequence, backoff: Backoff) -> Result<()> {
        self.wait_loop(
            backoff,
            Duration::MAX,
            || self.poll(sequence),
            |detector, waited| self.check_stall(detector, sequence, waited),
        )
    }

    /// Waits until `is_ready` returns true, and makes progress on all requests meanwhile. The condition may
    /// be met by a plain store of another rank. `call` and `awaited` are for diagnosing a stall.
    #[inline]
    pub fn wait_until(&self, call: &str, awaited: Awaited, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let mut backoff = Backoff::new(self.topology.is_oversubscribed());
        while !is_ready() {
            if !self.poll_network() && !backoff.spin() {
                return self.wait_long(call, awaited, backoff, &mut is_ready);
            }
        }
        Ok(())
    }

    /// For a program that polls in a loop: polls the network, and yields the CPU if the node is
    /// oversubscribed.
    #[inline]
    pub fn progress_or_yield(&self) -> Result<()> {
        if !self.poll_network() && self.topology.is_oversubscribed() {
            std::thread::yield_now();
        }
        self.health.check()
    }

    #[cold]
    fn wait_long(
        &self,
        call: &str,
        awaited: Awaited,
        backoff: Backoff,
        is_ready: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let poll = || {
            // Progress on other traffic does not bring this wait nearer its end, so it is not reported.
            self.poll_network();
            if active_engines::has_others(false) {
                active_engines::drive(None);
            }
            let failure = self.health.check();
            if is_ready() { Ok(Poll::Complete) } else { failure.map(|()| Poll::Idle) }
        };
        let check_stall = |detector: &mut StallDetector, waited| {
            if !detector.is_due(waited) {
                return Ok(());
            }
            self.check_interrupt(waited)?;
            detector.check_wait(self, call, awaited, waited)
        };
        self.wait_loop(backoff, LONGEST_POLLING_SLEEP, poll, check_stall)
            .map_err(|cause| self.fail_and_cancel(&mut self.queue(), cause.into()))
    }

    /// The wait loop of all blocking calls. `check_stall` is given the time since the last progress.
    fn wait_loop(
        &self,
        mut backoff: Backoff,
        longest_sleep: Duration,
        mut poll: impl FnMut() -> Result<Poll>,
        mut check_stall: impl FnMut(&mut StallDetector, Duration) -> Result<()>,
    ) -> Result<()> {
        let mut detector = StallDetector::default();
        // While this is set, the next poll is the last before sleeping.
        let mut about_to_sleep = backoff.pause().map(|waited| (waited, self.shm.prepare_to_sleep()));
        loop {
            match (poll()?, about_to_sleep) {
                (Poll::Complete, _) => return Ok(()),
                (Poll::Progressed, _) => {
                    backoff.reset();
                    (about_to_sleep, detector) = (None, StallDetector::default());
                    continue;
                }
                (Poll::Idle, Some((waited, token))) => {
                    check_stall(&mut detector, waited)?;
                    let _sleeper = self.net.as_ref().map(|net| net.before_sleep());
                    let longest = if self.others_active() { SHORT_SLEEP } else { longest_sleep };
                    self.shm.sleep(token, detector.time_left(waited).min(longest));
                }
                (Poll::Idle, None) => {}
            }
            about_to_sleep = backoff.pause().map(|waited| (waited, self.shm.prepare_to_sleep()));
        }
    }

    /// Tells the others that this rank has finished with the communicator.
    pub(crate) fn leave(&self) {
        if self.shm.is_inherited() || self.has_left.swap(true, Relaxed) {
            return;
        }
        if let Ok(mut queue) = self.queue.try_lock() {
            self.warn_of_disagreement(&mut queue);
            if let Some(trace) = &mut queue.trace {
                trace.flush();
            }
        }
        self.health.leave();
        self.runtime().engine_has_left();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.leave();
    }
}

impl RingHolder for Engine {
    fn return_idle_rings(&self) -> bool {
        let Ok(mut queue) = self.queue.try_lock() else { return true };
        queue.channels.return_idle_rings()
    }
}

impl Request {
    /// Makes progress once, and returns whether the operation is complete.
    pub fn test(&mut self) -> Result<bool> {
        let Some((engine, sequence)) = &self.pending else { return Ok(true) };
        match engine.poll(*sequence)? {
            Poll::Complete => (self.pending, self.stalled) = (None, None),
            Poll::Progressed => self.stalled = None,
            Poll::Idle => {
                let (since, detector) = &mut **self
                    .stalled
                    .get_or_insert_with(|| Box::new((Instant::now(), StallDetector::default())));
                engine.check_stall(detector, *sequence, since.elapsed())?;
            }
        }
        Ok(self.pending.is_none())
    }

    /// Whether the operation is complete. Unlike [`test`](Self::test), this makes no progress and detects no
    /// stall.
    pub fn is_complete(&mut self) -> bool {
        if self.pending.as_ref().is_some_and(|(engine, sequence)| engine.queue().is_finished(*sequence)) {
            (self.pending, self.stalled) = (None, None);
        }
        self.pending.is_none()
    }

    /// As [`test`](Self::test), for a caller that has its own stall detection.
    pub(crate) fn poll(&mut self) -> Result<bool> {
        let Some((engine, sequence)) = &self.pending else { return Ok(true) };
        Ok(engine.poll(*sequence)? == Poll::Complete)
    }

    /// Waits until the operation is complete.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    /// As [`wait`](Self::wait), without consuming the request.
    pub fn finish(&mut self) -> Result<()> {
        if let Some((engine, sequence)) = &self.pending
            && engine.poll(*sequence)? != Poll::Complete
        {
            engine.wait(*sequence, Backoff::new(engine.topology.is_oversubscribed()))?;
        }
        (self.pending, self.stalled) = (None, None);
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A failure stays with the communicator, whose next call reports it.
        let _ = self.finish();
    }
}
