//! The embedded matrix product, after Goto and van de Geijn.
//!
//! Blocks of A and B are packed into the order in which one register-sized kernel reads them. Complex
//! products use the same real kernel (Van Zee's "1m" method): packing turns each element of A into a
//! real 2 x 2 block, and each element of B into a real 2 x 1 block.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{float32x4_t, float64x2_t};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::cell::Cell;

use allfold_base::{Complex, DataType};

use super::copy::scale;
use super::memory::Pages;
use super::simd::{Isa, Vector, prefetch};
use crate::Scalar;
use crate::backend::{Product, Progress};
use crate::ranges::pieces;
use crate::view::{Op, Operand};

/// Real numbers along k in a packed block.
pub(crate) const DEPTH: usize = 384;
/// The most bytes in a packed block of A, which stays in the second-level cache.
const BLOCK_A: usize = 600 << 10;
/// The most bytes in a packed block of B, which passes through the third-level cache.
pub(super) const BLOCK_B: usize = 4 << 20;
/// A is read where it lies if B has at most this many columns.
const NARROW: usize = 32;

thread_local! {
    /// Gone by the time that exit handlers run.
    static PACKED: Cell<Option<Pages>> = const { Cell::new(None) };
}

/// A bound on the bytes that one thread packs for a product of elements of `size` bytes.
pub(crate) fn scratch_bytes([m, n, k]: [usize; 3], size: usize) -> usize {
    let depth = k.min(DEPTH) * size;
    ((m + 48) * 2 * depth).min(BLOCK_A) + ((n + 8) * depth).min(BLOCK_B) + 64
}

/// Computes `product` on this thread.
pub(super) fn gemm<T: Scalar>(isa: Isa, product: Product<'_, T>, progress: Progress<'_>) {
    // Plain functions, so that the kernels are compiled once, and not again by each crate that calls.
    let entry: Entry = match T::TYPE {
        DataType::F32 => sgemm,
        DataType::F64 => dgemm,
        DataType::C32 => cgemm,
        _ => zgemm,
    };
    let mut product = product;
    // SAFETY: the entry is that of `T`.
    unsafe { entry(isa, (&raw mut product).cast(), progress) }
}

type Entry = unsafe fn(Isa, *mut (), Progress<'_>);

macro_rules! entries {
    ($($name:ident: $type:ty, $real:ty, $avx512:ty, $avx2:ty, $neon:ty;)*) => {$(
        /// `product` must point to a product of this type.
        #[inline(never)]
        unsafe fn $name(isa: Isa, product: *mut (), progress: Progress<'_>) {
            // SAFETY: the caller vouches for the type, and `isa` for the instructions.
            unsafe {
                let product = &mut *product.cast::<Product<'_, $type>>();
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => blocked::<$type, $avx512, 3, 8>(product, BLOCK_A, progress),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => blocked::<$type, $avx2, 2, 6>(product, 200 << 10, progress),
                    #[cfg(target_arch = "aarch64")]
                    Isa::Neon => blocked::<$type, $neon, 4, 6>(product, 400 << 10, progress),
                    Isa::Portable => blocked::<$type, $real, 4, 4>(product, 200 << 10, progress),
                }
            }
        }
    )*};
}

entries! {
    sgemm: f32, f32, __m512, __m256, float32x4_t;
    dgemm: f64, f64, __m512d, __m256d, float64x2_t;
    cgemm: Complex<f32>, f32, __m512, __m256, float32x4_t;
    zgemm: Complex<f64>, f64, __m512d, __m256d, float64x2_t;
}

/// The loops around a kernel of `MV` vectors by `NR` columns. Needs the instruction set of `V`.
unsafe fn blocked<T: Scalar, V: Vector<Real = T::Real>, const MV: usize, const NR: usize>(
    product: &mut Product<'_, T>,
    block_a: usize,
    progress: Progress<'_>,
) {
    let [m, n, k] = product.shape();
    let [mut beta, imaginary] = product.blend.beta.parts();
    if k == 0 || imaginary != T::Real::ZERO {
        scale(product.c.reborrow(), product.blend.beta);
        beta = T::Real::ONE;
    }
    if m == 0 || n == 0 || k == 0 {
        return;
    }
    let (mr, real) = (MV * V::LANES, size_of::<T::Real>());
    let strip = mr / T::PARTS;
    let deepest = k.div_ceil(k.div_ceil(DEPTH / T::PARTS)) * T::PARTS;
    let mc = (block_a / (deepest * real * mr)).min(m.div_ceil(strip)) * strip;
    let nc = (BLOCK_B / (deepest * real * NR)).min(n.div_ceil(NR)) * NR;
    let in_place = T::PARTS == 1 && product.a.op == Op::None && n <= NARROW;
    let Product { a, b, ref c, blend } = *product;
    let mut pending = true;

    let a_bytes = (mc * T::PARTS * deepest * real).next_multiple_of(64);
    let scratch = Pages::at_least(PACKED.try_with(Cell::take).unwrap_or(None), a_bytes + nc * deepest * real);
    let packed_a = scratch.start().cast::<T::Real>();
    let packed_b = scratch.start().wrapping_add(a_bytes).cast::<T::Real>();
    for cols in pieces(0..n, nc, NR) {
        for inner in pieces(0..k, DEPTH / T::PARTS, 1) {
            let depth = inner.len() * T::PARTS;
            let beta = if inner.start == 0 { beta } else { T::Real::ONE };
            let b = b.part(inner.clone(), cols.clone());
            // SAFETY: the scratch has room for `nc` columns, `deepest` deep.
            unsafe {
                V::outlined(
                    #[inline(always)]
                    || pack_b::<T, NR>(b, blend.alpha, packed_b),
                )
            };
            for rows in pieces(0..m, mc, strip) {
                let a = a.part(rows.clone(), inner.clone());
                let unpacked = if in_place { rows.len() / strip * strip } else { 0 };
                let rest = a.part(unpacked..rows.len(), 0..inner.len());
                // SAFETY: the scratch has room for `mc` rows, `deepest` deep.
                unsafe {
                    V::outlined(
                        #[inline(always)]
                        || pack_a::<T, V, MV>(rest, packed_a),
                    )
                };
                // Each kernel fetches its share of the next sliver of B from the third-level cache.
                let ahead = (NR * depth * real).div_ceil(64 * rows.len().div_ceil(strip));
                for (sliver, col) in cols.clone().step_by(NR).enumerate() {
                    let b = packed_b.wrapping_add(sliver * NR * depth);
                    let mut next_b = b.wrapping_add(NR * depth).cast::<[u8; 64]>();
                    for row in (0..rows.len()).step_by(strip) {
                        let (a, a_step) = match row.checked_sub(unpacked) {
                            Some(row) => (packed_a.wrapping_add(row * T::PARTS * depth).cast_const(), mr),
                            None => (a.view.at(row, 0).cast(), a.view.stride()),
                        };
                        let tile = Tile {
                            start: c.at(rows.start + row, col).cast(),
                            stride: c.stride() * T::PARTS,
                            rows: strip.min(rows.len() - row) * T::PARTS,
                            cols: NR.min(cols.end - col),
                            beta,
                        };
                        if n > NARROW {
                            (0..ahead).for_each(|line| prefetch::<false>(next_b.wrapping_add(line)));
                            next_b = next_b.wrapping_add(ahead);
                        }
                        // SAFETY: the strip and the sliver are whole, and the tile lies within C.
                        unsafe { any_kernel::<V, MV, NR>(depth, a, a_step, b, &tile) };
                    }
                    if pending && sliver % 64 == 63 {
                        pending = progress();
                    }
                }
                pending = pending && progress();
            }
        }
    }
    let _ = PACKED.try_with(|packed| packed.set(Some(scratch)));
}

/// The part of C that one kernel updates, in real numbers.
struct Tile<R> {
    start: *mut R,
    stride: usize,
    rows: usize,
    cols: usize,
    beta: R,
}

/// Runs the smallest kernel that covers `tile`.
#[inline(always)]
unsafe fn any_kernel<V: Vector, const MV: usize, const NR: usize>(
    depth: usize,
    a: *const V::Real,
    a_step: usize,
    b: *const V::Real,
    tile: &Tile<V::Real>,
) {
    // SAFETY: the caller's promise; a smaller kernel reads less.
    unsafe {
        match tile.rows.div_ceil(V::LANES) {
            1 => V::outlined(
                #[inline(always)]
                move || kernel::<V, 1, NR>(depth, a, a_step, b, tile),
            ),
            2 => V::outlined(
                #[inline(always)]
                move || kernel::<V, 2, NR>(depth, a, a_step, b, tile),
            ),
            _ => V::outlined(
                #[inline(always)]
                move || kernel::<V, MV, NR>(depth, a, a_step, b, tile),
            ),
        }
    }
}

/// tile = A B + beta tile, for `depth` columns of `MV` vectors at `a`, and rows of `NR` numbers at `b`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
unsafe fn kernel<V: Vector, const MV: usize, const NR: usize>(
    depth: usize,
    mut a: *const V::Real,
    a_step: usize,
    mut b: *const V::Real,
    tile: &Tile<V::Real>,
) {
    let line = 64 / size_of::<V::Real>();
    // SAFETY: the caller vouches for the instruction set and for the three matrices.
    unsafe {
        let mut sums = [[V::splat(V::Real::ZERO); MV]; NR];
        macro_rules! step {
            () => {
                let mut column = [V::splat(V::Real::ZERO); MV];
                for i in 0..MV {
                    column[i] = V::load(a.add(i * V::LANES));
                }
                for i in 0..(MV * V::LANES).div_ceil(line) {
                    prefetch::<true>(a.wrapping_add(8 * a_step + i * line));
                }
                for j in 0..NR {
                    let factor = V::splat(*b.add(j));
                    for i in 0..MV {
                        sums[j][i] = sums[j][i].add_product(column[i], factor);
                    }
                }
                (a, b) = (a.wrapping_add(a_step), b.add(NR));
            };
        }
        // C comes from memory. Asking for one column at a time leaves the fill buffers free for A.
        for round in 0..depth / 4 {
            if round % 4 == 0 && round / 4 < NR {
                let column = tile.start.wrapping_add(round / 4 * tile.stride);
                for i in 0..(MV * V::LANES).div_ceil(line) {
                    prefetch::<false>(column.wrapping_add(i * line));
                }
                prefetch::<false>(column.wrapping_add(MV * V::LANES - 1));
            }
            step!();
            step!();
            step!();
            step!();
        }
        for _ in 0..depth % 4 {
            step!();
        }

        let (beta, reads) = (V::splat(tile.beta), tile.beta != V::Real::ZERO);
        if tile.rows == MV * V::LANES {
            for j in 0..NR {
                if j < tile.cols {
                    for i in 0..MV {
                        let to = tile.start.add(j * tile.stride + i * V::LANES);
                        if reads { sums[j][i].add_product(V::load(to), beta) } else { sums[j][i] }.store(to);
                    }
                }
            }
        } else {
            let mut spilled = std::mem::MaybeUninit::<[[V; MV]; NR]>::uninit();
            let spilled = spilled.as_mut_ptr().cast::<V::Real>();
            for j in 0..NR {
                for i in 0..MV {
                    sums[j][i].store(spilled.add((j * MV + i) * V::LANES));
                }
            }
            for j in 0..tile.cols {
                for i in 0..tile.rows {
                    let (sum, to) =
                        (*spilled.add(j * MV * V::LANES + i), tile.start.add(j * tile.stride + i));
                    *to = if reads { sum + tile.beta * *to } else { sum };
                }
            }
        }
    }
}

/// Visits a matrix in strips of `width` rows, in an order that suits how it is stored. `put` gets an
/// element with its strip, its row in the strip and its column. The last strip is filled with zeros.
#[inline(always)]
unsafe fn for_strips<T: Scalar>(
    start: *const T,
    [rows, cols]: [usize; 2],
    [row_step, col_step]: [usize; 2],
    width: usize,
    put: impl Fn(T, usize, usize, usize),
) {
    let whole = rows / width;
    // SAFETY: the caller vouches for the matrix, and every index is within its shape.
    unsafe {
        if row_step == 1 {
            // A few columns at a time: each is a stream that the processor can fetch ahead.
            for first in (0..cols).step_by(8) {
                for strip in 0..whole {
                    for col in first..cols.min(first + 8) {
                        let from = start.add(strip * width + col * col_step);
                        (0..width).step_by(64 / size_of::<T>()).for_each(|row| {
                            prefetch::<false>(from.wrapping_add(8 * col_step + row));
                        });
                        let mut values = [T::ZERO; 48];
                        (0..width).for_each(|row| values[row] = *from.add(row));
                        (0..width).for_each(|row| put(values[row], strip, row, col));
                    }
                }
            }
        } else {
            for strip in 0..whole {
                for first in (0..width).step_by(8) {
                    for col in 0..cols {
                        let from = start.add((strip * width + first) * row_step + col * col_step);
                        prefetch::<false>(from.wrapping_add((8 + col % 8) * row_step));
                        for row in 0..8.min(width - first) {
                            put(*from.add(row * row_step), strip, first + row, col);
                        }
                    }
                }
            }
        }
        if rows % width != 0 {
            for col in 0..cols {
                for row in 0..width {
                    let at = start.wrapping_add((whole * width + row) * row_step + col * col_step);
                    put(if row < rows % width { *at } else { T::ZERO }, whole, row, col);
                }
            }
        }
    }
}

/// Packs A into strips of `MV` vectors. `to` must have room for whole strips.
#[inline(always)]
unsafe fn pack_a<T: Scalar, V: Vector, const MV: usize>(a: Operand<'_, T>, to: *mut T::Real) {
    let (mr, shape) = (MV * V::LANES, a.shape());
    let put = |value: T, strip: usize, row: usize, col: usize| {
        let [re, im] = if a.op == Op::Adjoint { value.conj() } else { value }.parts();
        // SAFETY: the caller's promise.
        unsafe {
            let to = to.add(((strip * shape[1] + col) * mr + row) * T::PARTS);
            *to = re;
            if T::PARTS == 2 {
                (*to.add(1), *to.add(mr), *to.add(mr + 1)) = (im, -im, re);
            }
        }
    };
    // SAFETY: the shape and the steps are those of `a`.
    unsafe { for_strips(a.view.at(0, 0), shape, a.op.orient([1, a.view.stride()]), mr / T::PARTS, put) }
}

/// Packs alpha B into slivers of `NR` columns. `to` must have room for whole slivers.
#[inline(always)]
unsafe fn pack_b<T: Scalar, const NR: usize>(b: Operand<'_, T>, alpha: T, to: *mut T::Real) {
    let [depth, cols] = b.shape();
    let put = |value: T, sliver: usize, col: usize, row: usize| {
        let [re, im] = (alpha * if b.op == Op::Adjoint { value.conj() } else { value }).parts();
        // SAFETY: the caller's promise.
        unsafe {
            let to = to.add((sliver * depth + row) * NR * T::PARTS + col);
            *to = re;
            if T::PARTS == 2 {
                *to.add(NR) = im;
            }
        }
    };
    // SAFETY: the shape and the steps are those of the transpose of `b`.
    unsafe { for_strips(b.view.at(0, 0), [cols, depth], b.op.orient([b.view.stride(), 1]), NR, put) }
}
