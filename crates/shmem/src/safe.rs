//! Typed symmetric buffers for safe Rust.
//!
//! Their memory is never lent as a slice, and is touched only by atomics and by copies that the
//! compiler cannot see into. So ranks that race get some mix of old and new bytes, and nothing worse.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use allfold_base::{Element, Result, ensure, error};
use allfold_boot::agree;
use allfold_coll::{Communicator, raw};
use allfold_engine::{Atomic, Until, Update};

use crate::{Comparison, Condition, HeapSize, Space, Values};

/// Memory in which every rank allocates the same buffers, and can reach those of the others.
///
/// It costs only what is touched. `SHMEM_SYMMETRIC_SIZE` sets its size, which is otherwise a rank's
/// share of its node's memory. Between nodes, the memory is kept until the communicator is dropped.
pub struct Heap<'c> {
    space: Space<'c>,
    /// The offsets of buffers that this rank has dropped. One is freed when all ranks have.
    dropped: Mutex<Vec<usize>>,
}

/// A buffer of which every rank has its own, and can read, write and update the others'.
///
/// A write is visible to its target after [`Heap::barrier`], or once the target has seen a later
/// signal. Reading elements while they are being written gives some mix of old and new bytes.
pub struct Symmetric<'h, T> {
    heap: &'h Heap<'h>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

/// An element that has atomic operations: an integer of 32 or 64 bits.
pub trait Word: Element + Ord {}

impl Word for i32 {}
impl Word for u32 {}
impl Word for i64 {}
impl Word for u64 {}

impl<'c> Heap<'c> {
    /// Every rank of `world` calls this.
    pub fn new(world: &'c Communicator) -> Result<Self> {
        let _call = raw::api_call(world, "Heap::new");
        let size = HeapSize::agree(world, &["SHMEM_SYMMETRIC_SIZE"])?;
        Ok(Self { space: Space::new(world, size)?, dropped: Mutex::default() })
    }

    /// A buffer of `len` zeros. Every rank calls this with the same `len`.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<'_, T>> {
        // Held throughout, so that threads allocate in the same order as they agree.
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        let _call = raw::api_call(self.space.world, "Heap::allocate");
        self.space.quiet("allocate")?;
        let all = agree(&raw::group(self.space.world), Ok(dropped.clone()))?;
        for offset in dropped.extract_if(.., |offset| all.iter().all(|theirs| theirs.contains(offset))) {
            // SAFETY: every rank has dropped the buffer, and has completed its accesses since.
            unsafe { self.space.free_unused(self.space.heap().own().add(offset)) };
        }
        let bytes = len.saturating_mul(size_of::<T>());
        let start = self.space.allocate("allocate", bytes, align_of::<T>(), true)?.ok_or_else(|| {
            let size = self.space.heap().size();
            error!(
                OutOfMemory,
                "a symmetric heap of {size} bytes has no room for {bytes} more: raise SHMEM_SYMMETRIC_SIZE"
            )
        })?;
        Ok(Symmetric { heap: self, offset: start.addr() - self.space.heap.start, len, element: PhantomData })
    }

    /// Keeps this rank's later puts and atomics to any one rank behind its earlier ones.
    pub fn fence(&self) {
        self.space.fence();
    }

    /// Waits until this rank's puts and atomics have reached their targets.
    pub fn quiet(&self) -> Result<()> {
        self.space.engine.health().check()?;
        self.space.quiet("quiet")
    }

    /// Waits until every rank's have. Every rank calls this.
    pub fn barrier(&self) -> Result<()> {
        self.space.barrier("barrier")
    }
}

impl<T: Element> Symmetric<'_, T> {
    /// Elements in each rank's buffer.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The start of this rank's buffer. It may be read or written, also through a slice, while no
    /// other access to the same elements is under way on any rank.
    pub fn as_ptr(&self) -> *mut T {
        self.heap.space.heap().own().wrapping_add(self.offset).cast()
    }

    /// Where an access begins.
    #[inline]
    fn at(&self, start: usize, count: usize) -> Result<*mut u8> {
        // A dead rank's memory can still be read on its node, and a caller may be polling it.
        self.heap.space.engine.health().check()?;
        let len = self.len;
        ensure!(
            start <= len && count <= len - start,
            InvalidArgument,
            "a buffer of {len} has no {count} elements from {start} on"
        );
        Ok(self.as_ptr().wrapping_add(start).cast())
    }

    /// Writes `data` to the buffer of `rank`, from element `start` on. It may return before they arrive.
    #[inline]
    pub fn put(&self, rank: usize, start: usize, data: &[T]) -> Result<()> {
        let to = self.at(start, data.len())?;
        // SAFETY: `data` has been read when this returns, and the buffer is never lent.
        unsafe {
            self.heap.space.put("put", to, data.as_ptr().cast(), size_of_val(data), rank, Until::Released)
        }
    }

    /// Fills `data` from the buffer of `rank`, from element `start` on.
    #[inline]
    pub fn get(&self, rank: usize, start: usize, data: &mut [T]) -> Result<()> {
        let (from, len) = (self.at(start, data.len())?, size_of_val(data));
        // SAFETY: `data` has been written when this returns, any bytes are a `T`, and the buffer is never lent.
        unsafe { self.heap.space.get("get", data.as_mut_ptr().cast(), from, len, rank, Until::Released) }
    }

    /// A [`put`](Self::put) that then adds 1 to element `index` of `signals` on `rank`, which can
    /// [`wait_until`](Self::wait_until) it sees that.
    pub fn put_signal(
        &self,
        rank: usize,
        start: usize,
        data: &[T],
        signals: &Symmetric<'_, u64>,
        index: usize,
    ) -> Result<()> {
        let together = std::ptr::addr_eq(self.heap, signals.heap);
        ensure!(together, InvalidArgument, "a signal must be in the same heap as its data");
        signals.at(index, 1)?;
        self.put(rank, start, data).and_then(|()| signals.add(rank, index, 1))
    }
}

macro_rules! fetching {
    ($($(#[$doc:meta])* $name:ident => $update:ident;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(&self, rank: usize, index: usize, value: T) -> Result<T> {
            self.update(stringify!($name), rank, index, Atomic::of(Update::$update, value, value), true)
        }
    )*};
}

/// Atomic operations on element `index` of the buffer of `rank`. They are atomic among all ranks,
/// whichever node those are on.
impl<T: Word> Symmetric<'_, T> {
    #[inline(always)]
    fn update(&self, call: &str, rank: usize, index: usize, atomic: Atomic, fetch: bool) -> Result<T> {
        let (word, mut old) = (self.at(index, 1)?, T::zeroed());
        let answer = fetch.then_some((&raw mut old).cast());
        // SAFETY: the answer has come when this returns, and the buffer is never lent.
        unsafe { self.heap.space.atomic(call, word, atomic, answer, rank, Until::Released) }.map(|()| old)
    }

    /// Reads it.
    #[inline]
    pub fn load(&self, rank: usize, index: usize) -> Result<T> {
        self.update("load", rank, index, Atomic::of(Update::Load, T::zeroed(), T::zeroed()), true)
    }

    /// Replaces it, without waiting for that to happen.
    #[inline]
    pub fn store(&self, rank: usize, index: usize, value: T) -> Result<()> {
        self.update("store", rank, index, Atomic::of(Update::Swap, value, value), false).map(drop)
    }

    /// Adds to it, without waiting for that to happen.
    #[inline]
    pub fn add(&self, rank: usize, index: usize, value: T) -> Result<()> {
        self.update("add", rank, index, Atomic::of(Update::Add, value, value), false).map(drop)
    }

    /// Replaces it if it is `expected`, and returns what it was.
    #[inline]
    pub fn compare_swap(&self, rank: usize, index: usize, expected: T, value: T) -> Result<T> {
        self.update("compare_swap", rank, index, Atomic::of(Update::CompareSwap, value, expected), true)
    }

    fetching! {
        /// Replaces it, and returns what it was.
        swap => Swap;
        /// Adds to it, wrapping, and returns what it was.
        fetch_add => Add;
        /// Keeps only the bits of `value`, and returns what it was.
        fetch_and => And;
        /// Sets the bits of `value`, and returns what it was.
        fetch_or => Or;
        /// Flips the bits of `value`, and returns what it was.
        fetch_xor => Xor;
    }

    /// Waits until this rank's own element compares so with `value`, and returns it.
    ///
    /// Fails if every other rank has left, and no other thread of this process can run.
    #[inline]
    pub fn wait_until(&self, index: usize, comparison: Comparison, value: T) -> Result<T> {
        let (space, word) = (&self.heap.space, self.at(index, 1)?.cast());
        let condition = Condition::new(space, word, 1, None, comparison, Values::One(value))?;
        space.wait("wait_until", || condition.holds(0))
    }
}

impl<T> Drop for Symmetric<'_, T> {
    fn drop(&mut self) {
        self.heap.dropped.lock().unwrap_or_else(PoisonError::into_inner).push(self.offset);
    }
}

impl fmt::Debug for Heap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("bytes", &self.space.heap().size()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Symmetric<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symmetric").field("len", &self.len).finish_non_exhaustive()
    }
}
