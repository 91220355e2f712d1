//! One job's use of the network: which worker each of its ranks has, and what carries their data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allfold_bootstrap::{AddressBook, OobCollective, Topology, all_gather_result};
use allfold_core::{Backoff, Result, Settings, error, reword};

use super::choice::open_fastest;
use super::network::{Limits, NetworkKind, WorkerId};
use super::worker::Worker;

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
    /// What carries the data, such as `UCX (mlx5_0:1)`.
    pub(super) description: String,
    /// A worker on another node. Except over our own TCP, there is a connection to it.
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
        open_fastest(oob, settings, |kind| {
            let peers = topology.size() - topology.local_size();
            let acquired = kind.and_then(|kind| Ok((Worker::acquire(&kind, ordinal, peers)?, kind)));
            let job = Self::with_worker(oob, &acquired, address_book);
            if let (Ok((worker, _)), Err(_)) = (&acquired, &job) {
                worker.release();
            }
            job
        })
    }

    fn with_worker(
        oob: &dyn OobCollective,
        acquired: &Result<(Arc<Worker>, NetworkKind)>,
        address_book: &AddressBook,
    ) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let own = acquired.as_ref().map(|(worker, kind)| (worker.id, provider(kind).to_owned()));
        let (workers, providers): (Vec<WorkerId>, Vec<String>) =
            all_gather_result(oob, own.map_err(Clone::clone))?.into_iter().unzip();
        if let Some(other) = providers.iter().position(|provider| *provider != providers[0]) {
            let (first, theirs) = (&providers[0], &providers[other]);
            return Err(error!(
                Mismatch,
                "rank 0 has libfabric's provider {first}, but rank {other} has {theirs}"
            ));
        }
        let ((worker, kind), rank) = (acquired.clone()?, topology.rank());
        let mut others = (rank..topology.size()).chain(0..rank);
        let sample =
            others.find(|&other| topology.local_index(other).is_none()).expect("there are several nodes");
        if kind != NetworkKind::Tcp {
            // Only an endpoint shows whether the library can reach another node.
            all_gather_result(oob, connect_to(&worker, workers[sample], sample, oob, address_book))?;
        }
        let limits = worker.capabilities.limits;
        Ok(Arc::new(Self {
            worker,
            sample: workers[sample],
            directory: Arc::new(Directory { workers, address_book: address_book.clone(), limits }),
            description: describe(&kind, topology),
            is_closed: AtomicBool::new(false),
        }))
    }

    /// Whether every rank has more than TCP.
    pub fn is_rdma(&self) -> bool {
        self.worker.capabilities.is_rdma
    }

    /// Ends this job's use of the worker. If it was the last, this waits until the last messages of its
    /// communicators have been delivered.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Relaxed) {
            self.worker.release();
        }
    }
}

/// The libfabric provider, or nothing for another network.
fn provider(kind: &NetworkKind) -> &str {
    if let NetworkKind::Ofi(domain) = kind { &domain.provider } else { "" }
}

fn describe(kind: &NetworkKind, topology: &Topology) -> String {
    match (kind, topology.interface()) {
        (NetworkKind::Tcp, Some(interface)) => format!("TCP ({interface})"),
        (NetworkKind::Tcp, None) => "TCP".into(),
        (NetworkKind::UcxRdma(ports), _) => format!("UCX ({})", ports.join(", ")),
        (NetworkKind::UcxTcp(Some(interface)), _) => format!("UCX (tcp/{interface})"),
        (NetworkKind::UcxTcp(None), _) => "UCX (tcp)".into(),
        (NetworkKind::Ofi(domain), _) => format!("libfabric ({}/{})", domain.provider, domain.name),
    }
}

/// Connects to `peer`, which `rank` uses.
fn connect_to(
    worker: &Worker,
    peer: WorkerId,
    rank: usize,
    oob: &dyn OobCollective,
    address_book: &AddressBook,
) -> Result<()> {
    worker.with(|protocol| protocol.connections.look_up(peer, || address_book.address_of(rank)))?;
    let explain =
        |cause| reword(&cause, format!("cannot connect to {}: {cause}", oob.topology().describe(rank)));
    let mut backoff = Backoff::yielding();
    while !worker.with(|protocol| protocol.connections.is_connected(peer)).map_err(explain)? {
        oob.check()?;
        backoff.after_poll(false);
    }
    Ok(())
}

impl Drop for JobNetwork {
    fn drop(&mut self) {
        self.close();
    }
}
