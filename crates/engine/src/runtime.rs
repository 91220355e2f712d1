//! The runtime: what one rank has for its whole job. A communicator is only a context id and a rank map in it.
//!
//! A job is the group that one start-up has formed. The runtimes of a process share, in turn, its control
//! plane, its network worker and, where they meet the same processes, a shared-memory segment.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold_bootstrap::{
    AddressBook, Bootstrap, ControlPlane, ExitCallback, Notice, NoticeCallback, OobCollective, PanicCallback,
    ProcessWatch, Topology, all_gather_result, at_exit, on_helper_panic,
};
use allfold_core::sync::{PerProcess, WeakList, lock};
use allfold_core::{ErrorKind, Result, Settings};
use allfold_transport::{AlarmCallback, JobNetwork, ShmSegment};
use rustc_hash::FxHashMap;

use crate::formation::{Membership, Reservation};
use crate::scratch::ScratchPool;
use crate::trace::Trace;
use crate::workers::Workers;
use crate::{Engine, Health};

/// One rank's runtime. Ranks are numbered as in the job.
pub struct Runtime {
    pub(crate) settings: Settings,
    pub(crate) topology: Arc<Topology>,
    pub(crate) segment: Arc<ShmSegment>,
    /// By local rank: the member of the segment that it is.
    pub(crate) members: Vec<usize>,
    /// `None` if the job has one node.
    pub(crate) network: Option<Arc<JobNetwork>>,
    pub(crate) control: Arc<ControlPlane>,
    pub(crate) address_book: AddressBook,
    pub(crate) scratch: Arc<ScratchPool>,
    pub(crate) workers: Arc<Workers>,
    /// By rank: the id of its process's control plane.
    processes: Vec<u64>,
    /// The communicators, by context id.
    contexts: Mutex<FxHashMap<u64, ContextEntry>>,
    /// How many of them this rank has not left.
    engines: AtomicUsize,
    /// The ranks whose processes are gone, each with what has happened to it.
    lost: Mutex<BTreeMap<usize, String>>,
    watches: OnceLock<Watches>,
}

struct ContextEntry {
    health: Weak<Health>,
    engine: Weak<Engine>,
}

/// Keeps the watches on the node's other processes, and the runtime's callbacks, alive.
struct Watches {
    /// By process id. A process that the kernel cannot watch has no entry.
    processes: BTreeMap<u32, Arc<ProcessWatch>>,
    _on_exit: Arc<ExitCallback>,
    _on_panic: Arc<PanicCallback>,
    _on_notice: Arc<NoticeCallback>,
    _on_alarm: Arc<AlarmCallback>,
}

impl Runtime {
    /// Sets up the transports and failure detection, and returns the engine of the job's first communicator.
    /// Every rank of `job` calls this.
    pub fn start(job: Bootstrap<'_>, settings: &Settings) -> Result<Arc<Engine>> {
        let engine = Self::first_engine(&job, settings).map_err(|cause| job.give_up(cause))?;
        job.finish()
            .inspect_err(|cause| engine.health().fail(&engine.topology().local_error(cause.clone())))?;
        Ok(engine)
    }

    fn first_engine(job: &Bootstrap<'_>, settings: &Settings) -> Result<Arc<Engine>> {
        let topology = job.topology.clone();
        let (segment, members) = ShmSegment::attach(job)?;
        let network = (topology.node_count() > 1)
            .then(|| JobNetwork::connect(job, &job.processes, &job.address_book, settings))
            .transpose()?;
        let runtime = Arc::new(Self {
            settings: settings.clone(),
            topology: topology.clone(),
            segment,
            members,
            network,
            control: job.control.clone(),
            address_book: job.address_book.clone(),
            scratch: ScratchPool::shared(),
            workers: Arc::new(Workers::new(&topology)),
            processes: job.processes.clone(),
            contexts: Mutex::default(),
            engines: AtomicUsize::new(0),
            lost: Mutex::default(),
            watches: OnceLock::new(),
        });
        let prepare = || {
            runtime.watch_peers()?;
            settings.trace.as_deref().map_or(Ok(()), Trace::open_file)?;
            Reservation::new(&runtime, job.id)
        };
        let reservation = prepare();
        let tickets =
            all_gather_result(job, reservation.as_ref().map(Reservation::ticket).map_err(Clone::clone))?;
        runtime.map_slots(job, &tickets)?;
        let slots = topology.local_ranks().iter().map(|&rank| tickets[rank].slot()).collect();
        let membership =
            Membership { job_ranks: (0..topology.size()).collect(), topology, slots, is_forming: false };
        leave_at_exit(&runtime);
        Engine::open(reservation?, membership)
    }

    fn watch_peers(self: &Arc<Self>) -> Result<()> {
        let weak = || Arc::downgrade(self);
        let (for_exit, for_panic, for_notice, for_alarm) = (weak(), weak(), weak(), weak());
        let on_exit: Arc<ExitCallback> = Arc::new(move |process| {
            if let Some(runtime) = for_exit.upgrade() {
                runtime.on_process_exit(process);
            }
        });
        let on_panic: Arc<PanicCallback> = Arc::new(move |what| {
            for health in for_panic.upgrade().map(|runtime| runtime.all_health()).unwrap_or_default() {
                let topology = health.topology();
                health.fail(&topology.peer_error(topology.rank(), ErrorKind::Internal, what));
            }
        });
        let on_notice: Arc<NoticeCallback> = Arc::new(move |notice| {
            if let Some(runtime) = for_notice.upgrade() {
                runtime.on_notice(notice);
            }
        });
        let on_alarm: Arc<AlarmCallback> = Arc::new(move || {
            for health in for_alarm.upgrade().map(|runtime| runtime.all_health()).unwrap_or_default() {
                health.propagate();
            }
        });
        on_helper_panic(&on_panic);
        self.control.subscribe(&on_notice);
        self.segment.on_alarm(&on_alarm);
        let mut processes = BTreeMap::new();
        for (&id, &pipe) in self.topology.local_processes().iter().zip(self.topology.local_pipes()) {
            if id != std::process::id() && !processes.contains_key(&id) {
                processes.extend(ProcessWatch::watch(id, pipe, &on_exit)?.map(|watch| (id, watch)));
            }
        }
        let _ = self.watches.set(Watches {
            processes,
            _on_exit: on_exit,
            _on_panic: on_panic,
            _on_notice: on_notice,
            _on_alarm: on_alarm,
        });
        Ok(())
    }

    fn all_health(&self) -> Vec<Arc<Health>> {
        lock(&self.contexts).values().filter_map(|entry| entry.health.upgrade()).collect()
    }

    fn on_process_exit(&self, process: u32) {
        let local = self.topology.local_ranks().iter().zip(self.topology.local_processes());
        for (&rank, _) in local.filter(|(_, id)| **id == process) {
            self.record_loss(rank, "died", false);
        }
    }

    fn on_notice(&self, notice: &Notice) {
        match notice {
            Notice::Lost { process, what } if *process != self.control.id() => {
                for rank in (0..self.processes.len()).filter(|&rank| self.processes[rank] == *process) {
                    self.record_loss(rank, what, true);
                }
            }
            Notice::Failed { context, cause } => {
                let health = lock(&self.contexts).get(context).map(|entry| entry.health.clone());
                if let Some(health) = health.and_then(|health| health.upgrade()) {
                    health.record(cause, true);
                }
            }
            _ => {}
        }
    }

    /// Fails each communicator that has `rank`, unless that has left it. `is_flooded` says that the news has
    /// come over the control plane, so that every other rank gets it too.
    fn record_loss(&self, rank: usize, what: &str, is_flooded: bool) {
        // On this node, the kernel can tell a death from an `exec`.
        let process = self.topology.local_index(rank).map(|local| self.topology.local_processes()[local]);
        let watch = process.and_then(|id| self.watches.get()?.processes.get(&id));
        let what =
            watch.filter(|_| what == "died").map_or_else(|| what.to_owned(), |watch| watch.describe_end());
        lock(&self.lost).entry(rank).or_insert_with(|| what.clone());
        for health in self.all_health() {
            health.on_loss(rank, &what, is_flooded);
        }
    }

    /// The ranks whose processes are known to be gone, each with what has happened to it.
    pub(crate) fn lost_ranks(&self) -> BTreeMap<usize, String> {
        lock(&self.lost).clone()
    }

    /// Adds a communicator, and tells it of what has gone wrong while it was forming.
    pub(crate) fn register(&self, id: u64, engine: &Arc<Engine>) {
        let health = engine.health();
        self.engines.fetch_add(1, Relaxed);
        lock(&self.contexts)
            .insert(id, ContextEntry { health: Arc::downgrade(health), engine: Arc::downgrade(engine) });
        if let Some(cause) = self.control.failure_of(id) {
            health.record(&cause, true);
        }
        for (rank, what) in self.lost_ranks() {
            health.on_loss(rank, &what, false);
        }
        health.propagate();
    }

    pub(crate) fn unregister(&self, id: u64) {
        lock(&self.contexts).remove(&id);
    }

    /// Records that this rank has left a communicator. After the last, it needs the network no more.
    pub(crate) fn engine_has_left(&self) {
        if self.engines.fetch_sub(1, AcqRel) == 1
            && let Some(network) = &self.network
        {
            network.close();
        }
    }
}

/// Makes `exit` count as leaving the communicators of `runtime`, and not as a death.
fn leave_at_exit(runtime: &Arc<Runtime>) {
    static LIVE: PerProcess<OnceLock<WeakList<Runtime>>> = PerProcess::new();
    fn leave_all() {
        let runtimes = LIVE.get().get().map(WeakList::live).unwrap_or_default();
        for runtime in &runtimes {
            let engines: Vec<Weak<Engine>> =
                lock(&runtime.contexts).values().map(|entry| entry.engine.clone()).collect();
            for engine in engines.iter().filter_map(Weak::upgrade) {
                engine.leave();
            }
        }
        ControlPlane::close_at_exit();
    }
    let live = LIVE.get().get_or_init(|| {
        at_exit(leave_all);
        WeakList::default()
    });
    live.add(runtime);
}
