//! The embedded GEMM, after Goto and van de Geijn.
//!
//! Blocks of A and B are packed into the order in which a register-sized micro-kernel reads them. Complex
//! products use the same real kernel (Van Zee's "1m" method): packing turns each element of A into a real 2 x
//! 2 block, and each element of B into a real 2 x 1 block.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{float32x4_t, float64x2_t};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::cell::Cell;
use std::ops::Range;

use allfold_core::{Complex, DataType};

use super::copy::scale;
use super::memory::Pages;
use super::simd::{Isa, Vector};
use crate::Scalar;
use crate::backend::{GemmArgs, Progress};
use crate::ranges::pieces;
use crate::view::{Op, Operand};
use allfold_core::prefetch;

/// The cache block along k, in real numbers.
pub(crate) const KC: usize = 384;
/// The most bytes in a packed block of A, which stays in the second-level cache.
const BLOCK_A: usize = 600 << 10;
/// The most bytes in a packed block of B, which passes through the third-level cache.
pub(super) const BLOCK_B: usize = 4 << 20;
/// A is not packed if B has at most this many columns.
const NARROW: usize = 32;
/// The steps along k in one round of the micro-kernel's loop.
const UNROLL: usize = 4;

thread_local! {
    /// This thread's packing buffer. It has been destroyed by the time exit handlers run, hence `try_with`.
    static PACKED: Cell<Option<Pages>> = const { Cell::new(None) };
}

/// A bound on the bytes that one thread packs for a product of elements of `size` bytes.
pub(crate) fn scratch_bytes([m, n, k]: [usize; 3], size: usize) -> usize {
    let kc = k.min(KC) * size;
    ((m + 48) * 2 * kc).min(BLOCK_A) + ((n + 8) * kc).min(BLOCK_B) + 64
}

/// For each column of C, the rows to compute. Their starts and their ends never decrease. `None` means all.
type Mask<'a> = Option<&'a [Range<usize>]>;

/// A multiple of every micro-kernel's columns.
pub(super) const COLUMN_UNIT: usize = 24;

/// What a call of the five loops does. The addresses are of B in packed form, for a product with one cache block
/// along k.
#[derive(Clone, Copy)]
enum Work<'a> {
    Product(Mask<'a>),
    PackB(*mut u8),
    ProductWithPackedB(*mut u8),
}

/// Computes `product` on this thread.
pub(super) fn gemm<T: Scalar>(isa: Isa, product: GemmArgs<'_, T>, progress: Progress<'_>) {
    gemmt(isa, product, None, progress);
}

/// Only packs alpha B, for [`gemm_with_packed_b`]. Column j starts at element j k, if j is a multiple of
/// [`COLUMN_UNIT`].
///
/// # Safety
/// k is at most [`KC`] real numbers. `packed` has room for B, with its columns rounded up to that unit.
pub(super) unsafe fn pack_only<T: Scalar>(isa: Isa, product: GemmArgs<'_, T>, packed: *mut T) {
    // SAFETY: the caller guarantees the room.
    unsafe { run(isa, product, Work::PackB(packed.cast()), &mut || false) }
}

/// As [`gemm`], with B as [`pack_only`] has left it.
///
/// # Safety
/// `packed` has this product's B, and nothing writes it meanwhile.
pub(super) unsafe fn gemm_with_packed_b<T: Scalar>(
    isa: Isa,
    product: GemmArgs<'_, T>,
    packed: *mut T,
    progress: Progress<'_>,
) {
    // SAFETY: the caller guarantees the packed operand.
    unsafe { run(isa, product, Work::ProductWithPackedB(packed.cast()), progress) }
}

/// As [`gemm`], but it neither reads nor writes C outside `mask`.
pub(super) fn gemmt<T: Scalar>(isa: Isa, product: GemmArgs<'_, T>, mask: Mask<'_>, progress: Progress<'_>) {
    // SAFETY: this work has no address.
    unsafe { run(isa, product, Work::Product(mask), progress) }
}

/// An address in `work` must be as [`pack_only`] requires.
unsafe fn run<T: Scalar>(isa: Isa, product: GemmArgs<'_, T>, work: Work<'_>, progress: Progress<'_>) {
    // Non-generic entry points, so that the kernels are compiled once and not in each calling crate.
    let entry: Entry = match T::TYPE {
        DataType::F32 => sgemm,
        DataType::F64 => dgemm,
        DataType::C32 => cgemm,
        _ => zgemm,
    };
    let mut product = product;
    // SAFETY: `entry` was chosen by `T::TYPE`, so it casts the pointer back to this type.
    unsafe { entry(isa, (&raw mut product).cast(), work, progress) }
}

type Entry = unsafe fn(Isa, *mut (), Work<'_>, Progress<'_>);

macro_rules! entries {
    ($($name:ident: $type:ty, $real:ty, $avx512:ty, $avx2:ty, $neon:ty;)*) => {$(
        /// `product` must point to a product of this type.
        #[inline(never)]
        unsafe fn $name(isa: Isa, product: *mut (), work: Work<'_>, progress: Progress<'_>) {
            // SAFETY: `product` points to arguments of this type, and an `Isa` value exists only if the CPU
            // has its instructions.
            unsafe {
                let product = &mut *product.cast::<GemmArgs<'_, $type>>();
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => blocked::<$type, $avx512, 3, 8>(product, work, BLOCK_A, progress),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => blocked::<$type, $avx2, 2, 6>(product, work, 200 << 10, progress),
                    #[cfg(target_arch = "aarch64")]
                    Isa::Neon => blocked::<$type, $neon, 4, 6>(product, work, 400 << 10, progress),
                    Isa::Portable => blocked::<$type, $real, 4, 4>(product, work, 200 << 10, progress),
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

/// The five loops around a micro-kernel of `MV` vectors by `NR` columns. The CPU must have the instruction
/// set of `V`.
unsafe fn blocked<T: Scalar, V: Vector<Real = T::Real>, const MV: usize, const NR: usize>(
    product: &mut GemmArgs<'_, T>,
    work: Work<'_>,
    block_a: usize,
    progress: Progress<'_>,
) {
    let [m, n, k] = product.shape();
    let pack_b = |b, alpha, to| {
        // SAFETY: each caller below has room for the columns that it passes.
        unsafe {
            V::outlined(
                #[inline(always)]
                || pack_b::<T, NR>(b, alpha, to),
            )
        }
    };
    let (mask, shared_b) = match work {
        Work::Product(mask) => (mask, None),
        Work::PackB(to) => return pack_b(product.b, product.coeffs.alpha, to.cast()),
        Work::ProductWithPackedB(packed) => (None, Some(packed.cast::<T::Real>())),
    };
    let [mut beta, imaginary] = product.coeffs.beta.parts();
    if k == 0 || imaginary != T::Real::ZERO {
        for col in 0..n {
            let rows = mask.map_or(0..m, |mask| mask[col].clone());
            scale(product.c.part(rows, col..col + 1), product.coeffs.beta);
        }
        beta = T::Real::ONE;
    }
    if m == 0 || n == 0 || k == 0 {
        return;
    }
    let (mr, real) = (MV * V::LANES, size_of::<T::Real>());
    let strip = mr / T::PARTS;
    let max_kc = k.div_ceil(k.div_ceil(KC / T::PARTS)) * T::PARTS;
    let mc = (block_a / (max_kc * real * mr)).min(m.div_ceil(strip)) * strip;
    let own_nc = (BLOCK_B / (max_kc * real * NR)).min(n.div_ceil(NR)) * NR;
    let (nc, b_bytes) =
        if shared_b.is_some() { (n.next_multiple_of(NR), 0) } else { (own_nc, own_nc * max_kc * real) };
    let in_place = T::PARTS == 1 && product.a.op == Op::None && n <= NARROW;
    let GemmArgs { a, b, ref c, coeffs } = *product;
    let mut pending = true;
    // The rows that any of some columns has.
    let rows_of_any =
        |cols: Range<usize>| mask.map_or(0..m, |mask| mask[cols.start].start..mask[cols.end - 1].end);

    let a_bytes = (mc * T::PARTS * max_kc * real).next_multiple_of(64);
    let scratch = Pages::at_least(PACKED.try_with(Cell::take).unwrap_or(None), a_bytes + b_bytes);
    let packed_a = scratch.start().cast::<T::Real>();
    let packed_b = shared_b.unwrap_or(scratch.start().wrapping_add(a_bytes).cast());
    for cols in pieces(0..n, nc, NR) {
        for inner in pieces(0..k, KC / T::PARTS, 1) {
            let kc = inner.len() * T::PARTS;
            let beta = if inner.start == 0 { beta } else { T::Real::ONE };
            if shared_b.is_none() {
                pack_b(b.part(inner.clone(), cols.clone()), coeffs.alpha, packed_b);
            }
            for rows in pieces(rows_of_any(cols.clone()), mc, strip) {
                let a = a.part(rows.clone(), inner.clone());
                let unpacked = if in_place { rows.len() / strip * strip } else { 0 };
                let rest = a.part(unpacked..rows.len(), 0..inner.len());
                // SAFETY: the scratch has room for `mc` rows, `max_kc` deep.
                unsafe {
                    V::outlined(
                        #[inline(always)]
                        || pack_a::<T, V, MV>(rest, packed_a),
                    )
                };
                // Each micro-kernel call prefetches its share of the next micro-panel of B from the L3 cache.
                let share =
                    if n > NARROW { (NR * kc * real).div_ceil(rows.len().div_ceil(strip)) } else { 0 };
                let next_b_step = share.div_ceil((kc / UNROLL).max(1)).min(64);
                for (sliver, col) in cols.clone().step_by(NR).enumerate() {
                    let b = packed_b.wrapping_add(sliver * NR * kc);
                    let mut next_b = b.wrapping_add(NR * kc).cast::<u8>();
                    let tile_cols = col..cols.end.min(col + NR);
                    let wanted = rows_of_any(tile_cols.clone());
                    let first = wanted.start.saturating_sub(rows.start) / strip * strip;
                    for row in (first..wanted.end.min(rows.end).saturating_sub(rows.start)).step_by(strip) {
                        let (a, a_step) = match row.checked_sub(unpacked) {
                            Some(row) => (packed_a.wrapping_add(row * T::PARTS * kc).cast_const(), mr),
                            None => (a.view.at(row, 0).cast(), a.view.stride()),
                        };
                        let tile = Tile {
                            start: c.at(rows.start + row, col).cast(),
                            stride: c.stride() * T::PARTS,
                            rows: strip.min(rows.len() - row) * T::PARTS,
                            cols: tile_cols.len(),
                            beta,
                            next_b,
                            next_b_step,
                        };
                        next_b = next_b.wrapping_add(next_b_step * (kc / UNROLL));
                        let tile_rows = rows.start + row..rows.end.min(rows.start + row + strip);
                        let cut = mask
                            .map(|mask| &mask[tile_cols.clone()])
                            .filter(|mask| !covers(mask, &tile_rows));
                        // SAFETY: the micro-panels of A and B are padded to full size, and the tile lies
                        // within C.
                        unsafe {
                            let kernel = |tile: &Tile<_>| any_kernel::<V, MV, NR>(kc, a, a_step, b, tile);
                            match cut {
                                None => kernel(&tile),
                                Some(mask) => on_the_diagonal::<T>(&tile, tile_rows, mask, kernel),
                            }
                        }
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

/// The part of C that one micro-kernel call updates, counted in real numbers.
struct Tile<R> {
    start: *mut R,
    stride: usize,
    rows: usize,
    cols: usize,
    beta: R,
    /// Where the micro-kernel starts to prefetch the next micro-panel of B, and its stride in bytes.
    next_b: *const u8,
    next_b_step: usize,
}

/// Whether every column of `mask` has all of `rows`.
fn covers(mask: &[Range<usize>], rows: &Range<usize>) -> bool {
    mask[mask.len() - 1].start <= rows.start && rows.end <= mask[0].end
}

/// Has `kernel` compute the whole of `tile` aside, and updates only the part that `mask` has. The tile has these
/// `rows` of C, and must lie within it.
#[inline(never)]
unsafe fn on_the_diagonal<T: Scalar>(
    tile: &Tile<T::Real>,
    rows: Range<usize>,
    mask: &[Range<usize>],
    kernel: impl FnOnce(&Tile<T::Real>),
) {
    // The largest micro-kernel's.
    let mut whole = [[T::Real::ZERO; 48]; 8];
    kernel(&Tile { start: whole.as_mut_ptr().cast(), stride: 48, beta: T::Real::ZERO, ..*tile });
    for (col, wanted) in mask.iter().enumerate() {
        let [start, end] =
            [wanted.start, wanted.end].map(|row| (row.clamp(rows.start, rows.end) - rows.start) * T::PARTS);
        // SAFETY: these rows are the tile's, which lies within C.
        let column =
            unsafe { std::slice::from_raw_parts_mut(tile.start.add(col * tile.stride + start), end - start) };
        for (old, &sum) in column.iter_mut().zip(&whole[col][start..end]) {
            *old = if tile.beta == T::Real::ZERO { sum } else { sum + tile.beta * *old };
        }
    }
}

/// Runs the smallest micro-kernel that covers `tile`. The requirements are those of [`kernel`].
#[inline(always)]
unsafe fn any_kernel<V: Vector, const MV: usize, const NR: usize>(
    kc: usize,
    a: *const V::Real,
    a_step: usize,
    b: *const V::Real,
    tile: &Tile<V::Real>,
) {
    // SAFETY: the operands are valid for `MV` vectors, and a smaller kernel reads a subset of them.
    unsafe {
        match tile.rows.div_ceil(V::LANES) {
            1 => V::outlined(
                #[inline(always)]
                move || kernel::<V, 1, NR>(kc, a, a_step, b, tile),
            ),
            2 => V::outlined(
                #[inline(always)]
                move || kernel::<V, 2, NR>(kc, a, a_step, b, tile),
            ),
            _ => V::outlined(
                #[inline(always)]
                move || kernel::<V, MV, NR>(kc, a, a_step, b, tile),
            ),
        }
    }
}

/// The micro-kernel: tile = A B + beta tile.
///
/// `a` must hold `kc` columns of `MV` vectors, `a_step` apart, and `b` must hold `kc` rows of `NR` numbers.
/// The CPU must have the instruction set of `V`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices keep the sums in registers.
unsafe fn kernel<V: Vector, const MV: usize, const NR: usize>(
    kc: usize,
    mut a: *const V::Real,
    a_step: usize,
    mut b: *const V::Real,
    tile: &Tile<V::Real>,
) {
    let line = 64 / size_of::<V::Real>();
    let lines = (MV * V::LANES).div_ceil(line);
    // SAFETY: the loops read `kc` columns of `a` and rows of `b`, and write only `tile.rows` x `tile.cols` of
    // C.
    unsafe {
        let mut sums = [[V::splat(V::Real::ZERO); MV]; NR];
        macro_rules! step {
            () => {
                let mut column = [V::splat(V::Real::ZERO); MV];
                for i in 0..MV {
                    column[i] = V::load(a.add(i * V::LANES));
                }
                for i in 0..lines {
                    prefetch::to_l1(a.wrapping_add(8 * a_step + i * line));
                }
                // With 512-bit vectors, A and a sibling thread push B out of the L1 cache between two calls.
                if size_of::<V>() == 64 {
                    prefetch::to_l1(b.wrapping_add(16 * NR));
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
        // C comes from memory, and the next micro-panel of B from the L3 cache. Prefetching a little in each
        // round leaves the line fill buffers free for A.
        for round in 0..kc / UNROLL {
            prefetch::to_l2(tile.next_b.wrapping_add(round * tile.next_b_step));
            if round % 4 == 0 && round / 4 < NR {
                let column = tile.start.wrapping_add(round / 4 * tile.stride);
                for i in 0..lines {
                    prefetch::to_l2(column.wrapping_add(i * line));
                }
                prefetch::to_l2(column.wrapping_add(MV * V::LANES - 1));
            }
            // Only the last rounds bring C into the L1 cache, since A would push it out again.
            if let Some(j) = (round + NR).checked_sub(kc / UNROLL) {
                let column = tile.start.wrapping_add(j * tile.stride);
                for i in 0..lines {
                    prefetch::to_l1(column.wrapping_add(i * line));
                }
            }
            for _ in 0..UNROLL {
                step!();
            }
        }
        for _ in 0..kc % UNROLL {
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

/// Visits a matrix in micro-panels of `width` rows, in an order that suits its storage. `put` receives an
/// element, its micro-panel, its row in the micro-panel and its column. The last micro-panel is padded with
/// zeros.
///
/// `start` must be valid for the given shape and steps.
#[inline(always)]
unsafe fn for_strips<T: Scalar>(
    start: *const T,
    [rows, cols]: [usize; 2],
    [row_step, col_step]: [usize; 2],
    width: usize,
    put: impl Fn(T, usize, usize, usize),
) {
    let whole = rows / width;
    // SAFETY: every index that is read lies within `rows` x `cols`, for which `start` is valid.
    unsafe {
        if row_step == 1 {
            // Eight columns at a time: each is a sequential stream that the hardware prefetches.
            for first in (0..cols).step_by(8) {
                for strip in 0..whole {
                    for col in first..cols.min(first + 8) {
                        let from = start.add(strip * width + col * col_step);
                        (0..width).step_by(64 / size_of::<T>()).for_each(|row| {
                            prefetch::to_l2(from.wrapping_add(8 * col_step + row));
                        });
                        let mut values = [T::ZERO; 48];
                        for (row, value) in values[..width].iter_mut().enumerate() {
                            *value = *from.add(row);
                        }
                        for (row, &value) in values[..width].iter().enumerate() {
                            put(value, strip, row, col);
                        }
                    }
                }
            }
        } else {
            for strip in 0..whole {
                for first in (0..width).step_by(8) {
                    for col in 0..cols {
                        let from = start.add((strip * width + first) * row_step + col * col_step);
                        prefetch::to_l2(from.wrapping_add((8 + col % 8) * row_step));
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

/// Packs A into micro-panels of `MV` vectors. `to` must have room for whole micro-panels.
#[inline(always)]
unsafe fn pack_a<T: Scalar, V: Vector, const MV: usize>(a: Operand<'_, T>, to: *mut T::Real) {
    let (mr, shape) = (MV * V::LANES, a.shape());
    let put = |value: T, strip: usize, row: usize, col: usize| {
        let [re, im] = if a.op == Op::Adjoint { value.conj() } else { value }.parts();
        // SAFETY: `strip`, `row` and `col` address the padded micro-panels, for which `to` has room.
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

/// Packs alpha B into micro-panels of `NR` columns. `to` must have room for whole micro-panels.
#[inline(always)]
unsafe fn pack_b<T: Scalar, const NR: usize>(b: Operand<'_, T>, alpha: T, to: *mut T::Real) {
    let [kc, cols] = b.shape();
    let put = |value: T, sliver: usize, col: usize, row: usize| {
        let [re, im] = (alpha * if b.op == Op::Adjoint { value.conj() } else { value }).parts();
        // SAFETY: `sliver`, `row` and `col` address the padded micro-panels, for which `to` has room.
        unsafe {
            let to = to.add((sliver * kc + row) * NR * T::PARTS + col);
            *to = re;
            if T::PARTS == 2 {
                *to.add(NR) = im;
            }
        }
    };
    // SAFETY: the shape and the steps are those of the transpose of `b`.
    unsafe { for_strips(b.view.at(0, 0), [cols, kc], b.op.orient([b.view.stride(), 1]), NR, put) }
}
