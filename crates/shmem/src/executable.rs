//! Where the running executable has its variables and constants, and which build it is.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::OnceLock;

use allfold_core::{Context, Result};
use rustix::param::page_size;

const NT_GNU_BUILD_ID: usize = 3;

/// The executable's memory.
#[derive(Default)]
pub(crate) struct Image {
    /// Whole pages, in order.
    pub variables: Vec<Range<usize>>,
    constants: Vec<Range<usize>>,
    /// The linker's digest of the executable, if it has made one.
    build_id: Option<Vec<u8>>,
}

impl Image {
    /// From the first page of variables to the end of the last.
    pub(crate) fn span(&self) -> Range<usize> {
        let start = self.variables.first().map_or(0, |pages| pages.start);
        start..self.variables.last().map_or(0, |pages| pages.end)
    }
}

pub(crate) fn image() -> &'static Image {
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
        image.build_id = of_kind(libc::PT_NOTE).find_map(|(range, _)| {
            // SAFETY: notes lie in a read-only segment that stays mapped.
            build_id_in(unsafe { std::slice::from_raw_parts(range.start as *const u8, range.len()) })
        });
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

/// An ELF note is three words (the name's length, the value's length and the type), the name, and the value.
fn build_id_in(mut notes: &[u8]) -> Option<Vec<u8>> {
    loop {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [name_len, value_len, kind] =
            bytemuck::pod_read_unaligned::<[u32; 3]>(header).map(|word| word as usize);
        let (name, rest) = rest.split_at_checked(name_len.next_multiple_of(4))?;
        if name == b"GNU\0" && kind == NT_GNU_BUILD_ID {
            return rest.get(..value_len).map(<[u8]>::to_vec);
        }
        notes = rest.get(value_len.next_multiple_of(4)..)?;
    }
}

/// Equal for processes whose variables have the same offsets: the build id, or else a digest of the file.
pub(crate) fn identity() -> Result<Vec<u8>> {
    if let Some(id) = &image().build_id {
        return Ok(id.clone());
    }
    let file = std::fs::read("/proc/self/exe").context("read the executable, which has no build id")?;
    Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(file).to_le_bytes().to_vec())
}
