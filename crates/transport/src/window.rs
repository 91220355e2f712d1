//! RMA windows: memory on every rank that all ranks can put to, get from and update atomically.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use allfold_bootstrap::{OobCollective, all_gather_result, exchange_descriptors, share_descriptors};
use allfold_core::{Result, ensure, error};
use rustix::mm::{Advice, madvise};

use crate::{Atomic, Mapping, Net, RecvBuffer, RmaMark, anonymous_file};

/// One RMA operation on a rank of another node.
#[derive(Clone, Copy, Debug)]
pub enum RmaOp {
    /// Writes bytes to the target.
    Put {
        /// The first byte.
        from: *const u8,
        /// How many.
        len: usize,
        /// Whether the transport may keep reading them until [`Net::has_read_sources`].
        zero_copy: bool,
    },
    /// Reads bytes from the target.
    Get(RecvBuffer),
    /// Updates a word of the target atomically.
    Atomic {
        /// The operation.
        atomic: Atomic,
        /// Where its old value goes, if that is wanted.
        old: Option<*mut u8>,
    },
}

/// One rank's view of a window. It starts as zeros, and its pages are allocated on first touch.
///
/// The parts of this node's ranks are mapped, and accessed as plain memory. On a rank of another node, an atomic
/// follows all earlier puts and atomics. Any other order takes a [`Net::fence`].
pub struct Window {
    memory: Arc<Mapping>,
    file: OwnedFd,
    len: usize,
    /// By rank: the start of its part, or 0 if that is on another node.
    starts: Box<[usize]>,
    rank: usize,
    remote: Option<(Arc<Net>, u32)>,
}

impl Window {
    /// Every rank of `oob` calls this with the same `len`. `net` is the group's network, which keeps the
    /// memory mapped until it is dropped.
    pub fn new(oob: &dyn OobCollective, net: Option<&Arc<Net>>, len: usize) -> Result<Self> {
        let (topology, lengths) = (oob.topology(), all_gather_result(oob, Ok(len))?);
        if let Some(other) = lengths.iter().position(|&other| other != lengths[0]) {
            let (first, theirs) = (lengths[0], lengths[other]);
            return Err(error!(Mismatch, "rank 0 asks for {first} bytes, but rank {other} for {theirs}")
                .with_rank(other));
        }
        ensure!(len < 1 << 47, OutOfMemory, "no address space holds {len} bytes");
        let alignment = Self::alignment(len);
        let stride = len.max(1).next_multiple_of(alignment);
        let whole = stride * topology.local_size();
        let [file] = share_descriptors(oob, || Ok([anonymous_file("allfold-window", whole)?]))?;
        let memory = Mapping::aligned(&file, whole, alignment);
        Self::publish(oob, net, memory, file, len, stride)
    }

    /// A window whose part on each rank is that rank's own `file`, of `len` bytes. Every rank of `oob`
    /// calls this. The lengths may differ, and an access must stay within its target's.
    pub fn of_files(
        oob: &dyn OobCollective,
        net: Option<&Arc<Net>>,
        file: OwnedFd,
        len: usize,
    ) -> Result<Self> {
        let topology = oob.topology();
        let longest = all_gather_result(oob, Ok(len))?.into_iter().max().unwrap_or(0);
        let stride = longest.max(1).next_multiple_of(rustix::param::page_size());
        let memory =
            Mapping::new(&file, stride * topology.local_size()).map_err(|cause| oob.give_up(cause))?;
        // SAFETY: each part lies within the mapping, which nothing uses yet.
        let map_part =
            |local: usize, part: BorrowedFd<'_>| unsafe { memory.replace(local * stride, part, stride) };
        map_part(topology.local_rank(), file.as_fd()).map_err(|cause| oob.give_up(cause))?;
        exchange_descriptors(oob, file.as_fd(), |local, part| map_part(local, part.as_fd()))?;
        Self::publish(oob, net, Ok(memory), file, len, stride)
    }

    /// Opens this rank's part to other nodes. `memory` has the parts of this node, `stride` bytes apart.
    fn publish(
        oob: &dyn OobCollective,
        net: Option<&Arc<Net>>,
        memory: Result<Mapping>,
        file: OwnedFd,
        len: usize,
        stride: usize,
    ) -> Result<Self> {
        let (topology, memory) = (oob.topology(), memory.map(Arc::new));
        let own = stride * topology.local_rank();
        let remote = net
            .zip(memory.as_ref().ok())
            .map(|(net, memory)| (net.clone(), net.expose(memory.clone(), own, len)));
        let agreed = all_gather_result(oob, memory.as_ref().map(drop).map_err(Clone::clone));
        // After a failed call, all ranks must give their next window the same number. But if the communicator
        // has failed, other ranks may already be using this window, so it stays.
        if let Some((net, number)) = remote.as_ref().filter(|_| agreed.is_err() && oob.check().is_ok()) {
            net.withdraw(*number);
        }
        agreed?;
        let memory = memory?;
        let start = |rank| topology.local_index(rank).map_or(0, |local| memory.at(local * stride) as usize);
        let starts = (0..topology.size()).map(start).collect();
        Ok(Self { memory, file, len, starts, rank: topology.rank(), remote })
    }

    /// Each part of a window of `len` bytes starts at a multiple of this.
    pub fn alignment(len: usize) -> usize {
        (len.next_power_of_two() / 2).clamp(2 << 20, 1 << 30)
    }

    /// Bytes in each rank's part.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// The start of the part of `rank`, if there is such a rank on this node.
    #[inline]
    pub fn local(&self, rank: usize) -> Option<*mut u8> {
        self.starts.get(rank).filter(|&&start| start != 0).map(|&start| start as *mut u8)
    }

    /// The start of this rank's part.
    #[inline]
    pub fn own(&self) -> *mut u8 {
        self.starts[self.rank] as *mut u8
    }

    /// For a window from [`new`](Self::new): the file and the offset at which this rank's part can be
    /// mapped a second time.
    pub fn backing(&self) -> (BorrowedFd<'_>, usize) {
        (self.file.as_fd(), self.own() as usize - self.memory.at(0) as usize)
    }

    /// Gives `pages`, which are offsets in this rank's part, back to the system. Returns whether they all read
    /// as zeros now. Those that a network adapter accesses must stay, since it would keep using the old pages.
    ///
    /// # Safety
    /// The range is whole pages of the part, and nothing needs their contents.
    pub unsafe fn discard(&self, pages: Range<usize>) -> bool {
        // SAFETY: the caller gives up the pages.
        let remove = |pages: Range<usize>| unsafe {
            madvise(self.own().add(pages.start).cast(), pages.len(), Advice::LinuxRemove).is_ok()
        };
        match &self.remote {
            Some((net, number)) => net.discard(*number, pages, remove),
            None => remove(pages),
        }
    }

    /// Starts as much of `access` as flow control allows, at `offset` in the part of `rank`, which is on
    /// another node.
    ///
    /// Returns the bytes that were started, and the mark for [`Net::has_completed`] at which any data that they
    /// read has arrived, and an atomic has been sent.
    ///
    /// # Safety
    /// The operation's local memory stays valid until it is complete, or until [`Net::cancel`].
    pub unsafe fn start(&self, rank: usize, offset: usize, access: RmaOp) -> Option<(usize, RmaMark)> {
        let (net, number) = self.remote.as_ref()?;
        // SAFETY: the caller keeps the local memory valid until the operation is complete.
        unsafe { net.access(rank, *number, offset, access) }
    }
}
