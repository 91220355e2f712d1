//! RMA on symmetric addresses. On a node, an access is a load, a store or a CPU atomic. Between nodes, it is
//! the network's put or get, or a message.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Error, ErrorKind, Result, ensure, error, reword};
use allfold_engine::{Atomic, Completion, Engine, RecvBuffer, RmaOp, Window, copy_untorn};

use crate::allocation::AllocatorState;
use crate::{HeapSize, executable, statics};

/// From this size on, a blocking put is faster if it waits for a zero-copy send than if it copies.
const MIN_ZERO_COPY: usize = 256 << 10;

/// A window, and the address by which this rank knows its own part.
pub(crate) struct Segment {
    pub start: usize,
    pub window: Window,
}

/// Where the target of an access is.
enum Location<'s> {
    SameNode(*mut u8),
    /// The window, and the offset in it.
    OtherNode(&'s Window, usize),
}

/// The layout of a strided access, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Strides {
    /// From one block of the destination to the next.
    pub to: isize,
    /// From one block of the source to the next.
    pub from: isize,
    /// In one block.
    pub len: usize,
    /// How many blocks there are.
    pub blocks: usize,
}

/// One rank's symmetric memory. A local address in it stands for the same object on any rank.
///
/// Any thread may use it. The argument `call` of its methods is the name of the user's call, for error
/// messages.
pub struct SymmetricMemory {
    pub(crate) heap: Segment,
    /// The executable's variables.
    statics: Option<Segment>,
    /// In order, the ranks that run another executable, and so have other variables.
    foreign: Vec<usize>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) world: Communicator,
    pub(crate) allocator: Mutex<AllocatorState>,
}

impl SymmetricMemory {
    /// Every rank of `world` calls this.
    pub fn new(world: &Communicator, HeapSize { bytes, variable }: HeapSize) -> Result<Self> {
        let engine = raw::engine(world);
        let window = engine.window(&raw::oob(world), bytes).map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => reword(
                &cause,
                format!(
                    "a symmetric heap of {bytes} bytes a PE cannot be had: set {variable} to less ({cause})"
                ),
            ),
            _ => cause,
        })?;
        let heap = Segment { start: window.own() as usize, window };
        Ok(Self {
            heap,
            statics: None,
            foreign: Vec::new(),
            engine: engine.clone(),
            world: world.clone(),
            allocator: Mutex::new(AllocatorState::new(bytes)),
        })
    }

    /// Makes the executable's variables symmetric too. Every rank calls this.
    ///
    /// # Safety
    /// It is called once in a process, and `self` is never dropped.
    pub unsafe fn share_statics(&mut self) -> Result<()> {
        let identities = all_gather_result(&raw::oob(&self.world), executable::identity())?;
        let own = &identities[self.world.rank()];
        self.foreign = (0..identities.len()).filter(|&rank| identities[rank] != *own).collect();
        self.statics = Some(statics::share(&self.world, &self.heap.window)?);
        Ok(())
    }

    /// Whether there is such a rank, and it runs the same executable as this one.
    #[inline]
    pub fn has_same_executable(&self, rank: usize) -> bool {
        rank < self.world.size() && self.foreign.binary_search(&rank).is_err()
    }

    /// The communicator of all ranks.
    #[inline]
    pub fn world(&self) -> &Communicator {
        &self.world
    }

    /// The window that holds the heaps.
    pub fn heap(&self) -> &Window {
        &self.heap.window
    }

    /// The window that holds all `len` bytes at `address`, and their offset in it.
    #[inline(always)]
    pub(crate) fn find<'s>(&'s self, address: *const u8, len: usize) -> Option<(&'s Window, usize)> {
        let within = |segment: &'s Segment| {
            let (offset, size) = (address.addr().wrapping_sub(segment.start), segment.window.size());
            (len <= size.checked_sub(offset)?).then_some((&segment.window, offset))
        };
        within(&self.heap).or_else(|| within(self.statics.as_ref()?))
    }

    /// Fails unless `len` bytes at `address` are symmetric.
    #[inline]
    pub fn check(&self, address: *const u8, len: usize) -> Result<()> {
        self.find(address, len).map(drop).ok_or_else(|| self.refusal(address, len, 0))
    }

    #[inline(always)]
    fn locate(&self, address: *const u8, len: usize, rank: usize) -> Result<Location<'_>> {
        let is_common = |(window, _): &(&Window, usize)| {
            std::ptr::eq(*window, &self.heap.window)
                || self.foreign.is_empty()
                || self.has_same_executable(rank)
        };
        let found = self.find(address, len).filter(is_common);
        match found.map(|(window, offset)| (window, offset, window.local(rank))) {
            Some((_, offset, Some(start))) => Ok(Location::SameNode(start.wrapping_add(offset))),
            Some((window, offset, None)) if rank < self.world.size() => {
                Ok(Location::OtherNode(window, offset))
            }
            _ => Err(self.refusal(address, len, rank)),
        }
    }

    #[cold]
    fn refusal(&self, address: *const u8, len: usize, rank: usize) -> Error {
        let size = self.world.size();
        if rank >= size {
            error!(InvalidArgument, "there is no PE {} among {size}", rank as isize)
        } else if !self.has_same_executable(rank)
            && (self.find(address, len).is_some() || self.is_constant(address, len))
        {
            error!(
                InvalidArgument,
                "PE {rank} runs another executable, so the variable at {address:p} is not symmetric: \
                 run one build on all PEs, or use shmem_malloc"
            )
        } else {
            error!(InvalidArgument, "the {len} bytes at {address:p} are not in symmetric memory")
        }
    }

    /// Whether the byte at `address` can be read on `rank`, as `shmem_addr_accessible` asks.
    pub fn is_accessible(&self, address: *const u8, rank: usize) -> bool {
        self.locate(address, 1, rank).is_ok()
            || (self.has_same_executable(rank) && self.is_constant(address, 1))
    }

    fn is_constant(&self, address: *const u8, len: usize) -> bool {
        self.statics.is_some() && executable::is_constant(address, len)
    }

    /// A local pointer to the object that `rank` has at `address`, if that rank is on this node, as
    /// `shmem_ptr` gives.
    pub fn pointer(&self, address: *const u8, rank: usize) -> Option<*mut u8> {
        match self.locate(address, 1, rank).ok()? {
            Location::SameNode(_) if rank == self.world.rank() => Some(address.cast_mut()),
            Location::SameNode(pointer) => Some(pointer),
            Location::OtherNode(..) => None,
        }
    }

    /// Copies `len` bytes to the object that `rank` has at `to`.
    ///
    /// # Safety
    /// `from` is readable for as long as `completion` says. No reference to the object is live.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        call: &str,
        to: *mut u8,
        from: *const u8,
        len: usize,
        rank: usize,
        completion: Completion,
    ) -> Result<()> {
        // SAFETY: the caller guarantees `from`, and `locate` has checked that the target lies within a
        // window.
        unsafe {
            match self.locate(to, len, rank) {
                Ok(Location::SameNode(to)) => copy_untorn(from, to, len),
                _ if len == 0 && rank < self.world.size() => {}
                Ok(Location::OtherNode(window, offset)) => {
                    let access = RmaOp::Put {
                        from,
                        len,
                        zero_copy: completion == Completion::None || len >= MIN_ZERO_COPY,
                    };
                    return self.engine.access(call, window, (rank, offset), access, completion);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// Copies `len` bytes from the object that `rank` has at `from`.
    ///
    /// # Safety
    /// `to` is writable for as long as `completion` says. No mutable reference to the object is live.
    #[inline(always)]
    pub unsafe fn get(
        &self,
        call: &str,
        to: *mut u8,
        from: *const u8,
        len: usize,
        rank: usize,
        completion: Completion,
    ) -> Result<()> {
        // SAFETY: the caller guarantees `to`, and the source has been checked to lie within a window or among
        // the constants.
        unsafe {
            match self.locate(from, len, rank) {
                Ok(Location::SameNode(from)) => copy_untorn(from, to, len),
                _ if len == 0 && rank < self.world.size() => {}
                Ok(Location::OtherNode(window, offset)) => {
                    return self.engine.access(
                        call,
                        window,
                        (rank, offset),
                        RmaOp::Get(RecvBuffer { data: to, len }),
                        completion,
                    );
                }
                // A constant is the same on every rank.
                Err(_) if self.has_same_executable(rank) && self.is_constant(from, len) => {
                    to.copy_from(from, len)
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }

    /// A [`put`](Self::put) of blocks, which returns when the source is free.
    ///
    /// # Safety
    /// As for `put`.
    #[inline]
    pub unsafe fn put_strided(
        &self,
        call: &str,
        to: *mut u8,
        from: *const u8,
        strides: Strides,
        rank: usize,
    ) -> Result<()> {
        // SAFETY: the caller guarantees that every block of the source is readable.
        strides
            .each(to, from, |to, from, len| unsafe { self.put(call, to, from, len, rank, Completion::Local) })
    }

    /// A [`get`](Self::get) of blocks, which returns when all have come.
    ///
    /// # Safety
    /// As for `get`.
    #[inline]
    pub unsafe fn get_strided(
        &self,
        call: &str,
        to: *mut u8,
        from: *const u8,
        strides: Strides,
        rank: usize,
    ) -> Result<()> {
        strides
            // SAFETY: the caller guarantees every block of the destination, and `quiet` completes the gets
            // before this returns.
            .each(to, from, |to, from, len| unsafe {
                self.get(call, to, from, len, rank, Completion::None)
            })?;
        self.engine.quiet(call, &self.heap.window)
    }

    /// Applies `atomic` to the word that `rank` has at `word`, and stores what it held in `old`.
    ///
    /// # Safety
    /// `old` has room for the word, for as long as `completion` says. No reference to the word is live.
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        call: &str,
        word: *mut u8,
        atomic: Atomic,
        old: Option<*mut u8>,
        rank: usize,
        completion: Completion,
    ) -> Result<()> {
        let width = atomic.width();
        ensure!(
            word.addr() & (width - 1) == 0,
            InvalidArgument,
            "the {width} bytes at {word:p} are not aligned"
        );
        // SAFETY: the caller guarantees `old`, and the word has been checked to be aligned and within a
        // window.
        unsafe {
            match self.locate(word, width, rank)? {
                Location::SameNode(word) => match (atomic.apply(word), old) {
                    (value, Some(old)) if atomic.wide => old.cast::<u64>().write_unaligned(value),
                    (value, Some(old)) => old.cast::<u32>().write_unaligned(value as u32),
                    (_, None) => {}
                },
                Location::OtherNode(window, offset) => {
                    return self.engine.access(
                        call,
                        window,
                        (rank, offset),
                        RmaOp::Atomic { atomic, old },
                        completion,
                    );
                }
            }
        }
        Ok(())
    }

    /// Orders later puts and atomics to a rank after earlier ones.
    #[inline]
    pub fn fence(&self) {
        self.engine.fence();
        // Pairs with the Acquire in `Condition::holds`, and in `Atomic::apply`.
        fence(Ordering::Release);
    }

    /// Waits for the remote completion of all RMA that this rank has started.
    #[inline]
    pub fn quiet(&self, call: &str) -> Result<()> {
        self.engine.quiet(call, &self.heap.window)?;
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Waits for the completion of all RMA that any rank has started. Every rank calls this.
    #[inline]
    pub fn barrier(&self, call: &str) -> Result<()> {
        self.engine.quiet(call, &self.heap.window)?;
        self.world.barrier()
    }

    /// A [`barrier`](Self::barrier) before which this rank makes no other call, on any thread. Ranks
    /// that wait for such a call fail.
    pub fn final_barrier(&self, call: &str) -> Result<()> {
        self.engine.quiet(call, &self.heap.window)?;
        self.engine.begin_finalizing();
        self.world.barrier()
    }
}

impl Strides {
    #[inline(always)]
    fn each(
        self,
        to: *mut u8,
        from: *const u8,
        mut copy: impl FnMut(*mut u8, *const u8, usize) -> Result<()>,
    ) -> Result<()> {
        if self.blocks == 0 || [self.to, self.from] == [self.len as isize; 2] {
            return copy(to, from, self.len.saturating_mul(self.blocks));
        }
        (0..self.blocks).try_for_each(|block| {
            let offset = |stride: isize| stride.wrapping_mul(block as isize);
            copy(to.wrapping_offset(offset(self.to)), from.wrapping_offset(offset(self.from)), self.len)
        })
    }
}
