//! Host memory for matrices: zeroed, placed by first touch, and in huge pages where the kernel has them.

use std::ptr;

use allfold_core::{Context, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;

/// An anonymous private mapping.
pub(crate) struct Pages {
    mapping: *mut u8,
    mapped: usize,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping has one owner, and this type never touches its contents.
unsafe impl Send for Pages {}
// SAFETY: `&Pages` gives access only to the address.
unsafe impl Sync for Pages {}

impl Pages {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let align = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let mapped = bytes.saturating_add(align);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapping = unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped, access, MapFlags::PRIVATE) }
            .context(format_args!("allocate {bytes} bytes"))?
            .cast::<u8>();
        let start = mapping.wrapping_add(mapping.align_offset(align));
        if bytes >= HUGE_PAGE {
            // SAFETY: the range is within the mapping. A kernel without huge pages refuses, harmlessly.
            let _ =
                unsafe { mm::madvise(start.cast(), bytes / HUGE_PAGE * HUGE_PAGE, Advice::LinuxHugepage) };
        }
        Ok(Self { mapping, mapped, start, bytes })
    }

    /// Returns `old` if it is large enough, and otherwise new pages. It is meant for a few megabytes, so a
    /// failure panics.
    pub(crate) fn at_least(old: Option<Self>, bytes: usize) -> Self {
        let kept = old.filter(|pages| pages.bytes >= bytes);
        kept.unwrap_or_else(|| Self::new(bytes).unwrap_or_else(|error| panic!("{error}")))
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its owner is being dropped.
        let _ = unsafe { mm::munmap(self.mapping.cast(), self.mapped) };
    }
}
