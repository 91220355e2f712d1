//! Allocating from the symmetric heap. Every rank makes each call, with the same arguments, and it
//! completes their earlier accesses.

use std::ops::Range;
use std::sync::{MutexGuard, PoisonError};

use allfold_base::{ReduceOp, Result, ensure, error};
use allfold_boot::agree;
use allfold_coll::{Communicator, raw};
use allfold_engine::{Window, current_api_call};
use rustix::mm::{Advice, madvise};

use crate::Space;
use crate::arena::Arena;

/// Blocks of this size give their pages back, when they are freed or to be zeroed.
const LARGE: usize = 32 << 20;

pub(crate) struct Books {
    arena: Arena,
    /// No block has ever reached beyond this offset, so the heap is still zero from there on.
    frontier: usize,
}

impl Books {
    pub(crate) fn new(len: usize) -> Self {
        Self { arena: Arena::new(len), frontier: 0 }
    }
}

/// A barrier that fails on every rank unless all have the same `values`.
pub fn insist<const N: usize>(ranks: &Communicator, names: [&str; N], values: [i64; N]) -> Result<()> {
    let mut extremes = values.map(|value| [value, !value]);
    ranks.all_reduce_in_place(extremes.as_flattened_mut(), ReduceOp::Max)?;
    let Some(field) = extremes.iter().position(|[most, not_least]| *most != !not_least) else {
        return Ok(());
    };
    let own = (current_api_call().unwrap_or_default().to_owned(), values[field]);
    let all: Vec<(String, i64)> = agree(&raw::group(ranks), Ok(own))?;
    let other = all.iter().position(|(_, value)| *value != all[0].1).unwrap_or(0);
    let ((call_a, value_a), (call_b, value_b)) = (&all[0], &all[other]);
    let [a, b] = [0, other].map(|rank| raw::topology(ranks).alias(rank));
    let cause = if call_a == call_b {
        error!(Mismatch, "PEs disagree on the {}: PE {a} has {value_a}, PE {b} has {value_b}", names[field])
    } else {
        error!(Mismatch, "PEs disagree on the operation: PE {a} has {call_a}, PE {b} has {call_b}")
    };
    Err(cause.with_rank(b))
}

impl Space<'_> {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `block` is an offset, or -1 for a new one.
    fn meet(&self, call: &str, block: i64, len: usize, alignment: usize) -> Result<()> {
        self.quiet(call)?;
        insist(self.world, ["block's offset", "size", "alignment"], [block, len as i64, alignment as i64])
    }

    fn block(&self, books: &Books, address: *mut u8) -> Result<Range<usize>> {
        let start = address.addr().wrapping_sub(self.heap.start);
        let len = books.arena.length(start);
        len.map(|len| start..start + len)
            .ok_or_else(|| error!(InvalidArgument, "{address:p} is not a block of the symmetric heap"))
    }

    fn advise(&self, pages: Range<usize>, advice: Advice) -> bool {
        // SAFETY: the pages are in this rank's heap. Those that are removed are free, or to be zeroed.
        unsafe { madvise(self.heap().own().add(pages.start).cast(), pages.len(), advice) }.is_ok()
    }

    /// Gives the whole pages of a large block back to the system, and returns those that now read as zeros.
    fn release(&self, block: &Range<usize>) -> Option<Range<usize>> {
        let page = rustix::param::page_size();
        let pages = block.start.next_multiple_of(page)..block.end / page * page;
        (block.len() >= LARGE && self.advise(pages.clone(), Advice::LinuxRemove)).then_some(pages)
    }

    fn reach(&self, books: &mut Books, end: usize) {
        if end > books.frontier {
            books.frontier = end.next_multiple_of(2 << 20);
            self.advise(0..books.frontier, Advice::LinuxDoDump);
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
        let (mut books, own) = (self.books(), self.heap().own());
        let possible = alignment <= Window::alignment(self.heap().size());
        let start = possible.then(|| books.arena.take(len, alignment)).flatten();
        if let Some(start) = start {
            let used = start..books.frontier.clamp(start, start + len);
            if zeroed {
                let clean = self.release(&used).unwrap_or(used.end..used.end);
                for dirty in [used.start..clean.start, clean.end..used.end] {
                    // SAFETY: the block is in the heap, and no other rank has it before the meeting.
                    unsafe { own.add(dirty.start).write_bytes(0, dirty.len()) };
                }
            }
            self.reach(&mut books, start + len);
        }
        // After a disagreement the books must still be the same on every rank.
        self.meet(call, -1, len, alignment)
            .inspect_err(|_| start.into_iter().for_each(|start| books.arena.give(start)))?;
        Ok(start.map(|start| own.wrapping_add(start)))
    }

    /// Frees a block.
    ///
    /// # Safety
    /// Nothing uses it afterwards.
    pub unsafe fn free(&self, call: &str, address: *mut u8) -> Result<()> {
        let block = self.block(&self.books(), address)?;
        self.meet(call, block.start as i64, 0, 0)?;
        // SAFETY: the caller's contract.
        unsafe { self.free_unused(address) };
        Ok(())
    }

    /// Frees a block with no word to the other ranks, which must do the same.
    ///
    /// # Safety
    /// No rank's access to it is under way, and nothing uses it afterwards.
    pub(crate) unsafe fn free_unused(&self, address: *mut u8) {
        let mut books = self.books();
        if let Ok(block) = self.block(&books, address) {
            books.arena.give(block.start);
            self.release(&block);
        }
    }

    /// Changes a block's length and keeps its contents. With no room it stays, and the result is `None`.
    ///
    /// # Safety
    /// Unless the result is `None`, nothing uses the old address afterwards.
    pub unsafe fn reallocate(&self, call: &str, address: *mut u8, len: usize) -> Result<Option<*mut u8>> {
        let (mut books, own) = (self.books(), self.heap().own());
        let old = self.block(&books, address)?;
        self.meet(call, old.start as i64, len, 0)?;
        let Some(start) = books.arena.resize(old.start, len) else { return Ok(None) };
        self.reach(&mut books, start + len);
        if start != old.start {
            // SAFETY: both blocks are in the heap, and no rank accesses either before the barrier.
            unsafe { own.add(start).copy_from(address, old.len()) };
            self.world.barrier()?;
        }
        Ok(Some(own.wrapping_add(start)))
    }

    /// Frees every block, with no word to the other ranks, which must do the same.
    ///
    /// # Safety
    /// No rank's access is under way, and nothing uses a block afterwards.
    pub unsafe fn free_all(&self) {
        let mut books = self.books();
        let cleared = self.advise(0..books.frontier, Advice::LinuxRemove);
        *books =
            Books { frontier: if cleared { 0 } else { books.frontier }, ..Books::new(self.heap().size()) };
    }
}
