//! Gathering, scattering, scaling and transposing, on one thread.

use std::ops::Range;

use allfold_core::prefetch;

use super::simd::{Isa, zero_nontemporal};
use crate::Scalar;
use crate::backend::{AlphaBeta, Span};
use crate::view::{Op, Operand, View, ViewMut};

/// How many columns are copied at once, so that their TLB misses overlap.
const COLUMNS_AT_ONCE: usize = 4;
/// A run of this many elements is long enough for the hardware prefetcher.
const LONG: usize = 4096;

/// C = 0 with non-temporal stores, for a matrix that is too large for the cache.
pub(super) fn clear<T: Scalar>(mut c: ViewMut<'_, T>) {
    for col in 0..c.cols() {
        zero_nontemporal(bytemuck::cast_slice_mut(c.column(col)));
    }
}

/// C = beta C, without reading C if beta = 0.
pub(super) fn scale<T: Scalar>(mut c: ViewMut<'_, T>, beta: T) {
    if beta == T::ONE {
        return;
    }
    for col in 0..c.cols() {
        if beta == T::ZERO {
            c.column(col).fill(T::ZERO);
        } else {
            for value in c.column(col) {
                *value = beta * *value;
            }
        }
    }
}

/// The parts of `spans` whose targets lie in `window`, with the targets counted from its start.
pub(super) fn clip(spans: &[Span], window: Range<usize>) -> Vec<Span> {
    let clipped = spans.iter().filter_map(|span| {
        let (start, end) = (span.to.max(window.start), (span.to + span.len).min(window.end));
        let len = end.checked_sub(start).filter(|&len| len > 0)?;
        Some(Span { from: span.from + start - span.to, to: start - window.start, len })
    });
    clipped.collect()
}

/// See [`crate::backend::Backend::copy`].
pub(super) fn copy<T: Scalar>(
    isa: Isa,
    from: Operand<'_, T>,
    to: ViewMut<'_, T>,
    spans: [&[Span]; 2],
    coeffs: AlphaBeta<T>,
) {
    let AlphaBeta { alpha, beta } = coeffs;
    let conjugates = from.op == Op::Adjoint && T::PARTS == 2;
    let scaled = move |new: T| alpha * if conjugates { new.conj() } else { new };
    if coeffs == AlphaBeta::REPLACE && !conjugates {
        combine(isa, from, to, spans, |new, old| *old = new);
    } else if beta == T::ZERO {
        combine(isa, from, to, spans, |new, old| *old = scaled(new));
    } else {
        combine(isa, from, to, spans, |new, old| *old = scaled(new) + beta * *old);
    }
}

fn combine<T: Scalar>(
    isa: Isa,
    from: Operand<'_, T>,
    mut to: ViewMut<'_, T>,
    [rows, cols]: [&[Span]; 2],
    put: impl Fn(T, &mut T),
) {
    let whole = |start: usize, span: &Span| start..start + span.len;
    if from.op != Op::None {
        for col in cols {
            for row in rows {
                let from = from.part(whole(row.from, row), whole(col.from, col));
                transpose(from.view, to.part(whole(row.to, row), whole(col.to, col)), &put);
            }
        }
        return;
    }
    assert!(rows.iter().all(|row| row.from + row.len <= from.view.rows() && row.to + row.len <= to.rows()));
    isa.run(
        #[inline(always)]
        || {
            for col in cols {
                let from = from.view.part(0..from.view.rows(), whole(col.from, col));
                let mut to = to.part(0..to.rows(), whole(col.to, col));
                if let [row @ Span { len: LONG.., .. }] = rows {
                    for col in 0..col.len {
                        let (new, old) =
                            (&from.column(col)[whole(row.from, row)], &mut to.column(col)[row.to..]);
                        for (&new, old) in new.iter().zip(old) {
                            put(new, old);
                        }
                    }
                    continue;
                }
                let grouped = col.len / COLUMNS_AT_ONCE * COLUMNS_AT_ONCE;
                // SAFETY: the assertion above checked the rows, and both parts have `col.len` columns.
                unsafe {
                    for first in (0..grouped).step_by(COLUMNS_AT_ONCE) {
                        combine_columns::<T, COLUMNS_AT_ONCE>(from, &to, first, rows, &put);
                    }
                    for first in grouped..col.len {
                        combine_columns::<T, 1>(from, &to, first, rows, &put);
                    }
                }
            }
        },
    );
}

/// Copies `COUNT` columns side by side. Each is often a short run in a page of its own, which the hardware
/// does not prefetch. So this prefetches the next columns, and touches the TLB entries of those after them.
///
/// # Safety
/// Both matrices must have `COUNT` columns from `first` on, and all of `rows`. They must not overlap.
#[inline(always)]
unsafe fn combine_columns<T: Scalar, const COUNT: usize>(
    from: View<'_, T>,
    to: &ViewMut<'_, T>,
    first: usize,
    rows: &[Span],
    put: &impl Fn(T, &mut T),
) {
    let (stride, cols) = (from.stride(), first..first + COUNT);
    if let Some((top, bottom)) = rows.first().zip(rows.last()) {
        for col in cols.clone() {
            prefetch::to_l2(from.at(top.from, col + 2 * COUNT));
            prefetch::to_l2(from.at(bottom.from + bottom.len.saturating_sub(1), col + 2 * COUNT));
        }
    }
    for row in rows {
        let (new, old, chunked) = (from.at(row.from, first), to.at(row.to, first), row.len / 8 * 8);
        let ends = |at: usize, col: usize| {
            (new.wrapping_add(at + col * stride), old.wrapping_add(at + col * to.stride()))
        };
        for at in (0..chunked).step_by(8) {
            for col in 0..COUNT {
                let (new, old) = ends(at, col);
                prefetch::to_l2(new.wrapping_add(COUNT * stride));
                // SAFETY: these eight elements lie within `row`, which both matrices have.
                let (new, old) = unsafe { (*new.cast::<[T; 8]>(), &mut *old.cast::<[T; 8]>()) };
                for at in 0..8 {
                    put(new[at], &mut old[at]);
                }
            }
        }
        for at in chunked..row.len {
            for col in 0..COUNT {
                let (new, old) = ends(at, col);
                // SAFETY: this element lies within `row`, which both matrices have.
                unsafe { put(*new, &mut *old) };
            }
        }
    }
}

/// Works in tiles that stay in the first-level cache, eight source columns at a time.
fn transpose<T: Scalar>(from: View<'_, T>, mut to: ViewMut<'_, T>, put: impl Fn(T, &mut T)) {
    const TILE: [usize; 2] = [32, 256];
    let (rows, cols) = (to.rows(), to.cols());
    for (first_col, first_row) in
        (0..cols).step_by(TILE[1]).flat_map(|col| (0..rows).step_by(TILE[0]).map(move |row| (col, row)))
    {
        let last_row = rows.min(first_row + TILE[0]);
        for row in (first_row..last_row).step_by(8) {
            for col in first_col..cols.min(first_col + TILE[1]) {
                prefetch::to_l2(from.at(col, row + 8 + col % 8));
                prefetch::to_l2(to.at(row + 16, col));
                let old = &mut to.column(col)[row..last_row.min(row + 8)];
                // SAFETY: `from` has the transposed shape of `to`.
                let new = |at: usize| unsafe { *from.at(col, row + at) };
                match <&mut [T; 8]>::try_from(&mut *old) {
                    Ok(old) => (0..8).for_each(|at| put(new(at), &mut old[at])),
                    Err(_) => old.iter_mut().enumerate().for_each(|(at, old)| put(new(at), old)),
                }
            }
        }
    }
}

/// Swaps column `j` with column `partners[j]`, which is not to its left, for each `j` in turn.
pub(super) fn swap_columns<T: Scalar>(isa: Isa, mut x: ViewMut<'_, T>, partners: &[usize]) {
    isa.run(
        #[inline(always)]
        || {
            for (col, &partner) in partners.iter().enumerate().filter(|(col, partner)| col != *partner) {
                let next = partners
                    .get(col + 1)
                    .map_or([x.at(0, col); 2], |&next| [x.at(0, col + 1), x.at(0, next)]);
                let (mut left, mut right) = x.reborrow().split_cols(partner);
                let (near, near_rest) = left.column(col).as_chunks_mut::<8>();
                let (far, far_rest) = right.column(0).as_chunks_mut::<8>();
                for (index, (near, far)) in near.iter_mut().zip(far).enumerate() {
                    for column in next.iter() {
                        prefetch::to_l2(column.wrapping_add(8 * index));
                    }
                    (*near, *far) = (*far, *near);
                }
                near_rest.swap_with_slice(far_rest);
            }
        },
    );
}
