//! The cells that rings consist of.

use std::sync::atomic::AtomicU32;

use crate::{InlinePeek, MatchTag, copy_untorn};

/// The header of a cell. The payload follows it.
#[repr(C)]
pub(super) struct Cell {
    pub sequence: AtomicU32,
    pub len: u32,
    pub tag: MatchTag,
}

pub(super) const HEADER: usize = size_of::<Cell>();

/// Writes a cell's payload. The cache line that the reader polls is written last, so that it moves between
/// the cores only once.
///
/// # Safety
/// `len` bytes fit the cell whose `body` this is, and `data` is readable for as many.
#[inline(always)]
pub(super) unsafe fn fill(body: *mut u8, data: *const u8, len: usize) {
    const FIRST: usize = 64 - HEADER;
    // SAFETY: both copies stay within `len` bytes, which the caller guarantees on both sides.
    unsafe {
        if len > FIRST {
            body.add(FIRST).copy_from_nonoverlapping(data.add(FIRST), len - FIRST);
            body.copy_from_nonoverlapping(data, FIRST);
        } else {
            copy_untorn(data, body, len);
        }
    }
}

/// Compares the message at the `head` of a ring, if it has one, with the inline message that is expected.
///
/// # Safety
/// The cell has been published, and this rank has not released it.
#[inline(always)]
pub(super) unsafe fn peek_inline(head: Option<*const Cell>, tag: &MatchTag, len: usize) -> InlinePeek {
    let Some(cell) = head else { return InlinePeek::Empty };
    // SAFETY: the producer leaves the cell alone until it has been released.
    unsafe {
        if (*cell).len == len as u32 && (*cell).tag == *tag {
            InlinePeek::Ready(cell.add(1).cast())
        } else {
            InlinePeek::Other
        }
    }
}
