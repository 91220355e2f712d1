//! The rule by which a call is too small or thin to gain. It uses only arguments that all processes pass alike.

use allfold_linalg::Scalar;

/// Below this order in any dimension, ScaLAPACK's panels are as wide as ours can be.
const THIN: i64 = 128;

/// The work of a blocked routine, as a share of the multiply-adds of a product of its sizes, and the order from
/// which it is faster than ScaLAPACK's on two processes.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    share: f64,
    least_order: f64,
}

impl Profile {
    pub(crate) const SYMM: Self = Self { share: 1.0, least_order: 400.0 };
    pub(crate) const SYRK: Self = Self { share: 0.5, least_order: 1000.0 };
    pub(crate) const SYR2K: Self = Self { share: 1.0, least_order: 1000.0 };
    pub(crate) const TRMM: Self = Self { share: 0.5, least_order: 1500.0 };
    pub(crate) const TRSM: Self = Self { share: 0.5, least_order: 500.0 };
    /// `potrs` and `getrs`.
    pub(crate) const SOLVE: Self = Self { share: 1.0, least_order: 500.0 };
    /// `potrf` and `trtri`.
    pub(crate) const POTRF: Self = Self { share: 1.0 / 6.0, least_order: 1000.0 };
    pub(crate) const POTRI: Self = Self { share: 1.0 / 3.0, least_order: 1000.0 };
    pub(crate) const HEGST: Self = Self { share: 0.5, least_order: 400.0 };
    pub(crate) const GETRF: Self = Self { share: 1.0 / 3.0, least_order: 400.0 };
}

#[derive(Clone, Copy)]
pub(crate) struct Size {
    /// The m, n and k of a product that is as much work, if the routine can run on [`GpuLeaders`](allfold_linalg::GpuLeaders).
    pub for_gpus: Option<[usize; 3]>,
    /// Real floating-point operations, or 0 if they depend on the data.
    pub flops: f64,
    /// The fewest processes on which it is too small to gain on CPUs, which is 0 if it is too thin on any.
    too_many_processes: f64,
    /// The same, for the other processes in a process's grid row and grid column. The words that it receives for
    /// each multiply-add grow with those.
    too_many_peers: f64,
}

fn volume(sizes: [i64; 3]) -> f64 {
    sizes.iter().map(|&size| size.max(0) as f64).product()
}

impl Size {
    fn new<T: Scalar>(multiply_adds: f64, too_many_processes: f64) -> Self {
        let flops = 2.0 * (T::PARTS * T::PARTS) as f64 * multiply_adds;
        Self { for_gpus: None, flops, too_many_processes, too_many_peers: f64::INFINITY }
    }

    /// A general product. With a long k even a thin one gains, since its operands then stay where they are.
    pub(crate) fn product<T: Scalar>(sizes @ [m, n, k]: [i64; 3]) -> Self {
        let is_thin = m.min(n).min(k) < THIN && k / 8 < m.max(n);
        Self::new::<T>(volume(sizes), if is_thin { 0.0 } else { volume(sizes) / 2e6 })
    }

    /// A blocked routine whose output is m x n.
    pub(crate) fn blocked<T: Scalar>(
        sizes @ [m, n, k]: [i64; 3],
        Profile { share, least_order }: Profile,
    ) -> Self {
        let is_thin = sizes.iter().any(|&size| size < THIN);
        Self {
            for_gpus: Some([m, n, (share * k as f64) as i64].map(|size| size.max(0) as usize)),
            too_many_peers: m.min(n) as f64 / least_order,
            ..Self::new::<T>(share * volume(sizes), if is_thin { 0.0 } else { volume(sizes) / 5e7 })
        }
    }

    /// An eigenproblem, which only GPUs gain on. On CPUs it takes about as long as four products.
    pub(crate) fn eigenproblem(n: i64) -> Self {
        Self {
            for_gpus: Some([n, n, n.saturating_mul(4)].map(|size| size.max(0) as usize)),
            ..Self::new::<f32>(0.0, 0.0)
        }
    }

    /// A tridiagonal reduction. Every process repeats some of its work.
    pub(crate) fn reduction<T: Scalar>(n: i64) -> Self {
        Self::new::<T>(2.0 / 3.0 * volume([n; 3]), if n < 2 * THIN { 0.0 } else { 1.0 + n as f64 / 256.0 })
    }

    pub(crate) fn transposition([m, n]: [i64; 2]) -> Self {
        Self::new::<f32>(0.0, if m.min(n) < THIN { 0.0 } else { volume([m, n, 1]) / 1e4 })
    }

    /// The same call, but if `is_ours` it is never handed over.
    pub(crate) fn kept_if(self, is_ours: bool) -> Self {
        if is_ours {
            Self { too_many_processes: f64::INFINITY, too_many_peers: f64::INFINITY, ..self }
        } else {
            self
        }
    }

    /// Whether CPUs gain on it, on a grid of this shape.
    pub(crate) fn gains_on(self, [p, q]: [usize; 2]) -> bool {
        ((p * q) as f64) < self.too_many_processes && ((p + q - 2) as f64) < self.too_many_peers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_grid_needs_a_larger_call() {
        let gains = |n, grid| Size::blocked::<f64>([n; 3], Profile::SYRK).gains_on(grid);
        assert!(gains(3000, [1, 2]) && gains(8000, [4, 4]) && gains(500, [1, 1]));
        assert!(!gains(300, [1, 2]) && !gains(3000, [4, 4]) && !gains(8000, [1, 16]));
        assert!(!Size::blocked::<f64>([9000, 9000, 64], Profile::SYRK).gains_on([1, 1]));
    }
}
