//! One PE's heap on its GPU: start-up, allocation, and telling modules about it.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_bootstrap::OobCollective;
use allfold_coll::{Communicator, raw};
use allfold_core::sync::lock;
use allfold_core::{ErrorKind, Result, ensure, error, reword};
use allfold_gpu::{Allocation, Context, Module, RawStream, module_variable};
use allfold_gpu_runtime::Watchdog;
use allfold_shmem::{Arena, HeapSize, Team, check_same};

use crate::calls::HostCallContext;
use crate::kernels::Kernels;
use crate::layout::{CACHED_HEAPS, CachedHeap, LOCAL_BYTES, MOST_PES, MOST_TEAMS, State, TEAM_SYNC_BYTES};
use crate::memory::{ALIGNMENT, Heaps};
use crate::monitor::{KernelMonitor, Release};
use crate::proxy::{DirectLinks, Proxy};

/// Where things are in a PE's private device memory, after the kernels' `Local`.
const STATE_AT: usize = LOCAL_BYTES.next_multiple_of(256);
const HEAPS_AT: usize = STATE_AT + size_of::<State>();

/// The configuration of a [`DeviceMemory`]. It must be the same on all PEs.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The bytes that the program can allocate.
    pub size: HeapSize,
    /// How many teams a PE can be in at once, counting the world and its node.
    pub teams: usize,
    /// How many contexts kernels can have at once, or 0 for any number.
    pub contexts: u32,
    /// Whether the heap is host memory, which the CPU can address too.
    pub on_host: bool,
    /// Whether kernels go on waiting after a failure, for a caller that then ends the process.
    pub holds_kernels: bool,
}

/// One PE's symmetric memory on its GPU, by raw addresses. Any thread may use it.
///
/// Dropping it ends the waits of its kernels, and waits for all work on the GPU and for the kernels' requests.
pub struct DeviceMemory {
    pub(crate) world: Communicator,
    pub(crate) context: Context,
    pub(crate) state: State,
    /// The host call contexts that no call is using.
    pub(crate) call_contexts: Mutex<Vec<HostCallContext>>,
    arena: Mutex<Arena>,
    // The rest is dropped in this order: threads, then the memory that they and the proxy's kernels use.
    _watchdog: Watchdog,
    _proxy: Option<Proxy>,
    _proxy_comm: Arc<Communicator>,
    private: Allocation,
    pub(crate) kernels: Kernels,
    pub(crate) heaps: Heaps,
    pub(crate) monitor: Arc<KernelMonitor>,
}

impl DeviceMemory {
    /// Collective over `world`. Each rank passes its own GPU. From then on, a failure of either fails both.
    pub fn new(world: &Communicator, context: Context, config: Config) -> Result<Self> {
        Self::connect(world, context, config).map_err(|cause| raw::oob(world).give_up(cause))
    }

    fn connect(world: &Communicator, context: Context, config: Config) -> Result<Self> {
        let Config { size: HeapSize { bytes, variable }, teams, contexts, on_host, holds_kernels } = config;
        let (rank, size) = (world.rank(), world.size());
        ensure!(size <= MOST_PES, Unsupported, "kernels can tell {MOST_PES} PEs apart, but there are {size}");
        assert!((2..=MOST_TEAMS).contains(&teams));
        let names = ["heap's size", "number of teams", "heap being host memory"];
        check_same(world, names, [bytes as i64, teams as i64, on_host.into()])?;
        let sync_areas = teams * TEAM_SYNC_BYTES;
        let whole = bytes.saturating_add(sync_areas).min(1 << 60).next_multiple_of(ALIGNMENT);

        let (kernels, call_context, monitor) = (
            Kernels::load(context)?,
            HostCallContext::new(context)?,
            KernelMonitor::new(world, context, holds_kernels)?,
        );
        let heaps =
            Heaps::new(world, &call_context.stream, whole, on_host).map_err(|cause| match cause.kind() {
                ErrorKind::OutOfMemory => reword(
                    &cause,
                    format!(
                        "a symmetric heap of {bytes} bytes cannot be had: set {variable} to less ({cause})"
                    ),
                ),
                _ => cause,
            })?;
        let proxy_comm =
            raw::split(world, Some(0))?.ok_or_else(|| error!(Internal, "a split left out rank {rank}"))?;
        let lacks_atomics_at = HEAPS_AT + 8 * size;
        let (proxy_comm, private) =
            (Arc::new(proxy_comm), Allocation::new(context, lacks_atomics_at + size)?);
        let allows_rdma = !on_host && context.properties()?.orders_remote_writes;
        let start = heaps.addresses[rank] as usize;
        // SAFETY: the proxy, which gets the links, is dropped before the heaps.
        let direct = unsafe { DirectLinks::new(world, context, allows_rdma, start..start + whole) }?;
        let maps_its_node = raw::topology(world).local_ranks().iter().all(|&pe| heaps.addresses[pe] != 0);
        let has_rdma = direct.is_some() && maps_its_node;
        if has_rdma {
            allfold_core::info!("long puts and gets between nodes use GPUDirect RDMA");
        }
        let proxy = heaps
            .needs_proxy
            .then(|| Proxy::new(proxy_comm.clone(), context, monitor.clone(), &kernels, whole, direct));
        let proxy = proxy.transpose()?;

        let mut state = State {
            system: heaps.is_exposed.into(),
            most_contexts: contexts,
            has_rdma: has_rdma.into(),
            heap: heaps.addresses[rank],
            heap_bytes: whole as u64,
            status: monitor.memory.address(0),
            local: private.address(),
            slots: proxy.as_ref().map_or(0, |proxy| proxy.slots),
            staging: proxy.as_ref().map_or(0, |proxy| proxy.staging),
            heaps: private.address() + HEAPS_AT as u64,
            ..State::new(rank, size, Team::shared(world).members())
        };
        if heaps.lacks_atomics.contains(&true) {
            state.lacks_atomics = private.address() + lacks_atomics_at as u64;
        }
        for &pe in raw::topology(world).local_ranks() {
            if heaps.addresses[pe] != 0 && !heaps.lacks_atomics[pe] {
                state.cached[pe % CACHED_HEAPS] =
                    CachedHeap { heap: heaps.addresses[pe], pe: pe as i32, unused: 0 };
            }
        }
        let contents = [
            &[0; STATE_AT],
            bytemuck::bytes_of(&state),
            bytemuck::cast_slice(&heaps.addresses),
            bytemuck::cast_slice(&heaps.lacks_atomics),
        ]
        .concat();
        // SAFETY: the allocation has this size.
        unsafe {
            call_context.stream.raw().copy_and_wait(
                private.address(),
                contents.as_ptr() as u64,
                contents.len(),
            )
        }?;
        let mut arena = Arena::new(whole);
        assert_eq!(arena.allocate(sync_areas, 1), Some(0));
        let memory = Self {
            world: world.clone(),
            context,
            state,
            call_contexts: Mutex::new(vec![call_context]),
            arena: Mutex::new(arena),
            private,
            _watchdog: monitor.clone().watch(raw::health(&proxy_comm).clone())?,
            _proxy: proxy,
            _proxy_comm: proxy_comm,
            kernels,
            heaps,
            monitor,
        };
        memory.install_now(&memory.kernels.module)?;
        // No request arrives, and no kernel waits, while a rank still has anything to load or pin.
        world.barrier()?;
        Ok(memory)
    }

    /// Whether a proxy thread carries some PEs' requests, and launches kernels to apply them.
    pub fn has_proxy(&self) -> bool {
        self.state.slots != 0
    }

    /// What ends the waits of this PE's kernels.
    pub fn release(&self) -> Release {
        Release::of(&self.monitor)
    }

    /// What each module needs a copy of.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Enqueues the copying of [`state`](Self::state) into a module that was compiled at run time.
    ///
    /// # Safety
    /// `module` and `stream` are null, or of this PE's GPU.
    pub unsafe fn install(&self, module: *mut c_void, stream: *mut c_void) -> Result<()> {
        // SAFETY: the module and the stream are null or of this GPU, and both ranges hold a `State`.
        unsafe {
            let (to, bytes) = module_variable(self.context, module, c"allfold_state").map_err(|cause| {
                error!(
                    InvalidArgument,
                    "the module was not compiled at run time with <rocshmem/rocshmem.hpp> ({cause})"
                )
            })?;
            ensure!(
                bytes == size_of::<State>(),
                InvalidArgument,
                "the module has another release's rocshmem.hpp"
            );
            RawStream::new(self.context, stream).copy(to, self.private.address() + STATE_AT as u64, bytes)
        }
    }

    /// The same for a module of this PE's GPU, and waits for it.
    pub(crate) fn install_now(&self, module: &Module) -> Result<()> {
        // SAFETY: the module is live, and the stream is ours.
        self.with_call_context(|call_context| unsafe {
            self.install(module.handle(), call_context.stream.as_raw())
        })
    }

    /// Fails if the job has. Kernels report nothing else, so ask once they have ended.
    pub fn check(&self) -> Result<()> {
        self.monitor.check()
    }

    /// Blocks until all work on this GPU has run, and fails if the job has.
    pub fn await_kernels(&self) -> Result<()> {
        self.context.synchronize()?;
        self.check()
    }

    /// Where kernels find the `bytes` of `pe` that are at `address` here, if they can address them.
    pub fn pointer(&self, address: u64, bytes: usize, pe: usize) -> Option<u64> {
        let offset = address.wrapping_sub(self.state.heap);
        let heap = self.heaps.addresses.get(pe).filter(|&&heap| heap != 0)?;
        (bytes as u64 <= self.state.heap_bytes.checked_sub(offset)?).then_some(heap + offset)
    }

    fn arena(&self) -> MutexGuard<'_, Arena> {
        lock(&self.arena)
    }

    /// A block of `bytes`, or `None` if the heap has no room. Every PE calls this with the same arguments.
    pub fn allocate(&self, bytes: usize, alignment: usize, zeroed: bool) -> Result<Option<u64>> {
        ensure!(
            alignment.is_power_of_two(),
            InvalidArgument,
            "an alignment of {alignment} is not a power of two"
        );
        let mut arena = self.arena();
        let offset = if alignment <= ALIGNMENT { arena.allocate(bytes, alignment) } else { None };
        if zeroed && let Some(offset) = offset {
            self.zero(offset, bytes)?;
        }
        self.sync_and_check(-1, bytes)?;
        Ok(offset.map(|offset| self.state.heap + offset as u64))
    }

    /// Frees a block. Every PE calls this with the same one.
    pub fn free(&self, address: u64) -> Result<()> {
        let (mut arena, offset) = (self.arena(), address.wrapping_sub(self.state.heap) as usize);
        let known = offset != 0 && arena.length(offset).is_some();
        ensure!(known, InvalidArgument, "{address:#x} is not a block of the symmetric heap");
        self.sync_and_check(offset as i64, 0)?;
        arena.free(offset);
        Ok(())
    }

    fn sync_and_check(&self, offset: i64, bytes: usize) -> Result<()> {
        self.quiet()?;
        check_same(&self.world, ["block's offset", "size"], [offset, bytes as i64])
    }

    /// Zeroes a sync area for a new team. Its members must pass a barrier before any uses it.
    pub fn clear_sync_area(&self, sync_area: usize) -> Result<()> {
        assert!(self.arena().length(0) >= Some((sync_area + 1) * TEAM_SYNC_BYTES));
        self.zero(sync_area * TEAM_SYNC_BYTES, TEAM_SYNC_BYTES)
    }

    fn zero(&self, offset: usize, bytes: usize) -> Result<()> {
        // SAFETY: the range is in the heap.
        self.with_call_context(|call_context| unsafe {
            call_context.stream.raw().zero(self.state.heap + offset as u64, bytes)
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.monitor.release();
        let _ = self.context.synchronize();
    }
}
