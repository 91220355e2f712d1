//! Device memory that the ranks of a node map into each other.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use allfold_base::Result;
use allfold_boot::{Group, agree};
use allfold_gpu::{Allocation, Context, Export, Mapping, Stream};
use serde::{Deserialize, Serialize};

/// Allocates `bytes` of zeros, and gives the same memory of each of `ranks` that this GPU can reach.
/// Every rank of `group` calls this, each with ranks of its node, itself among them.
pub fn share(group: &dyn Group, stream: &Stream, bytes: usize, ranks: &[usize]) -> Result<Vec<Option<Held>>> {
    let (own, context) = (allocate(stream, bytes), stream.context());
    let region = own.as_ref().map(|own| Region::new(context, own.address())).map_err(Clone::clone);
    let regions = agree(group, region)?;
    let hold = |&other: &usize| Held::new(context, &regions[other], group.topology().same_process(other));
    Ok(ranks.iter().map(hold).collect())
}

/// Some device memory, as a rank offers it to those of its node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Region {
    pub address: u64,
    export: Option<Export>,
}

impl Region {
    pub(crate) fn new(context: Context, address: u64) -> Self {
        let export = Export::new(context, address)
            .inspect_err(|cause| allfold_base::info!("memory stays private: {cause}"));
        Self { address, export: export.ok() }
    }

    /// Whether it is ordinary device memory, which peer access covers.
    pub(crate) fn is_shareable(&self) -> bool {
        self.export.is_some()
    }

    /// For a region of another process.
    pub(crate) fn map(&self, context: Context) -> Option<Mapping> {
        Mapping::new(context, self.export.as_ref()?)
            .inspect_err(|cause| allfold_base::info!("no peer access: {cause}"))
            .ok()
    }
}

/// The memory of this process's ranks. A rank keeps its peers' alive, since it may outlast them.
static IN_PROCESS: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());

fn allocate(stream: &Stream, bytes: usize) -> Result<Arc<Allocation>> {
    let memory = Arc::new(Allocation::coherent(stream.context(), bytes)?);
    // SAFETY: the range is the allocation, and we wait for the work.
    unsafe { stream.raw().zero(memory.address(), bytes) }?;
    stream.synchronize()?;
    let mut all = IN_PROCESS.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|memory| memory.strong_count() > 0);
    all.push(Arc::downgrade(&memory));
    Ok(memory)
}

/// A peer's memory, as this rank holds it.
pub enum Held {
    /// Of this process.
    Borrowed(Arc<Allocation>),
    /// Of another.
    Mapped(Mapping),
}

impl Held {
    /// The first byte, as this rank's kernels address it.
    pub fn address(&self) -> u64 {
        match self {
            Self::Borrowed(memory) => memory.address(),
            Self::Mapped(mapping) => mapping.address(),
        }
    }

    fn new(context: Context, region: &Region, same_process: bool) -> Option<Self> {
        if !same_process {
            return region.map(context).map(Self::Mapped);
        }
        let all = IN_PROCESS.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let memory =
            all.iter().filter_map(Weak::upgrade).find(|memory| memory.address() == region.address)?;
        context.enable_peer(memory.context()).ok().map(|()| Self::Borrowed(memory))
    }
}
