//! The moduli, and the constants of the Chinese remainder theorem for them.

/// The largest numbers up to 256 that have no common factors. Their product fits in 128 bits.
const MODULI: [u128; MAX_MODULI] =
    [256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193];
pub(super) const MAX_MODULI: usize = 16;
/// How many of them a product may use. The guard calls each choice a level.
pub(super) const COUNTS: [usize; 3] = [14, 15, 16];

/// The bits in a digit of a scaled number.
const LIMB_BITS: usize = 13;
/// The bits in the high part of a basis. With residues of 7 bits, the sum of 16 terms then has 53.
const HIGH_BITS: u32 = 42;

/// For reducing a scaled number.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Modulus {
    modulus: f32,
    reciprocal: f32,
    weights: [f32; 4],
}

/// For rebuilding a number from its residues.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Basis {
    modulus: f64,
    reciprocal: f64,
    high: f64,
    low: f64,
}

/// The first `count` moduli.
#[derive(Clone, Copy)]
pub(super) struct Moduli {
    pub count: usize,
}

impl Moduli {
    fn product(self) -> u128 {
        MODULI[..self.count].iter().product()
    }

    /// The product P, as the sum of a rounded number and a correction.
    pub(super) fn split_product(self) -> [f64; 2] {
        let rounded = self.product() as f64;
        [rounded, (self.product().cast_signed() - rounded as i128) as f64]
    }

    /// The greatest squared norm of a scaled row. By Cauchy and Schwarz every dot product is then below P / 2, with a
    /// margin for rounding.
    pub(super) fn squared_norm_limit(self) -> f64 {
        0.499 * self.product() as f64
    }

    /// The least square of (|A| |B|)ij / (‖ai‖ ‖bj‖) at which an element is as accurate as in FP64.
    ///
    /// Rounding moves each element of a row by at most ‖ai‖ / √limit. So the error of a dot product is typically
    /// below ‖ai‖ ‖bj‖ / √limit, and at most 2 √k times that. This makes the first u (|A| |B|)ij, which is what sums
    /// in FP64 typically lose. The second is then within their bound of k u (|A| |B|)ij.
    pub(super) fn least_share(self) -> f64 {
        (2.0 / f64::EPSILON).powi(2) / self.squared_norm_limit()
    }

    pub(super) fn for_splitting() -> [Modulus; MAX_MODULI] {
        MODULI.map(|modulus| {
            let weight = |limb: usize| {
                (((1 << (LIMB_BITS * (limb + 1))) + modulus / 2) % modulus) as f32 - (modulus / 2) as f32
            };
            Modulus {
                modulus: modulus as f32,
                reciprocal: 1.0 / modulus as f32,
                weights: std::array::from_fn(weight),
            }
        })
    }

    pub(super) fn bases(self) -> [Basis; MAX_MODULI] {
        let low_bits = self.product().ilog2() + 1 - HIGH_BITS;
        let mut bases = [Basis::default(); MAX_MODULI];
        for (basis, &modulus) in bases.iter_mut().zip(&MODULI[..self.count]) {
            let others = self.product() / modulus;
            let inverse = (1..modulus).find(|factor| others % modulus * factor % modulus == 1);
            let whole = others * inverse.expect("the moduli have no common factors");
            let high = whole >> low_bits << low_bits;
            *basis = Basis {
                modulus: modulus as f64,
                reciprocal: 1.0 / modulus as f64,
                high: high as f64,
                low: (whole - high) as f64,
            };
        }
        bases
    }
}
