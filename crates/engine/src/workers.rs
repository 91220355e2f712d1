//! The worker threads of a rank that has several cores to itself. They share the copies and reductions of long
//! blocking calls.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use allfold_bootstrap::Topology;
use allfold_core::env;
use allfold_core::sync::{PerProcess, lock};
use allfold_sys::WorkerPool;

/// A piece of a message has at most 64 KiB, which more threads than this cannot divide with profit.
const MAX_THREADS: usize = 8;

/// A job's use of the process's pool, which the first long call starts.
pub(crate) struct Workers {
    /// The CPU mask at start-up, and how many ranks share it.
    cpus: Vec<usize>,
    sharers: usize,
    pool: OnceLock<Option<Arc<WorkerPool>>>,
}

impl Workers {
    pub(crate) fn new(topology: &Topology) -> Self {
        Self { cpus: allfold_sys::allowed_cpus(), sharers: topology.mask_sharers(), pool: OnceLock::new() }
    }

    /// `None` if the rank has no core to spare.
    pub(crate) fn pool(&self) -> Option<&WorkerPool> {
        static CURRENT: PerProcess<Mutex<Weak<WorkerPool>>> = PerProcess::new();
        let start = || {
            let workers = self.threads().checked_sub(1).filter(|&workers| workers > 0)?;
            let mut current = lock(CURRENT.get());
            let pool = current.upgrade().unwrap_or_else(|| Arc::new(WorkerPool::new(workers, &self.cpus)));
            *current = Arc::downgrade(&pool);
            Some(pool)
        };
        self.pool.get_or_init(start).as_deref()
    }

    /// How many threads the rank has cores for, with the calling one.
    fn threads(&self) -> usize {
        let requested = allfold_sys::requested_threads().unwrap_or(Some(1)).unwrap_or(MAX_THREADS);
        let pretended = env::text("ALLFOLD_TEST_CORES").filter(|_| cfg!(debug_assertions));
        let cores = match pretended.and_then(|text| text.parse().ok()) {
            Some(cores) => cores,
            None if self.cpus.len() < 2 * self.sharers => 1,
            None => allfold_sys::usable_cores(&self.cpus) / self.sharers,
        };
        cores.min(requested).min(MAX_THREADS)
    }
}
