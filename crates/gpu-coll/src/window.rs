//! Windows: buffers that all ranks have registered, which kernels then read and write directly.

use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::sync::lock;
use allfold_core::{Context as _, Result, ensure, error};
use allfold_gpu::Vendor;

use crate::layout::MAX_RANKS;
use crate::order::StreamOrder;
use crate::proxy::LastUse;
use crate::window_memory::{PeerBuffers, WindowView};
use crate::{GpuComm, Put};

/// The address of one of this rank's buffers in each rank's address space.
pub(crate) type SeenFrom = [u64; MAX_RANKS];

struct Window {
    id: u64,
    address: u64,
    bytes: usize,
    /// By rank: the address and the length of its buffer.
    all_buffers: Vec<(u64, usize)>,
    /// The buffers of this node. `None` if some rank could not map it. Calls then use the unregistered protocols.
    mapped: Option<Mapped>,
}

struct Mapped {
    seen_from: SeenFrom,
    buffers: PeerBuffers,
}

/// A communicator's windows. Their lock is never held across a wait, so an abort can always take it.
#[derive(Default)]
pub(crate) struct Windows(Mutex<State>);

#[derive(Default)]
struct State {
    registered: Vec<Window>,
    made: u64,
    /// It starts with the first window that has anything to unmap, or that a proxy thread may write.
    unmapper: Option<Unmapper>,
}

impl Windows {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// How each rank addresses two ranges, given by address and length, if windows hold both.
    pub(crate) fn locate(&self, ranges: [(u64, usize); 2]) -> Option<[SeenFrom; 2]> {
        let state = self.state();
        let locate = |(address, bytes): (u64, usize)| {
            state.registered.iter().find_map(|window| {
                let (offset, Mapped { seen_from, .. }) =
                    (address.checked_sub(window.address)?, window.mapped.as_ref()?);
                (offset + bytes as u64 <= window.bytes as u64).then(|| seen_from.map(|start| start + offset))
            })
        };
        Some([locate(ranges[0])?, locate(ranges[1])?])
    }

    /// Where `put` to `peer` goes: as this rank addresses it if `peer` has a `mapped_index`, and otherwise as
    /// `peer` does. Fails unless it lies within that rank's buffer.
    pub(crate) fn target_of(&self, put: &Put, peer: usize, mapped_index: Option<usize>) -> Result<u64> {
        let state = self.state();
        let window = &state.registered[state.index_of(put.window)?];
        let (&Put { bytes, offset, .. }, (address, length)) = (put, window.all_buffers[peer]);
        ensure!(
            offset.saturating_add(bytes) <= length,
            InvalidArgument,
            "{bytes} bytes at offset {offset} are outside the window of rank {peer}, which has {length} bytes"
        );
        let Some(index) = mapped_index else { return Ok(address + offset as u64) };
        let why = "the window's memory cannot be exported: allocate it with ncclMemAlloc";
        let mapped = window.mapped.as_ref().ok_or_else(|| error!(Unsupported, "{why}"))?;
        Ok(mapped.buffers.view.addresses[index] + offset as u64)
    }
}

impl State {
    fn index_of(&self, id: u64) -> Result<usize> {
        let index = self.registered.iter().position(|window| window.id == id);
        index.ok_or_else(|| error!(InvalidArgument, "this window is not registered with this communicator"))
    }
}

impl GpuComm {
    /// Whether each rank maps its node's other buffers of a window. On AMD cards, ordinary memory is not coherent
    /// while kernels run.
    pub fn maps_windows(&self) -> bool {
        (self.is_fully_connected() || self.peers.hierarchical) && self.context().vendor() == Vendor::Cuda
    }

    /// Registers a buffer of each rank, and returns the window's number, which is never 0. Collective over
    /// `comm`, from which this was created. It may be called while a stream is being captured.
    ///
    /// From then on, in each call either all ranks pass registered buffers or none does. Where ranks cannot
    /// map each other's buffers, calls use the unregistered protocols, and there is no view.
    ///
    /// # Safety
    /// Peers' kernels read and write the buffer at the addresses that it has now. It must stay allocated
    /// until it has been deregistered and the calls that use it have run. Safe code cannot promise that:
    ///
    /// ```compile_fail,E0133
    /// fn register(gpu: &allfold_gpu_coll::DeviceCommunicator, comm: &allfold_coll::Communicator) {
    ///     let _ = gpu.raw().register(comm, 0x1000, 4096);
    /// }
    /// ```
    pub unsafe fn register(
        &self,
        comm: &Communicator,
        address: u64,
        bytes: usize,
    ) -> Result<(u64, Option<WindowView>)> {
        let all_buffers = all_gather_result(&raw::oob(comm), Ok((address, bytes)))?;
        let mapped = if self.maps_windows() { self.map_on_node(comm, address, bytes) } else { Ok(None) };
        // An error may be known only on its own node.
        all_gather_result(&raw::oob(comm), mapped.as_ref().map(drop).map_err(Clone::clone))?;
        let mapped = mapped?;
        let view = mapped.as_ref().map(|mapped| mapped.buffers.view.clone());
        let mut state = self.windows.state();
        if (mapped.is_some() || self.proxy.is_some()) && state.unmapper.is_none() {
            state.unmapper = Some(Unmapper::start(self.order.clone())?);
        }
        state.made += 1;
        let id = state.made;
        state.registered.push(Window { id, address, bytes, all_buffers, mapped });
        Ok((id, view))
    }

    /// Mapping may wait for this rank's kernels. That is safe after an all-gather, since every peer has then
    /// launched the collectives that those kernels wait for.
    fn map_on_node(&self, comm: &Communicator, address: u64, bytes: usize) -> Result<Option<Mapped>> {
        let topology = raw::topology(comm);
        let own_node = topology.node_of(self.rank) as u32;
        let node = if topology.node_count() > 1 { raw::split(comm, Some(own_node))? } else { None };
        let group = &raw::oob(node.as_ref().unwrap_or(comm));
        let buffers = PeerBuffers::map(group, self.context(), address, bytes)?;
        let all = all_gather_result(group, Ok(buffers.as_ref().map(|it| it.view.addresses.clone())))?;
        Ok(all.into_iter().collect::<Option<Vec<Vec<u64>>>>().zip(buffers).map(|(all, buffers)| {
            let seen_from =
                std::array::from_fn(|index| all.get(index).map_or(0, |theirs| theirs[self.peers.index]));
            Mapped { seen_from, buffers }
        }))
    }

    /// The index of `peer` in the views of windows, if they have it.
    pub fn mapped_index(&self, peer: usize) -> Option<usize> {
        self.peers.linked(peer).filter(|_| self.maps_windows())
    }

    /// Forgets a window without waiting for the calls already made, which keep their mappings. It works
    /// after a failure too.
    pub fn deregister(&self, id: u64) -> Result<()> {
        let mut state = self.windows.state();
        let index = state.index_of(id)?;
        let buffers = state.registered.remove(index).mapped.map(|mapped| mapped.buffers);
        drop(state);
        // Memory with an IPC handle must not be freed while it is mapped, and its owner may do so next.
        let buffers = buffers.filter(|buffers| !buffers.has_ipc_mappings() || !self.are_kernels_idle());
        let last_use = self.proxy.as_ref().map(|proxy| proxy.deregistered_windows().add(id));
        if let Some(unmapper) = &self.windows.state().unmapper {
            unmapper.retire((buffers, last_use));
        }
        Ok(())
    }
}

/// What is left of a deregistered window.
type Retired = (Option<PeerBuffers>, Option<LastUse>);

/// A thread that unmaps deregistered windows once the launches that may use them have run. The caller
/// cannot wait for that: PyTorch deregisters just before the abort that would end those launches.
struct Unmapper(Option<(mpsc::Sender<Retired>, JoinHandle<()>)>);

impl Unmapper {
    fn start(order: Arc<StreamOrder>) -> Result<Self> {
        let (sender, retired) = mpsc::channel();
        let thread = std::thread::Builder::new().name("allfold-unmap".into()).spawn(move || {
            for buffers in retired {
                // This fails only if the context has, and then no kernel runs.
                let _ = order.drain();
                drop(buffers);
            }
        });
        Ok(Self(Some((sender, thread.context("start a thread")?))))
    }

    fn retire(&self, buffers: Retired) {
        if let Some((sender, _)) = &self.0 {
            // Without the thread the mappings must stay, since kernels may be using them.
            sender.send(buffers).unwrap_or_else(std::mem::forget);
        }
    }
}

impl Drop for Unmapper {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
