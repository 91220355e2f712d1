//! Typed symmetric buffers for safe Rust.
//!
//! Their memory is never borrowed as a slice. It is accessed only by atomics, and by copies that are opaque
//! to the compiler. Ranks that race therefore get a mix of old and new bytes, but no undefined behaviour.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::sync::lock;
use allfold_core::{Element, Result, ensure, error};
use allfold_engine::{AmoOp, Atomic, Completion};

use crate::{Comparison, Condition, HeapSize, SymmetricMemory, Values};

/// A symmetric heap, as in OpenSHMEM: every rank allocates the same buffers, and can access those of the
/// others.
///
/// It lasts, and keeps its communicator, until all of its clones and buffers have been dropped.
///
/// Its size is `SHMEM_SYMMETRIC_SIZE`, or else an equal share of the node's memory. Pages are allocated on
/// first touch. On several nodes, the memory is kept until the communicator is dropped.
///
/// ```
/// # use allfold_shmem::Heap;
/// let world = allfold_coll::Communicator::world()?;
/// let heap = Heap::new(&world)?;
/// let ranks = heap.allocate::<u32>(world.size())?;
/// for target in 0..world.size() {
///     ranks.put(target, world.rank(), &[world.rank() as u32])?;
/// }
/// heap.fence();
/// heap.quiet()?;
/// heap.barrier()?;
///
/// let mut all = vec![0; ranks.len()];
/// ranks.get(world.rank(), 0, &mut all)?;
/// assert!(all.into_iter().eq(0..world.size() as u32));
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Heap(Arc<HeapState>);

struct HeapState {
    memory: SymmetricMemory,
    /// The offsets of buffers that this rank has dropped. One is freed when all ranks have.
    dropped: Mutex<Vec<usize>>,
}

/// A symmetric buffer. Every rank has its own copy, and can read, write and atomically update the copies of
/// the others.
///
/// A write is visible to its target after [`Heap::barrier`], or once the target has seen a later signal.
/// Reading elements while they are being written gives a mix of old and new bytes.
///
/// ```
/// # use allfold_shmem::{Comparison, Heap};
/// let world = allfold_coll::Communicator::world()?;
/// let heap = Heap::new(&world)?;
/// let (inbox, signals) = (heap.allocate::<f64>(2)?, heap.allocate::<u64>(1)?);
/// inbox.put_signal((world.rank() + 1) % world.size(), 0, &[1.5, 2.5], &signals, 0)?;
/// signals.wait_until(0, Comparison::Equal, 1)?;
///
/// // SAFETY: the only put to this rank's buffer has arrived.
/// assert_eq!(unsafe { inbox.as_ptr().read() }, 1.5);
/// assert!(!inbox.is_empty());
/// heap.barrier()?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
///
/// # Errors
/// Every access fails with `InvalidArgument` if the rank or the elements do not exist. It also fails once the
/// communicator has failed.
pub struct Symmetric<T> {
    heap: Heap,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

/// The element types on which [`Symmetric`] has atomic operations: integers of 32 or 64 bits.
pub trait Word: Element + Ord {}

impl Word for i32 {}
impl Word for u32 {}
impl Word for i64 {}
impl Word for u64 {}

impl Heap {
    /// Creates the heap. Every rank of `world` calls this.
    ///
    /// # Errors
    /// Fails as any collective does, and on all ranks if `SHMEM_SYMMETRIC_SIZE` is invalid or cannot be
    /// mapped.
    pub fn new(world: &Communicator) -> Result<Self> {
        let _call = raw::api_call(world, "Heap::new");
        let size = HeapSize::negotiate(world, &["SHMEM_SYMMETRIC_SIZE"])?;
        Ok(Self(Arc::new(HeapState {
            memory: SymmetricMemory::new(world, size)?,
            dropped: Mutex::default(),
        })))
    }

    /// Allocates a buffer of `len` zeros. Every rank calls this with the same `len`.
    ///
    /// # Errors
    /// Fails as any collective does, with `Mismatch` if the lengths differ, and with `OutOfMemory` if the
    /// heap is full.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Symmetric<T>> {
        // The lock is held throughout, so that threads allocate in the order of their collectives.
        let mut dropped = lock(&self.0.dropped);
        let _call = raw::api_call(&self.0.memory.world, "Heap::allocate");
        self.0.memory.quiet("allocate")?;
        let all = all_gather_result(&raw::oob(&self.0.memory.world), Ok(dropped.clone()))?;
        for offset in dropped.extract_if(.., |offset| all.iter().all(|theirs| theirs.contains(offset))) {
            // SAFETY: every rank has dropped the buffer, and has completed its accesses since.
            unsafe { self.0.memory.free_unused(self.0.memory.heap().own().add(offset)) };
        }
        let bytes = len.saturating_mul(size_of::<T>());
        let start = self.0.memory.allocate("allocate", bytes, align_of::<T>(), true)?.ok_or_else(|| {
            let size = self.0.memory.heap().size();
            error!(
                OutOfMemory,
                "a symmetric heap of {size} bytes has no room for {bytes} more: raise SHMEM_SYMMETRIC_SIZE"
            )
        })?;
        Ok(Symmetric {
            heap: self.clone(),
            offset: start.addr() - self.0.memory.heap.start,
            len,
            element: PhantomData,
        })
    }

    /// Orders this rank's later puts, gets and atomics after its earlier puts and atomics to the same rank, as
    /// `shmem_fence` does.
    pub fn fence(&self) {
        self.0.memory.fence();
    }

    /// Waits until this rank's puts and atomics have reached their targets, as `shmem_quiet` does.
    ///
    /// # Errors
    /// Fails if the communicator has failed.
    pub fn quiet(&self) -> Result<()> {
        self.0.memory.engine.health().check()?;
        self.0.memory.quiet("quiet")
    }

    /// Waits until the puts and atomics of all ranks have reached their targets, as `shmem_barrier_all` does.
    /// Every rank calls this.
    ///
    /// # Errors
    /// Fails as any collective does.
    pub fn barrier(&self) -> Result<()> {
        self.0.memory.barrier("barrier")
    }
}

impl<T: Element> Symmetric<T> {
    /// Elements in each rank's buffer.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The start of this rank's buffer. It may be read or written, also through a slice, while no
    /// other access to the same elements is under way on any rank.
    pub fn as_ptr(&self) -> *mut T {
        self.heap.0.memory.heap().own().wrapping_add(self.offset).cast()
    }

    /// The start of the buffer of `rank` in this process, as `shmem_ptr` gives it. It is `None` unless that
    /// rank is on this node. The rules of [`as_ptr`](Self::as_ptr) apply.
    pub fn peer_ptr(&self, rank: usize) -> Option<*mut T> {
        self.heap.0.memory.pointer(self.as_ptr().cast(), rank).map(<*mut u8>::cast)
    }

    /// The local address of `count` elements from `start` on, after checking them.
    #[inline]
    fn at(&self, start: usize, count: usize) -> Result<*mut u8> {
        // A dead rank's memory can still be read on its node, and a caller may be polling it.
        self.heap.0.memory.engine.health().check()?;
        let len = self.len;
        ensure!(
            start <= len && count <= len - start,
            InvalidArgument,
            "a buffer of {len} has no {count} elements from {start} on"
        );
        Ok(self.as_ptr().wrapping_add(start).cast())
    }

    /// Writes `data` to the buffer of `rank`, from element `start` on. It may return before they arrive. A later
    /// put or get may overtake it, unless [`Heap::fence`] or [`Heap::quiet`] comes between them.
    #[inline]
    pub fn put(&self, rank: usize, start: usize, data: &[T]) -> Result<()> {
        let to = self.at(start, data.len())?;
        // SAFETY: local completion means that `data` is read before this returns, and no reference to a
        // symmetric buffer exists.
        unsafe {
            self.heap.0.memory.put(
                "put",
                to,
                data.as_ptr().cast(),
                size_of_val(data),
                rank,
                Completion::Local,
            )
        }
    }

    /// Fills `data` from the buffer of `rank`, from element `start` on.
    #[inline]
    pub fn get(&self, rank: usize, start: usize, data: &mut [T]) -> Result<()> {
        let (from, len) = (self.at(start, data.len())?, size_of_val(data));
        // SAFETY: local completion means that `data` is written before this returns. Any bytes are a valid
        // `T`, and no reference to a symmetric buffer exists.
        unsafe { self.heap.0.memory.get("get", data.as_mut_ptr().cast(), from, len, rank, Completion::Local) }
    }

    /// A [`put`](Self::put) that then adds 1 to element `index` of `signals` on `rank`. Once that rank has
    /// seen the signal with [`wait_until`](Self::wait_until), the data has arrived. Both buffers must be in
    /// the same heap.
    pub fn put_signal(
        &self,
        rank: usize,
        start: usize,
        data: &[T],
        signals: &Symmetric<u64>,
        index: usize,
    ) -> Result<()> {
        let together = Arc::ptr_eq(&self.heap.0, &signals.heap.0);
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
            self.update(stringify!($name), rank, index, Atomic::of(AmoOp::$update, value, value), true)
        }
    )*};
}

/// Atomic operations on element `index` of the buffer of `rank`. They are atomic among all ranks, on any
/// node.
///
/// ```
/// # use allfold_shmem::Heap;
/// let world = allfold_coll::Communicator::world()?;
/// let (heap, me) = (Heap::new(&world)?, world.rank());
/// let word = heap.allocate::<u32>(1)?;
/// word.store(me, 0, 4)?;
/// word.add(me, 0, 1)?;
/// assert_eq!(word.fetch_add(me, 0, 1)?, 5);
/// assert_eq!(word.fetch_or(me, 0, 1)?, 6);
/// assert_eq!(word.fetch_and(me, 0, 3)?, 7);
/// assert_eq!(word.fetch_xor(me, 0, 1)?, 3);
/// assert_eq!(word.compare_swap(me, 0, 2, 9)?, 2);
/// assert_eq!(word.swap(me, 0, 1)?, 9);
/// assert_eq!(word.load(me, 0)?, 1);
/// # Ok::<(), allfold_core::Error>(())
/// ```
impl<T: Word> Symmetric<T> {
    #[inline(always)]
    fn update(&self, call: &str, rank: usize, index: usize, atomic: Atomic, fetch: bool) -> Result<T> {
        let (word, mut old) = (self.at(index, 1)?, T::zeroed());
        let answer = fetch.then_some((&raw mut old).cast());
        // SAFETY: local completion means that `old` is written before this returns, and no reference to a
        // symmetric buffer exists.
        unsafe { self.heap.0.memory.atomic(call, word, atomic, answer, rank, Completion::Local) }
            .map(|()| old)
    }

    /// Reads the element.
    #[inline]
    pub fn load(&self, rank: usize, index: usize) -> Result<T> {
        self.update("load", rank, index, Atomic::of(AmoOp::Load, T::zeroed(), T::zeroed()), true)
    }

    /// Replaces the element, without waiting for completion.
    #[inline]
    pub fn store(&self, rank: usize, index: usize, value: T) -> Result<()> {
        self.update("store", rank, index, Atomic::of(AmoOp::Swap, value, value), false).map(drop)
    }

    /// Adds to the element, without waiting for completion.
    #[inline]
    pub fn add(&self, rank: usize, index: usize, value: T) -> Result<()> {
        self.update("add", rank, index, Atomic::of(AmoOp::Add, value, value), false).map(drop)
    }

    /// Replaces the element if it is `expected`, and returns its old value.
    #[inline]
    pub fn compare_swap(&self, rank: usize, index: usize, expected: T, value: T) -> Result<T> {
        self.update("compare_swap", rank, index, Atomic::of(AmoOp::CompareSwap, value, expected), true)
    }

    fetching! {
        /// Replaces the element, and returns its old value.
        swap => Swap;
        /// Adds to the element, wrapping on overflow, and returns its old value.
        fetch_add => Add;
        /// Applies a bitwise AND, and returns the old value.
        fetch_and => And;
        /// Applies a bitwise OR, and returns the old value.
        fetch_or => Or;
        /// Applies a bitwise XOR, and returns the old value.
        fetch_xor => Xor;
    }

    /// Waits until this rank's own element `index` meets the comparison with `value`, and returns the
    /// element.
    ///
    /// # Errors
    /// Also fails if every other rank has left, and no other thread of this process can run.
    #[inline]
    pub fn wait_until(&self, index: usize, comparison: Comparison, value: T) -> Result<T> {
        let (memory, word) = (&self.heap.0.memory, self.at(index, 1)?.cast());
        let condition = Condition::new(memory, word, 1, None, comparison, Values::One(value))?;
        memory.wait("wait_until", || condition.holds(0))
    }
}

impl<T> Drop for Symmetric<T> {
    fn drop(&mut self) {
        lock(&self.heap.0.dropped).push(self.offset);
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("bytes", &self.0.memory.heap().size()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Symmetric<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symmetric").field("len", &self.len).finish_non_exhaustive()
    }
}
