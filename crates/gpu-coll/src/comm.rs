//! A communicator's state on its GPU.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use allfold_bootstrap::{OobCollective, all_gather_result};
use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_gpu::{Allocation, Context, Event, Pinned, RawStream, Stream};
use allfold_gpu_runtime::{GdrBuffer, Watchdog, duplicate};

use crate::kernels::Kernels;
use crate::layout::DevComm;
use crate::monitor::KernelMonitor;
use crate::order::StreamOrder;
use crate::peers::{PeerInfo, Peers};
use crate::proxy::{HostTraffic, Proxy};
use crate::unreported;
use crate::window::Windows;

/// Holds a pre-multiplied sum's scaled input, a segment at a time, or a long group's list of transfers.
pub(crate) const SCRATCH_BYTES: usize = 8 << 20;

/// One rank's state for a communicator's collectives on device memory.
///
/// Dropping it waits for its launches, so abort the communicator first if they cannot finish.
pub struct GpuComm {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) dev_comm: DevComm,
    pub(crate) order: Arc<StreamOrder>,
    // The rest is dropped in this order: threads, then the memory that they and the kernels use.
    pub(crate) windows: Windows,
    _watchdog: Watchdog,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) scratch: Allocation,
    pub(crate) peers: Peers,
    pub(crate) kernels: Arc<Kernels>,
    /// A stream for groups in which another communicator uses the caller's stream too, and the event that
    /// joins the two.
    pub(crate) side: Stream,
    pub(crate) join_event: Event,
    _pinned: Pinned,
    pub(crate) monitor: Arc<KernelMonitor>,
}

impl GpuComm {
    /// Collective over `comm`. Each rank passes its own GPU. From then on, a failure of either fails both.
    ///
    /// Everything that could wait for a running kernel happens here: loading, allocating and mapping.
    pub fn new(comm: &Communicator, context: Context, max_blocks: Option<usize>) -> Result<Self> {
        Self::connect(comm, context, max_blocks).map_err(|cause| raw::oob(comm).give_up(cause))
    }

    fn connect(comm: &Communicator, context: Context, max_blocks: Option<usize>) -> Result<Self> {
        let (group, rank) = (&raw::oob(comm), comm.rank());
        let properties = context.properties()?;
        let kernels = Kernels::get(context, properties.max_threads)?;
        let side = Stream::in_context(context)?;
        let infos = all_gather_result(group, PeerInfo::new(context, &properties, max_blocks))?;
        let peers = Peers::connect(group, &infos, &side)?;
        let monitor = KernelMonitor::new(group, raw::health(comm).clone(), &peers.ranks, peers.index)?;
        // SAFETY: `pinned` is dropped before the monitor, which owns the mapping.
        let pinned = unsafe { Pinned::new(context, monitor.memory.at(0), monitor.bytes) }?;

        // On a ring, messages between ranks that are not neighbours need the proxy.
        let proxy = (peers.staged || peers.config.ring).then(|| {
            let own = duplicate(comm)?;
            let allows = properties.orders_remote_writes && infos[rank].access.is_allowed;
            Proxy::new(own, allows, context, monitor.clone(), &peers)
        });
        let proxy = proxy.transpose()?;
        let status = |index| pinned.address() + monitor.offset(index) as u64;
        let has_doorbell = |index| peers.config.yields && index < peers.ranks.len();
        let dev_comm = DevComm {
            channels: std::array::from_fn(|index| peers.address(index).unwrap_or(0)),
            doorbells: std::array::from_fn(|index| if has_doorbell(index) { status(index) } else { 0 }),
            status: status(peers.index),
            staging: proxy.as_ref().map_or(0, Proxy::address),
            rank: peers.index as u32,
            size: peers.ranks.len() as u32,
            system: peers.span_gpus.into(),
            yields: 0,
            resumes: 0,
        };
        let order = Arc::new(StreamOrder::new(context)?);
        let device = Self {
            rank,
            size: comm.size(),
            dev_comm,
            windows: Windows::default(),
            _watchdog: monitor.clone().watch(order.has_graphs.clone())?,
            order,
            proxy,
            scratch: Allocation::new(context, SCRATCH_BYTES)?,
            peers,
            kernels,
            side,
            join_event: Event::new(context)?,
            _pinned: pinned,
            monitor,
        };
        // No rank launches a kernel that waits while another still has anything to load or pin.
        comm.barrier()?;
        unreported::track(&device.monitor);
        Ok(device)
    }

    /// The GPU.
    pub fn context(&self) -> Context {
        self.side.context()
    }

    /// Describes how this rank reaches the others, for logs.
    pub fn describe(&self) -> String {
        let (config, route) = (self.peers.config, self.peers.route());
        let waits = if config.yields { ", time-sliced with other processes" } else { "" };
        let direct = if self.gdr_buffer().is_some() { ", but long sends from device memory" } else { "" };
        let (index, blocks) = (self.context().index(), config.blocks);
        format!("GPU {index}, through {route}{direct}, at most {blocks} blocks{waits}")
    }

    /// The bytes of device memory that this holds.
    pub fn memory_bytes(&self) -> usize {
        self.peers.memory_bytes + self.scratch.bytes() + self.proxy.as_ref().map_or(0, Proxy::memory_bytes)
    }

    /// What the collectives that have run so far have staged through host memory.
    pub fn host_traffic(&self) -> HostTraffic {
        self.proxy.as_ref().map(Proxy::host_traffic).unwrap_or_default()
    }

    /// Whether each rank's kernels can address every other's memory.
    pub fn is_fully_connected(&self) -> bool {
        !self.peers.staged && !self.peers.config.ring
    }

    pub(crate) fn gdr_buffer(&self) -> Option<&GdrBuffer> {
        self.proxy.as_ref()?.gdr_buffer()
    }

    /// Fails if the communicator has. Kernels report errors in no other way, so call it once their stream is
    /// idle. The caller must pass the error on to the program, since it now counts as reported.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.monitor.check().inspect_err(|_| unreported::mark_failures_reported())
    }

    /// Blocks until every launch so far has run, or has been cut short by a failure.
    pub fn drain(&self) -> Result<()> {
        self.order.drain()
    }

    /// Whether this rank has no known work in flight, on the GPU or in the proxy thread.
    pub fn is_idle(&self) -> bool {
        self.are_kernels_idle() && self.proxy.as_ref().is_none_or(Proxy::sends_all_soon)
    }

    pub(crate) fn are_kernels_idle(&self) -> bool {
        // Check for a waiting kernel first, since one can block other threads inside the driver.
        self.monitor.own().awaited.load(Relaxed) == 0 && self.order.is_drained()
    }

    /// Ends every wait of this rank's kernels, now and later, without failing the other ranks. For an
    /// abort that found the rank idle, since with HIP that says nothing of the graphs that are running.
    pub fn release_kernels(&self) {
        self.monitor.own().release_all();
    }

    /// # Safety
    /// As for [`RawStream::new`], on this rank's GPU.
    pub(crate) unsafe fn stream(&self, handle: *mut c_void) -> RawStream<'_> {
        // SAFETY: `handle` is null or a stream of this GPU, and stays so while the result is used.
        unsafe { RawStream::new(self.context(), handle) }
    }

    /// Wakes the proxy thread, if there is one, for this number of `calls` that are about to be launched on `stream`.
    pub(crate) fn wake_proxy(&self, calls: usize, stream: RawStream<'_>) -> Result<()> {
        self.proxy.as_ref().filter(|_| calls > 0).map_or(Ok(()), |proxy| proxy.wake_for(calls, stream))
    }

    /// Runs `enqueue` in this communicator's order, unless the communicator has failed. If `enqueue`
    /// fails so does the communicator, since peers must not wait for us.
    pub(crate) fn in_order(&self, stream: RawStream<'_>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        self.order.after_earlier(stream, enqueue).inspect_err(|cause| {
            self.monitor.health.fail(cause);
            unreported::mark_failures_reported();
        })
    }
}

impl Drop for GpuComm {
    fn drop(&mut self) {
        let _ = self.drain();
        // Acquired by the peers' watchdogs.
        self.monitor.own().left.store(1, Release);
        unreported::untrack(&self.monitor);
    }
}
