//! One job's use of the network: which worker each of its ranks has, and what carries their data.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allfold_bootstrap::{AddressBook, OobCollective, all_gather_result};
use allfold_core::Result;

use super::lookup;
use super::network::{Limits, WorkerId};
use super::worker::Worker;

/// Over TCP, rendezvous saves little, and some releases of UCX abort if the peer dies during one.
pub(super) const TCP: Limits = Limits { eager: 128 << 10, min_rndv: usize::MAX };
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
    pub(super) transports: Vec<String>,
    /// A worker on another node, to which there is a connection.
    pub(super) sample: WorkerId,
    is_closed: AtomicBool,
}

impl JobNetwork {
    /// Every rank of `oob` calls this. `processes` tells which of them are in the same process.
    pub fn connect(
        oob: &dyn OobCollective,
        processes: &[u64],
        address_book: &AddressBook,
    ) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let rank = topology.rank();
        // Ranks of one job never share a worker, so a context id is enough to address a message.
        let ordinal = processes[..rank].iter().filter(|&&process| process == processes[rank]).count();
        let worker = Worker::acquire(topology.interface(), ordinal);
        let job = Self::with_worker(oob, &worker, address_book);
        if let (Ok(worker), Err(_)) = (&worker, &job) {
            worker.release();
        }
        job
    }

    fn with_worker(
        oob: &dyn OobCollective,
        worker: &Result<Arc<Worker>>,
        address_book: &AddressBook,
    ) -> Result<Arc<Self>> {
        let topology = oob.topology();
        let workers = all_gather_result(oob, worker.as_ref().map(|worker| worker.id).map_err(Clone::clone))?;
        let (worker, rank) = (worker.clone()?, topology.rank());
        let mut others = (rank..topology.size()).chain(0..rank);
        let sample =
            others.find(|&other| topology.local_index(other).is_none()).expect("there are several nodes");

        let (address, whom) = (address_book.address_of(sample), topology.describe(sample));
        let transports = lookup::look_up_now(&worker, workers[sample], address, &whom, &|| oob.check())
            .and_then(|()| worker.with(|protocol| protocol.connections.transports_to(workers[sample])));
        let has_rdma = |names: &Vec<String>| names.iter().any(|name| !name.starts_with("tcp"));
        let findings = all_gather_result(oob, transports.as_ref().map(has_rdma).map_err(Clone::clone))?;
        let limits = if findings.contains(&false) { TCP } else { RDMA };
        Ok(Arc::new(Self {
            worker,
            sample: workers[sample],
            directory: Arc::new(Directory { workers, address_book: address_book.clone(), limits }),
            transports: transports?,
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

impl Drop for JobNetwork {
    fn drop(&mut self) {
        self.close();
    }
}
