//! Copies to and from memory that other ranks may be accessing at the same time.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// Up to this length, glibc copies with vector instructions. Beyond it, glibc uses `rep movsb`.
const PIECE: usize = 2 << 10;

/// Copies `len` bytes of memory that other ranks may be accessing.
///
/// A single aligned word is loaded and stored atomically, so a rank may poll it. Any other copy is opaque to
/// the compiler, which therefore assumes nothing about it. A race gives a mix of old and new bytes.
///
/// # Safety
/// `from` is readable and `to` is writable for `len` bytes. They may overlap.
#[inline(always)]
pub unsafe fn copy_untorn(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! as_word {
        ($atomic:ty, $word:ty) => {{
            let (from, to) = (from.cast::<$word>().cast_mut(), to.cast::<$word>());
            // A plain unaligned access would be a data race, so an unaligned side uses the opaque copy.
            let word = if from.is_aligned() {
                <$atomic>::from_ptr(from).load(Relaxed)
            } else {
                load_unaligned(from)
            };
            if to.is_aligned() {
                <$atomic>::from_ptr(to).store(word, Relaxed)
            } else {
                store_unaligned(to, word)
            }
        }};
    }
    // SAFETY: the caller guarantees `len` bytes on both sides. A relaxed atomic load works on read-only
    // memory too.
    unsafe {
        match len {
            0 => {}
            1 => as_word!(AtomicU8, u8),
            2 => as_word!(AtomicU16, u16),
            4 => as_word!(AtomicU32, u32),
            8 => as_word!(AtomicU64, u64),
            _ if len > PIECE && stalls_string_move(from, to, len) => in_pieces(from, to, len),
            _ => opaque_memmove(from, to, len),
        }
    }
}

/// A `memmove` that the compiler can neither inline nor reason about.
///
/// # Safety
/// As for [`copy_untorn`].
#[inline(always)]
unsafe fn opaque_memmove(from: *const u8, to: *mut u8, len: usize) {
    static MOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the caller guarantees `len` bytes on both sides, and `memmove` allows them to overlap.
    unsafe { (&raw const MOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// # Safety
/// `from` is readable for one word.
#[cold]
unsafe fn load_unaligned<W: Default>(from: *const W) -> W {
    let mut word = W::default();
    // SAFETY: both have room for one word, and any bytes are an integer.
    unsafe { opaque_memmove(from.cast(), (&raw mut word).cast(), size_of::<W>()) };
    word
}

/// # Safety
/// `to` is writable for one word.
#[cold]
unsafe fn store_unaligned<W>(to: *mut W, word: W) {
    // SAFETY: both have room for one word.
    unsafe { opaque_memmove((&raw const word).cast(), to.cast(), size_of::<W>()) };
}

/// Whether the ranges are disjoint, but `rep movsb` would slow down as if they overlapped.
///
/// Zen 3 compares only the offsets within a page. It falls from 40 GB/s to 2 GB/s if the target's offset is 1
/// to 31 bytes ahead of the source's. That is common, since `malloc` puts a header of 16 bytes before a
/// buffer.
#[inline(always)]
fn stalls_string_move(from: *const u8, to: *mut u8, len: usize) -> bool {
    let (from, to) = (from.addr(), to.addr());
    (1..32).contains(&(to.wrapping_sub(from) % 4096)) && to.abs_diff(from) >= len && is_amd()
}

fn is_amd() -> bool {
    // Only AMD's CPUs have SSE4a.
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies in pieces that are too short for glibc to use `rep movsb`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(never)]
unsafe fn in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: each piece lies within the caller's two ranges.
        unsafe { opaque_memmove(from.add(at), to.add(at), PIECE.min(len - at)) };
    }
}

#[test]
fn a_copy_is_right_at_any_distance_with_or_without_overlap() {
    let before: Vec<u8> = (0..32 << 10).map(|at| (at % 251) as u8).collect();
    let distances = [0, 4096, 3 * 4096].into_iter().flat_map(|pages| (0..40).map(move |bytes| pages + bytes));
    for (from, to) in distances.flat_map(|distance| [(40, 40 + distance), (40 + distance, 72)]) {
        for len in [0, 1, 2, 3, 4, 8, PIECE, PIECE + 1, 2 * PIECE, 5 * PIECE + 7] {
            let (mut expected, mut got) = (before.clone(), before.clone());
            expected.copy_within(from..from + len, to);
            let start = got.as_mut_ptr();
            // SAFETY: both ranges lie in `got`.
            unsafe { copy_untorn(start.add(from), start.add(to), len) };
            assert!(got == expected, "{len} bytes from {from} to {to}");
        }
    }
}

/// With a plain load, the compiler reads the word once, before the loop.
#[test]
fn a_loop_that_polls_an_unaligned_word_sees_it_change() {
    /// The compiler can see that the source is unaligned, so it would reuse the first read in the loop.
    #[inline(never)]
    fn sees_change(memory: &AtomicU64) -> bool {
        let read = || {
            let mut seen = 0u64;
            // SAFETY: the four bytes lie in `memory`, which only such copies touch, and in `seen`.
            unsafe {
                copy_untorn(memory.as_ptr().cast::<u8>().add(1), (&raw mut seen).cast::<u8>().add(1), 4)
            };
            seen
        };
        read() != 0 || (0..1u64 << 36).any(|_| read() != 0)
    }
    let memory = AtomicU64::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            // SAFETY: as above.
            unsafe { copy_untorn([7u8; 4].as_ptr(), memory.as_ptr().cast::<u8>().add(1), 4) };
        });
        assert!(sees_change(&memory));
    });
}
