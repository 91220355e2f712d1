//! How an emulated product is cut to fit its workspace, and whether it would gain.

use allfold_gpu::{Target, Vendor};

use super::kernels::{SCALES_BYTES, SPLITS, TILE_DEPTH, TILE_ROWS};
use super::moduli::MAX_MODULI;

/// The most rows in a panel of A, elements in a tile of C, and terms in a dot product. The last keeps the sums
/// within 32 bits. All sizes here count reals.
const MAX_ROWS: usize = 16384;
const MAX_TILE: usize = 1 << 26;
const MAX_DEPTH: usize = 32768;

/// Estimated seconds on an H100, which gains least of the GPUs that emulate: for a multiply-add in FP64 and in int8, for
/// converting an element of A or B, for rebuilding one of C, and for a tile's launches and its wait for the guard.
const NATIVE: f64 = 2.0 / 62e12;
const INT8: f64 = 2.0 / 1400e12;
const CONVERT: f64 = 14e-12;
const REBUILD: f64 = 27e-12;
const LAUNCHES: f64 = 200e-6;
/// A smaller gain might prove a loss.
const MIN_GAIN: f64 = 1.05;

/// Whether its int8 rate is some twenty times its FP64 rate, or more. That of AMD's MI200 and MI300 is not.
pub(super) fn has_fast_int8(target: &Target) -> bool {
    match target.vendor {
        Vendor::Cuda => target
            .architecture
            .trim_matches(|c: char| !c.is_ascii_digit())
            .parse()
            .is_ok_and(|number: u32| number >= 80),
        Vendor::Hip => target.architecture.starts_with("gfx95"),
    }
}

/// The most rows, columns and terms that are multiplied at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling(pub [usize; 3]);

/// The parts of the workspace, in this order.
pub(super) struct Sizes {
    pub partial_sums: usize,
    /// For A and for B.
    pub scales: [usize; 2],
    pub planes: [usize; 2],
    pub products: usize,
}

impl Sizes {
    pub(super) fn total(&self) -> usize {
        self.partial_sums + self.scales.iter().chain(&self.planes).sum::<usize>() + self.products
    }
}

impl Tiling {
    /// The largest tiles of a product of this `shape` whose workspace takes at most `room` bytes.
    pub(super) fn new([m, n, k]: [usize; 3], room: usize) -> Option<Self> {
        let even =
            |len: usize, limit: usize, unit: usize| len.div_ceil(len.div_ceil(limit)).next_multiple_of(unit);
        let rows = even(m, MAX_ROWS, TILE_ROWS);
        let mut sides =
            [rows, even(n, (MAX_TILE / rows).min(MAX_ROWS), TILE_ROWS), even(k, MAX_DEPTH, TILE_DEPTH)];
        while Self(sides).sizes().total() > room {
            let units = [TILE_ROWS, TILE_ROWS, TILE_DEPTH];
            let longest = (0..3)
                .filter(|&side| sides[side] > units[side])
                .max_by_key(|&side| sides[side] / [1, 1, 2][side])?;
            sides[longest] = sides[longest].div_ceil(2).next_multiple_of(units[longest]);
        }
        Some(Self(sides))
    }

    /// Each is a multiple of 256 bytes.
    pub(super) fn sizes(self) -> Sizes {
        let [rows, cols, depth] = self.0;
        Sizes {
            partial_sums: rows.max(cols) * SPLITS * size_of::<f64>(),
            scales: [rows, cols].map(|len| len * SCALES_BYTES),
            planes: [rows, cols].map(|len| (1 + MAX_MODULI) * len * depth),
            products: MAX_MODULI * rows * cols * size_of::<i32>(),
        }
    }

    /// Whether a product of this `shape` would be faster with so many `moduli` than in FP64.
    pub(super) fn gains(self, shape: [usize; 3], moduli: usize) -> bool {
        let [m, n, k] = shape.map(|len| len as f64);
        let [down, across, deep] = [0, 1, 2].map(|side| shape[side].div_ceil(self.0[side]) as f64);
        // The guard takes one more product.
        let products = (moduli + 1) as f64 * m * n * k * INT8;
        let overhead =
            (m + down * n) * k * CONVERT + deep * m * n * REBUILD + down * across * deep * LAUNCHES;
        (products + overhead) * MIN_GAIN < m * n * k * NATIVE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_products_with_a_long_k_gain() {
        let gains = |shape, room| {
            Tiling::new(shape, room)
                .is_some_and(|tiling| tiling.sizes().total() <= room && tiling.gains(shape, 14))
        };
        assert!(
            [[16384; 3], [32768; 3], [8192, 8192, 262144]].into_iter().all(|shape| gains(shape, 20 << 30))
        );
        assert!(
            ![[4096; 3], [32768, 32768, 1024], [256, 65536, 65536]]
                .into_iter()
                .any(|shape| gains(shape, 20 << 30))
        );
        assert!(!gains([32768; 3], 100 << 20) && !gains([32768; 3], 0));
    }

    #[test]
    fn mi300_does_not_emulate() {
        let emulates =
            |vendor, name: &str| has_fast_int8(&Target { vendor, architecture: name.into(), runtime: 0 });
        assert!(
            emulates(Vendor::Cuda, "sm_90")
                && emulates(Vendor::Cuda, "sm_100")
                && emulates(Vendor::Hip, "gfx950:xnack-")
        );
        assert!(
            !emulates(Vendor::Cuda, "sm_70")
                && !emulates(Vendor::Hip, "gfx942:xnack-")
                && !emulates(Vendor::Hip, "gfx90a")
        );
    }
}
