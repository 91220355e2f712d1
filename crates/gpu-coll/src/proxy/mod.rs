//! The proxy thread: the host's end of staged collectives, hierarchical collectives and proxy FIFOs.
//!
//! It learns of work only from the kernels' flags, so that a graph's replays need nothing from the thread
//! that launches them. It has a communicator of its own, so the program's calls cannot disturb the order of
//! its calls.
//!
//! An idle thread sleeps between polls, which delays a call by up to 0.2 ms. So it is woken when a call is enqueued, and
//! stays awake until the call's kernel has begun.

mod call_log;
mod group;
mod messages;
mod puts;
mod servers;
mod staged;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_bootstrap::OobCollective;
use allfold_coll::Communicator;
use allfold_coll::raw;
use allfold_core::sync::{PerProcess, WeakList};
use allfold_core::{Backoff, Context as _, Result, error};
use allfold_gpu::{Context, RawStream};
use allfold_gpu_runtime::{GdrBuffer, HostMemory, duplicate, supervise};
use allfold_sys::PollingBackoff;

pub(crate) use self::call_log::CallLog;
use self::messages::GDR_BYTES;
use self::puts::DeregisteredWindows;
pub(crate) use self::puts::{LastUse, SignalWait};
use self::servers::Servers;
use crate::hierarchical::Resources;
use crate::layout::{PROXY_SLOT_BYTES, STAGED_BLOCKS, Staging};
use crate::monitor::KernelMonitor;
use crate::peers::Peers;

/// A chunk that has not been sent in this time is waiting for its receiver.
const SOON: Duration = Duration::from_millis(500);
/// How long a process that exits waits for its proxy threads to deliver its sends and puts. Their receives may never come.
const EXIT_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// What a communicator's collectives have moved between its GPU and host memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostTraffic {
    /// Out of the GPU.
    pub to_host: u64,
    /// Into the GPU.
    pub from_host: u64,
}

/// Totals since start-up. Only the proxy thread writes them.
#[derive(Default)]
pub(crate) struct Counters {
    to_host: AtomicU64,
    from_host: AtomicU64,
}

impl Counters {
    pub(crate) fn count_traffic(&self, to_host: usize, from_host: usize) {
        self.to_host.fetch_add(to_host as u64, Relaxed);
        self.from_host.fetch_add(from_host as u64, Relaxed);
    }
}

/// The thread never holds the last reference. If it dropped a communicator after a failure, another thread
/// that exits on the same failure could unload UCX under it.
struct Shared {
    comm: Communicator,
    cts: Communicator,
    puts: Communicator,
    deregistered: Arc<DeregisteredWindows>,
    memory: HostMemory,
    gdr_buffer: Option<GdrBuffer>,
    hierarchy: Option<Resources>,
    counters: Counters,
    monitor: Arc<KernelMonitor>,
    /// The blocks in each staged launch.
    blocks: usize,
    /// How many calls have been enqueued and have not begun. Replays of graphs never add to it but do subtract, so it
    /// can be too low, and never too high.
    expected: AtomicU64,
    /// How many passes the thread has finished, and whether work was left after the latest.
    passes: AtomicU64,
    is_busy: AtomicBool,
    /// Whether that work includes the last messages of a collective whose kernel has ended.
    has_unsent_collective: AtomicBool,
    stops: AtomicBool,
}

impl Proxy {
    pub(crate) fn new(
        comm: Communicator,
        allows_gdr: bool,
        context: Context,
        monitor: Arc<KernelMonitor>,
        peers: &Peers,
    ) -> Result<Self> {
        // The others must learn the cause, and not just that this rank has left `comm`.
        let give_up = |cause| raw::oob(&comm).give_up(cause);
        let memory = HostMemory::new(context, size_of::<Staging>()).map_err(give_up)?;
        let (cts, puts) = (duplicate(&comm)?, duplicate(&comm)?);
        let gdr_buffer =
            GdrBuffer::new(&comm, context, allows_gdr, GDR_BYTES, PROXY_SLOT_BYTES).map_err(give_up)?;
        let blocks = peers.config.blocks;
        let hierarchy =
            peers.arenas().map(|arenas| Resources::new(&comm, context, allows_gdr, arenas, blocks));
        let hierarchy = hierarchy.transpose().map_err(give_up)?;
        let shared = Arc::new(Shared {
            comm,
            cts,
            puts,
            deregistered: Arc::default(),
            memory,
            gdr_buffer,
            hierarchy,
            counters: Counters::default(),
            monitor,
            blocks: blocks.min(STAGED_BLOCKS),
            expected: AtomicU64::new(0),
            passes: AtomicU64::new(0),
            is_busy: AtomicBool::new(false),
            has_unsent_collective: AtomicBool::new(false),
            stops: AtomicBool::new(false),
        });
        flush_at_exit(&shared);
        let served = shared.clone();
        let thread = std::thread::Builder::new().name("allfold-proxy".into()).spawn(move || served.serve());
        Ok(Self { shared, thread: Some(thread.context("start a thread")?) })
    }

    /// Wakes the thread, and keeps it awake until this number of `calls` have begun. Call it before they are launched on
    /// `stream`. A call is a collective, a send, a receive, a put or a wait for signals.
    pub(crate) fn wake_for(&self, calls: usize, stream: RawStream<'_>) -> Result<()> {
        if let (Some(thread), None) = (&self.thread, stream.capture_id()?) {
            self.shared.expected.fetch_add(calls as u64, Relaxed);
            thread.thread().unpark();
        }
        Ok(())
    }

    /// The [`Staging`], as kernels address it.
    pub(crate) fn address(&self) -> u64 {
        self.shared.memory.address(0)
    }

    /// Whether all that the kernels have left to be sent is gone within `SOON`. They must have run.
    pub(crate) fn sends_all_soon(&self) -> bool {
        let end = Instant::now() + SOON;
        self.shared.flushes_while(|| Instant::now() < end)
    }

    /// Waits for the same, or for the communicator to fail.
    pub(crate) fn flush(&self) -> Result<()> {
        self.shared.flushes_while(|| true);
        self.shared.monitor.check()
    }

    /// Fails if the ranks disagreed on the last collective, in which this rank only sent. Its kernels must have run.
    pub(crate) fn confirm_last_call(&self) -> Result<()> {
        raw::engine(&self.shared.comm).confirm_last_call()
    }

    pub(crate) fn deregistered_windows(&self) -> &Arc<DeregisteredWindows> {
        &self.shared.deregistered
    }

    /// The bytes of device memory that it holds.
    pub(crate) fn memory_bytes(&self) -> usize {
        self.shared.gdr_buffer.as_ref().map_or(0, GdrBuffer::bytes)
            + self.hierarchy().map_or(0, Resources::memory_bytes)
    }

    /// The buffer of the proxy FIFOs, if they use GPUDirect RDMA.
    pub(crate) fn gdr_buffer(&self) -> Option<&GdrBuffer> {
        self.shared.gdr_buffer.as_ref().filter(|gdr_buffer| gdr_buffer.is_in_use())
    }

    pub(crate) fn hierarchy(&self) -> Option<&Resources> {
        self.shared.hierarchy.as_ref()
    }

    pub(crate) fn host_traffic(&self) -> HostTraffic {
        let Counters { to_host, from_host, .. } = &self.shared.counters;
        HostTraffic { to_host: to_host.load(Relaxed), from_host: from_host.load(Relaxed) }
    }
}

impl Drop for Proxy {
    /// The kernels have all run. What they left in the FIFOs is still sent.
    fn drop(&mut self) {
        // Acquired in `Shared::serve`.
        self.shared.stops.store(true, Release);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn staging(&self) -> &Staging {
        // SAFETY: the memory has this size, and zeros are a valid `Staging`.
        unsafe { &*self.memory.at(0).cast() }
    }

    /// Whether the thread runs out of work while `may_wait` holds. It gives up at once if a kernel is still waiting.
    fn flushes_while(&self, may_wait: impl Fn() -> bool) -> bool {
        let mut backoff = Backoff::yielding();
        // The pass that is under way may have looked before the kernels' last flags.
        let complete = self.passes.load(Relaxed) + 2;
        while self.passes.load(Acquire) < complete || self.is_busy.load(Relaxed) {
            let has_waiting_kernel = self.monitor.own().awaited.load(Relaxed) != 0;
            let has_ended = self.stops.load(Relaxed) || self.monitor.check().is_err();
            if !may_wait() || has_waiting_kernel || has_ended {
                return false;
            }
            backoff.after_poll(false);
        }
        true
    }

    /// Subtracts the `calls` that have just begun from `expected`, and returns whether any are left.
    fn expects_more_after(&self, calls: u64) -> bool {
        if calls > 0 {
            self.expected.fetch_sub(calls.min(self.expected.load(Relaxed)), Relaxed);
        }
        self.expected.load(Relaxed) > 0
    }

    fn serve(&self) {
        let comm = &self.comm;
        let log = CallLog::new(comm, self.hierarchy.as_ref());
        let mut servers = Servers::new(self, &log);
        let (mut backoff, mut begun) = (PollingBackoff::default(), 0);
        let mut poll = || -> Result<bool> {
            // Acquires `Proxy::drop`.
            let stops = self.stops.load(Acquire);
            self.monitor.check()?;
            let moved = servers.advance()?;
            if moved {
                self.monitor.own().ring_doorbell();
            }
            // The kernels have ended, so an abort has cut this call short. Its peers must not wait for it.
            if stops && servers.is_in_a_call() {
                return Err(
                    error!(Aborted, "rank {} aborted the communicator", comm.rank()).with_rank(comm.rank())
                );
            }
            let is_busy = moved || !servers.is_idle();
            self.is_busy.store(is_busy, Relaxed);
            self.has_unsent_collective.store(servers.has_unsent_collective(), Relaxed);
            // Acquired in `Shared::flushes_while`.
            self.passes.fetch_add(1, Release);
            let had_begun = std::mem::replace(&mut begun, servers.calls_begun());
            let expects_calls = self.expects_more_after(begun - had_begun);
            if expects_calls {
                backoff.stay_awake();
            }
            backoff.after_poll(moved, is_busy || expects_calls);
            Ok(stops && !is_busy)
        };
        let communicators = [comm, &self.cts, &self.puts]
            .into_iter()
            .chain(self.hierarchy.iter().flat_map(Resources::communicators));
        let healths: Vec<_> = [&self.monitor.health]
            .into_iter()
            .chain(communicators.map(raw::health))
            .map(Arc::as_ref)
            .collect();
        // The requests are dropped afterwards, when a failure has already ended their waits.
        supervise("proxy", &healths, || {
            while !poll()? {}
            Ok(())
        });
    }
}

/// A call can leave its stream before its last messages have left the process. A program may then exit without
/// destroying its communicator. A rank that is late for a collective is awaited as in any other call, up to the timeout.
fn flush_at_exit(shared: &Arc<Shared>) {
    static PROXIES: PerProcess<OnceLock<WeakList<Shared>>> = PerProcess::new();
    fn flush_all() {
        let end = Instant::now() + EXIT_TIME;
        for proxy in PROXIES.get().get().map(WeakList::live).unwrap_or_default() {
            proxy.flushes_while(|| Instant::now() < end || proxy.has_unsent_collective.load(Relaxed));
        }
    }
    let proxies = PROXIES.get().get_or_init(|| {
        allfold_bootstrap::at_exit(flush_all);
        WeakList::default()
    });
    proxies.add(shared);
}
