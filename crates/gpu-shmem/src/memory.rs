//! The heaps that this PE's kernels can address.

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Result, ensure};
use allfold_gpu::{Location, Pinned, Stream};
use allfold_gpu_runtime::SharedMemory;
use allfold_transport::Window;

/// Each PE has its own heap at a multiple of this.
pub(crate) const ALIGNMENT: usize = 2 << 20;

pub(crate) struct Heaps {
    /// By PE: where kernels find its heap, or 0.
    pub addresses: Vec<u64>,
    /// By PE: whether kernels can address its heap, but their atomics there would not be atomic.
    pub lacks_atomics: Vec<bool>,
    /// Whether the CPU or another GPU can touch this PE's heap.
    pub is_exposed: bool,
    /// Whether some PE of the job cannot address some heap, or update it.
    pub needs_proxy: bool,
    _on_device: Option<SharedMemory>,
    /// The pins go first.
    _on_host: Option<(Vec<Pinned>, Window)>,
}

impl Heaps {
    /// Every rank of `world` calls this. The heaps are zeros.
    pub(crate) fn new(world: &Communicator, stream: &Stream, bytes: usize, on_host: bool) -> Result<Self> {
        let (group, context) = (&raw::oob(world), stream.context());
        let local_ranks = raw::topology(world).local_ranks();
        let (mut addresses, mut on_device, mut pinned) = (vec![0; world.size()], None, None);
        if on_host {
            let window = Window::new(group, None, bytes)?;
            let pin = |&rank: &usize| {
                let start = window.local(rank).expect("the rank is on this node");
                // SAFETY: the pins are dropped before the window.
                let pinned = unsafe { Pinned::new(context, start, bytes) }?;
                addresses[rank] = pinned.address();
                let same = pinned.address() == start as u64;
                ensure!(
                    same,
                    Unsupported,
                    "ALLFOLD_HEAP is host, but this GPU has other addresses for host memory"
                );
                Ok(pinned)
            };
            pinned = Some((local_ranks.iter().map(pin).collect::<Result<_>>()?, window));
        } else {
            let shared = on_device.insert(SharedMemory::new(group, stream, bytes + ALIGNMENT, local_ranks)?);
            let own = shared.address(world.rank()).unwrap_or(0);
            let paddings: Vec<u64> = all_gather_result(group, Ok(own.wrapping_neg() % ALIGNMENT as u64))?;
            for &rank in local_ranks {
                addresses[rank] = shared.address(rank).map_or(0, |start| start + paddings[rank]);
            }
        }
        let own = context.properties().and_then(|properties| Ok((properties.uuid, Location::of(context)?)));
        let gpus: Vec<([u8; 16], Location)> = all_gather_result(group, own)?;
        let (own_uuid, own_location) = &gpus[world.rank()];
        let mut lacks_atomics = vec![false; world.size()];
        for &rank in local_ranks.iter().filter(|&&rank| addresses[rank] != 0 && gpus[rank].0 != *own_uuid) {
            // Host memory is across PCIe from every GPU.
            lacks_atomics[rank] = on_host || !own_location.has_native_atomics(&gpus[rank].1);
        }
        if let Some(rank) = lacks_atomics.iter().position(|&lacks| lacks) {
            allfold_core::info!(
                "no NVLink or xGMI reaches the heap of PE {rank}, so its own GPU applies atomics there"
            );
        }
        let needs_proxy =
            all_gather_result(group, Ok(addresses.contains(&0) || lacks_atomics.contains(&true)))?;
        Ok(Self {
            addresses,
            lacks_atomics,
            is_exposed: on_host || local_ranks.iter().any(|&rank| gpus[rank].0 != *own_uuid),
            needs_proxy: needs_proxy.contains(&true),
            _on_device: on_device,
            _on_host: pinned,
        })
    }
}
