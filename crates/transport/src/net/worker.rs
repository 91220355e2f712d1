//! A process's network worker, which its jobs share, and its progress engine.
//!
//! A thread that waits polls the network itself, and the helper thread then stays out of its way. If no
//! thread has polled for a while, the helper takes over (asynchronous progress). Peers are thus served while
//! this rank computes or sleeps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use allfold_bootstrap::{Registration, Timer, random_id, serve_requests, watch};
use allfold_core::sync::{PerProcess, lock};
use allfold_core::{Backoff, Result};

use super::lookup::{self, Resolver};
use super::network::{Capabilities, Network, NetworkKind, Wakeup, WorkerId};
use super::ofi::Ofi;
use super::protocol::Protocol;
use super::tcp::Tcp;
use super::ucx::{self, Ucx};

/// How long the helper thread waits before it checks whether another thread is still polling. Each check
/// disturbs that thread, so checks are frequent only if peers may be waiting for RMA.
const DEFERRAL: Duration = Duration::from_millis(8);
const DEFERRAL_WITH_WINDOWS: Duration = Duration::from_millis(1);
/// The delay when there is more to do at once, but other threads need the lock or the helper.
const SOON: Duration = Duration::from_micros(20);
/// The longest that a closing worker waits without progress for its last messages to be acknowledged.
const DELIVERY_TIME: Duration = Duration::from_secs(10);
/// The longest that it waits for the peers' `Fin` if there are no such messages.
const FIN_TIME: Duration = Duration::from_millis(200);

/// A worker that is open, with the number of jobs that use it.
struct PoolEntry {
    kind: NetworkKind,
    ordinal: usize,
    jobs: usize,
    worker: Arc<Worker>,
}

static POOL: PerProcess<Mutex<Vec<PoolEntry>>> = PerProcess::new();

pub(super) struct Worker {
    pub id: WorkerId,
    /// What a peer needs to reach it.
    pub address: Vec<u8>,
    pub capabilities: Capabilities,
    state: Mutex<State>,
    timer: Timer,
    has_windows: AtomicBool,
    /// The process that it belongs to.
    owner: u32,
}

struct State {
    /// For the network's descriptor and for the timer. They come before `protocol`, so that they are dropped
    /// first.
    events: Option<Registration>,
    ticks: Option<Registration>,
    protocol: Protocol,
    /// Whether a thread has polled the network since the helper last checked.
    driven: bool,
    is_deferred: bool,
    /// How many threads sleep until the network has something for them.
    sleepers: usize,
}

/// A thread that relies on the helper thread to wake it.
pub struct Sleeper<'a>(&'a Worker);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).sleepers -= 1;
    }
}

impl Worker {
    /// The worker of this `kind` for a job's `ordinal`-th rank in this process. The job must
    /// [release](Self::release) it. `peers` is how many ranks the job has on other nodes.
    pub(super) fn acquire(kind: &NetworkKind, ordinal: usize, peers: usize) -> Result<Arc<Self>> {
        let mut pool = lock(POOL.get());
        // A connection that has broken stays so. A new job may need it, so it gets a new worker.
        let fits = |entry: &&mut PoolEntry| {
            (&entry.kind, entry.ordinal) == (kind, ordinal)
                && entry.jobs > 0
                && !lock(&entry.worker.state).protocol.connections.has_broken
        };
        if let Some(entry) = pool.iter_mut().find(fits) {
            entry.jobs += 1;
            return Ok(entry.worker.clone());
        }
        let worker = Self::open(kind, peers)?;
        pool.push(PoolEntry { kind: kind.clone(), ordinal, jobs: 1, worker: worker.clone() });
        Ok(worker)
    }

    pub(super) fn find(id: WorkerId) -> Option<Arc<Self>> {
        lock(POOL.get()).iter().find(|entry| entry.worker.id == id).map(|entry| entry.worker.clone())
    }

    fn open(kind: &NetworkKind, peers: usize) -> Result<Arc<Self>> {
        serve_requests(lookup::answer);
        let id = WorkerId(random_id()?);
        let network: Box<dyn Network> = match kind {
            NetworkKind::Tcp => Box::new(Tcp::open()?),
            // The libraries start threads of their own.
            NetworkKind::UcxRdma(_) | NetworkKind::UcxTcp(_) => {
                Box::new(allfold_sys::without_signals(|| Ucx::open(id, kind, peers))?)
            }
            NetworkKind::Ofi(domain) => {
                Box::new(allfold_sys::without_signals(|| Ofi::open(id, domain, peers))?)
            }
        };
        let (address, capabilities, timer) = (network.address(), network.capabilities(), Timer::new()?);
        let worker = Arc::new_cyclic(|weak| {
            let protocol = Protocol::new(id, network, Resolver::new(weak.clone()));
            let state =
                State { events: None, ticks: None, protocol, driven: false, is_deferred: false, sleepers: 0 };
            let (state, has_windows) = (Mutex::new(state), AtomicBool::new(false));
            Self { id, address, capabilities, state, timer, has_windows, owner: std::process::id() }
        });
        let (for_events, for_timer) = (Arc::downgrade(&worker), Arc::downgrade(&worker));
        let on_event = move || {
            if let Some(worker) = for_events.upgrade() {
                worker.async_progress();
            }
            // `progress_and_arm` resumes the registration once the network is idle.
            false
        };
        let on_timer = move || {
            let Some(worker) = for_timer.upgrade() else { return false };
            worker.timer.clear();
            worker.async_progress();
            true
        };
        let mut state = worker.state();
        let descriptor =
            state.protocol.connections.network.as_ref().expect("it has just been opened").descriptor();
        state.events = descriptor.map(|descriptor| watch(descriptor, on_event)).transpose()?;
        state.ticks = Some(watch(&worker.timer, on_timer)?);
        worker.defer(&mut state);
        drop(state);
        Ok(worker)
    }

    /// Locks the worker for calls into the network library.
    fn state(&self) -> MutexGuard<'_, State> {
        ucx::prepare_thread();
        lock(&self.state)
    }

    /// Whether this is a forked child's copy. Using or closing it would disturb the parent's connections.
    pub(super) fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }

    /// Ends one job's use. After the last, it delivers the remaining messages and closes.
    pub(super) fn release(&self) {
        if self.is_inherited() {
            // The pool of the parent is never dropped, and so keeps this copy from being closed.
            return;
        }
        let mut pool = lock(POOL.get());
        let entry = pool.iter_mut().find(|entry| entry.worker.id == self.id).expect("a job has acquired it");
        entry.jobs -= 1;
        if entry.jobs == 0 {
            drop(pool);
            // Peers can still look it up meanwhile.
            self.close();
            lock(POOL.get()).retain(|entry| entry.worker.id != self.id);
        }
    }

    /// Exchanges a `Fin` with each peer. Their helper threads reply, so their programs need not make a call.
    fn close(&self) {
        let (mut last_active, mut backoff) = (Instant::now(), Backoff::yielding());
        loop {
            let mut state = self.state();
            let was_active = state.protocol.progress();
            let connections = &mut state.protocol.connections;
            let has_undelivered = connections.has_undelivered();
            if was_active && has_undelivered {
                last_active = Instant::now();
            }
            let is_over = connections.send_fins();
            if is_over || last_active.elapsed() > if has_undelivered { DELIVERY_TIME } else { FIN_TIME } {
                if !is_over && has_undelivered {
                    allfold_core::warn!(
                        target: "allfold",
                        "a rank on another node has not responded for {DELIVERY_TIME:?}, and may miss this \
                         process's last messages"
                    );
                }
                (state.events, state.ticks) = (None, None);
                state.protocol.connections.network = None;
                return;
            }
            drop(state);
            backoff.after_poll(was_active);
        }
    }

    /// Locks the protocol for an action that may leave work pending, and makes sure that the helper thread
    /// will come back for it.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        let mut state = self.state();
        if !state.is_deferred {
            self.defer(&mut state);
        }
        action(&mut state.protocol)
    }

    /// Makes the helper thread check on the network more often from now on.
    pub(super) fn expect_rma(&self) {
        self.has_windows.store(true, Relaxed);
    }

    /// Makes the helper thread poll at once, unless another thread is doing so.
    pub(super) fn progress_soon(&self) {
        self.timer.set(SOON);
    }

    fn defer(&self, state: &mut State) {
        state.is_deferred = true;
        self.timer.set(if self.has_windows.load(Relaxed) { DEFERRAL_WITH_WINDOWS } else { DEFERRAL });
    }

    /// Runs on the helper thread, when its timer expires or the network has an event.
    fn async_progress(&self) {
        let Ok(mut state) = self.state.try_lock() else { return self.timer.set(DEFERRAL_WITH_WINDOWS) };
        ucx::prepare_thread();
        state.protocol.connections.send_due_acks();
        if std::mem::take(&mut state.driven) && state.sleepers == 0 {
            return self.defer(&mut state);
        }
        self.progress_and_arm(&mut state);
    }

    /// Polls until the network is idle, and then arms it, so that its next event wakes the helper thread.
    fn progress_and_arm(&self, state: &mut State) {
        for _ in 0..64 {
            if state.protocol.progress() {
                continue;
            }
            let connections = &mut state.protocol.connections;
            let next_poll = match connections.network.as_mut().map(|network| network.arm()) {
                Some(Wakeup::Now) => continue,
                Some(Wakeup::Within(delay)) => Some(delay),
                Some(Wakeup::OnEvent) | None => None,
            };
            if let Some(delay) = next_poll.into_iter().chain(connections.time_to_next_ack()).min() {
                self.timer.set(delay.max(SOON));
            }
            state.is_deferred = false;
            // This comes last, since the helper thread may wake at once, find the lock taken, and set the timer.
            if let Some(events) = &state.events {
                events.resume();
            }
            return;
        }
        state.is_deferred = true;
        self.timer.set(SOON);
    }

    /// Polls the network once, and returns whether that may have helped a waiting call of the context `id`.
    pub(super) fn poll(&self, id: u64) -> bool {
        let mut state = self.state();
        state.driven = true;
        if !state.is_deferred {
            self.defer(&mut state);
        }
        state.protocol.progress() && state.protocol.had_news_for(id)
    }

    pub(super) fn before_sleep(&self) -> Sleeper<'_> {
        let mut state = self.state();
        state.driven = false;
        state.sleepers += 1;
        self.progress_and_arm(&mut state);
        Sleeper(self)
    }
}
