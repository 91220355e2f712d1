//! Makes the executable's global and static variables symmetric.
//!
//! Their pages are copied to a memfd, which is then mapped at the same addresses, and which the node's
//! other ranks map too. A write between the copy and the mapping would be lost. So this is done when the
//! library is loaded, before the program has threads. If it has some by then, as after `dlopen`, a
//! [write barrier](crate::write_barrier) holds them back.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Context, Result};
use allfold_engine::{Mapping, Window, anonymous_file};
use rustix::fs::fstat;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::param::page_size;

use crate::executable::image;
use crate::symmetric_memory::Segment;
use crate::{fork, write_barrier};

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The process whose variables are in the memfd, and its descriptor and inode. They are atomics because
/// the fork handlers can take no lock.
static OWNER: AtomicU32 = AtomicU32::new(0);
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static INODE: AtomicU64 = AtomicU64::new(0);

/// Whether this process's variables are in a memfd. Those of a forked child are not.
pub(crate) fn are_in_file() -> bool {
    // Pairs with the Release in `move_to_file`.
    OWNER.load(Acquire) == std::process::id()
}

/// The memfd that holds this process's variables, unless the program has closed it.
pub(crate) fn file() -> Option<BorrowedFd<'static>> {
    // SAFETY: allfold never closes the descriptor, and its inode shows whether the program has.
    let file = are_in_file().then(|| unsafe { BorrowedFd::borrow_raw(DESCRIPTOR.load(Relaxed)) })?;
    (fstat(file).ok()?.st_ino == INODE.load(Relaxed)).then_some(file)
}

/// Maps `pages` from `file`, at `offset`.
///
/// # Safety
/// The file holds what the pages should read as.
pub(crate) unsafe fn map_over(
    pages: &Range<usize>,
    flags: MapFlags,
    file: impl AsFd,
    offset: usize,
) -> rustix::io::Result<()> {
    // SAFETY: the caller vouches that the pages keep their contents.
    unsafe {
        mmap(pages.start as *mut _, pages.len(), READ_WRITE, flags | MapFlags::FIXED, file, offset as u64)
    }
    .map(drop)
}

/// Copies the variables to `copy`, which is zeroed. A large array that is still zero takes no memory there.
///
/// # Safety
/// `copy` has room for their span.
pub(crate) unsafe fn copy_variables(copy: *mut u8) {
    let start = image().span().start;
    for page in image().variables.iter().flat_map(|pages| pages.clone().step_by(page_size())) {
        // SAFETY: the page is one of the executable's, and the caller vouches for `copy`.
        unsafe {
            let words = std::slice::from_raw_parts(page as *const u64, page_size() / 8);
            if words.iter().fold(0, |any, word| any | word) != 0 {
                // Not `memcpy`: a sanitiser's would object to the padding between variables.
                let copy = copy.add(page - start).cast::<u64>();
                for (at, &word) in words.iter().enumerate() {
                    copy.add(at).write_volatile(word);
                }
            }
        }
    }
}

fn move_to_file() -> Result<BorrowedFd<'static>> {
    let span = image().span();
    let len = span.len().max(page_size());
    let file = anonymous_file("allfold-variables", len)?;
    let (copy, inode) = (Mapping::new(&file, len)?, fstat(&file).context("inspect shared memory")?.st_ino);
    // SAFETY: the file has room for the span, and no thread writes a variable between the copy and the mapping.
    let move_pages = || unsafe {
        copy_variables(copy.at(0));
        let map = |pages: &Range<usize>| map_over(pages, MapFlags::SHARED, &file, pages.start - span.start);
        image().variables.iter().try_for_each(map)
    };
    write_barrier::around(move_pages).context("share the program's variables")?;
    let descriptor = file.into_raw_fd();
    DESCRIPTOR.store(descriptor, Relaxed);
    INODE.store(inode, Relaxed);
    // Pairs with the Acquire in `are_in_file`.
    OWNER.store(std::process::id(), Release);
    // SAFETY: the descriptor has just been leaked.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
}

/// Moves the variables to shared memory, and installs the fork handlers. `libshmem` calls it as it is loaded.
pub fn prepare_statics() {
    fork::install_handlers();
    // `share` tries again, and reports the error.
    let _ = move_to_file();
}

/// Opens the variables to the other ranks. Every rank calls this, after [`prepare_statics`].
pub(crate) fn share(world: &Communicator, heap: &Window) -> Result<Segment> {
    let (group, span) = (raw::oob(world), image().span());
    let own = file().map_or_else(move_to_file, Ok).and_then(|file| {
        fork::protect_heap(heap)?;
        file.try_clone_to_owned().context("keep a descriptor")
    });
    all_gather_result(&group, own.as_ref().map(drop).map_err(Clone::clone))?;
    let window = Window::of_files(&group, raw::engine(world).net(), own?, span.len())?;
    Ok(Segment { start: span.start, window })
}
