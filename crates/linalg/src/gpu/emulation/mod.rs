//! FP64 products on int8 tensor cores, by the Ozaki II scheme (Ozaki, Uchino and Imamura, arXiv 2504.08009).
//!
//! 1. Each row of A and column of B is scaled by a power of two, and rounded to integers of about 55 bits.
//! 2. Their residues modulo 14 to 16 small numbers fit in int8, and are multiplied exactly.
//! 3. The Chinese remainder theorem rebuilds the exact product of the integers, which is scaled back.
//!
//! The only error is the rounding of step 1. It is relative to the norms of a row and a column, whereas FP64's is
//! relative to |A| |B|. The two differ where large elements meet only small ones. So a guard first multiplies the
//! magnitudes, rounded down to 7 bits, which bounds |A| |B| from below. It then asks for more moduli, or for FP64.

mod kernels;
mod moduli;
mod tiling;

use allfold_core::Result;
use allfold_gpu::{
    Allocation, Blas, BlasMatrix, Context, Event, Kernel, Properties, RawStream, Stream, Widening,
};

use self::kernels::{COLUMNS_PER_THREAD, Kernels, NEEDS_NATIVE, SPLITS, TILE_DEPTH, TILE_ROWS};
use self::moduli::{COUNTS, Moduli};
use self::tiling::{Tiling, has_fast_int8};
use super::multiply;
use crate::Scalar;
use crate::backend::{Fp64, GemmArgs, Progress};
use crate::ranges::pieces;
use crate::view::{Op, Operand};

/// The workspace starts with the guard's verdict.
const VERDICT_BYTES: usize = 256;

/// One stream's state for emulated products.
pub(crate) struct Emulator {
    context: Context,
    properties: Properties,
    /// How many ranks share the GPU's memory.
    sharers: usize,
    /// For real and for complex elements, compiled on first use.
    kernels: [Option<Kernels>; 2],
    /// Kept for the next product.
    workspace: Option<Allocation>,
    /// For tests: emulates even where that is slower.
    pub(crate) ignores_speed: bool,
}

impl Emulator {
    /// The inner dimension k at which emulated products reach their full rate.
    pub(crate) const KC: usize = 16384;

    pub(crate) fn new(context: Context, sharers: usize) -> Result<Self> {
        let ignores_speed =
            cfg!(debug_assertions) && allfold_core::env::is_set("ALLFOLD_TEST_ALWAYS_EMULATE");
        Ok(Self {
            context,
            properties: context.properties()?,
            sharers,
            kernels: [None, None],
            workspace: None,
            ignores_speed,
        })
    }

    /// Frees the workspace, which waits for the GPU.
    pub(super) fn release(&mut self) {
        self.workspace = None;
    }

    /// Chooses the tiles of a real product of this `shape`, and allocates their workspace. `None` means FP64.
    fn prepare(&mut self, shape: [usize; 3], limit: Option<u64>) -> Result<Option<Tiling>> {
        let gains = |tiling: &Tiling| {
            self.ignores_speed || (has_fast_int8(&self.properties.target) && tiling.gains(shape, COUNTS[0]))
        };
        // The guard's bound needs some terms.
        if shape[2] < 16 || Tiling::new(shape, usize::MAX).filter(gains).is_none() {
            return Ok(None);
        }
        // Half of what is free is left to the application.
        let kept = self.workspace.as_ref().map_or(0, Allocation::bytes);
        let room =
            ((self.context.memory()?.0 + kept) / 2 / self.sharers).min(limit.unwrap_or(u64::MAX) as usize);
        let Some(tiling) = Tiling::new(shape, room.saturating_sub(VERDICT_BYTES)).filter(gains) else {
            return Ok(None);
        };
        let bytes = VERDICT_BYTES + tiling.sizes().total();
        if !(bytes..=room).contains(&kept) {
            self.release();
            // Another process may have taken the memory meanwhile.
            self.workspace = Allocation::new(self.context, bytes).ok();
        }
        Ok(self.workspace.is_some().then_some(tiling))
    }

    /// Enqueues a product of device matrices that are not empty. Returns whether any part of it is emulated.
    ///
    /// # Safety
    /// `blas` must work on `stream`, and the matrices must stay valid until the product has run.
    pub(super) unsafe fn multiply<T: Scalar>(
        &mut self,
        (blas, stream): (&Blas, &Stream),
        mut product: GemmArgs<'_, T>,
        fp64: Fp64,
        progress: Progress<'_>,
    ) -> Result<bool> {
        let [m, n, k] = product.shape();
        let shape = [m * T::PARTS, n, k * T::PARTS];
        let tiling = match fp64 {
            Fp64::Emulated { limit } if size_of::<T::Real>() == size_of::<f64>() => {
                self.prepare(shape, limit)?
            }
            _ => None,
        };
        // SAFETY: the caller keeps the matrices valid.
        let native = |product: GemmArgs<'_, T>| unsafe { multiply(blas, product) };
        let Some((tiling, workspace)) = tiling.zip(self.workspace.as_ref()) else {
            return native(product).map(|()| false);
        };
        let kernels = match &mut self.kernels[T::PARTS - 1] {
            Some(kernels) => kernels,
            none => none.insert(Kernels::load(self.context, T::PARTS)?),
        };
        let threads = self.properties.max_threads.min(256);
        let run = Run::new(blas, stream.raw(), kernels, threads, workspace.address(), tiling);
        let [height, width, depth] = tiling.0;
        let (mut level, mut is_emulated) = (0, false);
        for inner in pieces(0..k, depth / T::PARTS, 1) {
            for rows in pieces(0..m, height / T::PARTS, 1) {
                let mut level_of_a = None;
                for cols in pieces(0..n, width, 1) {
                    let mut tile = product.part(rows.clone(), cols.clone(), inner.clone());
                    // A tile that needs more moduli is tried again, and all later ones start with as many.
                    while let Some(&count) =
                        COUNTS.get(level).filter(|&&count| self.ignores_speed || tiling.gains(shape, count))
                    {
                        // SAFETY: the tile is within the tiling, and the caller keeps the matrices valid.
                        let needed = unsafe {
                            run.tile(
                                &mut tile,
                                Moduli { count },
                                level_of_a.replace(level) != Some(level),
                                progress,
                            )
                        }?;
                        if needed <= level {
                            is_emulated = true;
                            break;
                        }
                        level = needed;
                    }
                    if level_of_a != Some(level) {
                        // The guard has given up. This finishes the product in FP64.
                        let parts = [
                            [rows.clone(), cols.start..n, inner.clone()],
                            [rows.end..m, 0..n, inner.clone()],
                            [0..m, 0..n, inner.end..k],
                        ];
                        for [rows, cols, inner] in
                            parts.into_iter().filter(|part| !part.iter().any(std::ops::Range::is_empty))
                        {
                            native(product.part(rows, cols, inner))?;
                        }
                        return Ok(is_emulated);
                    }
                }
            }
        }
        Ok(true)
    }
}

/// The launches of one product, with the addresses of the parts of its workspace.
struct Run<'a> {
    blas: &'a Blas,
    stream: RawStream<'a>,
    kernels: &'a Kernels,
    threads: usize,
    verdict: u64,
    partial_sums: u64,
    scales: [u64; 2],
    planes: [u64; 2],
    products: u64,
}

impl<'a> Run<'a> {
    fn new(
        blas: &'a Blas,
        stream: RawStream<'a>,
        kernels: &'a Kernels,
        threads: usize,
        mut next: u64,
        tiling: Tiling,
    ) -> Self {
        let mut take = |bytes: usize| {
            next += bytes as u64;
            next - bytes as u64
        };
        let sizes = tiling.sizes();
        let (verdict, partial_sums) = (take(VERDICT_BYTES), take(sizes.partial_sums));
        let (scales, planes) = (sizes.scales.map(&mut take), sizes.planes.map(&mut take));
        Self {
            blas,
            stream,
            kernels,
            threads,
            verdict,
            partial_sums,
            scales,
            planes,
            products: take(sizes.products),
        }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn launch<A>(&self, kernel: Kernel, blocks: usize, arguments: &A) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { kernel.launch(self.stream, blocks as u32, self.threads as u32, arguments) }
    }

    /// Scales A (`side` 0) or B, and writes its magnitudes and residues.
    ///
    /// # Safety
    /// As for [`tile`](Self::tile).
    unsafe fn split<T: Scalar>(&self, side: usize, matrix: Operand<'_, T>, moduli: Moduli) -> Result<()> {
        let flip = if side == 0 { Op::None } else { Op::Transpose };
        let ([rows, depth], threads) = (flip.orient(matrix.shape()), self.threads as u32);
        let (rows, depth) = (if side == 0 { rows * T::PARTS } else { rows }, depth * T::PARTS);
        let x = kernels::Operand {
            data: matrix.view.at(0, 0) as u64,
            steps: flip.orient(matrix.op.orient([1, matrix.view.stride()])),
            rows: rows as u32,
            depth: depth as u32,
            is_a: u32::from(side == 0),
            conjugates: u32::from(matrix.op == Op::Adjoint),
        };
        let Self { partial_sums, verdict, .. } = *self;
        let (scales, planes) = (self.scales[side], self.planes[side]);
        let norms =
            kernels::Norms { x, partial_sums, scales, verdict, limit: moduli.squared_norm_limit(), threads };
        let split = kernels::Split {
            x,
            scales,
            planes,
            count: moduli.count as u32,
            threads,
            moduli: Moduli::for_splitting(),
        };
        // SAFETY: the workspace has room for an operand that is within the tiling.
        unsafe {
            self.launch(self.kernels.sum_squares, (rows * SPLITS).div_ceil(self.threads), &norms)?;
            self.launch(self.kernels.choose_scales, rows.div_ceil(self.threads), &norms)?;
            self.launch(self.kernels.split, rows.div_ceil(TILE_ROWS) * depth.div_ceil(TILE_DEPTH), &split)
        }
    }

    /// Computes a tile, if the guard accepts these `moduli`. Returns the level that it needs, which may be past the
    /// last. Unless `is_new_a`, the last tile had the same A and moduli.
    ///
    /// # Safety
    /// The tile must be within the tiling, and its matrices must stay valid until it has run.
    unsafe fn tile<T: Scalar>(
        &self,
        tile: &mut GemmArgs<'_, T>,
        moduli: Moduli,
        is_new_a: bool,
        progress: Progress<'_>,
    ) -> Result<usize> {
        let [m, cols, k] = tile.shape();
        let rows = m * T::PARTS;
        let padded @ [height, width, depth] = [
            rows.next_multiple_of(TILE_ROWS),
            cols.next_multiple_of(TILE_ROWS),
            (k * T::PARTS).next_multiple_of(TILE_DEPTH),
        ];
        let products = kernels::Products {
            planes: self.products,
            stride: height,
            plane_len: height * width,
            scales: self.scales,
            rows: rows as u32,
            cols: cols as u32,
            threads: self.threads as u32,
        };
        let guard = kernels::Guard {
            products,
            verdict: self.verdict,
            least: COUNTS.map(|count| Moduli { count }.least_share()),
        };
        // SAFETY: the workspace has the planes and products of a tile that is within the tiling.
        unsafe {
            let multiply_planes = |plane: usize, product: usize| {
                let a = BlasMatrix {
                    address: self.planes[0] + (plane * height * depth) as u64,
                    stride: depth,
                    op: Op::Transpose as u8,
                };
                let b = BlasMatrix {
                    address: self.planes[1] + (plane * width * depth) as u64,
                    op: Op::None as u8,
                    ..a
                };
                let c = BlasMatrix {
                    address: self.products + (product * products.plane_len * size_of::<i32>()) as u64,
                    stride: height,
                    ..b
                };
                self.blas.gemm_widening(padded, Widening::Int8([1, 0]), [a, b, c])
            };
            self.stream.zero(self.verdict, size_of::<u32>())?;
            if is_new_a {
                self.split(0, tile.a, moduli)?;
            }
            self.split(1, tile.b, moduli)?;
            multiply_planes(0, 0)?;
            self.launch(
                self.kernels.guard,
                rows.div_ceil(self.threads) * cols.div_ceil(COLUMNS_PER_THREAD),
                &guard,
            )?;
            let needed = self.level_needed(progress)?;
            if COUNTS.get(needed).is_none_or(|&count| count > moduli.count) {
                return Ok(needed);
            }
            (0..moduli.count).try_for_each(|index| multiply_planes(1 + index, index))?;
            let combine = kernels::Combine {
                products,
                c: tile.c.at(0, 0) as u64,
                stride: tile.c.stride(),
                scalars: [tile.coeffs.alpha, tile.coeffs.beta]
                    .map(|scalar| [scalar.to_f64().re, scalar.to_f64().im]),
                product: moduli.split_product(),
                reciprocal: moduli.split_product()[0].recip(),
                count: moduli.count as u32,
                bases: moduli.bases(),
            };
            self.launch(self.kernels.combine, m.div_ceil(self.threads) * cols, &combine)?;
            Ok(needed)
        }
    }

    /// Waits for the guard, and returns the first level that has not failed.
    fn level_needed(&self, progress: Progress<'_>) -> Result<usize> {
        if progress() {
            let done = Event::new(self.stream.context())?;
            self.stream.record(&done)?;
            while !done.has_happened() && progress() {}
        }
        let mut verdict = 0u32;
        // SAFETY: both have this size, and the call waits.
        unsafe { self.stream.copy_and_wait((&raw mut verdict) as u64, self.verdict, size_of::<u32>()) }?;
        Ok(if verdict & NEEDS_NATIVE == 0 { verdict.trailing_ones() as usize } else { COUNTS.len() })
    }
}
