//! Chooses between cached and non-temporal stores for a chunk that another core has read, by measuring both.
//!
//! Cores that share a cache transfer lines quickly. Between chiplets or sockets, a transfer can be five times
//! slower than going through memory. Under a hypervisor the topology is unknown, and changes while a job
//! runs. So the writer times its copies, and occasionally tries the other kind of store.

use std::ops::Range;
use std::time::Instant;

use allfold_sys::{WorkerPool, in_parts};

/// Shorter writes are not worth timing.
const SHORTEST_TIMED: usize = 4 << 10;
/// One in this many timed writes uses the kind of store that has been slower.
const TRIAL_PERIOD: u32 = 128;
/// Non-temporal stores make the reader slower. They pay off only if cached stores take more than this many
/// seconds a byte, and `MIN_SLOWDOWN` times as long. Zen 4 writes 7 to 14 GB/s within a chiplet, 2 GB/s
/// between chiplets, and over 16 GB/s to memory.
const SLOW_CACHE: f32 = 1.0 / 3.5e9;
const MIN_SLOWDOWN: f32 = 3.0;

/// The recent timings of one channel.
#[derive(Default)]
pub(super) struct AdaptiveCopy {
    /// For cached stores, and for non-temporal ones: the seconds a byte of the last two writes.
    costs: [[f32; 2]; 2],
    writes: u32,
}

impl AdaptiveCopy {
    /// An interrupt or a page fault can spoil one timing, so the better of two is used.
    fn prefers_nontemporal(&self) -> bool {
        let [cached, nontemporal] = self.costs.map(|[last, before]| last.min(before));
        cfg!(target_arch = "x86_64") && cached > SLOW_CACHE.max(MIN_SLOWDOWN * nontemporal)
    }

    /// Copies `len` bytes. They become visible before any later store of this thread.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(super) unsafe fn write(
        &mut self,
        from: *const u8,
        to: *mut u8,
        len: usize,
        workers: Option<&WorkerPool>,
    ) {
        if len < SHORTEST_TIMED {
            // SAFETY: the caller guarantees two disjoint ranges of `len` bytes.
            return unsafe { copy_cached(from, to, len) };
        }
        self.writes = self.writes.wrapping_add(1);
        let (is_nontemporal, start) =
            (self.prefers_nontemporal() != self.writes.is_multiple_of(TRIAL_PERIOD), Instant::now());
        // SAFETY: the caller guarantees two disjoint ranges of `len` bytes.
        unsafe {
            let copy = if is_nontemporal { copy_nontemporal } else { copy_cached };
            in_parts(workers, len, 1, |part: Range<usize>| {
                copy(from.add(part.start), to.add(part.start), part.len())
            });
        }
        let costs = &mut self.costs[usize::from(is_nontemporal)];
        *costs = [start.elapsed().as_secs_f32() / len as f32, costs[0]];
    }
}

/// Copies with `rep movsb`, which takes ownership of whole cache lines without fetching them. Between the
/// chiplets of Zen 5, that is over twice as fast as the vector stores that `memcpy` may choose.
///
/// # Safety
/// As for [`AdaptiveCopy::write`].
#[inline]
unsafe fn copy_cached(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller guarantees two disjoint ranges of `len` bytes, and the ABI that the direction flag
    // is clear.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("ermsb") {
            std::arch::asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _, options(nostack, preserves_flags));
            return;
        }
        to.copy_from_nonoverlapping(from, len);
    }
}

/// Copies with non-temporal stores, which neither fetch the destination's cache lines nor evict others.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy_nontemporal(from: *const u8, to: *mut u8, len: usize) {
    // A load waits for an earlier non-temporal store at the same offset in its page. If the target is just ahead
    // of the source in that sense, as two buffers from `malloc` often are, loading one vector at a time is six
    // times slower on Zen 2. So it loads this many bytes before it stores any.
    const BATCH: usize = 256;
    let head = to.align_offset(64).min(len);
    let tail = head + if cfg!(target_arch = "x86_64") { (len - head) / BATCH * BATCH } else { 0 };
    // SAFETY: every access lies within the caller's ranges, and `head` aligns the streaming stores. The fence
    // orders them before later stores.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for start in (head..tail).step_by(BATCH) {
                let vectors: [_; BATCH / 16] =
                    std::array::from_fn(|index| _mm_loadu_si128(from.add(start + 16 * index).cast()));
                for (index, vector) in vectors.into_iter().enumerate() {
                    _mm_stream_si128(to.add(start + 16 * index).cast(), vector);
                }
            }
            _mm_sfence();
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[test]
fn both_ways_copy_any_length_at_any_alignment() {
    let source: Vec<u8> = (1..=255).cycle().take(600).collect();
    for (start, len) in (0..70).flat_map(|start| (0..600).map(move |len| (start, len))) {
        for copy in [copy_cached, copy_nontemporal] {
            let mut room = [0; 680];
            // SAFETY: both hold `len` bytes.
            unsafe { copy(source.as_ptr(), room[start..].as_mut_ptr(), len) };
            assert!(
                room[start..][..len] == source[..len]
                    && room.iter().filter(|&&byte| byte != 0).count() == len
            );
        }
    }
}
