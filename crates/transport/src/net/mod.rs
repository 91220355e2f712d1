//! The transport between nodes.
//!
//! ```text
//! Net          one communicator: a context id, with streams to each peer   context, streams, rma, hardware_rma
//! JobNetwork   one job: its network, and which worker each rank uses       job, choice, adapters
//! Worker       one process: the connections, and their progress            worker, protocol, connection, lookup
//! Network      the library: unordered messages, rendezvous, put and get    network, tcp, ucx, ofi
//! ```

mod adapters;
mod c_library;
mod choice;
mod connection;
mod context;
mod hardware_rma;
mod job;
mod lookup;
mod network;
mod ofi;
mod peer;
mod protocol;
mod regions;
mod rma;
mod streams;
mod tcp;
mod ucx;
mod wire;
mod worker;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use allfold_bootstrap::Topology;
use allfold_core::{Backoff, Result, error};

use crate::{Mapping, MatchTag, Received, RecvBuffer, RmaOp, ShmContext, StatusReport};
pub use adapters::{has_fast_network, rdma_ports};
use context::{Owner, WindowPart};
pub use hardware_rma::RmaMark;
pub use job::JobNetwork;
use network::WorkerId;
pub use ofi::ofi_offers;
pub use regions::pinning_limit;
use streams::Streams;
pub use ucx::ucx_offers;
use wire::{Header, Kind};
pub use worker::Sleeper;

/// A broken connection counts as a normal departure if no failure is reported within this time.
const GRACE: Duration = Duration::from_millis(500);
/// How long a rank that cancels its traffic waits for peers to let go of its buffers.
const CANCEL_TIME: Duration = Duration::from_secs(1);

/// A context id under which this rank already accepts messages, for a communicator that is still forming.
pub struct NetReservation {
    job: Arc<JobNetwork>,
    id: u64,
}

impl NetReservation {
    /// Reserves `id`, which must be new.
    pub fn new(job: &Arc<JobNetwork>, id: u64) -> Self {
        job.worker.with(|protocol| protocol.context_or_new(id).is_reserved = true);
        Self { job: job.clone(), id }
    }
}

impl Drop for NetReservation {
    fn drop(&mut self) {
        if !self.job.worker.is_inherited() {
            self.job.worker.with(|protocol| protocol.remove_context(self.id));
        }
    }
}

/// One rank's access to the ranks that a communicator has on other nodes. Any thread may use it.
pub struct Net {
    reservation: NetReservation,
    /// By rank: its rank in the job.
    job_ranks: Arc<[usize]>,
    /// How many fences this rank has made.
    fences: AtomicU64,
}

impl Net {
    /// Opens the communicator whose ranks are `job_ranks` in the job. With `is_forming`, some may not have
    /// reserved the id yet, and the caller must call [`finish_forming`](Self::finish_forming) once all have.
    pub fn open(
        reservation: NetReservation,
        job_ranks: Arc<[usize]>,
        topology: Arc<Topology>,
        shm: Arc<ShmContext>,
        is_forming: bool,
    ) -> Arc<Self> {
        let job = &reservation.job;
        let owner = Owner { shm, topology, directory: job.directory.clone(), job_ranks: job_ranks.clone() };
        job.worker.with(|protocol| protocol.open_context(reservation.id, owner, is_forming));
        Arc::new(Self { reservation, job_ranks, fences: AtomicU64::new(0) })
    }

    /// Records that every rank has reserved the id.
    pub fn finish_forming(&self) {
        self.streams(|streams| streams.context.is_forming = false);
    }

    fn job(&self) -> &JobNetwork {
        &self.reservation.job
    }

    fn worker_of(&self, rank: usize) -> WorkerId {
        self.job().directory.workers[self.job_ranks[rank]]
    }

    /// Locks the worker for an action on this communicator's streams.
    fn streams<T>(&self, action: impl FnOnce(&mut Streams<'_>) -> T) -> T {
        self.job().worker.with(|protocol| action(&mut protocol.streams(self.reservation.id)))
    }

    /// As [`streams`](Self::streams), for those to and from `rank`.
    fn with_peer<T>(&self, rank: usize, action: impl FnOnce(&mut Streams<'_>, WorkerId) -> T) -> T {
        let worker = self.worker_of(rank);
        self.streams(|streams| {
            streams.context.peer_or_new(worker, rank);
            action(streams, worker)
        })
    }

    /// What carries the data, such as `TCP (eth0)`.
    pub fn description(&self) -> &str {
        &self.job().description
    }

    /// Whether every rank of the job has more than TCP.
    pub fn is_rdma(&self) -> bool {
        self.job().is_rdma()
    }

    /// Whether [`register`](Self::register) is worth trying.
    pub fn may_reach_gpus(&self) -> bool {
        self.streams(|streams| {
            if !self.is_rdma() || !self.job().worker.capabilities.knows_cuda {
                return false;
            }
            let could_hang = streams.context.owner().topology.shares_machine() && ucx::may_map_gpus();
            if could_hang {
                allfold_core::info!("messages between nodes go through host memory: UCX_TLS allows cuda_ipc");
            }
            !could_hang
        })
    }

    /// Registers `range`, which is CUDA device memory, for messages of `piece` bytes (GPUDirect RDMA). Fails,
    /// with the reason, unless the adapter can move such messages without the GPU's help.
    ///
    /// # Safety
    /// It is called at most once, and the range stays allocated until [`cancel`](Self::cancel). A send from the
    /// range is zero-copy. A receive into it posts a [`RecvBuffer`], and its sender sends from a registered
    /// range too.
    pub unsafe fn register(&self, range: Range<usize>, piece: usize) -> Result<()> {
        self.streams(|streams| {
            let network = streams
                .connections
                .network
                .as_mut()
                .ok_or_else(|| error!(Aborted, "the network is closed"))?;
            // SAFETY: the caller guarantees that the range is CUDA memory, and `cancel` deregisters it.
            let trial = unsafe { network.register_cuda(range.clone(), piece, self.job().sample) }?;
            streams.context.on_gpu = range;
            if let Some(transfer) = trial.transfer {
                streams.track_trial(self.job().sample, transfer);
            }
            trial.verdict
        })
    }

    /// Polls the network once, and returns whether that may have helped a waiting call of this communicator.
    pub fn poll(&self) -> bool {
        self.job().worker.poll(self.reservation.id)
    }

    /// Hands progress to the helper thread until the result is dropped, because the calling thread is about to
    /// sleep.
    pub fn before_sleep(&self) -> Sleeper<'_> {
        self.job().worker.before_sleep()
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
        let header = Header::new(Kind::Data, vchannel as u8, *tag);
        // SAFETY: the caller keeps `data` readable until a zero-copy send is complete.
        self.with_peer(rank, |streams, peer| unsafe { streams.send(peer, header, data, len, may_zero_copy) })
    }

    pub(crate) fn send_complete(&self, (rank, vchannel): (usize, usize)) -> bool {
        self.with_peer(rank, |streams, peer| streams.peer(peer).send_streams[vchannel].zero_copy_sends == 0)
    }

    /// Whether nothing that has arrived is waiting.
    pub(crate) fn is_empty(&self, (rank, vchannel): (usize, usize)) -> bool {
        self.with_peer(rank, |streams, peer| !streams.peer(peer).recv_streams[vchannel].has_data())
    }

    /// # Safety
    /// As for [`Channels::receive`](crate::Channels::receive).
    pub(crate) unsafe fn receive(
        &self,
        (rank, vchannel): (usize, usize),
        tag: &MatchTag,
        target: Option<RecvBuffer>,
    ) -> Received {
        // SAFETY: the caller keeps `target` writable until it is full, or the traffic is cancelled.
        self.with_peer(rank, |streams, peer| unsafe { streams.receive(peer, vchannel, tag, target) })
    }

    pub(crate) fn consume(&self, (rank, vchannel): (usize, usize), len: usize) {
        self.with_peer(rank, |streams, peer| streams.consume(peer, vchannel, len));
    }

    /// The tags of the next messages on `vchannels`, and those in peers' status reports, each with its rank.
    pub(crate) fn observed_tags(&self, vchannels: [usize; 2]) -> Vec<(usize, MatchTag)> {
        self.streams(|streams| {
            let mut tags = Vec::new();
            for peer in streams.context.peers.values() {
                let heads =
                    vchannels.iter().filter_map(|&vchannel| peer.recv_streams[vchannel].fragments.front());
                let reported = peer.status_report.iter().flat_map(|report| &report.history);
                let all = heads.map(|head| head.header.words).chain(reported.map(|&words| MatchTag(words)));
                tags.extend(all.map(|tag| (peer.rank, tag)));
            }
            tags
        })
    }

    /// Adds the tag of each peer's next message on `vchannel` to `tags`, with its rank.
    pub(crate) fn probe(&self, vchannel: usize, tags: &mut Vec<(usize, MatchTag)>) {
        self.streams(|streams| {
            for peer in streams.context.peers.values() {
                tags.extend(
                    peer.recv_streams[vchannel].fragments.front().map(|head| (peer.rank, head.header.words)),
                );
            }
        });
    }

    /// Asks `rank` for a status report. Its helper thread replies, whatever the rank is doing.
    pub fn query(&self, rank: usize) {
        self.with_peer(rank, |streams, peer| {
            streams.peer(peer).status_report = None;
            streams.send_control(peer, Kind::Query, &[]);
        });
    }

    /// The reply of `rank` to the last query, if it has arrived.
    pub fn status_report(&self, rank: usize) -> Option<StatusReport> {
        self.streams(|streams| streams.context.peers.get(&self.worker_of(rank))?.status_report.clone())
    }

    /// The ranks that this one has sent to or received from.
    pub fn known_peers(&self) -> Vec<usize> {
        self.streams(|streams| streams.context.peers.values().map(|peer| peer.rank).collect())
    }

    /// Whether `rank` has said that it has left the communicator.
    pub fn has_left(&self, rank: usize) -> bool {
        self.streams(|streams| {
            streams.context.peers.get(&self.worker_of(rank)).is_some_and(|peer| peer.has_left)
        })
    }

    /// Whether nothing more will come from `rank`.
    pub fn has_departed(&self, rank: usize) -> bool {
        self.has_left(rank)
            || self.streams(|streams| streams.connections.has_ended(self.worker_of(rank), GRACE))
    }

    /// Exposes `len` bytes of `memory` to RMA from other nodes, and returns the window's number.
    pub(crate) fn expose(&self, memory: Arc<Mapping>, start: usize, len: usize) -> u32 {
        self.job().worker.expect_rma();
        self.streams(|streams| {
            streams.context.windows.push(WindowPart { memory, start, len });
            streams.context.windows.len() as u32 - 1
        })
    }

    /// Withdraws the latest window, which no rank has used.
    pub(crate) fn withdraw(&self, window: u32) {
        self.streams(|streams| streams.context.windows.truncate(window as usize));
    }

    /// Calls `discard` for each piece of `bytes`, which are offsets in this rank's part of `window`, whose pages
    /// the network has not pinned. Returns whether there were no others, and `discard` has succeeded.
    pub(crate) fn discard(
        &self,
        window: u32,
        bytes: Range<usize>,
        discard: impl Fn(Range<usize>) -> bool,
    ) -> bool {
        self.streams(|streams| {
            let pieces = streams.connections.regions.unregistered(streams.context.id, window, bytes.clone());
            let discarded = pieces.into_iter().filter(|piece| discard(piece.clone()));
            discarded.map(|piece| piece.len()).sum::<usize>() == bytes.len()
        })
    }

    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(crate) unsafe fn access(
        &self,
        rank: usize,
        window: u32,
        offset: usize,
        access: RmaOp,
    ) -> Option<(usize, RmaMark)> {
        let fences = self.fences.load(Relaxed);
        // SAFETY: the caller keeps the local memory valid until the operation is complete.
        self.with_peer(rank, |streams, peer| unsafe {
            streams.access(peer, (window, offset), access, fences)
        })
    }

    /// Orders the later accesses to each rank after the earlier puts and atomics to it.
    #[inline]
    pub fn fence(&self) {
        self.fences.fetch_add(1, Relaxed);
    }

    /// The mark after all accesses to `rank` so far.
    pub fn mark(&self, rank: usize) -> RmaMark {
        self.with_peer(rank, |streams, peer| streams.mark(peer))
    }

    /// Whether the reads and the flushed puts to `rank` have reached `mark`.
    pub fn has_completed(&self, rank: usize, mark: RmaMark) -> bool {
        self.with_peer(rank, |streams, peer| streams.has_completed(peer, mark))
    }

    /// Whether all puts to `rank` have finished reading their source buffers.
    pub fn has_read_sources(&self, rank: usize) -> bool {
        self.with_peer(rank, |streams, peer| streams.has_read_sources(peer))
    }

    /// Starts to flush all puts. Returns the ranks on which RMA may be incomplete, each with whether it takes a
    /// get of no bytes to confirm completion.
    pub fn start_flushes(&self) -> Vec<(usize, bool)> {
        self.streams(|streams| streams.start_flushes())
    }

    /// Tells the peers that this rank has left the communicator. It does not wait for them: the worker goes on
    /// delivering the last messages.
    pub fn leave(&self) {
        self.streams(|streams| streams.leave());
        self.cancel();
    }

    /// Ends this communicator's traffic, and no other's. Afterwards the network touches none of its zero-copy
    /// send buffers and posted receive buffers. Status queries are still answered.
    ///
    /// Only a zero-copy transfer can take any time to end. If a stopped peer holds one up, the connection to that peer
    /// is broken, which the other communicators that use it see as a loss.
    pub fn cancel(&self) {
        let (started, mut backoff) = (Instant::now(), Backoff::yielding());
        self.streams(|streams| streams.cancel());
        while self.streams(|streams| streams.context.zero_copy_in_flight > 0) {
            if started.elapsed() > CANCEL_TIME {
                self.job().worker.with(|protocol| protocol.abandon_zero_copy(self.reservation.id));
                break;
            }
            backoff.after_poll(self.poll());
        }
        self.streams(|streams| {
            streams.deregister_cuda();
            streams.release_keys();
        });
    }
}
