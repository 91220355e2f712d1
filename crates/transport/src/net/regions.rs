//! The parts of this worker's windows that are registered with the network.
//!
//! Registration pins memory, and a symmetric heap is mostly untouched address space. So a window is cut into
//! regions, and one is registered only when a peer first accesses it and asks for its key.
//!
//! An access to deregistered memory breaks the connection, which other communicators share. So a region
//! outlives its communicator, until every peer that has its key has released that.

use std::ops::Range;
use std::sync::Arc;

use allfold_core::{Result, ensure};
use rustc_hash::FxHashMap;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::context::WindowPart;
use super::network::{RegionId, Rma, WorkerId};
use crate::Mapping;

/// The length of every region but a window's last.
pub(super) const REGION_BYTES: usize = 16 << 20;

/// The bytes that this process may pin: `ulimit -l`, unless it has `CAP_IPC_LOCK`, as containers for RDMA do.
pub fn pinning_limit() -> Option<u64> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Which region of which window of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RegionName {
    pub window: u32,
    pub index: usize,
}

impl RegionName {
    /// The region that has the byte at `offset` of `window`.
    pub(super) fn at(window: u32, offset: usize) -> Self {
        Self { window, index: offset / REGION_BYTES }
    }
}

pub(super) struct Region {
    id: RegionId,
    pub packed_key: Vec<u8>,
    pub len: usize,
    /// The peers that have the key.
    holders: Vec<WorkerId>,
    /// Whether its communicator has been dropped.
    is_retired: bool,
    _memory: Arc<Mapping>,
}

#[derive(Default)]
pub(super) struct Regions {
    /// By context id and name.
    all: FxHashMap<(u64, RegionName), Region>,
}

impl Regions {
    /// The region `name` of `part`, whose key `holder` will get. It is registered if it is new.
    pub(super) fn lend(
        &mut self,
        rma: &mut dyn Rma,
        (context, name): (u64, RegionName),
        part: &WindowPart,
        holder: WorkerId,
    ) -> Result<&Region> {
        if !self.all.contains_key(&(context, name)) {
            ensure!(
                name.index < part.len.div_ceil(REGION_BYTES),
                InvalidArgument,
                "it is outside the window"
            );
            let offset = name.index * REGION_BYTES;
            let (start, len) =
                (part.memory.at(part.start + offset).addr(), REGION_BYTES.min(part.len - offset));
            self.check_limit(len)?;
            // SAFETY: the region keeps the mapping, and `Net::discard` leaves its pages alone.
            let (id, packed_key) = unsafe { rma.register(start..start + len) }?;
            let region = Region {
                id,
                packed_key,
                len,
                holders: Vec::new(),
                is_retired: false,
                _memory: part.memory.clone(),
            };
            self.all.insert((context, name), region);
        }
        let region = self.all.get_mut(&(context, name)).expect("it is registered");
        region.holders.push(holder);
        Ok(region)
    }

    /// The network's own buffers and its rendezvous need the other half of what a process may pin.
    fn check_limit(&self, more: usize) -> Result<()> {
        let Some(limit) = pinning_limit() else { return Ok(()) };
        let pinned: usize = self.all.values().map(|region| region.len).sum();
        ensure!((pinned + more) as u64 <= limit / 2, OutOfMemory, "`ulimit -l` allows only {limit} bytes");
        Ok(())
    }

    /// The pieces of `bytes`, which are offsets in a window, that are in no registered region.
    pub(super) fn unregistered(&self, context: u64, window: u32, bytes: Range<usize>) -> Vec<Range<usize>> {
        let mut pieces: Vec<Range<usize>> = Vec::new();
        for index in bytes.start / REGION_BYTES..bytes.end.div_ceil(REGION_BYTES) {
            if self.all.contains_key(&(context, RegionName { window, index })) {
                continue;
            }
            let piece = bytes.start.max(index * REGION_BYTES)..bytes.end.min((index + 1) * REGION_BYTES);
            match pieces.last_mut() {
                Some(last) if last.end == piece.start => last.end = piece.end,
                _ => pieces.push(piece),
            }
        }
        pieces
    }

    /// Records that the communicator `context` has been dropped.
    pub(super) fn retire(&mut self, context: u64) {
        for ((owner, _), region) in &mut self.all {
            region.is_retired |= *owner == context;
        }
    }

    /// Records that `holder` has given up its keys of `context`, or of all contexts.
    pub(super) fn remove_holder(&mut self, holder: WorkerId, context: Option<u64>) {
        for ((owner, _), region) in &mut self.all {
            if context.is_none_or(|context| context == *owner) {
                region.holders.retain(|&other| other != holder);
            }
        }
    }

    /// Deregisters and unmaps the retired regions whose key nobody has. `rma` is `None` if the network is closed.
    pub(super) fn remove_unused(&mut self, mut rma: Option<&mut dyn Rma>) {
        for (_, region) in self.all.extract_if(|_, region| region.is_retired && region.holders.is_empty()) {
            if let Some(rma) = &mut rma {
                rma.deregister(region.id);
            }
        }
    }
}
