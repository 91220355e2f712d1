//! Failure detection and propagation. A communicator records one first cause, and every rank gets that.
//!
//! On a node, the cause is in shared memory, and an eventfd wakes the helper thread of each process. Between
//! nodes, it is flooded over the control overlay.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use allfold_bootstrap::{
    ControlOverlay, PanicCallback, ProcessWatch, Registration, Topology, on_helper_panic, watch,
};
use allfold_core::{Error, ErrorKind, Result};
use allfold_transport::{Net, ShmSegment, check_descriptors};

type FailureCallback = Box<dyn Fn(&Error) + Send + Sync>;

/// One rank's knowledge of its communicator's failure.
pub struct Health {
    /// They come before the descriptors that they watch, so that they are dropped first.
    watches: Mutex<Vec<Registration>>,
    node: Arc<ShmSegment>,
    topology: Arc<Topology>,
    overlay: OnceLock<ControlOverlay>,
    net: OnceLock<Weak<Net>>,
    /// `None` once they have been called.
    callbacks: Mutex<Option<Vec<FailureCallback>>>,
    peer_watches: OnceLock<PeerWatches>,
    reported: AtomicBool,
}

/// Keeps the watches on the node's other processes, and their callbacks, alive.
struct PeerWatches {
    _on_exit: Arc<dyn Fn(u32) + Send + Sync>,
    _on_panic: Arc<PanicCallback>,
    /// By process id. `None` if the kernel cannot watch it.
    processes: BTreeMap<u32, Option<Arc<ProcessWatch>>>,
}

impl Health {
    /// Starts to watch the other processes of the node.
    pub(crate) fn new(node: Arc<ShmSegment>, topology: Arc<Topology>) -> Result<Arc<Self>> {
        let health = Arc::new(Self {
            watches: Mutex::default(),
            node,
            topology,
            overlay: OnceLock::new(),
            net: OnceLock::new(),
            callbacks: Mutex::new(Some(Vec::new())),
            peer_watches: OnceLock::new(),
            reported: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&health);
        let on_exit: Arc<dyn Fn(u32) + Send + Sync> = Arc::new(move |process| {
            if let Some(health) = weak.upgrade() {
                health.on_peer_exit(process);
            }
        });
        let peers = health.topology.local_processes().iter().zip(health.topology.local_pipes());
        let others = peers.filter(|(id, _)| **id != std::process::id());
        let processes = others
            .map(|(&id, &pipe)| Ok((id, ProcessWatch::watch(id, pipe, &on_exit)?)))
            .collect::<Result<_>>()?;
        let weak = Arc::downgrade(&health);
        let on_panic: Arc<PanicCallback> = Arc::new(move |cause| {
            if let Some(health) = weak.upgrade() {
                health.fail(&health.topology.peer_error(health.topology.rank(), ErrorKind::Internal, cause));
            }
        });
        on_helper_panic(&on_panic);
        let _ = health.peer_watches.set(PeerWatches { _on_exit: on_exit, _on_panic: on_panic, processes });
        let weak = Arc::downgrade(&health);
        let alarm = watch(health.node.alarm(), move || {
            if let Some(health) = weak.upgrade() {
                health.propagate();
            }
            // The eventfd stays readable, and there is only one first cause.
            false
        })?;
        health.watches.lock().unwrap_or_else(PoisonError::into_inner).push(alarm);
        Ok(health)
    }

    /// Takes over the control overlay at the end of start-up. It is closed if process watches cover all
    /// ranks.
    pub(crate) fn adopt(self: &Arc<Self>, overlay: ControlOverlay, net: Option<&Arc<Net>>) -> Result<()> {
        self.net.get_or_init(|| net.map_or(Weak::new(), Arc::downgrade));
        let is_watched =
            |process: &Option<Arc<ProcessWatch>>| process.as_deref().is_some_and(ProcessWatch::sees_exec);
        let watched = self.peer_watches.get().is_some_and(|of| of.processes.values().all(is_watched));
        if watched && self.topology.node_count() == 1 {
            overlay.say_goodbye();
            return Ok(());
        }
        let overlay = self.overlay.get_or_init(|| overlay);
        let watches = overlay.sockets(|index, socket| {
            let weak: Weak<Self> = Arc::downgrade(self);
            watch(socket, move || weak.upgrade().is_some_and(|health| health.on_control_message(index)))
        });
        let watches = watches
            .into_iter()
            .collect::<Result<Vec<Registration>>>()
            .inspect_err(|cause| self.fail(cause))?;
        self.watches.lock().unwrap_or_else(PoisonError::into_inner).extend(watches);
        Ok(())
    }

    /// Reads from a control connection, and returns whether to keep watching it.
    fn on_control_message(&self, index: usize) -> bool {
        let Some(overlay) = self.overlay.get() else { return false };
        let own_lack =
            |()| overlay.unreachable_for().map_or(Ok(()), |by| check_descriptors(&self.topology, by));
        overlay.check().and_then(own_lack).inspect_err(|cause| self.fail(cause)).is_ok()
            && overlay.is_open(index)
    }

    /// Tells `rank`, which seems to have left, that it is unreachable. If it has only run out of descriptors,
    /// it then reports that.
    pub(crate) fn report_unreachable(&self, rank: usize) {
        let overlay = self.overlay.get().filter(|_| self.topology.local_index(rank).is_none());
        if let Some(overlay) = overlay {
            overlay.report_unreachable(rank);
        }
    }

    fn on_peer_exit(&self, process: u32) {
        let mut ranks = self.topology.local_processes().iter().zip(self.topology.local_ranks()).enumerate();
        let dead =
            ranks.find(|(local, (id, _))| **id == process && !self.node.rank_state(*local).has_departed());
        if let Some((_, (_, &rank))) = dead {
            let what_happened = self.process_of(rank).map_or("died".into(), |process| process.describe_end());
            self.fail(&self.topology.peer_error(rank, ErrorKind::PeerLost, what_happened));
        }
    }

    /// The process of `rank`, if that is another one of this node, and is watched.
    fn process_of(&self, rank: usize) -> Option<&ProcessWatch> {
        let id = self.topology.local_processes()[self.topology.local_index(rank)?];
        self.peer_watches.get()?.processes.get(&id)?.as_deref()
    }

    /// Passes the node's first cause on to the other nodes, and to this rank's threads and callbacks.
    fn propagate(&self) {
        let Some(cause) = self.node.failure() else { return };
        if let Some(overlay) = self.overlay.get() {
            overlay.fail(&cause);
        }
        self.node.own().wake();
        let callbacks = self.callbacks.lock().unwrap_or_else(PoisonError::into_inner).take();
        for callback in callbacks.into_iter().flatten() {
            callback(&cause);
        }
    }

    /// The first cause, if the communicator has failed.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        self.node.has_failed().then(|| self.node.failure()).flatten()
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
        let earlier = self.overlay.get().and_then(|overlay| overlay.check().err());
        self.node.fail(earlier.as_ref().unwrap_or(cause));
        self.propagate();
    }

    /// Calls `callback` once, on any thread, when the communicator fails. If it has failed already, that is
    /// at once. The callback must not block.
    pub fn on_failure(&self, callback: impl Fn(&Error) + Send + Sync + 'static) {
        if let Some(callbacks) = &mut *self.callbacks.lock().unwrap_or_else(PoisonError::into_inner) {
            return callbacks.push(Box::new(callback));
        }
        if let Some(cause) = self.failure() {
            callback(&cause);
        }
    }

    /// Whether `rank` is known to have destroyed the communicator or exited.
    pub fn has_departed(&self, rank: usize) -> bool {
        match self.topology.local_index(rank) {
            Some(local) => self.node.rank_state(local).has_departed(),
            None => self.net.get().and_then(Weak::upgrade).is_some_and(|net| net.has_departed(rank)),
        }
    }

    /// Fails if one of `ranks` is known to have died or left, whatever the first cause was.
    pub fn check_present(&self, mut ranks: impl Iterator<Item = usize>) -> Result<()> {
        let has_died = |rank| {
            self.process_of(rank).filter(|process| process.has_ended()).map(ProcessWatch::describe_end)
        };
        ranks.try_for_each(|rank| {
            match self.has_departed(rank).then(|| "has left".into()).or_else(|| has_died(rank)) {
                Some(what_happened) => {
                    Err(self.topology.peer_error(rank, ErrorKind::PeerLost, what_happened))
                }
                None => Ok(()),
            }
        })
    }

    /// Tells the other ranks that this one is leaving normally.
    pub(crate) fn depart(&self) {
        self.node.own().depart();
        if let Some(overlay) = self.overlay.get() {
            // The helper thread may not have forwarded the failure yet.
            if let Some(cause) = self.failure() {
                overlay.fail(&cause);
            }
            overlay.say_goodbye();
        }
    }
}
