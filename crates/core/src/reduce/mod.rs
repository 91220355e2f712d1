//! Reductions in the fixed order, so that a result has the same bits however it was scheduled.
//!
//! `n` operands split at the largest power of two below `n`: six give `((0+1)+(2+3))+(4+5)`. An
//! operand may be the partial result of a whole subtree.

mod arithmetic;
mod float_mode;
mod kernels;
pub mod reference;

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::{DataType, ReduceOp};
use kernels::Kernels;

/// One input of [`Reducer::combine`].
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The first element, at any alignment.
    pub data: *const u8,
    /// Whether the elements are partial results, of the [accumulator](DataType::accumulator) type.
    pub partial: bool,
}

/// Bytes of accumulators worked on at once: a tree's worth of such blocks stays in L1.
const BLOCK: usize = 2048;
/// The block for a few elements. Entering a function probes each page of its stack frame, which for full blocks
/// takes longer than such a reduction.
const SHORT_BLOCK: usize = 64;
/// Blocks for the deepest tree: two a level, and one for sums that await rounding.
const DEPTH: usize = 2 * 16 + 2;

#[repr(align(64))]
struct Blocks<const BYTES: usize>([[u8; BYTES]; DEPTH]);

/// The loops for one type and operator, at this CPU's vector width.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    kernels: Kernels,
    element: usize,
    accumulator: usize,
    /// What an average divides by.
    divisor: Option<usize>,
}

impl Reducer {
    /// The reducer for a communicator of `ranks`, or `None` if `op` is not defined for the type.
    pub fn new(data_type: DataType, op: ReduceOp, ranks: usize) -> Option<Self> {
        Some(Self {
            kernels: Kernels::select(data_type, op)?,
            element: data_type.size(),
            accumulator: data_type.accumulator().size(),
            divisor: (op == ReduceOp::Average).then_some(ranks),
        })
    }

    /// Bytes in one element or, if `partial`, in one partial result.
    #[inline]
    pub fn width(&self, partial: bool) -> usize {
        if partial { self.accumulator } else { self.element }
    }

    /// Combines `count` elements of each operand into `out`: partial results, or with `finish`
    /// elements that have been averaged and rounded.
    ///
    /// # Safety
    /// There are 1 to 65536 operands, each readable for `count` of its elements. `out` is writable
    /// for `count` results, and overlaps an operand only exactly.
    #[inline]
    pub unsafe fn combine(&self, operands: &[Operand], out: *mut u8, finish: bool, count: usize) {
        // SAFETY: the caller guarantees these elements.
        unsafe { self.combine_part(operands, out, finish, 0..count) }
    }

    /// As [`combine`](Self::combine), for only these `elements` of each operand and of `out`.
    ///
    /// # Safety
    /// As for that, with a count of `elements.end`.
    #[inline]
    pub unsafe fn combine_part(
        &self,
        operands: &[Operand],
        out: *mut u8,
        finish: bool,
        elements: Range<usize>,
    ) {
        let (_ieee, count) = (float_mode::Ieee::enter(), elements.len());
        let only_combines = self.element == self.accumulator && self.divisor.is_none();
        match operands {
            _ if only_combines && matches!(operands.len(), 4 | 8 | 16) && elements.start == 0 => {
                // SAFETY: the operands and `out` are valid for these accumulators, and overlap only exactly.
                unsafe { (self.kernels.combine_tree)(operands, out, count) }
            }
            [a, b] if only_combines => {
                let start = elements.start * self.element;
                // SAFETY: both operands and `out` are valid for these accumulators, and overlap only exactly.
                unsafe { (self.kernels.combine)(a.data.add(start), b.data.add(start), out.add(start), count) }
            }
            // SAFETY: the operands and `out` are valid for these elements, and there are at most 65536
            // operands.
            _ => unsafe {
                if count * self.accumulator <= SHORT_BLOCK {
                    self.combine_in_blocks::<SHORT_BLOCK>(operands, out, finish, elements)
                } else {
                    self.combine_in_blocks::<BLOCK>(operands, out, finish, elements)
                }
            },
        }
    }

    #[inline(never)]
    unsafe fn combine_in_blocks<const BYTES: usize>(
        &self,
        operands: &[Operand],
        out: *mut u8,
        finish: bool,
        elements: Range<usize>,
    ) {
        let mut blocks = MaybeUninit::<Blocks<BYTES>>::uninit();
        // SAFETY: this only takes the field's address.
        let spare = unsafe { &raw mut (*blocks.as_mut_ptr()).0 }.cast::<u8>();
        let rounding = self.kernels.narrow.filter(|_| finish);
        let divisor = self.divisor.filter(|_| finish);
        let per_block = BYTES / self.accumulator;
        let mut first = elements.start;
        while first < elements.end {
            let length = per_block.min(elements.end - first);
            // SAFETY: elements `first..first + length` lie within every operand and `out`, and as
            // accumulators they fit one block of `spare`.
            unsafe {
                let out = out.add(first * self.width(!finish));
                let sums = if rounding.is_some() { spare } else { out };
                self.subtree::<BYTES>(operands, first, length, sums, spare.add(BYTES));
                if let Some(ranks) = divisor {
                    (self.kernels.divide)(sums, ranks, length);
                }
                if let Some(narrow) = rounding {
                    narrow(sums, out, length);
                }
            }
            first += length;
        }
    }

    /// Leaves the accumulators of `operands` in `out`, which it writes last, so that `out` may be
    /// an operand. Each level of the tree takes two blocks of `spare`.
    unsafe fn subtree<const BYTES: usize>(
        &self,
        operands: &[Operand],
        first: usize,
        length: usize,
        out: *mut u8,
        spare: *mut u8,
    ) {
        let is_accumulators = |operand: &Operand| operand.partial || self.kernels.widen.is_none();
        // Where the accumulators of `side` are: in the operand itself if possible, else in `block`.
        let accumulators = |side: &[Operand], block: *mut u8| match side {
            [only] if is_accumulators(only) => only.data.wrapping_add(first * self.accumulator),
            _ => {
                // SAFETY: the blocks after `block` are free, and there are two for each level.
                unsafe { self.subtree::<BYTES>(side, first, length, block, block.add(BYTES)) };
                block.cast_const()
            }
        };
        // SAFETY: `combine_in_blocks` has checked the range and provided the blocks.
        unsafe {
            match (operands, self.kernels.widen) {
                ([only], Some(widen)) if !only.partial => {
                    widen(only.data.add(first * self.element), out, length)
                }
                ([_], _) => std::ptr::copy(accumulators(operands, spare), out, length * self.accumulator),
                _ if matches!(operands.len(), 4 | 8 | 16) && operands.iter().all(is_accumulators) => {
                    let mut moved = [operands[0]; 16];
                    for (to, operand) in moved.iter_mut().zip(operands) {
                        to.data = operand.data.add(first * self.accumulator);
                    }
                    (self.kernels.combine_tree)(&moved[..operands.len()], out, length);
                }
                _ => {
                    let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
                    let (left, right) = (accumulators(left, spare), accumulators(right, spare.add(BYTES)));
                    (self.kernels.combine)(left, right, out, length);
                }
            }
        }
    }
}
