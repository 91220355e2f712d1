//! The reduction operators on two values. Everything is branch-free, so that loops vectorise.

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use crate::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};

/// A type that reductions accumulate in.
pub(super) trait Number: Pod {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn divided(self, ranks: usize) -> Self;
}

/// A number with an order.
pub(super) trait Ordered: Number {
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

/// A float that accumulates as `f32`.
pub(super) trait Narrow: Pod {
    fn widened(self) -> f32;
    fn rounded(value: f32) -> Self;
}

/// `quotient` holds both the integer and any number of ranks.
macro_rules! integers {
    ($($type:ty => $quotient:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn divided(self, ranks: usize) -> Self {
                (self as $quotient / ranks as $quotient) as Self
            }
        }

        impl Ordered for $type {
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}
// Float division vectorises, and with this many spare bits it truncates to the exact quotient.
integers!(i8 => f32, u8 => f32, i16 => f64, u16 => f64, i32 => f64, u32 => f64, i64 => i64, u64 => u64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn divided(self, ranks: usize) -> Self {
                self / ranks as Self
            }
        }

        // Each selection yields its second value on a tie or a NaN, so the two selections differ only then.
        // Their bitwise `or` is then a NaN or -0, as wanted. The maximum is the negated minimum of the
        // negated values.
        impl Ordered for $type {
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
        }

        impl Number for Complex<$type> {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn divided(self, ranks: usize) -> Self {
                self / ranks as $type
            }
        }
    )*};
}
floats!(f32, f64);

macro_rules! narrow_by_methods {
    ($($type:ty),*) => {$(
        impl Narrow for $type {
            #[inline(always)]
            fn widened(self) -> f32 {
                self.to_f32()
            }
            #[inline(always)]
            fn rounded(value: f32) -> Self {
                Self::from_f32(value)
            }
        }
    )*};
}
narrow_by_methods!(F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, f16);

impl Narrow for bf16 {
    #[inline(always)]
    fn widened(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
    #[inline(always)]
    fn rounded(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        Self::from_bits((if value.is_nan() { bits | 0x40_0000 } else { nearest_even } >> 16) as u16)
    }
}
