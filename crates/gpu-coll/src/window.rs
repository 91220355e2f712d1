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
use crate::window_memory::{PeerBuffers, WindowView};
use crate::{GpuComm, Put};

/// The address of one of this rank's buffers in each rank's address space.
pub(crate) type SeenFrom = [u64; MAX_RANKS];

struct Window {
    id: u64,
    address: u64,
    bytes: usize,
    /// `None` if some rank could not map it. Calls then use the unregistered protocols.
    mapped: Option<Mapped>,
}

struct Mapped {
    seen_from: SeenFrom,
    buffers: PeerBuffers,
    /// By rank: the bytes in its buffer.
    lengths: Vec<usize>,
}

/// A communicator's windows. Their lock is never held across a wait, so an abort can always take it.
#[derive(Default)]
pub(crate) struct Windows(Mutex<State>);

#[derive(Default)]
struct State {
    registered: Vec<Window>,
    made: u64,
    /// It starts with the first window that has anything to unmap.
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

    /// Where `put` to `peer` goes. Fails unless it lies within that rank's buffer.
    pub(crate) fn target_of(&self, put: &Put, peer: usize) -> Result<u64> {
        let state = self.state();
        let mapped = &state.registered[state.index_of(put.window)?].mapped;
        let Some(Mapped { buffers, lengths, .. }) = mapped else {
            return Err(error!(
                Unsupported,
                "the window's memory cannot be exported: allocate it with ncclMemAlloc"
            ));
        };
        let (&Put { bytes, offset, .. }, length) = (put, lengths[peer]);
        ensure!(
            offset.saturating_add(bytes) <= length,
            InvalidArgument,
            "{bytes} bytes at offset {offset} are outside the window of rank {peer}, which has {length} bytes"
        );
        Ok(buffers.view.addresses[peer] + offset as u64)
    }
}

impl State {
    fn index_of(&self, id: u64) -> Result<usize> {
        let index = self.registered.iter().position(|window| window.id == id);
        index.ok_or_else(|| error!(InvalidArgument, "this window is not registered with this communicator"))
    }
}

impl GpuComm {
    /// Whether each rank maps the others' buffers of a window. On AMD cards, ordinary memory is not coherent
    /// while kernels run.
    pub fn maps_windows(&self) -> bool {
        self.is_fully_connected() && self.context().vendor() == Vendor::Cuda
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
        let (group, context) = (&raw::oob(comm), self.context());
        let mut mapped = None;
        if self.maps_windows() {
            // Mapping may wait for this rank's kernels. That is safe: it follows an all-gather, so every peer
            // has launched the collectives that those kernels wait for.
            let buffers = PeerBuffers::map(group, context, address, bytes)?;
            let addresses = buffers.as_ref().map(|it| it.view.addresses.clone());
            let (all, lengths): (Vec<Option<Vec<u64>>>, Vec<usize>) =
                all_gather_result(group, Ok((addresses, bytes)))?.into_iter().unzip();
            if let (Some(all), Some(buffers)) = (all.into_iter().collect::<Option<Vec<_>>>(), buffers) {
                let seen_from =
                    std::array::from_fn(|rank| all.get(rank).map_or(0, |theirs| theirs[self.rank]));
                mapped = Some(Mapped { seen_from, buffers, lengths });
            }
        }
        let view = mapped.as_ref().map(|mapped| mapped.buffers.view.clone());
        let mut state = self.windows.state();
        if mapped.is_some() && state.unmapper.is_none() {
            state.unmapper = Some(Unmapper::start(self.order.clone())?);
        }
        state.made += 1;
        let id = state.made;
        state.registered.push(Window { id, address, bytes, mapped });
        Ok((id, view))
    }

    /// Forgets a window without waiting for the calls already made, which keep their mappings. It works
    /// after a failure too.
    pub fn deregister(&self, id: u64) -> Result<()> {
        let mut state = self.windows.state();
        let index = state.index_of(id)?;
        let Some(Mapped { buffers, .. }) = state.registered.remove(index).mapped else { return Ok(()) };
        drop(state);
        // Memory with an IPC handle must not be freed while it is mapped, and its owner may do so next.
        if buffers.has_ipc_mappings() && self.are_kernels_idle() {
            drop(buffers);
        } else if let Some(unmapper) = &self.windows.state().unmapper {
            unmapper.retire(buffers);
        }
        Ok(())
    }
}

/// A thread that unmaps deregistered windows once the launches that may use them have run. The caller
/// cannot wait for that: PyTorch deregisters just before the abort that would end those launches.
struct Unmapper(Option<(mpsc::Sender<PeerBuffers>, JoinHandle<()>)>);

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

    fn retire(&self, buffers: PeerBuffers) {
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
