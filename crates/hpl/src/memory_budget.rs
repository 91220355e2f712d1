//! The memory budget: how large a problem fits.

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{Error, ReduceOp, Result, Settings, TransportChoice, ensure, error};
use allfold_linalg::{BackendConfig, Grid, RankBytes};
use allfold_sys::UsableMemory;

use crate::{Case, Input, MemoryTarget};

/// What a rank takes besides its system: of the host's memory for code, packing buffers and
/// communicators, and of a GPU's for the libraries' kernels and buffers, and for messages.
const HOST_OVERHEAD: u64 = 24 << 20;
const GPU_OVERHEAD: u64 = 384 << 20;
/// What a rank maps besides its system, threads and communicators: alignment, and small allocations.
const PROCESS_OVERHEAD: u64 = 16 << 20;
/// What a rank has mapped when it starts, beyond its launcher and its first communicator.
const START_MAPPINGS: u64 = 8 << 20;
/// The most ranks that one machine is asked to start.
const MAX_RANKS: usize = 1 << 14;

/// Bytes under each of the limits that a run has to keep to.
#[derive(Clone, Copy, Default)]
struct Bytes {
    /// For all the ranks of a node.
    node: u64,
    /// For one rank, under `ulimit`.
    process: u64,
    /// For all the ranks of one GPU.
    gpu: u64,
}

/// A limit that a run would exceed.
struct Shortage {
    needed: u64,
    free: u64,
    place: Place,
}

enum Place {
    Node,
    Process,
    Gpu,
}

/// The free memory, and the ranks that share it.
#[derive(Clone)]
pub struct MemoryBudget<'a> {
    /// The job, once it has started. Each node then has its own budget, and the methods are collective.
    pub(crate) comm: Option<&'a Communicator>,
    pub(crate) backend_config: &'a BackendConfig,
    size: usize,
    free: Bytes,
    /// The command that has set `free.process`.
    process_limit: &'static str,
}

impl<'a> MemoryBudget<'a> {
    /// This machine's memory, for ranks that have yet to start.
    pub fn of_machine(ranks: usize, backend_config: &'a BackendConfig) -> Result<Self> {
        let memory = UsableMemory::now(1).after_mapping(START_MAPPINGS, 0);
        let is_networked = Settings::from_env()?.transport == TransportChoice::Ucx;
        let memory = backend_config.memory_after_start(memory, ranks, false, is_networked)?;
        Self::new(None, ranks, backend_config, memory)
    }

    /// The memory of this rank's node. Collective.
    pub fn of_node(comm: &'a Communicator, backend_config: &'a BackendConfig) -> Result<Self> {
        let topology = raw::topology(comm);
        let (ranks, is_networked) = (topology.local_size(), topology.node_count() > 1);
        let memory = backend_config.memory_after_start(UsableMemory::now(ranks), ranks, true, is_networked);
        agree(comm, memory.and_then(|memory| Self::new(Some(comm), comm.size(), backend_config, memory)))
    }

    fn new(
        comm: Option<&'a Communicator>,
        size: usize,
        backend_config: &'a BackendConfig,
        memory: UsableMemory,
    ) -> Result<Self> {
        let gpu = backend_config.gpu_bytes()?.unwrap_or(0);
        let free = Bytes { node: memory.node, process: memory.process(), gpu };
        Ok(Self { comm, backend_config, size, free, process_limit: memory.process_limit() })
    }

    /// The ranks of the whole job.
    pub(crate) fn job_size(&self) -> usize {
        self.size
    }

    /// With no more than `budget` of the memory that holds the matrix.
    pub(crate) fn within(&self, budget: MemoryTarget) -> Self {
        let mut free = self.free;
        let share_of = |bytes: u64, share: f64| (bytes as f64 * share) as u64;
        match (budget, self.backend_config.has_gpu()) {
            (MemoryTarget::Share(share), true) => free.gpu = share_of(free.gpu, share),
            (MemoryTarget::Bytes(bytes), true) => free.gpu = bytes,
            (MemoryTarget::Share(share), false) => {
                free.node = share_of(free.node, share);
                free.process = share_of(free.process, share);
            }
            (MemoryTarget::Bytes(bytes), false) => free.node = bytes,
        }
        Self { free, ..self.clone() }
    }

    /// What a run takes of this node, and at most of one process and of one GPU.
    fn need(&self, case: &Case) -> Bytes {
        let (gpu, used) = (self.backend_config.has_gpu(), case.grid[0] * case.grid[1]);
        let ranks: Vec<usize> = match self.comm {
            Some(comm) => {
                raw::topology(comm).local_ranks().iter().copied().filter(|&rank| rank < used).collect()
            }
            None => (0..used.min(MAX_RANKS)).collect(),
        };
        let sharers = self.backend_config.sharers().min(ranks.len()) as u64;
        let mut need = Bytes::default();
        for rank in ranks {
            let place = Grid::place(case.grid, case.column_major, rank);
            let RankBytes { backend: matrix, staging: messages } = case.bytes(place, !gpu);
            let on_host = if gpu { messages } else { matrix.saturating_add(messages) };
            need.node = need.node.saturating_add(on_host).saturating_add(HOST_OVERHEAD);
            need.process = need.process.max(on_host.saturating_add(PROCESS_OVERHEAD));
            if gpu {
                need.gpu = need.gpu.max(matrix.saturating_add(GPU_OVERHEAD).saturating_mul(sharers));
            }
        }
        need
    }

    /// The limit that the input's runs would exceed most at order `n`, if any.
    fn shortage(&self, input: &Input, n: usize) -> Option<Shortage> {
        let depth = input.depth.iter().copied().max().into_iter().collect();
        // Of the tuning lists, only the look-ahead depth changes the memory that a run needs.
        let deepest = Input {
            benchmark: input.benchmark,
            nb: input.nb.clone(),
            depth,
            column_major: input.column_major,
            ..Input::new(n, 1, [1, 1])
        };
        let shortages = |need: Bytes| {
            [
                Shortage { needed: need.node, free: self.free.node, place: Place::Node },
                Shortage { needed: need.process, free: self.free.process, place: Place::Process },
                Shortage { needed: need.gpu, free: self.free.gpu, place: Place::Gpu },
            ]
        };
        let excess = |shortage: &Shortage| shortage.needed as f64 / shortage.free as f64;
        let cases = input.grids.iter().flat_map(|&grid| deepest.cases(grid));
        cases
            .flat_map(|case| shortages(self.need(&case)))
            .filter(|shortage| shortage.needed > shortage.free)
            .max_by(|a, b| excess(a).total_cmp(&excess(b)))
    }

    /// The largest N at which all the input's runs fit on every node.
    pub(crate) fn largest_order(&self, input: &Input) -> Result<usize> {
        // A binary search, from the highest bit down.
        let mut n = 0;
        for bit in (0..31).rev() {
            if self.shortage(input, n | 1 << bit).is_none() {
                n |= 1 << bit;
            }
        }
        let mut largest = [n as u64];
        if let Some(comm) = self.comm {
            comm.all_reduce_in_place(&mut largest, ReduceOp::Min)?;
        }
        Ok(largest[0] as usize)
    }

    /// Refuses an input that does not fit.
    pub(crate) fn check(&self, input: &Input) -> Result<()> {
        let size = self.size;
        ensure!(
            self.comm.is_some() || size <= MAX_RANKS,
            InvalidArgument,
            "{size} ranks are too many for one machine: use srun or mpirun"
        );
        let (n, largest) = (input.n.iter().copied().max().unwrap_or(0), self.largest_order(input)?);
        let verdict = match self.shortage(input, n) {
            Some(shortage) => Err(self.refusal(n, &shortage, largest)),
            None => Ok(()),
        };
        match self.comm {
            Some(comm) => agree(comm, verdict),
            None => verdict,
        }
    }

    /// The error for a problem of order `n` that does not fit. `largest` is the order that would.
    fn refusal(&self, n: usize, shortage: &Shortage, largest: usize) -> Error {
        let [needed, free] = [shortage.needed, shortage.free].map(|bytes| bytes as f64 / f64::from(1 << 30));
        let (place, limit) = match shortage.place {
            Place::Node => ("on", String::new()),
            Place::Process => ("in a rank on", format!(" under `{}`", self.process_limit)),
            Place::Gpu => ("on a GPU of", String::new()),
        };
        let advice = match largest {
            0 => "no N fits with so many ranks".into(),
            _ => format!("the largest N that fits is {largest}"),
        };
        let need = format!("N = {n} needs {needed:.2} GiB of memory {place} {}", allfold_sys::hostname());
        error!(InvalidArgument, "{need}, which has {free:.2} GiB free{limit}; {advice}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_an_order_that_fits() {
        let backend_config = BackendConfig::default();
        let memory_budget =
            MemoryBudget::of_machine(6, &backend_config).unwrap().within(MemoryTarget::Bytes(8 << 30));
        let error = memory_budget.check(&Input::new(2_000_000_000, 256, [2, 3])).unwrap_err().to_string();
        let largest: usize = error.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((30_000..32_768).contains(&largest), "{error}");
        assert!(memory_budget.check(&Input::new(largest, 256, [2, 3])).is_ok());
        assert!(memory_budget.check(&Input::new(largest + 20, 256, [2, 3])).is_err());
    }
}
