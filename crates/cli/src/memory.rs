//! The memory that every rank of a job can count on.

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Result, error};
use allfold_linalg::BackendConfig;
use allfold_sys::UsableMemory;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::output::rounded_size;

/// What a rank takes besides a command's buffers: code, its part of the communicators, and small allocations.
const OVERHEAD: u64 = 16 << 20;

/// Keeps glibc from reserving a 64 MiB arena for each thread under `ulimit -v`, which it does at
/// unpredictable moments.
pub(crate) fn share_one_malloc_arena() {
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: this only sets a parameter of the allocator, which takes its own lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// glibc keeps buffers that have been freed, and those would count as used.
fn usable_now(local_ranks: usize) -> UsableMemory {
    // SAFETY: this only returns free memory to the kernel, under the allocator's own locks.
    unsafe { libc::malloc_trim(0) };
    UsableMemory::now(local_ranks)
}

/// What is left for a command's buffers on the rank that has least.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankMemory {
    pub bytes: u64,
    /// "on node7", or "on node7 under `ulimit -v`".
    place: String,
    /// What that rank's node has left, unless the limit is the process's own.
    node_bytes: Option<u64>,
    /// By how much even the overhead exceeds the limit.
    deficit: u64,
}

impl RankMemory {
    /// For a command that starts no thread and makes no communicator. Collective.
    pub(crate) fn for_buffers(world: &Communicator) -> Result<Self> {
        Self::least(world, Ok(usable_now(raw::topology(world).local_size())))
    }

    /// For a command that has yet to start its back end. Collective.
    pub(crate) fn for_matrices(world: &Communicator, backend_config: &BackendConfig) -> Result<Self> {
        let topology = raw::topology(world);
        let (ranks, is_networked) = (topology.local_size(), topology.node_count() > 1);
        Self::least(world, backend_config.memory_after_start(usable_now(ranks), ranks, true, is_networked))
    }

    fn least(world: &Communicator, own: Result<UsableMemory>) -> Result<Self> {
        let own = own.map(|memory| Self {
            bytes: memory.per_rank().saturating_sub(OVERHEAD),
            place: memory.place(),
            node_bytes: (memory.per_rank() < memory.process()).then_some(memory.node),
            deficit: OVERHEAD.saturating_sub(memory.per_rank()),
        });
        let all = all_gather_result(&raw::oob(world), own)?;
        Ok(all.into_iter().min_by_key(|memory| memory.bytes).expect("a job has a rank"))
    }

    /// The error for `what`, which needs `bytes` on each rank. `advice` says what would fit.
    pub(crate) fn refusal(&self, what: &str, bytes: u64, advice: &str) -> allfold_core::Error {
        let ([needed, free], place) = ([bytes, self.bytes].map(rounded_size), &self.place);
        error!(
            InvalidArgument,
            "{what} needs {needed} of memory on each rank, but a rank {place} has {free}; {advice}"
        )
    }

    /// Refuses `what`, which cannot do with less than `bytes` on each rank.
    pub(crate) fn require(&self, what: &str, bytes: u64) -> Result<()> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let advice = match self.node_bytes {
            Some(node) => format!("the most ranks that fit there is {}", node / (bytes + OVERHEAD)),
            None => {
                format!("raise the limit by at least {}", rounded_size(bytes - self.bytes + self.deficit))
            }
        };
        Err(self.refusal(what, bytes, &advice))
    }
}
