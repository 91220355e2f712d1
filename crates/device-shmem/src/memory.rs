//! The heaps that this PE's kernels can address.

use allfold_base::{Result, ensure};
use allfold_boot::agree;
use allfold_coll::{Communicator, raw};
use allfold_device::SharedMemory;
use allfold_fabric::Window;
use allfold_gpu::{Pinned, Stream};

/// Each PE has its own heap at a multiple of this.
pub(crate) const ALIGNMENT: usize = 2 << 20;

pub(crate) struct Heaps {
    /// By PE: where kernels find its heap, or 0.
    pub addresses: Vec<u64>,
    /// Whether the CPU or another GPU can touch this PE's heap.
    pub is_exposed: bool,
    /// Whether some PE of the job cannot address some heap.
    pub needs_proxy: bool,
    _on_device: Option<SharedMemory>,
    /// The pins go first.
    _on_host: Option<(Vec<Pinned>, Window)>,
}

impl Heaps {
    /// Every rank of `world` calls this. The heaps are zeros.
    pub(crate) fn new(world: &Communicator, stream: &Stream, bytes: usize, on_host: bool) -> Result<Self> {
        let (group, context) = (&raw::group(world), stream.context());
        let neighbours = raw::topology(world).local_ranks();
        let (mut addresses, mut held, mut pinned) = (vec![0; world.size()], None, None);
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
            pinned = Some((neighbours.iter().map(pin).collect::<Result<_>>()?, window));
        } else {
            let shared = held.insert(SharedMemory::new(group, stream, bytes + ALIGNMENT, neighbours)?);
            let own = shared.address(world.rank()).unwrap_or(0);
            let paddings: Vec<u64> = agree(group, Ok(own.wrapping_neg() % ALIGNMENT as u64))?;
            for &rank in neighbours {
                addresses[rank] = shared.address(rank).map_or(0, |start| start + paddings[rank]);
            }
        }
        let own = context.properties().map(|properties| (properties.uuid, addresses.contains(&0)));
        let all: Vec<([u8; 16], bool)> = agree(group, own)?;
        Ok(Self {
            addresses,
            is_exposed: on_host || neighbours.iter().any(|&rank| all[rank].0 != all[world.rank()].0),
            needs_proxy: all.iter().any(|&(_, lacks_some)| lacks_some),
            _on_device: held,
            _on_host: pinned,
        })
    }
}
