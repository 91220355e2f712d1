//! Whether a communicator has failed, and the first cause, which every rank comes to share.
//!
//! On a node the cause is in shared memory, and an alarm wakes each process's helper thread.
//! Between nodes it floods the control mesh.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use allfold_base::{Error, ErrorKind, Result};
use allfold_boot::{Mesh, PanicCallback, Process, Topology, Watch, on_helper_panic, watch};
use allfold_fabric::{Net, Node, check_descriptors};

type Listener = Box<dyn Fn(&Error) + Send + Sync>;

/// One rank's knowledge of its communicator's failure.
pub struct Health {
    /// Before the descriptors that they watch, so that they are dropped first.
    watches: Mutex<Vec<Watch>>,
    node: Arc<Node>,
    topology: Arc<Topology>,
    mesh: OnceLock<Mesh>,
    net: OnceLock<Weak<Net>>,
    /// `None` once they have been told.
    listeners: Mutex<Option<Vec<Listener>>>,
    obituary: OnceLock<Obituary>,
    reported: AtomicBool,
}

/// Keeps the node's other processes watched.
struct Obituary {
    _mourner: Arc<dyn Fn(u32) + Send + Sync>,
    _on_panic: Arc<PanicCallback>,
    /// By process id. `None` if the kernel cannot watch it.
    processes: BTreeMap<u32, Option<Arc<Process>>>,
}

impl Health {
    /// Starts to watch the other processes of the node.
    pub(crate) fn new(node: Arc<Node>, topology: Arc<Topology>) -> Result<Arc<Self>> {
        let health = Arc::new(Self {
            watches: Mutex::default(),
            node,
            topology,
            mesh: OnceLock::new(),
            net: OnceLock::new(),
            listeners: Mutex::new(Some(Vec::new())),
            obituary: OnceLock::new(),
            reported: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&health);
        let mourner: Arc<dyn Fn(u32) + Send + Sync> =
            Arc::new(move |process| weak.upgrade().iter().for_each(|health| health.mourn(process)));
        let peers = health.topology.local_processes().iter().zip(health.topology.local_pipes());
        let others = peers.filter(|(id, _)| **id != std::process::id());
        let processes = others
            .map(|(&id, &pipe)| Ok((id, Process::watch(id, pipe, &mourner)?)))
            .collect::<Result<_>>()?;
        let weak = Arc::downgrade(&health);
        let on_panic: Arc<PanicCallback> = Arc::new(move |cause| {
            if let Some(health) = weak.upgrade() {
                health.fail(&health.topology.accuse(health.topology.rank(), ErrorKind::Internal, cause));
            }
        });
        on_helper_panic(&on_panic);
        let _ = health.obituary.set(Obituary { _mourner: mourner, _on_panic: on_panic, processes });
        let weak = Arc::downgrade(&health);
        let alarm =
            watch(health.node.alarm(), move || weak.upgrade().inspect(|health| health.spread()).is_none())?;
        health.watches.lock().unwrap_or_else(PoisonError::into_inner).push(alarm);
        Ok(health)
    }

    /// Takes over the control connections once start-up is over, or closes them if the kernel
    /// reports every rank's death directly.
    pub(crate) fn adopt(self: &Arc<Self>, mesh: Mesh, net: Option<&Arc<Net>>) -> Result<()> {
        self.net.get_or_init(|| net.map_or(Weak::new(), Arc::downgrade));
        let is_watched = |process: &Option<Arc<Process>>| process.as_deref().is_some_and(Process::sees_exec);
        let watched = self.obituary.get().is_some_and(|of| of.processes.values().all(is_watched));
        if watched && self.topology.node_count() == 1 {
            mesh.say_goodbye();
            return Ok(());
        }
        let mesh = self.mesh.get_or_init(|| mesh);
        let watches = mesh.sockets(|index, socket| {
            let weak: Weak<Self> = Arc::downgrade(self);
            watch(socket, move || weak.upgrade().is_some_and(|health| health.hear(index)))
        });
        let watches =
            watches.into_iter().collect::<Result<Vec<Watch>>>().inspect_err(|cause| self.fail(cause))?;
        self.watches.lock().unwrap_or_else(PoisonError::into_inner).extend(watches);
        Ok(())
    }

    /// Reads a control connection, and says whether it is worth watching further.
    fn hear(&self, index: usize) -> bool {
        let Some(mesh) = self.mesh.get() else { return false };
        let own_lack = |()| mesh.unreachable_for().map_or(Ok(()), |by| check_descriptors(&self.topology, by));
        mesh.check().and_then(own_lack).inspect_err(|cause| self.fail(cause)).is_ok() && mesh.is_open(index)
    }

    /// Gives `rank`, which seems to have left, the chance to say that it only could not take a connection.
    pub(crate) fn doubt_departure(&self, rank: usize) {
        let mesh = self.mesh.get().filter(|_| self.topology.local_index(rank).is_none());
        mesh.inspect(|mesh| mesh.report_unreachable(rank));
    }

    fn mourn(&self, process: u32) {
        let mut ranks = self.topology.local_processes().iter().zip(self.topology.local_ranks()).enumerate();
        let dead =
            ranks.find(|(local, (id, _))| **id == process && !self.node.presence(*local).has_departed());
        if let Some((_, (_, &rank))) = dead {
            let deed = self.process_of(rank).map_or("died".into(), |process| process.describe_end());
            self.fail(&self.topology.accuse(rank, ErrorKind::PeerLost, deed));
        }
    }

    /// The process of `rank`, if that is another one of this node, and is watched.
    fn process_of(&self, rank: usize) -> Option<&Process> {
        let id = self.topology.local_processes()[self.topology.local_index(rank)?];
        self.obituary.get()?.processes.get(&id)?.as_deref()
    }

    /// Passes the node's first cause on to the other nodes, and to this rank's threads and listeners.
    fn spread(&self) {
        let Some(cause) = self.node.failure() else { return };
        self.mesh.get().inspect(|mesh| mesh.fail(&cause));
        self.node.own().wake();
        let listeners = self.listeners.lock().unwrap_or_else(PoisonError::into_inner).take();
        listeners.into_iter().flatten().for_each(|listener| listener(&cause));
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

    /// Notes that the program needs no telling of a failure: a call has returned it, or the program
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
        let earlier = self.mesh.get().and_then(|mesh| mesh.check().err());
        self.node.fail(earlier.as_ref().unwrap_or(cause));
        self.spread();
    }

    /// Calls `listener` once, on any thread, when the communicator fails or if it has. It must not block.
    pub fn on_failure(&self, listener: impl Fn(&Error) + Send + Sync + 'static) {
        if let Some(listeners) = &mut *self.listeners.lock().unwrap_or_else(PoisonError::into_inner) {
            return listeners.push(Box::new(listener));
        }
        self.failure().inspect(listener);
    }

    /// Whether `rank` is known to have destroyed the communicator or exited.
    pub fn has_departed(&self, rank: usize) -> bool {
        match self.topology.local_index(rank) {
            Some(local) => self.node.presence(local).has_departed(),
            None => self.net.get().and_then(Weak::upgrade).is_some_and(|net| net.has_departed(rank)),
        }
    }

    /// Fails if one of `ranks` is known to have died or left, whatever the first cause was.
    pub fn check_present(&self, mut ranks: impl Iterator<Item = usize>) -> Result<()> {
        let has_died =
            |rank| self.process_of(rank).filter(|process| process.has_ended()).map(Process::describe_end);
        ranks.try_for_each(|rank| {
            match self.has_departed(rank).then(|| "has left".into()).or_else(|| has_died(rank)) {
                Some(deed) => Err(self.topology.accuse(rank, ErrorKind::PeerLost, deed)),
                None => Ok(()),
            }
        })
    }

    /// Says that this rank's going is no failure.
    pub(crate) fn depart(&self) {
        self.node.own().depart();
        if let Some(mesh) = self.mesh.get() {
            // The helper thread may not have passed it on yet.
            self.failure().inspect(|cause| mesh.fail(cause));
            mesh.say_goodbye();
        }
    }
}
