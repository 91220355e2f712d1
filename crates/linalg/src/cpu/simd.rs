//! The vector instruction sets, and the choice among them at run time.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use crate::Scalar;

/// An instruction set. A value exists only if this processor has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// What this processor has, the widest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            #[cfg(target_arch = "aarch64")]
            (Self::Neon, true),
            (Self::Portable, true),
        ];
        all.into_iter().filter_map(|(isa, present)| present.then_some(isa))
    }

    pub(super) fn best() -> Self {
        Self::available().next().unwrap_or(Self::Portable)
    }

    /// Runs `code`, which must be inlined to gain anything, compiled for this instruction set.
    #[inline(always)]
    pub(super) fn run<R>(self, code: impl FnOnce() -> R) -> R {
        match self {
            // SAFETY: `Isa::Avx512` is constructed only after the CPU has reported AVX-512F.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { with_avx512(code) },
            // SAFETY: `Isa::Avx2` is constructed only after the CPU has reported AVX2 and FMA.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { with_avx2(code) },
            _ => code(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
#[inline(never)]
fn with_avx512<R>(code: impl FnOnce() -> R) -> R {
    code()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
#[inline(never)]
fn with_avx2<R>(code: impl FnOnce() -> R) -> R {
    code()
}

/// A register of real numbers.
///
/// Every method needs the register's instruction set, and pointers valid for `LANES` elements.
pub(super) trait Vector: Copy {
    type Real: Scalar;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Real>();

    unsafe fn splat(value: Self::Real) -> Self;

    /// Fused multiply-add: self + a b.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;

    /// Runs `code` as a function of its own, compiled for the register's instruction set.
    unsafe fn outlined(code: impl FnOnce());

    #[inline(always)]
    unsafe fn load(from: *const Self::Real) -> Self {
        // SAFETY: the trait requires `from` to be valid for `LANES` elements, and the read may be unaligned.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Real) {
        // SAFETY: the trait requires `to` to be valid for `LANES` elements, and the write may be unaligned.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

#[inline(never)]
fn with_baseline(code: impl FnOnce()) {
    code();
}

macro_rules! vectors {
    ($($vector:ty: $real:ty, $with:ident, $splat:expr, |$sum:ident, $a:ident, $b:ident| $fma:expr;)*) => {$(
        #[allow(unused_unsafe)]
        impl Vector for $vector {
            type Real = $real;

            #[inline(always)]
            unsafe fn splat(value: $real) -> Self {
                // SAFETY: the trait requires the CPU to have this register's instruction set.
                unsafe { $splat(value) }
            }
            #[inline(always)]
            unsafe fn add_product(self, $a: Self, $b: Self) -> Self {
                let $sum = self;
                // SAFETY: the trait requires the CPU to have this register's instruction set.
                unsafe { $fma }
            }
            #[inline(always)]
            unsafe fn outlined(code: impl FnOnce()) {
                // SAFETY: the trait requires the CPU to have this register's instruction set.
                unsafe { $with(code) }
            }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
vectors! {
    __m512: f32, with_avx512, _mm512_set1_ps, |sum, a, b| _mm512_fmadd_ps(a, b, sum);
    __m512d: f64, with_avx512, _mm512_set1_pd, |sum, a, b| _mm512_fmadd_pd(a, b, sum);
    __m256: f32, with_avx2, _mm256_set1_ps, |sum, a, b| _mm256_fmadd_ps(a, b, sum);
    __m256d: f64, with_avx2, _mm256_set1_pd, |sum, a, b| _mm256_fmadd_pd(a, b, sum);
}

#[cfg(target_arch = "aarch64")]
vectors! {
    float32x4_t: f32, with_baseline, vdupq_n_f32, |sum, a, b| vfmaq_f32(sum, a, b);
    float64x2_t: f64, with_baseline, vdupq_n_f64, |sum, a, b| vfmaq_f64(sum, a, b);
}

vectors! {
    f32: f32, with_baseline, f32::from, |sum, a, b| sum + a * b;
    f64: f64, with_baseline, f64::from, |sum, a, b| sum + a * b;
}

/// Writes zeros with non-temporal stores, where the processor has them.
pub(super) fn zero_nontemporal(bytes: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(bytes);
        head.fill(0);
        tail.fill(0);
        // SAFETY: every x86-64 has SSE2, and the vectors are aligned. The fence orders the stores.
        unsafe {
            for vector in vectors.iter_mut() {
                _mm_stream_si128(vector, _mm_setzero_si128());
            }
            _mm_sfence();
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    bytes.fill(0);
}
