//! One job's use of the network: which worker each of its ranks has, and what carries their data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allfold_bootstrap::{AddressBook, OobCollective, all_gather_result};
use allfold_core::{Backoff, NetworkChoice, Result, Settings, TransportChoice, ensure, reword};

use super::adapters::{has_slingshot, is_rdma_disabled, rdma_ports};
use super::network::{Limits, NetworkKind, WorkerId};
use super::worker::Worker;

const TCP: Limits = Limits { eager: 256 << 10, min_rndv: usize::MAX };
/// Over TCP, rendezvous saves little, and some releases of UCX abort if the peer dies during one.
pub(super) const UCX_TCP: Limits = Limits { eager: 128 << 10, min_rndv: usize::MAX };
const RDMA: Limits = Limits { eager: 8 << 10, min_rndv: 32 << 10 };

/// How to reach each rank of a job.
pub(super) struct Directory {
    /// By rank.
    pub workers: Vec<WorkerId>,
    /// Where to [look up](super::lookup) a worker's network address.
    pub address_book: AddressBook,
    pub limits: Limits,
}

/// One rank's share in its process's worker.
pub struct JobNetwork {
    pub(super) worker: Arc<Worker>,
    pub(super) directory: Arc<Directory>,
    /// What carries the data, such as `UCX (rc_mlx5/mlx5_0:1)`.
    pub(super) description: String,
    /// A worker on another node. With UCX, there is a connection to it.
    pub(super) sample: WorkerId,
    is_closed: AtomicBool,
}

impl JobNetwork {
    /// Every rank of `oob` calls this. `processes` tells which of them are in the same process.
    pub fn connect(
        oob: &dyn OobCollective,
        processes: &[u64],
        address_book: &AddressBook,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let rank = topology.rank();
        // Ranks of one job never share a worker, so a context id is enough to address a message.
        let ordinal = processes[..rank].iter().filter(|&&process| process == processes[rank]).count();
        let open = |kind: NetworkKind| {
            let worker = Worker::acquire(&kind, ordinal);
            let job = Self::with_worker(oob, &kind, &worker, address_book);
            if let (Ok(worker), Err(_)) = (&worker, &job) {
                worker.release();
            }
            job
        };
        let choice = match (settings.network, settings.transport) {
            (NetworkChoice::Auto, TransportChoice::Ucx) => NetworkChoice::Ucx,
            (choice, _) => choice,
        };
        let all: Vec<(NetworkChoice, bool)> = all_gather_result(oob, Ok((choice, !rdma_ports().is_empty())))?;
        let differing = all.iter().position(|&(other, _)| other != all[0].0).unwrap_or(0);
        ensure!(differing == 0, Mismatch, "rank 0 and rank {differing} have different ALLFOLD_NETWORK");
        match choice {
            NetworkChoice::Ucx => return open(NetworkKind::Ucx(topology.interface().map(str::to_owned))),
            NetworkChoice::Tcp => return open(NetworkKind::Tcp),
            NetworkChoice::Auto => {}
        }
        let why_tcp = match all.iter().position(|&(_, has_port)| !has_port) {
            None => match open(NetworkKind::UcxRdma) {
                Ok(network) => return Ok(network),
                Err(cause) => Some(format!("{cause}. Install UCX with InfiniBand support, and rdma-core")),
            },
            Some(lacking) if all.iter().any(|&(_, has_port)| has_port) => {
                Some(format!("{} has no active RDMA port", topology.describe(lacking)))
            }
            Some(_) if has_slingshot() && !is_rdma_disabled() => Some("allfold cannot use Slingshot".into()),
            Some(_) => None,
        };
        oob.check()?;
        if let Some(cause) = why_tcp.filter(|_| rank == 0) {
            allfold_core::warn!(
                target: "allfold",
                "data goes over TCP, though there is a faster network: {cause}. ALLFOLD_NETWORK=tcp turns this \
                 warning off"
            );
        }
        open(NetworkKind::Tcp)
    }

    fn with_worker(
        oob: &dyn OobCollective,
        kind: &NetworkKind,
        worker: &Result<Arc<Worker>>,
        address_book: &AddressBook,
    ) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let workers = all_gather_result(oob, worker.as_ref().map(|worker| worker.id).map_err(Clone::clone))?;
        let (worker, rank) = (worker.clone()?, topology.rank());
        let mut others = (rank..topology.size()).chain(0..rank);
        let sample =
            others.find(|&other| topology.local_index(other).is_none()).expect("there are several nodes");
        let (description, limits) = if *kind == NetworkKind::Tcp {
            (topology.interface().map_or("TCP".into(), |interface| format!("TCP ({interface})")), TCP)
        } else {
            // Only an endpoint shows which transports UCX has chosen.
            let transports = transports_to(&worker, workers[sample], sample, oob, address_book);
            let has_rdma = |names: &Vec<String>| names.iter().any(|name| !name.starts_with("tcp"));
            let findings = all_gather_result(oob, transports.as_ref().map(has_rdma).map_err(Clone::clone))?;
            (
                format!("UCX ({})", transports?.join(", ")),
                if findings.contains(&false) { UCX_TCP } else { RDMA },
            )
        };
        Ok(Arc::new(Self {
            worker,
            sample: workers[sample],
            directory: Arc::new(Directory { workers, address_book: address_book.clone(), limits }),
            description,
            is_closed: AtomicBool::new(false),
        }))
    }

    /// Whether every rank has more than TCP.
    pub fn is_rdma(&self) -> bool {
        self.directory.limits == RDMA
    }

    /// Ends this job's use of the worker. If it was the last, this waits until the last messages of its
    /// communicators have been delivered.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Relaxed) {
            self.worker.release();
        }
    }
}

/// Connects to `peer`, which `rank` uses, and returns the names of the transports that lead there.
fn transports_to(
    worker: &Worker,
    peer: WorkerId,
    rank: usize,
    oob: &dyn OobCollective,
    address_book: &AddressBook,
) -> Result<Vec<String>> {
    worker.with(|protocol| protocol.connections.look_up(peer, || address_book.address_of(rank)))?;
    let explain =
        |cause| reword(&cause, format!("cannot connect to {}: {cause}", oob.topology().describe(rank)));
    let mut backoff = Backoff::yielding();
    while !worker.with(|protocol| protocol.connections.is_connected(peer)).map_err(explain)? {
        oob.check()?;
        backoff.after_poll(false);
    }
    worker.with(|protocol| protocol.connections.transports_to(peer))
}

impl Drop for JobNetwork {
    fn drop(&mut self) {
        self.close();
    }
}
