//! Cross-memory attach (CMA): the receiver reads the sender's buffer with `process_vm_readv`, which saves one
//! copy.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::SegmentView;

/// Copies `len` bytes from `address` in `process`.
///
/// # Safety
/// `to` is writable for `len` bytes.
pub(super) unsafe fn read(process: u32, address: u64, to: *mut u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: to.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: len };
    // SAFETY: the kernel checks the remote range, and the caller vouches for the local one.
    match unsafe { libc::process_vm_readv(process as i32, &local, 1, &remote, 1, 0) } {
        -1 => Err(io::Error::last_os_error()),
        read if read as usize == len => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// Whether this rank may read the memory of all others on the node. Containers and Yama often forbid it.
pub(super) fn can_read_peers(segment: &SegmentView, processes: &[u32]) -> bool {
    processes.iter().enumerate().all(|(member, &process)| {
        let address = segment.member(member).address.load(Relaxed);
        let mut seen = 0u64;
        // SAFETY: `seen` has eight bytes.
        unsafe { read(process, address, (&raw mut seen).cast(), 8) }.is_ok() && seen == address
    })
}

/// Whether ranks that could read this process at start-up can read `data`. The kernel refuses memory that belongs to
/// a device or is secret, and processes that have since changed their credentials.
pub(super) fn is_readable(data: *const u8) -> bool {
    let is_dumpable = rustix::process::dumpable_behavior() == Ok(rustix::process::DumpableBehavior::Dumpable);
    // SAFETY: the target is one byte on the stack.
    is_dumpable && unsafe { read(std::process::id(), data as u64, &mut 0, 1) }.is_ok()
}
