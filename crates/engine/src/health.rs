//! Failure propagation. A communicator records one first cause, and every rank gets that.
//!
//! On a node, the cause is in shared memory, and an eventfd wakes the helper thread of each process. Between
//! nodes, it is flooded over the control plane. The [runtime](crate::Runtime) detects deaths.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use allfold_bootstrap::{Notice, Topology};
use allfold_core::sync::{WeakList, lock};
use allfold_core::{Error, ErrorKind, Result};
use allfold_transport::{Net, ShmContext};

use crate::Runtime;

type FailureCallback = Box<dyn Fn(&Error) + Send + Sync>;

/// One rank's knowledge of its communicator's failure.
pub struct Health {
    shm: Arc<ShmContext>,
    net: Option<Arc<Net>>,
    id: u64,
    topology: Arc<Topology>,
    /// By rank: its rank in the job.
    job_ranks: Arc<[usize]>,
    /// `None` once they have been called.
    callbacks: Mutex<Option<Vec<FailureCallback>>>,
    /// The internal communicators that fail with this one.
    dependants: WeakList<Health>,
    /// Whether the other nodes get the cause without this rank's help.
    is_flooded: AtomicBool,
    reported: AtomicBool,
    runtime: Arc<Runtime>,
}

impl Health {
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        id: u64,
        topology: Arc<Topology>,
        job_ranks: Arc<[usize]>,
        shm: Arc<ShmContext>,
        net: Option<Arc<Net>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shm,
            is_flooded: AtomicBool::new(net.is_none()),
            net,
            id,
            topology,
            job_ranks,
            callbacks: Mutex::new(Some(Vec::new())),
            dependants: WeakList::default(),
            reported: AtomicBool::new(false),
            runtime,
        })
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    pub(crate) fn context_id(&self) -> u64 {
        self.id
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.topology
    }

    /// By rank: its rank in the job.
    pub fn job_ranks(&self) -> &[usize] {
        &self.job_ranks
    }

    /// Makes `dependant` fail when this communicator does.
    pub(crate) fn add_dependant(&self, dependant: &Arc<Self>) {
        self.dependants.add(dependant);
        if let Some(cause) = self.failure() {
            dependant.record(&cause, true);
        }
    }

    /// Handles the end of the process of `job_rank`. That is no failure if the rank had left.
    pub(crate) fn on_loss(&self, job_rank: usize, what: &str, is_flooded: bool) {
        let Some(rank) = self.job_ranks.iter().position(|&other| other == job_rank) else { return };
        if !self.has_left(rank) {
            self.record(&self.topology.peer_error(rank, ErrorKind::PeerLost, what), is_flooded);
        }
    }

    /// Records `cause`, unless there was an earlier one. `is_flooded` says that every node gets it anyway.
    pub(crate) fn record(&self, cause: &Error, is_flooded: bool) {
        if is_flooded && !self.shm.has_failed() {
            self.is_flooded.store(true, Relaxed);
        }
        self.shm.fail(cause);
        self.propagate();
    }

    /// Passes the node's first cause, if there is one, on to the other nodes, and to this rank's threads,
    /// callbacks and internal communicators.
    pub(crate) fn propagate(&self) {
        if !self.shm.has_failed() {
            return;
        }
        let Some(callbacks) = lock(&self.callbacks).take() else { return };
        let Some(cause) = self.shm.failure() else { return };
        self.flood(&cause);
        self.shm.wake();
        for callback in callbacks {
            callback(&cause);
        }
        for dependant in self.dependants.live() {
            dependant.record(&cause, true);
        }
    }

    fn flood(&self, cause: &Error) {
        if !self.is_flooded.load(Relaxed) {
            self.runtime.control.publish(Notice::Failed { context: self.id, cause: cause.clone() });
        }
    }

    /// The first cause, if the communicator has failed.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        self.shm.has_failed().then(|| self.shm.failure()).flatten()
    }

    /// Fails with the first cause, if there is one. That counts as reporting it, unlike [`failure`](Self::failure).
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), Err).inspect_err(|_| self.mark_reported())
    }

    /// Records that the program knows of any failure, because a call has returned it, or because the program
    /// has aborted or shrunk the communicator. A GPU call that fails unreported ends the process.
    pub fn mark_reported(&self) {
        self.reported.store(true, Relaxed);
    }

    /// Whether [`mark_reported`](Self::mark_reported) has been called.
    pub fn is_reported(&self) -> bool {
        self.reported.load(Relaxed)
    }

    /// Makes every rank's calls fail with `cause`, unless there was an earlier one.
    pub fn fail(&self, cause: &Error) {
        if self.net.is_some() && !self.shm.has_failed() {
            // A cause that has arrived but is still unread came first.
            self.runtime.control.poll();
        }
        self.record(cause, false);
    }

    /// Calls `callback` once, on any thread, when the communicator fails. If it has failed already, that is
    /// at once. The callback must not block.
    pub fn on_failure(&self, callback: impl Fn(&Error) + Send + Sync + 'static) {
        if let Some(callbacks) = &mut *lock(&self.callbacks) {
            return callbacks.push(Box::new(callback));
        }
        if let Some(cause) = self.failure() {
            callback(&cause);
        }
    }

    /// Whether `rank` has said that it has finished with the communicator.
    pub(crate) fn has_left(&self, rank: usize) -> bool {
        match self.topology.local_index(rank) {
            Some(local) => self.shm.rank_state(local).has_departed(),
            None => self.net.as_ref().is_some_and(|net| net.has_left(rank)),
        }
    }

    /// Whether `rank` is known to have destroyed the communicator or exited.
    pub fn has_departed(&self, rank: usize) -> bool {
        match self.topology.local_index(rank) {
            Some(_) => self.has_left(rank),
            None => self.net.as_ref().is_some_and(|net| net.has_departed(rank)),
        }
    }

    /// Asks `rank` for a status report, if it is on another node. The reply also shows whether it has left.
    pub(crate) fn query(&self, rank: usize) {
        if let (Some(net), None) = (&self.net, self.topology.local_index(rank)) {
            net.query(rank);
        }
    }

    /// Tells the other ranks that this one is leaving normally.
    pub(crate) fn leave(&self) {
        // The helper thread may not have passed the failure on yet.
        if let Some(cause) = self.failure() {
            self.flood(&cause);
        }
        if let Some(net) = &self.net {
            net.leave();
        }
        self.shm.own().depart();
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.runtime.unregister(self.id);
    }
}
