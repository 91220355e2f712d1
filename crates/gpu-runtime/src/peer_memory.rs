//! Device memory that the ranks of a node map from each other, by IPC handles.
//!
//! Exported memory must not be freed while another process maps it. But ranks destroy a communicator without
//! waiting for each other, so the owner keeps the memory until a shared page of flags says that all have
//! unmapped it.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allfold_bootstrap::{OobCollective, all_gather_result, share_descriptors};
use allfold_core::sync::lock;
use allfold_core::{Backoff, Error, ErrorKind, Result};
use allfold_gpu::{Allocation, Context, Export, Mapping, Stream};
use allfold_transport::anonymous_file;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

/// How long an owner waits for peers that are ending the communicator at about the same time.
const UNMAP_TIME: Duration = Duration::from_millis(250);

/// The allocations of this process's ranks. A rank keeps its peers' allocations alive, since it may outlast
/// them.
static IN_PROCESS: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());
/// Memory that its owner has finished with, and that other processes still mapped at the last check.
static STILL_MAPPED: Mutex<Vec<Exported>> = Mutex::new(Vec::new());

/// One allocation of this rank, and the corresponding allocation of each peer that its GPU can reach.
pub struct SharedMemory {
    /// By rank, including this one.
    mappings: BTreeMap<usize, PeerMapping>,
    /// `None` only while this is dropped.
    own: Option<Exported>,
    /// The error of the first peer whose memory could not be mapped.
    pub refusal: Option<Error>,
}

impl SharedMemory {
    /// Allocates `bytes` of zeros, and maps the corresponding memory of those of `ranks` that this GPU can
    /// reach. Collective over `group`. `ranks` are on this node, and include this rank.
    pub fn new(group: &dyn OobCollective, stream: &Stream, bytes: usize, ranks: &[usize]) -> Result<Self> {
        let (importers, context) = (Importers::new(group)?, stream.context());
        let own = allocate(stream, bytes);
        let region = own.as_ref().map(|own| Region::new(context, own.address())).map_err(Clone::clone);
        // Each rank sets its flag before the all-gather below, and so before any peer can drop its memory.
        importers.own_flag().store(1, Relaxed);
        let own = Some(Exported { _memory: own.ok(), importers });
        let mut shared = Self { mappings: BTreeMap::new(), own, refusal: None };
        let regions = all_gather_result(group, region)?;
        for &rank in ranks {
            match PeerMapping::new(context, &regions[rank], group.topology().same_process(rank)) {
                Ok(mapping) => _ = shared.mappings.insert(rank, mapping),
                Err(cause) => {
                    allfold_core::info!("no peer access to rank {rank}: {cause}");
                    shared.refusal.get_or_insert(cause);
                }
            }
        }
        Ok(shared)
    }

    /// The first byte of the memory of `rank`, as this rank's kernels address it.
    pub fn address(&self, rank: usize) -> Option<u64> {
        self.mappings.get(&rank).map(PeerMapping::address)
    }

    /// Unmaps the memory of `rank`.
    pub fn unmap(&mut self, rank: usize) {
        self.mappings.remove(&rank);
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.mappings.clear();
        let Some(own) = self.own.take() else { return };
        // Acquired in `Importers::have_unmapped`.
        own.importers.own_flag().store(0, Release);
        // Peers that are behind by a whole communicator are not worth waiting for.
        if free_unmapped() == 0 {
            let (start, mut backoff) = (Instant::now(), Backoff::yielding());
            while !own.importers.have_unmapped() && start.elapsed() < UNMAP_TIME {
                backoff.after_poll(false);
            }
        }
        lock(&STILL_MAPPED).push(own);
        free_unmapped();
    }
}

/// Frees what peers no longer map, and counts the rest. Freeing waits for all kernels on the GPU, so
/// this is only for where memory is freed anyway, or has run out.
fn free_unmapped() -> usize {
    let mut all = lock(&STILL_MAPPED);
    let unmapped: Vec<_> = all.extract_if(.., |exported| exported.importers.have_unmapped()).collect();
    let left = all.len();
    drop(all);
    drop(unmapped);
    left
}

/// A rank's own memory, unless its allocation failed, and who may map it.
struct Exported {
    _memory: Option<Arc<Allocation>>,
    importers: Importers,
}

/// A flag for each rank of the node, which is set while that rank may map its peers' memory.
struct Importers {
    flags: allfold_transport::Mapping,
    own_index: usize,
    /// The process of each rank that is not in this process, by the index of its flag.
    others: BTreeMap<usize, Pid>,
}

impl Importers {
    /// Every rank of `group` calls this.
    fn new(group: &dyn OobCollective) -> Result<Self> {
        let topology = group.topology();
        let bytes =
            (topology.local_size() * size_of::<AtomicU32>()).next_multiple_of(rustix::param::page_size());
        let [file] = share_descriptors(group, || Ok([anonymous_file("allfold-gpu-importers", bytes)?]))?;
        let processes =
            topology.local_processes().iter().enumerate().filter(|&(_, &id)| id != std::process::id());
        Ok(Self {
            flags: allfold_transport::Mapping::new(file, bytes)?,
            own_index: topology.local_rank(),
            others: processes.filter_map(|(index, &id)| Some((index, Pid::from_raw(id as i32)?))).collect(),
        })
    }

    fn flag(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the mapping has a word for each local rank, which all processes use only atomically.
        unsafe { AtomicU32::from_ptr(self.flags.at(index * size_of::<AtomicU32>()).cast()) }
    }

    fn own_flag(&self) -> &AtomicU32 {
        self.flag(self.own_index)
    }

    fn have_unmapped(&self) -> bool {
        // Acquires `SharedMemory::drop`.
        let is_clear = |index| self.flag(index).load(Acquire) == 0;
        self.others
            .iter()
            .all(|(&index, &process)| is_clear(index) || test_kill_process(process) == Err(Errno::SRCH))
    }
}

/// Some device memory, as a rank exports it to the others of its node.
#[derive(Serialize, Deserialize)]
pub struct Region {
    /// In the exporting process.
    pub address: u64,
    export: Result<Export>,
}

impl Region {
    /// The memory at `address`.
    pub fn new(context: Context, address: u64) -> Self {
        Self { address, export: Export::new(context, address) }
    }

    /// Fails unless it is ordinary device memory, which peer access covers.
    pub fn export(&self) -> Result<&Export> {
        self.export.as_ref().map_err(Error::clone)
    }
}

fn allocate(stream: &Stream, bytes: usize) -> Result<Arc<Allocation>> {
    let memory = match Allocation::coherent(stream.context(), bytes) {
        Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
            free_unmapped();
            Allocation::coherent(stream.context(), bytes)
        }
        outcome => outcome,
    };
    let memory = Arc::new(memory?);
    // SAFETY: the range is the allocation, and we wait for the work.
    unsafe { stream.raw().zero(memory.address(), bytes) }?;
    stream.synchronize()?;
    let mut all = lock(&IN_PROCESS);
    all.retain(|memory| memory.strong_count() > 0);
    all.push(Arc::downgrade(&memory));
    Ok(memory)
}

/// A peer's memory, as this rank addresses it.
enum PeerMapping {
    /// The peer is in this process.
    Borrowed(Arc<Allocation>),
    /// The peer is in another process.
    Mapped(Mapping),
}

impl PeerMapping {
    fn address(&self) -> u64 {
        match self {
            Self::Borrowed(memory) => memory.address(),
            Self::Mapped(mapping) => mapping.address(),
        }
    }

    fn new(context: Context, region: &Region, same_process: bool) -> Result<Self> {
        if !same_process {
            return Mapping::new(context, region.export()?).map(Self::Mapped);
        }
        let all = lock(&IN_PROCESS).clone();
        let memory = all.iter().filter_map(Weak::upgrade).find(|memory| memory.address() == region.address);
        let memory = memory.ok_or_else(|| Error::new(ErrorKind::PeerLost, "it has freed its memory"))?;
        context.enable_peer(memory.context()).map(|()| Self::Borrowed(memory))
    }
}
