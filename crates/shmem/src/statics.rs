//! Makes the executable's global and static variables symmetric, by moving their pages into a
//! window at the same addresses. A forked child gets its own copy, as if nothing had been done.

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Once, OnceLock};

use allfold_base::{Context, Result};
use allfold_boot::agree;
use allfold_coll::{Communicator, raw};
use allfold_engine::Window;
use rustix::fs::{SeekFrom, seek};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mremap_fixed, munmap};
use rustix::param::page_size;

use crate::space::Segment;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The executable's memory.
#[derive(Default)]
struct Image {
    /// Whole pages, in order.
    variables: Vec<Range<usize>>,
    constants: Vec<Range<usize>>,
}

fn image() -> &'static Image {
    unsafe extern "C" fn read_first(
        object: *mut libc::dl_phdr_info,
        _: usize,
        image: *mut libc::c_void,
    ) -> i32 {
        // SAFETY: the loader describes a live object, and `image` is what we passed.
        let (object, image) = unsafe { (&*object, &mut *image.cast::<Image>()) };
        // SAFETY: it has so many headers.
        let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let of_kind = |kind| {
            headers.iter().filter(move |header| header.p_type == kind).map(|header| {
                let start = (object.dlpi_addr + header.p_vaddr) as usize;
                (start..start + header.p_memsz as usize, header.p_flags & libc::PF_W != 0)
            })
        };
        let page = page_size();
        // The loader write-protects the whole pages of this, which is the start of a writable segment.
        let sealed = of_kind(libc::PT_GNU_RELRO).next().map_or(0..0, |(range, _)| range);
        for (range, writable) in of_kind(libc::PT_LOAD) {
            let start = if sealed.contains(&range.start) { sealed.end } else { range.start };
            match writable {
                true if start < range.end => {
                    image.variables.push(start / page * page..range.end.next_multiple_of(page))
                }
                true => {}
                false => image.constants.push(range),
            }
        }
        1
    }
    static IMAGE: OnceLock<Image> = OnceLock::new();
    IMAGE.get_or_init(|| {
        let mut image = Image::default();
        // SAFETY: the first object is the executable, and the callback stops there.
        unsafe { libc::dl_iterate_phdr(Some(read_first), (&raw mut image).cast()) };
        image
    })
}

pub(crate) fn is_constant(address: *const u8, len: usize) -> bool {
    image().constants.iter().any(|range| range.contains(&address.addr()) && len <= range.end - address.addr())
}

/// A rank's part of a window.
struct Part {
    start: usize,
    len: usize,
    file: OwnedFd,
    offset: usize,
}

impl Part {
    fn of(window: &Window, start: usize) -> Result<Self> {
        let (file, offset) = window.backing();
        Ok(Self {
            start,
            len: window.size(),
            file: file.try_clone_to_owned().context("keep a descriptor")?,
            offset,
        })
    }

    /// # Safety
    /// `pages` are in the part, and the file holds what they should read as.
    unsafe fn map(&self, pages: &Range<usize>, flags: MapFlags) -> rustix::io::Result<()> {
        let offset = (self.offset + pages.start - self.start) as u64;
        // SAFETY: the caller's contract.
        unsafe {
            mmap(
                pages.start as *mut _,
                pages.len(),
                READ_WRITE,
                flags | MapFlags::FIXED,
                self.file.as_fd(),
                offset,
            )
        }
        .map(drop)
    }
}

/// The variables and the heap, once they are shared.
static SHARED: OnceLock<(u32, Part, Part)> = OnceLock::new();

/// # Safety
/// As for [`Space::share_statics`](crate::Space::share_statics).
pub(crate) unsafe fn share(world: &Communicator, heap: &Window) -> Result<Segment> {
    let (variables, group) = (&image().variables, raw::group(world));
    let start = variables.first().map_or(0, |pages| pages.start);
    // Ranks that run different programs have no variables in common, but may still share a heap.
    let lengths = agree(&group, Ok(variables.last().map_or(0, |pages| pages.end - start)))?;
    let window = raw::engine(world).window(&group, lengths.into_iter().max().unwrap_or(0))?;
    let moved = Part::of(&window, start).and_then(|part| {
        for pages in variables {
            // SAFETY: the pages are the executable's, nothing writes them, and they keep their contents.
            unsafe {
                // A large array that is still zero must not come to cost memory.
                for page in pages.clone().step_by(page_size()) {
                    let words = std::slice::from_raw_parts(page as *const u64, page_size() / 8);
                    if words.iter().fold(0, |any, word| any | word) != 0 {
                        // Not `memcpy`: a sanitiser's would object to the padding between variables.
                        let copy = window.own().add(page - start).cast::<u64>();
                        words.iter().enumerate().for_each(|(at, &word)| copy.add(at).write_volatile(word));
                    }
                }
                part.map(pages, MapFlags::SHARED).context("share the program's variables")?;
            }
        }
        let _ = SHARED.set((std::process::id(), part, Part::of(heap, heap.own().addr())?));
        guard_forks();
        Ok(())
    });
    agree(&group, moved)?;
    Ok(Segment { start, window })
}

thread_local! {
    /// During a fork: a private copy of the variables.
    static SNAPSHOT: Cell<Option<*mut u8>> = const { Cell::new(None) };
}

/// Installs the fork handlers. The earlier that is, the more of the program's own run inside ours.
pub fn guard_forks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers make system calls only, and this library is never unloaded.
        _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
    });
}

/// The copy is made now, because the parent may write again before the child has run.
extern "C" fn before_fork() {
    let Some((_, variables, _)) = SHARED.get().filter(|shared| shared.0 == std::process::id()) else {
        return;
    };
    // SAFETY: the kernel chooses the address, and only the file's own extents are read into the copy.
    unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        let copy = mmap_anonymous(null_mut(), variables.len, READ_WRITE, flags)
            .map_or(null_mut(), |copy| copy.cast::<u8>());
        SNAPSHOT.set(Some(copy));
        let (mut at, end) = (variables.offset as u64, (variables.offset + variables.len) as u64);
        while let Some(data) =
            seek(&variables.file, SeekFrom::Data(at)).ok().filter(|&data| data < end && !copy.is_null())
        {
            let hole = seek(&variables.file, SeekFrom::Hole(data)).map_or(end, |hole| hole.min(end));
            let room = std::slice::from_raw_parts_mut(
                copy.add(data as usize - variables.offset),
                (hole - data) as usize,
            );
            at = data + rustix::io::pread(&variables.file, room, data).unwrap_or(page_size()).max(1) as u64;
        }
    }
}

extern "C" fn in_parent() {
    if let Some((copy, (_, variables, _))) = SNAPSHOT.take().filter(|copy| !copy.is_null()).zip(SHARED.get())
    {
        // SAFETY: the copy is this thread's.
        let _ = unsafe { munmap(copy.cast(), variables.len) };
    }
}

extern "C" fn in_child() {
    let Some((copy, (_, variables, heap))) = SNAPSHOT.take().zip(SHARED.get()) else { return };
    let private = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: this is the only thread, and every page keeps its contents.
    unsafe {
        for pages in &image().variables {
            let (from, len) = (copy.wrapping_add(pages.start - variables.start).cast(), pages.len());
            if copy.is_null()
                || mremap_fixed(from, len, len, MremapFlags::MAYMOVE, pages.start as *mut _).is_err()
            {
                // The child then sees some of the parent's later writes, but the parent none of the child's.
                let _ = variables.map(pages, private);
            }
        }
        let _ = heap.map(&(heap.start..heap.start + heap.len), private);
    }
}
