//! Fork handlers that give a child its own variables and heap, as if they had never been shared.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::OnceLock;

use allfold_core::{Context, Result};
use allfold_engine::Window;
use rustix::fs::{SeekFrom, seek};
use rustix::mm::{MapFlags, MremapFlags, mmap_anonymous, mremap_fixed, munmap};
use rustix::param::page_size;

use crate::executable::image;
use crate::statics::{self, READ_WRITE, map_over};

const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// This rank's part of the symmetric heap.
struct Heap {
    pages: Range<usize>,
    file: OwnedFd,
    offset: usize,
}

static HEAP: OnceLock<Heap> = OnceLock::new();

/// What a thread keeps from before a fork until after it.
#[derive(Clone, Copy)]
struct Snapshot {
    /// A private copy of the variables, unless there was no memory for one.
    copy: Option<*mut u8>,
    file: Option<BorrowedFd<'static>>,
}

thread_local!(static SNAPSHOT: Cell<Option<Snapshot>> = const { Cell::new(None) });

/// Call it once. The earlier that is, the more of the program's own handlers run inside ours.
pub(crate) fn install_handlers() {
    // SAFETY: the handlers make system calls only, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

/// Keeps the writes of forked children out of this rank's part of `heap`.
pub(crate) fn protect_heap(heap: &Window) -> Result<()> {
    let ((file, offset), start) = (heap.backing(), heap.own().addr());
    let file = file.try_clone_to_owned().context("keep a descriptor")?;
    let _ = HEAP.set(Heap { pages: start..start + heap.size(), file, offset });
    Ok(())
}

/// The copy is made now, because the parent may write again before the child has run.
extern "C" fn before_fork() {
    if !statics::are_in_file() {
        return;
    }
    let (len, file) = (image().span().len(), statics::file());
    // SAFETY: the kernel chooses the address.
    let copy =
        unsafe { mmap_anonymous(null_mut(), len, READ_WRITE, PRIVATE) }.ok().map(|copy| copy.cast::<u8>());
    // SAFETY: the copy is new, and as long as the span of the variables.
    unsafe {
        match (copy, file) {
            (Some(copy), Some(file)) => read_extents(file, std::slice::from_raw_parts_mut(copy, len)),
            (Some(copy), None) => statics::copy_variables(copy),
            (None, _) => {}
        }
    }
    SNAPSHOT.set(Some(Snapshot { copy, file }));
}

/// Reads all but the holes of `file`. Reading a hole through the mapping would allocate it.
fn read_extents(file: BorrowedFd<'_>, copy: &mut [u8]) {
    let (mut at, end) = (0, copy.len() as u64);
    while let Some(data) = seek(file, SeekFrom::Data(at)).ok().filter(|&data| data < end) {
        let hole = seek(file, SeekFrom::Hole(data)).map_or(end, |hole| hole.min(end));
        let read = rustix::io::pread(file, &mut copy[data as usize..hole as usize], data);
        at = data + read.unwrap_or(page_size()).max(1) as u64;
    }
}

extern "C" fn in_parent() {
    if let Some(Snapshot { copy: Some(copy), .. }) = SNAPSHOT.take() {
        // SAFETY: the copy is this thread's, and has this length.
        let _ = unsafe { munmap(copy.cast(), image().span().len()) };
    }
}

extern "C" fn in_child() {
    let Some(Snapshot { copy, file }) = SNAPSHOT.take() else { return };
    // SAFETY: this is the only thread, and every page keeps its contents.
    unsafe {
        for pages in &image().variables {
            let (offset, len) = (pages.start - image().span().start, pages.len());
            let adopt = |copy: *mut u8| {
                mremap_fixed(copy.add(offset).cast(), len, len, MremapFlags::MAYMOVE, pages.start as *mut _)
                    .is_ok()
            };
            if let (false, Some(file)) = (copy.is_some_and(adopt), file) {
                // The child then sees some of the parent's later writes, but the parent none of the child's.
                let _ = map_over(pages, PRIVATE, file, offset);
            }
        }
        if let Some(heap) = HEAP.get() {
            let _ = map_over(&heap.pages, PRIVATE, &heap.file, heap.offset);
        }
    }
}
