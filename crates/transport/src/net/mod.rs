//! The transport between nodes, and its progress engine.
//!
//! A thread that waits polls the network itself, and the helper thread then stays out of its way. If no
//! thread has polled for a while, the helper takes over (asynchronous progress). Peers are thus served while
//! this rank computes or sleeps.

mod network;
mod peer;
mod reliable;
mod rma;
mod ucx;
mod wire;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allfold_bootstrap::{OobCollective, Registration, Topology, all_gather_result, watch};
use allfold_core::{Context, Result, error};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::{Mapping, MatchTag, Received, RecvBuffer, RmaOp, ShmSegment, StatusReport};
pub use network::check_descriptors;
use network::{Limits, Network};
use reliable::{Activity, Protocol};
pub use ucx::{rdma_ports, ucx_offers};
use wire::{Header, Kind, RMA_REQUESTS};

/// Over TCP, rendezvous saves little, and some releases of UCX abort if the peer dies during one.
const TCP: Limits = Limits { eager: 128 << 10, min_rndv: usize::MAX };
const RDMA: Limits = Limits { eager: 8 << 10, min_rndv: 32 << 10 };

/// How long the helper thread waits before it checks whether another thread is still polling. Each check
/// disturbs that thread, so checks are frequent only if peers may be waiting for RMA.
const DEFERRAL: Duration = Duration::from_millis(8);
const DEFERRAL_WITH_WINDOWS: Duration = Duration::from_millis(1);
/// A broken connection counts as a normal departure if no failure is reported within this time.
const GRACE: Duration = Duration::from_millis(500);
/// The longest that a leaving rank waits for its peers to acknowledge its last messages.
const FIN_TIMEOUT: Duration = Duration::from_secs(10);

struct State {
    /// For the network's descriptor and for the timer. They come before `protocol`, so that they are dropped
    /// first.
    watches: Vec<Registration>,
    protocol: Protocol,
    /// Whether a thread has polled the network since the helper last checked.
    driven: bool,
    is_deferred: bool,
}

/// One rank's access to the ranks of other nodes. Any thread may use it.
pub struct Net {
    state: Mutex<State>,
    timer: OwnedFd,
    node: Arc<ShmSegment>,
    transports: Vec<String>,
    rdma: bool,
}

impl Net {
    /// Every rank of `oob` calls this.
    pub(crate) fn connect(
        oob: &dyn OobCollective,
        topology: Arc<Topology>,
        node: Arc<ShmSegment>,
    ) -> Result<Arc<Self>> {
        let (rank, size) = (topology.rank(), topology.size());
        // UCX starts a thread of its own.
        let network = allfold_sys::without_signals(|| ucx::Ucx::open(rank, topology.interface()));
        let addresses = all_gather_result(oob, network.as_ref().map(Network::address).map_err(Clone::clone))?;
        let mut network = Box::new(network?);
        let sample = (rank..size).chain(0..rank).find(|&other| topology.local_index(other).is_none());
        let transports = network.set_peer_addresses(addresses, sample.unwrap_or(rank));
        let finding = |names: &Vec<String>| (sample, names.iter().any(|name| !name.starts_with("tcp")));
        let findings = all_gather_result(oob, transports.as_ref().map(finding).map_err(Clone::clone))?;
        let rdma = findings.iter().all(|&(_, is_rdma)| is_rdma);
        if !rdma {
            network.expect_tcp();
        }
        let mut protocol = Protocol::new(network, if rdma { RDMA } else { TCP }, node.clone(), topology);
        // Sampling has opened a connection. Both ends must know of it and exchange a `Fin`, or one could
        // close it while the other still uses it.
        let samplers = (0..size).filter(|&other| findings[other].0 == Some(rank));
        for other in samplers.chain(sample) {
            _ = protocol.peer(other);
        }
        let net = Self::new(protocol, node, transports?, rdma);
        all_gather_result(oob, net.as_ref().map(drop).map_err(Clone::clone)).and(net)
    }

    fn new(
        protocol: Protocol,
        node: Arc<ShmSegment>,
        transports: Vec<String>,
        rdma: bool,
    ) -> Result<Arc<Self>> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags).context("create a timer")?;
        let state = Mutex::new(State { watches: Vec::new(), protocol, driven: false, is_deferred: false });
        let net = Arc::new(Self { state, timer, node, transports, rdma });
        let (for_events, for_timer) = (Arc::downgrade(&net), Arc::downgrade(&net));
        let mut state = net.state();
        let descriptor = state.protocol.network.as_ref().expect("it has just been opened").descriptor();
        let on_event = move || {
            if let Some(net) = for_events.upgrade() {
                net.async_progress();
            }
            // `progress_and_arm` resumes the registration once the network is idle.
            false
        };
        let on_timer = move || {
            let Some(net) = for_timer.upgrade() else { return false };
            let _ = rustix::io::read(&net.timer, &mut [0; 8]);
            net.async_progress();
            true
        };
        let watches = vec![watch(descriptor, on_event)?, watch(&net.timer, on_timer)?];
        state.watches = watches;
        net.defer(&mut state);
        drop(state);
        Ok(net)
    }

    /// UCX's names for what carries the data, such as `tcp/eth0`.
    pub fn transports(&self) -> &[String] {
        &self.transports
    }

    /// Whether every rank has more than TCP.
    pub fn is_rdma(&self) -> bool {
        self.rdma
    }

    /// Whether [`register`](Self::register) is worth trying.
    pub fn may_reach_gpus(&self) -> bool {
        let protocol = &self.state().protocol;
        if !self.rdma || !protocol.network.as_ref().is_some_and(|network| network.knows_cuda()) {
            return false;
        }
        let could_hang = protocol.topology.shares_machine() && ucx::may_map_gpus();
        if could_hang {
            allfold_core::info!("messages between nodes go through host memory: UCX_TLS allows cuda_ipc");
        }
        !could_hang
    }

    /// Registers `range`, which is CUDA device memory, for messages of `piece` bytes (GPUDirect RDMA). `rank`
    /// is any rank of another node, to test with. Fails, with the reason, unless the adapter can move such
    /// messages without the GPU's help.
    ///
    /// # Safety
    /// It is called at most once, and the range stays allocated until [`close`](Self::close). A send from the
    /// range is zero-copy. A receive into it posts a [`RecvBuffer`], and its sender sends from a registered
    /// range too.
    pub unsafe fn register(&self, range: Range<usize>, piece: usize, rank: usize) -> Result<()> {
        self.with(|protocol| {
            let network =
                protocol.network.as_mut().ok_or_else(|| error!(Aborted, "the network is closed"))?;
            // SAFETY: the caller guarantees that the range is CUDA memory, and outlives the network.
            unsafe { network.register(range.clone(), piece, rank) }.map(|()| protocol.on_gpu = range)
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the protocol for an action that may leave work pending, and makes sure that the helper thread
    /// will come back for it.
    fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        let mut state = self.state();
        if !state.is_deferred {
            self.defer(&mut state);
        }
        action(&mut state.protocol)
    }

    fn defer(&self, state: &mut State) {
        state.is_deferred = true;
        self.set_timer(if state.protocol.windows.is_empty() { DEFERRAL } else { DEFERRAL_WITH_WINDOWS });
    }

    fn set_timer(&self, delay: Duration) {
        let once =
            Itimerspec { it_interval: Default::default(), it_value: delay.try_into().unwrap_or_default() };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Polls the network, and wakes this rank's threads if that may help them.
    fn progress(&self, protocol: &mut Protocol) -> Activity {
        let activity = protocol.progress().inspect_err(|cause| self.node.fail(cause)).unwrap_or_default();
        if activity.useful {
            self.node.own().wake();
        }
        activity
    }

    /// Runs on the helper thread, when its timer expires or the network has an event.
    fn async_progress(&self) {
        let Ok(mut state) = self.state.try_lock() else { return self.set_timer(DEFERRAL_WITH_WINDOWS) };
        if std::mem::take(&mut state.driven) {
            return self.defer(&mut state);
        }
        self.progress_and_arm(&mut state);
    }

    /// Polls until the network is idle, and then arms it, so that its next event wakes the helper thread.
    fn progress_and_arm(&self, state: &mut State) {
        for _ in 0..64 {
            if !self.progress(&mut state.protocol).any
                && state.protocol.network.as_mut().is_none_or(|network| network.arm())
            {
                state.is_deferred = false;
                if let Some(events) = state.watches.first() {
                    events.resume();
                }
                return;
            }
        }
        // There is more work, but other threads need the lock, and other communicators need the helper.
        state.is_deferred = true;
        self.set_timer(Duration::from_micros(20));
    }

    /// Polls the network once, and returns whether that may have helped a waiting call.
    pub fn poll(&self) -> bool {
        let mut state = self.state();
        state.driven = true;
        if !state.is_deferred {
            self.defer(&mut state);
        }
        self.progress(&mut state.protocol).useful
    }

    /// Hands progress to the helper thread, because the calling thread is about to sleep.
    pub fn before_sleep(&self) {
        let mut state = self.state();
        state.driven = false;
        self.progress_and_arm(&mut state);
    }

    /// # Safety
    /// As for [`Channels::send`](crate::Channels::send).
    pub(crate) unsafe fn send(
        &self,
        (rank, vchannel): (usize, usize),
        tag: &MatchTag,
        data: *const u8,
        len: usize,
        may_zero_copy: bool,
    ) -> Option<usize> {
        // SAFETY: the caller keeps `data` readable until a zero-copy send is complete.
        self.with(|protocol| unsafe {
            protocol.send(rank, Header::new(Kind::Data, vchannel as u8, *tag), data, len, may_zero_copy)
        })
    }

    pub(crate) fn send_complete(&self, (rank, vchannel): (usize, usize)) -> bool {
        self.state().protocol.peer(rank).send_streams[vchannel].zero_copy_sends == 0
    }

    /// Whether nothing that has arrived is waiting.
    pub(crate) fn is_empty(&self, (rank, vchannel): (usize, usize)) -> bool {
        let head = |protocol: &mut Protocol| {
            let contents = protocol.peer(rank).recv_streams[vchannel]
                .fragments
                .front()
                .map(|fragment| &fragment.contents);
            !matches!(contents, Some(peer::Contents::Buffered(_) | peer::Contents::Placed))
        };
        head(&mut self.state().protocol)
    }

    /// # Safety
    /// As for [`Channels::receive`](crate::Channels::receive).
    pub(crate) unsafe fn receive(
        &self,
        (rank, vchannel): (usize, usize),
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Received {
        // SAFETY: the caller keeps `target` writable until it is full, or the network is closed.
        self.with(|protocol| unsafe { protocol.receive(rank, vchannel, tag, target) })
    }

    pub(crate) fn consume(&self, (rank, vchannel): (usize, usize), len: usize) {
        self.with(|protocol| protocol.consume(rank, vchannel, len));
    }

    /// The tags of the next messages on `vchannels`, and those in peers' status reports, each with its rank.
    pub(crate) fn observed_tags(&self, vchannels: [usize; 2]) -> Vec<(usize, MatchTag)> {
        let protocol = &self.state().protocol;
        let peers = protocol.known.iter().filter_map(|&rank| Some((rank, protocol.peers[rank].as_ref()?)));
        let tags = peers.flat_map(|(rank, peer)| {
            let heads = vchannels
                .into_iter()
                .filter_map(|vchannel| Some(peer.recv_streams[vchannel].fragments.front()?.header.words));
            let reported = peer
                .status_report
                .iter()
                .flat_map(|status_report| status_report.history.iter().map(|&words| MatchTag(words)));
            heads.chain(reported).map(move |tag| (rank, tag))
        });
        tags.collect()
    }

    /// Asks `rank` for a status report. Its helper thread replies, whatever the rank is doing.
    pub fn query(&self, rank: usize) {
        self.with(|protocol| {
            protocol.peer(rank).status_report = None;
            protocol.send_control(rank, Kind::Query, &[]);
        });
    }

    /// The reply of `rank` to the last query, if it has arrived.
    pub fn status_report(&self, rank: usize) -> Option<StatusReport> {
        self.state().protocol.peers[rank].as_ref()?.status_report.clone()
    }

    /// The ranks that this one has exchanged any message with.
    pub fn known_peers(&self) -> Vec<usize> {
        self.state().protocol.known.clone()
    }

    /// Whether nothing more will come from `rank`.
    pub fn has_departed(&self, rank: usize) -> bool {
        let peers = &self.state().protocol.peers;
        peers[rank]
            .as_ref()
            .is_some_and(|peer| peer.received_fin || peer.lost.is_some_and(|at| at.elapsed() > GRACE))
    }

    /// Exposes `len` bytes of `memory` to RMA from other nodes, and returns the window's number.
    pub(crate) fn expose(&self, memory: Arc<Mapping>, start: usize, len: usize) -> u32 {
        let windows = &mut self.state().protocol.windows;
        windows.push((memory, start, len));
        windows.len() as u32 - 1
    }

    /// Withdraws the latest window, which no rank has used.
    pub(crate) fn withdraw(&self, window: u32) {
        self.state().protocol.windows.truncate(window as usize);
    }

    /// Returns the bytes that were started, and the value of [`reads_completed`](Self::reads_completed) at
    /// which their data has arrived.
    ///
    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(crate) unsafe fn access(
        &self,
        rank: usize,
        window: u32,
        offset: usize,
        access: RmaOp,
    ) -> Option<(usize, u64)> {
        self.with(|protocol| {
            // SAFETY: the caller keeps the local memory valid until the operation is complete.
            let len = unsafe { protocol.access(rank, window, offset, access) }?;
            Some((len, protocol.peer(rank).reads_issued()))
        })
    }

    /// How many gets and fetching atomics have been sent to `rank`.
    pub fn reads_issued(&self, rank: usize) -> u64 {
        self.state().protocol.peer(rank).reads_issued()
    }

    /// How many of those `rank` has replied to.
    pub fn reads_completed(&self, rank: usize) -> u64 {
        self.state().protocol.peer(rank).reads_completed
    }

    /// Whether all puts to `rank` have finished reading their source buffers.
    pub fn has_read_sources(&self, rank: usize) -> bool {
        self.send_complete((rank, RMA_REQUESTS))
    }

    /// The ranks on which RMA may be incomplete, each with whether it takes another read to confirm
    /// completion.
    pub fn unflushed(&self) -> Vec<(usize, bool)> {
        let protocol = &self.state().protocol;
        let peers = protocol.known.iter().filter_map(|&rank| Some((rank, protocol.peers[rank].as_ref()?)));
        let open = peers.filter(|(_, peer)| peer.needs_flush || !peer.outstanding_reads.is_empty());
        open.map(|(rank, peer)| (rank, peer.needs_flush)).collect()
    }

    /// Delivers this rank's last messages, exchanges a `Fin` with each peer, and closes. The peers' helper
    /// threads reply, so their programs need not make a call.
    pub fn leave(&self) {
        let (mut state, start) = (self.state(), Instant::now());
        let protocol = &mut state.protocol;
        while protocol.network.is_some() && !self.node.has_failed() && start.elapsed() < FIN_TIMEOUT {
            let mut awaited = !protocol.is_drained();
            for rank in protocol.known.clone() {
                protocol.send_control(rank, Kind::Fin, &[]);
                let peer = protocol.peer(rank);
                awaited |= !peer.received_fin && peer.lost.is_none();
            }
            if !awaited {
                break;
            }
            if !self.progress(protocol).any {
                std::thread::sleep((start.elapsed() / 8).min(Duration::from_millis(5)));
            }
        }
        drop(state);
        self.close();
    }

    /// Closes the network at once. Afterwards it touches no zero-copy send buffer and no posted receive
    /// buffer.
    pub fn close(&self) {
        let mut state = self.state();
        state.watches.clear();
        state.protocol.network = None;
    }
}
