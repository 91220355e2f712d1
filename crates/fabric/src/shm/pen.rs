//! Writing chunks that another core has read, in whichever of two ways is faster just now.
//!
//! Cores that share a cache hand lines over quickly. Between chiplets or sockets that can be five
//! times slower than going through memory. Under a hypervisor nothing says which case holds, and it
//! changes while a job runs. So the writer times itself, and now and then tries the other way.

use std::time::Instant;

/// Shorter writes are not worth timing.
const SHORTEST_TIMED: usize = 4 << 10;
/// One timed write in this many goes the way that has seemed slower.
const TRIAL_PERIOD: u32 = 128;
/// Bypassing the cache moves work to the reader. It pays only where the cache takes more than this
/// many seconds a byte, and this many times as long. Zen 4 writes 7 to 14 GB/s within a chiplet, 2
/// between chiplets, and over 16 to memory.
const FAR: f32 = 1.0 / 3.5e9;
const HANDICAP: f32 = 3.0;

/// One channel's experience.
#[derive(Default)]
pub(super) struct Pen {
    /// Through the cache and past it: the seconds a byte of the last two writes.
    costs: [[f32; 2]; 2],
    writes: u32,
}

impl Pen {
    /// An interrupt or a page fault spoils one write, so the better of two counts.
    fn prefers_memory(&self) -> bool {
        let [cached, streamed] = self.costs.map(|[last, before]| last.min(before));
        cfg!(target_arch = "x86_64") && cached > FAR.max(HANDICAP * streamed)
    }

    /// Later stores stay behind these.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(super) unsafe fn write(&mut self, from: *const u8, to: *mut u8, len: usize) {
        if len < SHORTEST_TIMED {
            // SAFETY: the caller's contract.
            return unsafe { through_cache(from, to, len) };
        }
        self.writes = self.writes.wrapping_add(1);
        let (streams, start) =
            (self.prefers_memory() != self.writes.is_multiple_of(TRIAL_PERIOD), Instant::now());
        // SAFETY: the caller's contract.
        unsafe { if streams { past_cache(from, to, len) } else { through_cache(from, to, len) } };
        let costs = &mut self.costs[usize::from(streams)];
        *costs = [start.elapsed().as_secs_f32() / len as f32, costs[0]];
    }
}

/// A string move claims whole lines without fetching them. Between the chiplets of Zen 5 that is over
/// twice as fast as the vector stores that `memcpy` may choose.
///
/// # Safety
/// As for [`Pen::write`].
#[inline]
unsafe fn through_cache(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's contract. The direction flag is clear, and later stores stay behind these.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("ermsb") {
            std::arch::asm!("rep movsb", inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _, options(nostack, preserves_flags));
            return;
        }
        to.copy_from_nonoverlapping(from, len);
    }
}

/// Copies without fetching the destination's lines, or evicting anything for them.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn past_cache(from: *const u8, to: *mut u8, len: usize) {
    let head = to.align_offset(64).min(len);
    let tail = head + if cfg!(target_arch = "x86_64") { (len - head) / 64 * 64 } else { 0 };
    // SAFETY: the caller's contract. The fence keeps later stores behind the streamed ones.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for line in (head..tail).step_by(64) {
                for at in [0, 16, 32, 48].map(|offset| line + offset) {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            _mm_sfence();
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
    }
}

#[test]
fn both_ways_copy_any_length_at_any_alignment() {
    let source: Vec<u8> = (1..=255).collect();
    for (start, len) in (0..70).flat_map(|start| (0..250).map(move |len| (start, len))) {
        for copy in [through_cache, past_cache] {
            let mut room = [0; 330];
            // SAFETY: both hold `len` bytes.
            unsafe { copy(source.as_ptr(), room[start..].as_mut_ptr(), len) };
            assert!(
                room[start..][..len] == source[..len]
                    && room.iter().filter(|&&byte| byte != 0).count() == len
            );
        }
    }
}
