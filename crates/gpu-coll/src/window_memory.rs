//! Maps every rank's buffer of a window into this rank.
//!
//! Memory from CUDA's virtual memory calls is passed on as a file descriptor, and mapped at equal
//! strides in one range of addresses. Other memory is mapped by its IPC handle, wherever the driver likes.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use allfold_bootstrap::{OobCollective, all_gather_result, exchange_descriptors};
use allfold_core::Result;
use allfold_gpu::{AddressRange, Context, Mapping, PhysicalMemory};
use allfold_gpu_runtime::Region;
use serde::{Deserialize, Serialize};

/// Strides are multiples of this, so that a kernel finds a peer by adding to an address's upper half.
const STRIDE_UNIT: usize = 1 << 32;

/// Where this rank's kernels find the buffers that the ranks of its node have in a window.
#[derive(Clone, Debug)]
pub struct WindowView {
    /// By rank on the node. This rank's own is the address that it registered.
    pub addresses: Vec<u64>,
    /// Set if the buffers also lie at equal strides.
    pub strided: Option<Strided>,
}

/// The buffer of the node's rank `r` is at `first + r * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    /// The address of the first rank's buffer.
    pub first: u64,
    /// A multiple of 4 GiB.
    pub stride: usize,
}

/// The mappings behind a [`WindowView`]. No kernel may be using them when this is dropped.
pub(crate) struct PeerBuffers {
    pub view: WindowView,
    _range: Option<AddressRange>,
    mappings: Vec<Mapping>,
}

/// Where a buffer is in its physical memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Extent {
    offset: usize,
    memory_bytes: usize,
}

impl PeerBuffers {
    /// Every rank of `group`, which is on one node, calls this with a buffer of its own. Gives `None`
    /// if this rank cannot map them all.
    pub(crate) fn map(
        group: &dyn OobCollective,
        context: Context,
        address: u64,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let physical = PhysicalMemory::at(context, address, bytes).ok();
        let exported = physical.and_then(|(memory, offset)| {
            Some((Extent { offset, memory_bytes: memory.bytes() }, memory.export().ok()?, memory))
        });
        let extents = all_gather_result(group, Ok(exported.as_ref().map(|(extent, ..)| *extent)))?;
        let mapped = match (extents.into_iter().collect::<Option<Vec<_>>>(), exported) {
            (Some(extents), Some((_, descriptor, own))) => {
                let mut descriptors = BTreeMap::new();
                exchange_descriptors(group, descriptor.as_fd(), |rank, theirs| {
                    descriptors.insert(rank, theirs);
                    Ok(())
                })?;
                Self::at_equal_strides(context, &extents, &own, &descriptors)
            }
            _ => Self::by_ipc_handles(
                group,
                context,
                &all_gather_result(group, Ok(Region::new(context, address)))?,
            ),
        };
        let mut mapped =
            mapped.inspect_err(|cause| allfold_core::info!("a window is not mapped: {cause}")).ok();
        if let Some(buffers) = &mut mapped {
            // Two addresses of the same memory are not coherent within a kernel.
            buffers.view.addresses[group.topology().rank()] = address;
        }
        Ok(mapped)
    }

    /// `descriptors` has the memory of every rank but this one.
    fn at_equal_strides(
        context: Context,
        extents: &[Extent],
        own: &PhysicalMemory,
        descriptors: &BTreeMap<usize, OwnedFd>,
    ) -> Result<Self> {
        let largest = extents.iter().map(|extent| extent.memory_bytes).max().unwrap_or(0);
        let stride = largest.next_multiple_of(STRIDE_UNIT);
        let (mut range, mut addresses) =
            (AddressRange::reserve(context, stride * extents.len())?, Vec::new());
        for (rank, extent) in extents.iter().enumerate() {
            let import = |descriptor| PhysicalMemory::import(context, descriptor, extent.memory_bytes);
            let imported = descriptors.get(&rank).map(import).transpose()?;
            range.map(rank * stride, imported.as_ref().unwrap_or(own))?;
            addresses.push(range.start() + (rank * stride + extent.offset) as u64);
        }
        let strided = extents
            .iter()
            .all(|extent| extent.offset == extents[0].offset)
            .then_some(Strided { first: addresses[0], stride });
        Ok(Self { view: WindowView { addresses, strided }, _range: Some(range), mappings: Vec::new() })
    }

    fn by_ipc_handles(group: &dyn OobCollective, context: Context, regions: &[Region]) -> Result<Self> {
        let (mut addresses, mut mappings) = (Vec::new(), Vec::new());
        for (rank, region) in regions.iter().enumerate() {
            let export = region.export()?;
            if group.topology().same_process(rank) {
                addresses.push(region.address);
            } else {
                let mapping = Mapping::new(context, export)?;
                addresses.push(mapping.address());
                mappings.push(mapping);
            }
        }
        Ok(Self { view: WindowView { addresses, strided: None }, _range: None, mappings })
    }

    /// Whether some buffer is mapped by its IPC handle, which does not keep it alive.
    pub(crate) fn has_ipc_mappings(&self) -> bool {
        !self.mappings.is_empty()
    }
}
