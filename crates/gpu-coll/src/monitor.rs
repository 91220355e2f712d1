//! The kernel monitor. It turns what kernels report through host memory into errors, and ends their waits
//! after an error.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Once};
use std::time::Instant;

use allfold_bootstrap::{OobCollective, share_descriptors};
use allfold_coll::raw::Health;
use allfold_core::{Error, ErrorKind, Result, error};
use allfold_gpu_runtime::{WaitTimer, Watchdog};
use allfold_transport::{Mapping, anonymous_file};

use crate::call::describe_mismatch;
use crate::layout::Status;
use crate::unreported;

/// The [`Status`] of each rank of this node, and what is needed to interpret it.
pub(crate) struct KernelMonitor {
    pub memory: Mapping,
    pub bytes: usize,
    pub health: Arc<Health>,
    /// By the index that kernels use. This rank is among them, at `index`.
    peers: Vec<Peer>,
    index: usize,
    announcement: Once,
}

struct Peer {
    rank: usize,
    /// How messages name it.
    name: String,
    /// Where its status is in the monitor's memory.
    offset: usize,
}

/// A wait for a rank that has left is an error once kernels have reported it this often.
const REPORTS_OF_DEPARTURE: u32 = 3;

impl KernelMonitor {
    /// Collective over `group`. `ranks[index]` is this rank.
    pub(crate) fn new(
        group: &dyn OobCollective,
        health: Arc<Health>,
        ranks: &[usize],
        index: usize,
    ) -> Result<Arc<Self>> {
        let topology = group.topology();
        let bytes =
            (topology.local_size() * size_of::<Status>()).next_multiple_of(rustix::param::page_size());
        let [file] = share_descriptors(group, || Ok([anonymous_file("allfold-gpu-status", bytes)?]))?;
        let offset = |rank| topology.local_index(rank).expect("peers are local") * size_of::<Status>();
        let peer = |&rank: &usize| Peer { rank, name: topology.describe(rank), offset: offset(rank) };
        let peers = ranks.iter().map(peer).collect();
        let memory = Mapping::new(file, bytes)?;
        let monitor = Arc::new(Self { memory, bytes, health, peers, index, announcement: Once::new() });
        let weak = Arc::downgrade(&monitor);
        monitor.health.on_failure(move |cause| {
            let Some(monitor) = weak.upgrade() else { return };
            let is_waiting = monitor.own().awaited.load(Relaxed) != 0;
            monitor.own().release_all();
            if is_waiting {
                monitor.announce(cause);
            }
        });
        Ok(monitor)
    }

    pub(crate) fn offset(&self, index: usize) -> usize {
        self.peers[index].offset
    }

    fn status(&self, index: usize) -> &Status {
        // SAFETY: the mapping holds a status for each local rank, all of atomics, and starts as zeros.
        unsafe { &*self.memory.at(self.offset(index)).cast() }
    }

    pub(crate) fn own(&self) -> &Status {
        self.status(self.index)
    }

    /// Fails if the communicator has, or if a kernel has just found that ranks disagree.
    /// Unlike [`Health::check`], this does not count as reporting the failure to the program.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(found) = self.own().disagreement() {
            let rank = self.rank();
            let peer = self.peers.get(found.peer).map_or(rank, |peer| peer.rank);
            let message = describe_mismatch(found.call.into(), (rank, found.ours), (peer, found.theirs));
            self.health.fail(&error!(Mismatch, "{message}").with_rank(peer));
        }
        self.health.failure().map_or(Ok(()), Err)
    }

    /// This rank's number.
    pub(crate) fn rank(&self) -> usize {
        self.peers[self.index].rank
    }

    /// If a kernel has ended a call in failure, prints the cause once and returns it.
    pub(crate) fn failed_call(&self) -> Option<Error> {
        if !self.own().has_failed_call() {
            return None;
        }
        let cause = self.check().err()?;
        self.announce(&cause);
        Some(cause)
    }

    /// Prints once why calls fail, unless that is the program's own abort.
    fn announce(&self, cause: &Error) {
        if cause.kind() != ErrorKind::Aborted || !self.health.is_reported() {
            let print =
                || unreported::print(&format!("a GPU call of rank {} has failed: {cause}", self.rank()));
            self.announcement.call_once(print);
        }
    }

    /// Starts the watchdog, which checks this rank's waits and, after a failure, its replays of graphs.
    pub(crate) fn watch(self: Arc<Self>, has_graphs: Arc<AtomicBool>) -> Result<Watchdog> {
        let (mut reports, mut first_failed_call) = (0, None);
        Watchdog::new(self.health.clone(), move |timer| {
            if self.check().is_ok() {
                return self.check_wait(timer, &mut reports);
            }
            if self.own().take_failed_call() {
                let since = *first_failed_call.get_or_insert_with(Instant::now);
                if let Some(cause) = self.failed_call().filter(|_| has_graphs.load(Relaxed)) {
                    unreported::check_replay(&self, &cause, since.elapsed());
                }
            }
            Ok(())
        })
    }

    /// Checks the kernels' current wait. `reports` counts how often they have reported waiting for a rank
    /// that has left.
    fn check_wait(&self, timer: &mut WaitTimer, reports: &mut u32) -> Result<()> {
        let own = self.own();
        // A wait for the proxy thread has an index past the last peer. The host's collectives time that wait.
        let index = (own.awaited.load(Relaxed) as usize).wrapping_sub(1);
        let awaited = self.peers.get(index);
        if own.advanced.swap(0, Relaxed) != 0 || awaited.is_none() {
            timer.restart();
        }
        let Some(Peer { rank, name, .. }) = awaited else { return Ok(()) };
        // Acquires `GpuComm::drop`. The kernel's report may be older than the rank's last flag, so have it
        // report again.
        if self.status(index).left.load(Acquire) != 0 || self.health.has_departed(*rank) {
            *reports += 1;
            if *reports == REPORTS_OF_DEPARTURE {
                return Err(error!(PeerLost, "{name} closed the communicator while a GPU call awaited it")
                    .with_rank(*rank));
            }
            own.awaited.store(0, Relaxed);
            own.ring_doorbell();
        }
        timer.check("a GPU call", name).map_err(|cause| cause.with_rank(*rank))
    }
}
