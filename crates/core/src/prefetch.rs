//! Software prefetching. Any address is allowed, and other processors than x86-64 ignore it.

/// Bytes in a cache line.
const LINE: usize = 64;

/// Prefetches a cache line into the L1 cache.
#[inline(always)]
pub fn to_l1(address: *const impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0)
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches a cache line into the L2 cache.
#[inline(always)]
pub fn to_l2(address: *const impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1)
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Prefetches `len` bytes into the L2 cache.
#[inline(always)]
pub fn range_to_l2(start: *const u8, len: usize) {
    for offset in (0..len).step_by(LINE) {
        to_l2(start.wrapping_add(offset));
    }
}

/// Takes ownership of the cache lines of `len` bytes. Stores commit in order, so without this each would wait
/// for its line in turn.
#[inline(always)]
pub fn range_for_writing(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len).step_by(LINE) {
        let line = start.wrapping_add(offset);
        // SAFETY: a prefetch never faults, and changes no memory.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
        };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}
