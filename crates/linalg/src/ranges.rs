//! Cutting a range of indices into pieces.

use std::ops::Range;

/// The `index`th of `parts` nearly equal pieces of `0..len`.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| len / parts * index + (len % parts).min(index);
    edge(index)..edge(index + 1)
}

/// `range` in the fewest nearly equal pieces of at most `limit`, a multiple of `unit`. All but the last
/// are multiples of `unit`.
pub(crate) fn pieces(range: Range<usize>, limit: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(limit).max(1);
    let (size, end) = (range.len().div_ceil(count).next_multiple_of(unit).max(1), range.end);
    range.step_by(size).map(move |start| start..end.min(start + size))
}
