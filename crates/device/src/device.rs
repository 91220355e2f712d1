//! A communicator's state on its GPU.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use allfold_base::{Result, error};
use allfold_boot::{Group, agree};
use allfold_coll::{Communicator, raw};
use allfold_gpu::{Allocation, Context, Event, Pinned, RawStream, Stream};

use crate::board::Board;
use crate::depot::Depot;
use crate::kernels::Kernels;
use crate::layout::{Mesh, STAGED_BLOCKS};
use crate::order::Order;
use crate::peers::{Offer, Peers};
use crate::proxy::Proxy;
use crate::unreported;
use crate::watchdog::Watchdog;
use crate::window::Windows;

/// Holds a pre-multiplied sum's scaled input, a segment at a time.
pub(crate) const SCRATCH_BYTES: usize = 8 << 20;

/// One rank's end of a communicator's collectives on device memory.
///
/// Dropping it waits for its launches, so abort the communicator first if they cannot finish.
pub struct Device {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) mesh: Mesh,
    pub(crate) order: Arc<Order>,
    // The rest is dropped in this order: threads, then the memory that they and the kernels use.
    pub(crate) windows: Windows,
    _watchdog: Watchdog,
    proxy: Option<Proxy>,
    pub(crate) scratch: Allocation,
    pub(crate) peers: Peers,
    pub(crate) kernels: Arc<Kernels>,
    /// For a group in which another communicator has the same stream, and the event that joins them.
    pub(crate) side: Stream,
    pub(crate) junction: Event,
    _pinned: Pinned,
    pub(crate) board: Arc<Board>,
}

impl Device {
    /// Every rank of `comm` calls this, each with its GPU. From then on the two fail together.
    ///
    /// All that could wait for a running kernel happens here: loading, allocating and mapping.
    pub fn new(comm: &Communicator, context: Context, max_blocks: Option<usize>) -> Result<Self> {
        Self::connect(comm, context, max_blocks).map_err(|cause| raw::group(comm).give_up(cause))
    }

    fn connect(comm: &Communicator, context: Context, max_blocks: Option<usize>) -> Result<Self> {
        let (group, rank) = (&raw::group(comm), comm.rank());
        let properties = context.properties()?;
        let kernels = Kernels::get(context, properties.max_threads)?;
        let side = Stream::in_context(context)?;
        let offers = agree(group, Offer::new(context, &properties, max_blocks))?;
        let peers = Peers::connect(group, &offers, &side)?;
        let board = Board::new(group, raw::health(comm).clone(), &peers.ranks, peers.index)?;
        // SAFETY: the field is dropped before the board.
        let pinned = unsafe { Pinned::new(context, board.memory.at(0), board.bytes) }?;

        // On a ring, messages between ranks that are not neighbours need the proxy.
        let proxy = (peers.staged || peers.shape.ring).then(|| {
            let own =
                raw::split(comm, Some(0))?.ok_or_else(|| error!(Internal, "a split left out rank {rank}"))?;
            let allows = properties.orders_remote_writes && offers[rank].allows_peer_access;
            Proxy::new(own, allows, context, board.clone(), peers.shape.blocks.min(STAGED_BLOCKS))
        });
        let proxy = proxy.transpose()?;
        let status = |place| pinned.address() + board.offset(place) as u64;
        let rung = |place| peers.shape.gives_way && place < peers.ranks.len();
        let mesh = Mesh {
            blocks: std::array::from_fn(|place| peers.address(place).unwrap_or(0)),
            doorbells: std::array::from_fn(|place| if rung(place) { status(place) } else { 0 }),
            status: status(peers.index),
            staging: proxy.as_ref().map_or(0, Proxy::address),
            rank: peers.index as u32,
            size: peers.ranks.len() as u32,
            system: peers.span_gpus.into(),
            gives_way: 0,
            resumes: 0,
        };
        let order = Arc::new(Order::new(context)?);
        let device = Self {
            rank,
            size: comm.size(),
            mesh,
            windows: Windows::default(),
            _watchdog: board.clone().watch(order.has_graphs.clone())?,
            order,
            proxy,
            scratch: Allocation::new(context, SCRATCH_BYTES)?,
            peers,
            kernels,
            side,
            junction: Event::new(context)?,
            _pinned: pinned,
            board,
        };
        // No rank launches a kernel that waits while another still has anything to load or pin.
        comm.barrier()?;
        unreported::track(&device.board);
        Ok(device)
    }

    /// The GPU.
    pub fn context(&self) -> Context {
        self.side.context()
    }

    /// How this rank reaches the others, for people.
    pub fn describe(&self) -> String {
        let (shape, route) = (self.peers.shape, self.peers.route());
        let waits = if shape.gives_way { ", taking turns with other processes" } else { "" };
        let direct = if self.depot().is_some() { ", but long sends from device memory" } else { "" };
        let (index, blocks) = (self.context().index(), shape.blocks);
        format!("GPU {index}, through {route}{direct}, at most {blocks} blocks{waits}")
    }

    /// The bytes of device memory that this holds.
    pub fn memory_bytes(&self) -> usize {
        self.peers.memory_bytes() + self.scratch.bytes() + self.proxy.as_ref().map_or(0, Proxy::memory_bytes)
    }

    /// Whether each rank's kernels can address every other's memory.
    pub fn is_fully_connected(&self) -> bool {
        !self.peers.staged && !self.peers.shape.ring
    }

    pub(crate) fn depot(&self) -> Option<&Depot> {
        self.proxy.as_ref()?.depot()
    }

    /// Fails if the communicator has. Kernels report nothing else, so ask once their stream is idle.
    /// The caller must pass the error on to the program, which from then on counts as knowing it.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.board.check().inspect_err(|_| unreported::mark_failures_reported())
    }

    /// Blocks until every launch so far has run, or has been cut short by a failure.
    pub fn drain(&self) -> Result<()> {
        self.order.drain()
    }

    /// Whether nothing of this rank's is known to be under way, on the GPU or in the proxy thread's hands.
    pub fn is_idle(&self) -> bool {
        self.are_kernels_idle() && self.proxy.as_ref().is_none_or(Proxy::sends_all_soon)
    }

    pub(crate) fn are_kernels_idle(&self) -> bool {
        // A waiting kernel is looked for first, since it can hold up other threads inside the driver.
        self.board.own().awaited.load(Relaxed) == 0 && self.order.is_drained()
    }

    /// Ends every wait of this rank's kernels, now and later, without failing the other ranks. For an
    /// abort that found the rank idle, since with HIP that says nothing of the graphs that are running.
    pub fn release_kernels(&self) {
        self.board.own().release_all();
    }

    /// # Safety
    /// As for [`RawStream::new`], on this rank's GPU.
    pub(crate) unsafe fn stream(&self, handle: *mut c_void) -> RawStream<'_> {
        // SAFETY: the caller's contract.
        unsafe { RawStream::new(self.context(), handle) }
    }

    /// Runs `enqueue` in this communicator's order, unless the communicator has failed. If `enqueue`
    /// fails so does the communicator, since peers must not wait for us.
    pub(crate) fn in_order(&self, stream: RawStream<'_>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        self.order.after_earlier(stream, enqueue).inspect_err(|cause| {
            self.board.health.fail(cause);
            unreported::mark_failures_reported();
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = self.drain();
        // Acquired by the peers' watchdogs.
        self.board.own().left.store(1, Release);
        unreported::untrack(&self.board);
    }
}
