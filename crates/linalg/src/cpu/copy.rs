//! Gathering, scattering, scaling and transposing, on one thread.

use std::ops::Range;

use super::simd::{Isa, prefetch};
use crate::Scalar;
use crate::backend::{Blend, Span};
use crate::view::{Op, Operand, View, ViewMut};

/// C = beta C, without reading C if beta = 0.
pub(super) fn scale<T: Scalar>(mut c: ViewMut<'_, T>, beta: T) {
    for col in 0..if beta == T::ONE { 0 } else { c.cols() } {
        match beta == T::ZERO {
            true => c.column(col).fill(T::ZERO),
            false => c.column(col).iter_mut().for_each(|value| *value = beta * *value),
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
    blend: Blend<T>,
) {
    let Blend { alpha, beta } = blend;
    let conjugates = from.op == Op::Adjoint && T::PARTS == 2;
    let scaled = move |new: T| alpha * if conjugates { new.conj() } else { new };
    if blend == Blend::REPLACE && !conjugates {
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
    isa.run(
        #[inline(always)]
        || {
            for col in cols {
                for index in 0..col.len {
                    let (new, old) = (from.view.column(col.from + index), to.column(col.to + index));
                    for row in rows {
                        // Short runs are over before the processor notices that they are streams.
                        if row.len <= 512 {
                            let next = from.view.at(row.from, col.from + index + 2);
                            let lines = (0..row.len).step_by(64 / size_of::<T>());
                            lines.for_each(|at| prefetch::<false>(next.wrapping_add(at)));
                        }
                        let (new, new_rest) = new[whole(row.from, row)].as_chunks::<8>();
                        let (old, old_rest) = old[whole(row.to, row)].as_chunks_mut::<8>();
                        for (&new, old) in new.iter().zip(old) {
                            (0..8).for_each(|at| put(new[at], &mut old[at]));
                        }
                        new_rest.iter().zip(old_rest).for_each(|(&new, old)| put(new, old));
                    }
                }
            }
        },
    );
}

/// Works in tiles that stay in the first-level cache, eight source columns at a time.
fn transpose<T: Scalar>(from: View<'_, T>, mut to: ViewMut<'_, T>, put: impl Fn(T, &mut T)) {
    const TILE: usize = 64;
    let (rows, cols) = (to.rows(), to.cols());
    for (first_col, first_row) in
        (0..cols).step_by(4 * TILE).flat_map(|col| (0..rows).step_by(TILE).map(move |row| (col, row)))
    {
        let last_row = rows.min(first_row + TILE);
        for row in (first_row..last_row).step_by(8) {
            for col in first_col..cols.min(first_col + 4 * TILE) {
                prefetch::<false>(from.at(col, row + 8 + col % 8));
                prefetch::<false>(to.at(row + 16, col));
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
                    next.iter().for_each(|column| prefetch::<false>(column.wrapping_add(8 * index)));
                    (*near, *far) = (*far, *near);
                }
                near_rest.swap_with_slice(far_rest);
            }
        },
    );
}
