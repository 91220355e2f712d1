//! `shmem_malloc` and its relatives. Each is collective, needs the same arguments on every rank, and
//! completes all earlier RMA.

use std::ops::Range;
use std::sync::MutexGuard;

use allfold_coll::{Communicator, agree_on};
use allfold_core::sync::lock;
use allfold_core::{Result, ensure, error};
use allfold_engine::Window;
use rustix::mm::{Advice, madvise};

use crate::SymmetricMemory;
use crate::arena::Arena;

/// From this size on, a block's pages are returned to the kernel when it is freed, and instead of being
/// zeroed.
const LARGE: usize = 32 << 20;

pub(crate) struct AllocatorState {
    arena: Arena,
    /// No block has ever reached beyond this offset, so the heap is still zero from there on.
    high_water_mark: usize,
}

impl AllocatorState {
    pub(crate) fn new(len: usize) -> Self {
        Self { arena: Arena::new(len), high_water_mark: 0 }
    }
}

/// A barrier that fails on every rank unless all have the same `values`.
pub fn check_same<const N: usize>(ranks: &Communicator, names: [&str; N], values: [i64; N]) -> Result<()> {
    agree_on(ranks, &values, Ok(()), |index, [a, b]| {
        let (what, of_a, of_b) = if a.call == b.call {
            (names[index], a.value.to_string(), b.value.to_string())
        } else {
            ("operation", a.call, b.call)
        };
        error!(Mismatch, "PEs disagree on the {what}: PE {} has {of_a}, PE {} has {of_b}", a.rank, b.rank)
    })
}

impl SymmetricMemory {
    fn allocator(&self) -> MutexGuard<'_, AllocatorState> {
        lock(&self.allocator)
    }

    /// Completes all RMA, and checks that the ranks have the same arguments. `block` is an offset, or -1 for
    /// a new block.
    fn sync_and_check(&self, call: &str, block: i64, len: usize, alignment: usize) -> Result<()> {
        self.quiet(call)?;
        check_same(
            &self.world,
            ["block's offset", "size", "alignment"],
            [block, len as i64, alignment as i64],
        )
    }

    fn block(&self, allocator: &AllocatorState, address: *mut u8) -> Result<Range<usize>> {
        let start = address.addr().wrapping_sub(self.heap.start);
        let len = allocator.arena.length(start);
        len.map(|len| start..start + len)
            .ok_or_else(|| error!(InvalidArgument, "{address:p} is not a block of the symmetric heap"))
    }

    /// Gives the whole pages of a large block back to the system, and returns those that now read as zeros.
    fn release(&self, block: &Range<usize>) -> Option<Range<usize>> {
        let page = rustix::param::page_size();
        let pages = block.start.next_multiple_of(page)..block.end / page * page;
        // SAFETY: the block is in this rank's heap, and is free or to be zeroed.
        (block.len() >= LARGE && unsafe { self.heap().discard(pages.clone()) }).then_some(pages)
    }

    fn raise_high_water_mark(&self, allocator: &mut AllocatorState, end: usize) {
        if end > allocator.high_water_mark {
            allocator.high_water_mark = end.next_multiple_of(2 << 20);
            // SAFETY: the advice only puts these pages of the heap in core dumps.
            let _ =
                unsafe { madvise(self.heap().own().cast(), allocator.high_water_mark, Advice::LinuxDoDump) };
        }
    }

    /// A block of `len` bytes, or `None` on every rank if the heap has no room.
    pub fn allocate(
        &self,
        call: &str,
        len: usize,
        alignment: usize,
        zeroed: bool,
    ) -> Result<Option<*mut u8>> {
        ensure!(
            alignment.is_power_of_two(),
            InvalidArgument,
            "an alignment of {alignment} is not a power of two"
        );
        let (mut allocator, own) = (self.allocator(), self.heap().own());
        let possible = alignment <= Window::alignment(self.heap().size());
        let start = possible.then(|| allocator.arena.allocate(len, alignment)).flatten();
        if let Some(start) = start {
            let used = start..allocator.high_water_mark.clamp(start, start + len);
            if zeroed {
                let clean = self.release(&used).unwrap_or(used.end..used.end);
                for dirty in [used.start..clean.start, clean.end..used.end] {
                    // SAFETY: the block is in this rank's heap, and no other rank knows of it before the
                    // barrier below.
                    unsafe { own.add(dirty.start).write_bytes(0, dirty.len()) };
                }
            }
            self.raise_high_water_mark(&mut allocator, start + len);
        }
        // After a disagreement, the allocator's state must still be the same on every rank.
        self.sync_and_check(call, -1, len, alignment).inspect_err(|_| {
            if let Some(start) = start {
                allocator.arena.free(start);
            }
        })?;
        Ok(start.map(|start| own.wrapping_add(start)))
    }

    /// Frees a block.
    ///
    /// # Safety
    /// Nothing uses it afterwards.
    pub unsafe fn free(&self, call: &str, address: *mut u8) -> Result<()> {
        let block = self.block(&self.allocator(), address)?;
        self.sync_and_check(call, block.start as i64, 0, 0)?;
        // SAFETY: the barrier has completed all RMA, and the caller does not use the block afterwards.
        unsafe { self.free_unused(address) };
        Ok(())
    }

    /// Frees a block without communicating. The other ranks must do the same.
    ///
    /// # Safety
    /// No rank is accessing it, and nothing uses it afterwards.
    pub(crate) unsafe fn free_unused(&self, address: *mut u8) {
        let mut allocator = self.allocator();
        if let Ok(block) = self.block(&allocator, address) {
            allocator.arena.free(block.start);
            self.release(&block);
        }
    }

    /// Changes a block's length and keeps its contents. If the heap has no room, the block is unchanged and
    /// the result is `None`.
    ///
    /// # Safety
    /// Unless the result is `None`, nothing uses the old address afterwards.
    pub unsafe fn reallocate(&self, call: &str, address: *mut u8, len: usize) -> Result<Option<*mut u8>> {
        let (mut allocator, own) = (self.allocator(), self.heap().own());
        let old = self.block(&allocator, address)?;
        self.sync_and_check(call, old.start as i64, len, 0)?;
        let Some(start) = allocator.arena.resize(old.start, len) else { return Ok(None) };
        self.raise_high_water_mark(&mut allocator, start + len);
        if start != old.start {
            // SAFETY: both blocks are in the heap, and no rank accesses either before the barrier.
            unsafe { own.add(start).copy_from(address, old.len()) };
            self.world.barrier()?;
        }
        Ok(Some(own.wrapping_add(start)))
    }

    /// Frees every block without communicating. The other ranks must do the same.
    ///
    /// # Safety
    /// No rank is accessing the heap, and nothing uses a block afterwards.
    pub unsafe fn free_all(&self) {
        let mut allocator = self.allocator();
        // SAFETY: the caller gives up all blocks.
        let cleared = unsafe { self.heap().discard(0..allocator.high_water_mark) };
        *allocator = AllocatorState {
            high_water_mark: if cleared { 0 } else { allocator.high_water_mark },
            ..AllocatorState::new(self.heap().size())
        };
    }
}
