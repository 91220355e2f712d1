//! A large product on the threads of one NUMA node, as in BLIS: they pack a panel of B together, and then
//! each takes blocks of A and runs through that panel. So each operand is packed about once.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::builtin::{self, BLOCK_B, COLUMN_UNIT, KC};
use super::memory::Pages;
use super::pool::ThreadPool;
use super::simd::Isa;
use crate::Scalar;
use crate::backend::{GemmArgs, Progress};
use crate::ranges::{pieces, share};

/// The rows in a block of A: a multiple of every micro-kernel's.
const ROWS: usize = 192;
/// The fewest columns that a block of A is packed for.
const LEAST_COLUMNS: usize = 10 * COLUMN_UNIT;
/// Each thread's part of the panel.
pub(super) const BYTES_PER_THREAD: usize = BLOCK_B / 2;

/// Whether a product with an m x n result has enough work between its barriers.
pub(super) fn is_worthwhile([m, n]: [usize; 2], threads: usize) -> bool {
    m >= 2 * ROWS && m * n >= 8 * threads * ROWS * LEAST_COLUMNS
}

/// Guided self-scheduling of the tiles of C: they get narrower towards the end, so that all threads finish
/// together.
struct Tiles {
    shape: [usize; 2],
    threads: usize,
    /// In units of [`LEAST_COLUMNS`], counted through the blocks of rows in turn.
    taken: AtomicUsize,
}

impl Tiles {
    fn next(&self) -> Option<[Range<usize>; 2]> {
        let [m, n] = self.shape;
        let across = n.div_ceil(LEAST_COLUMNS);
        let total = m.div_ceil(ROWS) * across;
        let units = |first: usize| (total - first).div_ceil(2 * self.threads).min(across - first % across);
        let first = self
            .taken
            .fetch_update(Relaxed, Relaxed, |first| (first < total).then(|| first + units(first)))
            .ok()?;
        let (row, col) = (first / across * ROWS, first % across * LEAST_COLUMNS);
        Some([row..m.min(row + ROWS), col..n.min(col + units(first) * LEAST_COLUMNS)])
    }
}

/// Computes `product` on all threads of `pool`. The panel is kept in `kept` for the next call.
pub(super) fn gemm<T: Scalar>(
    isa: Isa,
    pool: &ThreadPool,
    mut product: GemmArgs<'_, T>,
    kept: &mut Option<Pages>,
    progress: Progress<'_>,
) {
    let ([m, n, k], threads) = (product.shape(), pool.len());
    let column_bytes = k.min(KC / T::PARTS) * size_of::<T>();
    let widest = (threads * BYTES_PER_THREAD / column_bytes).min(n).next_multiple_of(COLUMN_UNIT);
    let panel = Pages::at_least(kept.take(), widest * column_bytes);
    let panel = &*kept.insert(panel);
    for cols in pieces(0..n, widest, COLUMN_UNIT) {
        for inner in pieces(0..k, KC / T::PARTS, 1) {
            let (width, depth) = (cols.len(), inner.len());
            let whole = product.part(0..m, cols.clone(), inner);
            let packed = |col: usize| panel.start().cast::<T>().wrapping_add(col * depth);
            let part = |rows: Range<usize>, cols: Range<usize>| {
                let (a, b) = (whole.a.part(rows.clone(), 0..depth), whole.b.part(0..depth, cols.clone()));
                // SAFETY: the threads take disjoint parts of C.
                GemmArgs::new(a, b, unsafe { whole.c.alias(rows, cols) }, whole.coeffs)
            };
            let pack = |thread: usize| {
                let units = share(width.div_ceil(COLUMN_UNIT), threads, thread);
                let [first, end] = [units.start, units.end].map(|unit| width.min(unit * COLUMN_UNIT));
                // SAFETY: the panel has room for `widest` columns, and the threads pack disjoint ones.
                unsafe { builtin::pack_only(isa, part(0..m, first..end), packed(first)) };
            };
            pool.run(threads, || pack(0), &pack);

            let tiles = Tiles { shape: [m, width], threads, taken: AtomicUsize::new(0) };
            let multiply = |progress: Progress<'_>| {
                while let Some([rows, cols]) = tiles.next() {
                    // SAFETY: the panel is complete, and a tile starts at a multiple of the unit.
                    unsafe {
                        builtin::gemm_with_packed_b(
                            isa,
                            part(rows, cols.clone()),
                            packed(cols.start),
                            progress,
                        )
                    };
                }
            };
            pool.run(threads, || multiply(progress), &|_| multiply(&mut || false));
        }
    }
}

#[test]
fn tiles_cover_the_matrix_and_end_narrow() {
    let (m, n) = (1000, 5001);
    let tiles = Tiles { shape: [m, n], threads: 3, taken: AtomicUsize::new(0) };
    let all: Vec<_> = std::iter::from_fn(|| tiles.next()).collect();
    assert_eq!(all[0], [0..ROWS, 0..n]);
    assert!(all[all.len() - 3..].iter().all(|[_, cols]| cols.len() <= LEAST_COLUMNS));
    let mut covered = vec![0u8; m * n];
    for [rows, cols] in all {
        for col in cols {
            covered[col * m..][rows.clone()].iter_mut().for_each(|times| *times += 1);
        }
    }
    assert!(covered.iter().all(|&times| times == 1));
}
