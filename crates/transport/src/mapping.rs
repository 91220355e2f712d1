//! Anonymous shared memory (`memfd_create`). It has no name in any file system, and is freed when its last
//! user ends.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use allfold_core::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, fchmod, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

/// A zeroed memfd that other users cannot open. Its pages are allocated on first touch.
pub fn anonymous_file(name: &str, len: usize) -> Result<OwnedFd> {
    check_file_size(len)?;
    let file = memfd_create(name, MemfdFlags::CLOEXEC).context("create shared memory")?;
    fchmod(&file, Mode::RUSR | Mode::WUSR).context("protect shared memory")?;
    ftruncate(&file, len as u64).context(format_args!("make {len} bytes of shared memory"))?;
    Ok(file)
}

/// Fails if a file of `len` bytes would exceed the process's limit, which would raise SIGXFSZ.
pub(crate) fn check_file_size(len: usize) -> Result<()> {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    ensure!(len as u64 <= limit, OutOfMemory, "`ulimit -f` allows {limit} bytes of shared memory, not {len}");
    Ok(())
}

/// A shared mapping of a file.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is valid on any thread, and only raw pointers into it are handed out.
unsafe impl Send for Mapping {}
// SAFETY: its methods read only its own two fields, which never change.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file`.
    pub fn new(file: impl AsFd, len: usize) -> Result<Self> {
        Self::at_offset(file, 0, len)
    }

    /// Maps `len` bytes of `file` from `offset`, which is a multiple of the page size.
    pub(crate) fn at_offset(file: impl AsFd, offset: usize, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, file, offset as u64) }
            .context(format_args!("map {len} bytes of shared memory"))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is never at 0"), len })
    }

    /// Maps the first `len` bytes of `file` at a multiple of `alignment`. `len` must be a multiple of it too.
    /// Core dumps omit the mapping.
    pub fn aligned(file: impl AsFd, len: usize, alignment: usize) -> Result<Self> {
        let room = Self::new(&file, len + alignment)?;
        let before = room.start.align_offset(alignment);
        // SAFETY: all three ranges lie within `room`, which this function has just mapped and nothing else
        // uses.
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
