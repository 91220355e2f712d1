//! Memory that has no name in any file system, and goes when its last user does.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use allfold_base::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, fchmod, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

/// Zeroed memory that costs only what is touched, and that other users cannot open.
pub fn anonymous_file(name: &str, len: usize) -> Result<OwnedFd> {
    // The kernel would answer with a fatal signal.
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    ensure!(len as u64 <= limit, OutOfMemory, "`ulimit -f` allows {limit} bytes of shared memory, not {len}");
    let file = memfd_create(name, MemfdFlags::CLOEXEC).context("create shared memory")?;
    fchmod(&file, Mode::RUSR | Mode::WUSR).context("protect shared memory")?;
    ftruncate(&file, len as u64).context(format_args!("make {len} bytes of shared memory"))?;
    Ok(file)
}

/// A shared mapping of a file.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this hands out raw pointers only.
unsafe impl Send for Mapping {}
// SAFETY: likewise.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file`.
    pub fn new(file: impl AsFd, len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0) }
                .context(format_args!("map {len} bytes of shared memory"))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is never at 0"), len })
    }

    /// Maps them at a multiple of `alignment`. `len` is a multiple of that too.
    /// Core dumps leave them out.
    pub fn aligned(file: impl AsFd, len: usize, alignment: usize) -> Result<Self> {
        let room = Self::new(&file, len + alignment)?;
        let before = room.start.align_offset(alignment);
        // SAFETY: only our own room is replaced, and what is left of it on either side is given back.
        unsafe {
            room.replace(before, file, len)?;
            let _ = munmap(room.at(0).cast(), before);
            let _ = munmap(room.at(before + len).cast(), alignment - before);
            let start = room.start.add(before);
            std::mem::forget(room);
            Ok(Self { start, len })
        }
    }

    /// Maps the first `len` bytes of `file` at `offset`. Core dumps leave them out.
    ///
    /// # Safety
    /// They are whole pages within this mapping, and nothing uses what is there now.
    pub(crate) unsafe fn replace(&self, offset: usize, file: impl AsFd, len: usize) -> Result<()> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the caller vouches that the pages are ours and unused.
        unsafe {
            mmap(self.at(offset).cast(), len, access, flags, file, 0)
                .context(format_args!("map {len} bytes of shared memory"))?;
            // A core dump would touch every page.
            let _ = madvise(self.at(offset).cast(), len, Advice::LinuxDontDump);
        }
        Ok(())
    }

    /// The address of byte `offset`.
    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset <= self.len);
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps its owner alive.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
