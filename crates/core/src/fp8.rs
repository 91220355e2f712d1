//! The 8-bit float formats: OCP's two, and the two FNUZ formats of AMD's GPUs up to MI300. Conversions
//! are branch-free, so that loops over them vectorise.

use bytemuck::{Pod, Zeroable};

/// `largest` is the code of the greatest finite value; `infinity` that of infinity, if there is one.
/// A `fnuz` format has no negative zero: those bits, 0x80, are its only NaN.
macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, mantissa $m:literal, bias $bias:literal, largest $largest:literal,
     infinity $infinity:expr, fnuz $fnuz:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            const SHIFT: u32 = 23 - $m;
            const REBIAS: u32 = (127 - $bias) << 23;
            const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
            /// The `f32` whose last place is worth one subnormal step of this format.
            const SUBNORMAL_GRID: u32 = Self::LEAST_NORMAL + (Self::SHIFT << 23);

            /// The value with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The bits of this value.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even. Values beyond the range, infinities too, saturate to the
            /// greatest finite value, as NVIDIA's conversion instructions do.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                let magnitude = value.to_bits() & 0x7fff_ffff;
                let grid = f32::from_bits(Self::SUBNORMAL_GRID);
                let subnormal = (value.abs() + grid).to_bits().wrapping_sub(Self::SUBNORMAL_GRID);
                let half = (1 << (Self::SHIFT - 1)) - 1 + ((magnitude >> Self::SHIFT) & 1);
                let normal = (magnitude + half).wrapping_sub(Self::REBIAS) >> Self::SHIFT;
                let finite = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal.min($largest) };
                let sign = if $fnuz && finite == 0 { 0 } else { (value.to_bits() >> 24) & 0x80 };
                let nan = if $fnuz { 0x80 } else { 0x7f | sign };
                Self(if value.is_nan() { nan } else { finite | sign } as u8)
            }

            /// The same value, exactly.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                let code = u32::from(self.0 & 0x7f);
                let grid = f32::from_bits(Self::SUBNORMAL_GRID);
                let subnormal = (f32::from_bits(Self::SUBNORMAL_GRID + code) - grid).to_bits();
                let finite = if code < 1 << $m { subnormal } else { (code << Self::SHIFT) + Self::REBIAS };
                let special = if Some(code) == $infinity { f32::INFINITY } else { f32::NAN }.to_bits();
                let is_special = if $fnuz { self.0 == 0x80 } else { code > $largest };
                let magnitude = if is_special { special } else { finite };
                f32::from_bits(magnitude | (u32::from(self.0 & 0x80) << 24))
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }
    };
}

fp8! {
    /// An 8-bit float with 4 exponent and 3 mantissa bits: up to 448, with NaN and no infinity.
    F8E4M3, mantissa 3, bias 7, largest 0x7e, infinity None, fnuz false
}
fp8! {
    /// An 8-bit float with 5 exponent and 2 mantissa bits: up to 57344, with infinity and NaN.
    F8E5M2, mantissa 2, bias 15, largest 0x7b, infinity Some(0x7c), fnuz false
}
fp8! {
    /// [`F8E4M3`] as AMD's MI300 has it: up to 240, with one NaN and no infinity or negative zero.
    F8E4M3Fnuz, mantissa 3, bias 8, largest 0x7f, infinity None, fnuz true
}
fp8! {
    /// [`F8E5M2`] as AMD's MI300 has it: up to 57344, with one NaN and no infinity or negative zero.
    F8E5M2Fnuz, mantissa 2, bias 16, largest 0x7f, infinity None, fnuz true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e5m2_is_the_top_byte_of_f16() {
        for bits in 0..=255u8 {
            let (got, want) = (F8E5M2(bits).to_f32(), half::f16::from_bits(u16::from(bits) << 8).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn e4m3_has_the_published_range() {
        assert_eq!(
            [0x01, 0x08, 0x38, 0xfe].map(|b| F8E4M3(b).to_f32()),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, -448.0]
        );
        assert!(F8E4M3(0x7f).to_f32().is_nan());
    }

    #[test]
    fn the_fnuz_formats_have_the_published_values() {
        let codes = [0x01, 0x40, 0x7f, 0xff];
        assert_eq!(codes.map(|bits| F8E4M3Fnuz(bits).to_f32()), [1.0 / 1024.0, 1.0, 240.0, -240.0]);
        assert_eq!(codes.map(|bits| F8E5M2Fnuz(bits).to_f32()), [1.0 / 131_072.0, 1.0, 57344.0, -57344.0]);
        assert!(F8E4M3Fnuz(0x80).to_f32().is_nan() && F8E5M2Fnuz(0x80).to_f32().is_nan());
    }

    #[test]
    fn the_fnuz_formats_round_to_nearest_even_and_never_to_negative_zero() {
        fn check(widen: fn(u8) -> f32, round: fn(f32) -> u8) {
            for code in 0..0x7f {
                let middle = (widen(code) + widen(code + 1)) / 2.0;
                assert_eq!(round(-widen(code + 1)), (code + 1) | 0x80);
                assert_eq!(
                    [middle.next_down(), middle, middle.next_up()].map(round),
                    [code, code + code % 2, code + 1]
                );
            }
            assert_eq!([-0.0, -1e-20, -1e30, f32::NAN, -f32::NAN].map(round), [0, 0, 0xff, 0x80, 0x80]);
        }
        check(|bits| F8E4M3Fnuz(bits).to_f32(), |value| F8E4M3Fnuz::from_f32(value).0);
        check(|bits| F8E5M2Fnuz(bits).to_f32(), |value| F8E5M2Fnuz::from_f32(value).0);
    }

    #[test]
    fn rounds_to_nearest_even_and_saturates() {
        fn check(largest: u8, widen: fn(u8) -> f32, round: fn(f32) -> u8) {
            for code in 0..largest {
                let middle = (widen(code) + widen(code + 1)) / 2.0;
                assert_eq!(round(-widen(code)), code | 0x80);
                assert_eq!(round(middle.next_down()), code);
                assert_eq!(round(middle), code + code % 2);
                assert_eq!(round(middle.next_up()), code + 1);
            }
            assert_eq!([round(1e30), round(f32::INFINITY), round(f32::NAN)], [largest, largest, 0x7f]);
        }
        check(0x7e, |bits| F8E4M3(bits).to_f32(), |value| F8E4M3::from_f32(value).0);
        check(0x7b, |bits| F8E5M2(bits).to_f32(), |value| F8E5M2::from_f32(value).0);
    }
}
