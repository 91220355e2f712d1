//! One PE's heap on its GPU: start-up, allocation, and telling modules about it.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allfold_base::{ErrorKind, Result, ensure, error, reword};
use allfold_boot::Group;
use allfold_coll::{Communicator, raw};
use allfold_device::Watchdog;
use allfold_gpu::{Allocation, Context, Module, RawStream, module_variable};
use allfold_shmem::{Arena, HeapSize, Team, insist};

use crate::board::{Board, Release};
use crate::calls::Desk;
use crate::kernels::Kernels;
use crate::layout::{LOCAL_BYTES, MOST_PES, MOST_TEAMS, NEAR_ENTRIES, Near, SEAT_BYTES, State};
use crate::memory::{ALIGNMENT, Heaps};
use crate::proxy::Proxy;

/// Where things are in a PE's private device memory, after the kernels' `Local`.
const STATE_AT: usize = LOCAL_BYTES.next_multiple_of(256);
const HEAPS_AT: usize = STATE_AT + size_of::<State>();

/// How a [`DeviceSpace`] is to be. All PEs have the same.
#[derive(Clone, Copy, Debug)]
pub struct Wishes {
    /// What can be allocated.
    pub size: HeapSize,
    /// How many teams a PE can be in at once, with the world and its node.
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
/// Dropping it ends the waits of its kernels, and waits for all work on the GPU.
pub struct DeviceSpace<'c> {
    pub(crate) world: &'c Communicator,
    pub(crate) context: Context,
    pub(crate) state: State,
    /// Those that no call is using.
    pub(crate) desks: Mutex<Vec<Desk>>,
    arena: Mutex<Arena>,
    // The rest is dropped in this order, once the kernels have ended.
    private: Allocation,
    _watchdog: Watchdog,
    _proxy: Option<Proxy>,
    _company: Arc<Communicator>,
    pub(crate) kernels: Kernels,
    pub(crate) heaps: Heaps,
    pub(crate) board: Arc<Board>,
}

impl<'c> DeviceSpace<'c> {
    /// Every rank of `world` calls this, each with its GPU. From then on the two fail together.
    pub fn new(world: &'c Communicator, context: Context, wishes: Wishes) -> Result<Self> {
        Self::connect(world, context, wishes).map_err(|cause| raw::group(world).give_up(cause))
    }

    fn connect(world: &'c Communicator, context: Context, wishes: Wishes) -> Result<Self> {
        let Wishes { size: HeapSize { bytes, variable }, teams, contexts, on_host, holds_kernels } = wishes;
        let (rank, size) = (world.rank(), world.size());
        ensure!(size <= MOST_PES, Unsupported, "kernels can tell {MOST_PES} PEs apart, but there are {size}");
        assert!((2..=MOST_TEAMS).contains(&teams));
        let names = ["heap's size", "number of teams", "heap being host memory"];
        insist(world, names, [bytes as i64, teams as i64, on_host.into()])?;
        let seats = teams * SEAT_BYTES;
        let whole = bytes.saturating_add(seats).min(1 << 60).next_multiple_of(ALIGNMENT);

        let (kernels, desk, board) =
            (Kernels::load(context)?, Desk::new(context)?, Board::new(world, context, holds_kernels)?);
        let heaps = Heaps::new(world, &desk.stream, whole, on_host).map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => reword(
                &cause,
                format!("a symmetric heap of {bytes} bytes cannot be had: set {variable} to less ({cause})"),
            ),
            _ => cause,
        })?;
        let company =
            raw::split(world, Some(0))?.ok_or_else(|| error!(Internal, "a split left out rank {rank}"))?;
        let lacks_atomics_at = HEAPS_AT + 8 * size;
        let (company, private) = (Arc::new(company), Allocation::new(context, lacks_atomics_at + size)?);
        let proxy =
            heaps.needs_proxy.then(|| Proxy::new(company.clone(), context, board.clone(), &kernels, whole));
        let proxy = proxy.transpose()?;

        let mut state = State {
            system: heaps.is_exposed.into(),
            most_contexts: contexts,
            heap: heaps.addresses[rank],
            heap_bytes: whole as u64,
            status: board.memory.address(0),
            local: private.address(),
            slots: proxy.as_ref().map_or(0, Proxy::slots),
            heaps: private.address() + HEAPS_AT as u64,
            near: [Near { heap: 0, pe: -1, unused: 0 }; NEAR_ENTRIES],
            ..State::new(rank, size, Team::shared(world).members())
        };
        if heaps.lacks_atomics.contains(&true) {
            state.lacks_atomics = private.address() + lacks_atomics_at as u64;
        }
        for &pe in raw::topology(world).local_ranks() {
            state.near[pe % NEAR_ENTRIES] = Near { heap: heaps.addresses[pe], pe: pe as i32, unused: 0 };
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
            desk.stream.raw().copy_and_wait(private.address(), contents.as_ptr() as u64, contents.len())
        }?;
        let mut arena = Arena::new(whole);
        assert_eq!(arena.take(seats, 1), Some(0));
        let space = Self {
            world,
            context,
            state,
            desks: Mutex::new(vec![desk]),
            arena: Mutex::new(arena),
            private,
            _watchdog: board.clone().watch(raw::health(&company).clone())?,
            _proxy: proxy,
            _company: company,
            kernels,
            heaps,
            board,
        };
        space.install_now(&space.kernels.module)?;
        // No request arrives, and no kernel waits, while a rank still has anything to load or pin.
        world.barrier()?;
        Ok(space)
    }

    /// Whether a thread carries some PEs' requests, and launches kernels to apply them.
    pub fn has_proxy(&self) -> bool {
        self.state.slots != 0
    }

    /// What ends the waits of this PE's kernels.
    pub fn release(&self) -> Release {
        Release::of(&self.board)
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
        // SAFETY: the caller's contract, and both ranges hold a state.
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
        self.at_desk(|desk| unsafe { self.install(module.handle(), desk.stream.as_raw()) })
    }

    /// Fails if the job has. Kernels report nothing else, so ask once they have ended.
    pub fn check(&self) -> Result<()> {
        self.board.check()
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
        self.arena.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A block of `bytes`, or `None` if the heap has no room. Every PE calls this with the same arguments.
    pub fn allocate(&self, bytes: usize, alignment: usize, zeroed: bool) -> Result<Option<u64>> {
        ensure!(
            alignment.is_power_of_two(),
            InvalidArgument,
            "an alignment of {alignment} is not a power of two"
        );
        let mut arena = self.arena();
        let offset = (alignment <= ALIGNMENT).then(|| arena.take(bytes, alignment)).flatten();
        offset.filter(|_| zeroed).map_or(Ok(()), |offset| self.zero(offset, bytes))?;
        self.meet(-1, bytes)?;
        Ok(offset.map(|offset| self.state.heap + offset as u64))
    }

    /// Frees a block. Every PE calls this with the same one.
    pub fn free(&self, address: u64) -> Result<()> {
        let (mut arena, offset) = (self.arena(), address.wrapping_sub(self.state.heap) as usize);
        let known = offset != 0 && arena.length(offset).is_some();
        ensure!(known, InvalidArgument, "{address:#x} is not a block of the symmetric heap");
        self.meet(offset as i64, 0).map(|()| arena.give(offset))
    }

    fn meet(&self, offset: i64, bytes: usize) -> Result<()> {
        self.quiet()?;
        insist(self.world, ["block's offset", "size"], [offset, bytes as i64])
    }

    /// Readies a seat for a new team, whose members must then meet before any uses it.
    pub fn clear_seat(&self, seat: usize) -> Result<()> {
        assert!(self.arena().length(0) >= Some((seat + 1) * SEAT_BYTES));
        self.zero(seat * SEAT_BYTES, SEAT_BYTES)
    }

    fn zero(&self, offset: usize, bytes: usize) -> Result<()> {
        // SAFETY: the range is in the heap.
        self.at_desk(|desk| unsafe { desk.stream.raw().zero(self.state.heap + offset as u64, bytes) })
    }
}

impl Drop for DeviceSpace<'_> {
    fn drop(&mut self) {
        self.board.release();
        let _ = self.context.synchronize();
    }
}
