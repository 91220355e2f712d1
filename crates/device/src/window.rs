//! Buffers that all ranks have registered, which kernels then read and write directly.

use allfold_base::{Result, error};
use allfold_boot::{Group, agree};
use allfold_coll::{Communicator, raw};
use allfold_gpu::{Mapping, Vendor};

use crate::Device;
use crate::layout::MAX_RANKS;
use crate::shared::Region;

pub(crate) struct Window {
    id: u64,
    address: u64,
    /// 0 if some rank could not map it.
    bytes: usize,
    /// Our buffer, as each rank addresses it.
    seen_from: [u64; MAX_RANKS],
    mappings: Vec<Option<Mapping>>,
}

/// How each rank addresses `bytes` at `address`, if a window holds them.
pub(crate) fn locate(windows: &[Window], address: u64, bytes: usize) -> Option<[u64; MAX_RANKS]> {
    let holds = |window: &&Window| {
        address >= window.address && address + bytes as u64 <= window.address + window.bytes as u64
    };
    windows.iter().find(holds).map(|window| window.seen_from.map(|start| start + (address - window.address)))
}

impl Device {
    /// Every rank of `comm`, which this was made from, calls this with a buffer of its own, and gets
    /// its number, which is never 0.
    ///
    /// From then on, in each call either all ranks pass registered buffers or none does. Where ranks
    /// cannot map each other's buffers, calls take the usual way.
    ///
    /// # Safety
    /// Peers' kernels read and write the buffer at the addresses that it has now. It must stay allocated
    /// until it has been deregistered and the calls that use it have run. Safe code cannot promise that:
    ///
    /// ```compile_fail,E0133
    /// fn register(gpu: &allfold_device::DeviceCommunicator<'_>, comm: &allfold_coll::Communicator) {
    ///     let _ = gpu.raw().register(comm, 0x1000, 4096);
    /// }
    /// ```
    pub unsafe fn register(&self, comm: &Communicator, address: u64, bytes: usize) -> Result<u64> {
        let (group, context) = (&raw::group(comm), self.context());
        let mut window = Window { id: 0, address, bytes: 0, seen_from: [0; MAX_RANKS], mappings: Vec::new() };
        // On AMD cards, ordinary memory is not coherent while kernels run.
        if !self.peers.staged && !self.peers.shape.ring && context.vendor() == Vendor::Cuda {
            // Peers are never mapped behind a waiting kernel.
            self.drain()?;
            let regions = agree(group, Ok(Region::new(context, address)))?;
            let near = |rank| group.topology().same_process(rank);
            let ranks = || regions.iter().enumerate();
            window.mappings =
                ranks().map(|(rank, region)| (!near(rank)).then(|| region.map(context)).flatten()).collect();
            let seen = |(rank, region): (usize, &Region)| match near(rank) {
                true => region.is_shareable().then_some(region.address),
                false => window.mappings[rank].as_ref().map(Mapping::address),
            };
            let all: Vec<Option<Vec<u64>>> = agree(group, Ok(ranks().map(seen).collect()))?;
            if let Some(all) = all.into_iter().collect::<Option<Vec<_>>>() {
                window.seen_from.iter_mut().zip(all).for_each(|(start, theirs)| *start = theirs[self.rank]);
                window.bytes = bytes;
            }
        }
        let mut state = self.state();
        state.windows_made += 1;
        window.id = state.windows_made;
        state.windows.push(window);
        Ok(state.windows_made)
    }

    /// Waits for this rank's launches, and forgets a window. It works after a failure too.
    pub fn deregister(&self, id: u64) -> Result<()> {
        let mut state = self.state();
        let index = state.windows.iter().position(|window| window.id == id);
        let index = index
            .ok_or_else(|| error!(InvalidArgument, "this window is not registered with this communicator"))?;
        state.order.drain()?;
        state.windows.remove(index);
        Ok(())
    }
}
