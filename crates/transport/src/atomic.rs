//! Atomic memory operations (AMOs) on a word of a window.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;

/// The kind of an [`Atomic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are named for what they do")]
pub enum AmoOp {
    Load,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
}

/// An operation on an aligned word of 4 or 8 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The kind of operation.
    pub update: AmoOp,
    /// Whether the word has 8 bytes.
    pub wide: bool,
    /// The value that is stored or combined.
    pub operand: u64,
    /// The value that [`AmoOp::CompareSwap`] compares with.
    pub expected: u64,
}

impl Atomic {
    /// The operation on a word of type `T`, which has 4 or 8 bytes.
    #[inline(always)]
    pub fn of<T: Pod>(update: AmoOp, operand: T, expected: T) -> Self {
        const { assert!(matches!(size_of::<T>(), 4 | 8)) };
        let wide = size_of::<T>() == 8;
        let bits =
            |value: T| if wide { bytemuck::cast(value) } else { bytemuck::cast::<T, u32>(value).into() };
        Self { update, wide, operand: bits(operand), expected: bits(expected) }
    }

    /// Bytes in the word.
    #[inline]
    pub fn width(self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Applies the operation, and returns the old value. It has acquire and release ordering.
    ///
    /// # Safety
    /// `word` is aligned and writable.
    #[inline(always)]
    pub unsafe fn apply(self, word: *mut u8) -> u64 {
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the caller guarantees that the word is aligned and writable.
                let (word, operand) = (unsafe { <$atomic>::from_ptr(word.cast()) }, self.operand as _);
                match self.update {
                    AmoOp::Load => word.load(Acquire),
                    AmoOp::Swap => word.swap(operand, AcqRel),
                    AmoOp::CompareSwap => word
                        .compare_exchange(self.expected as _, operand, AcqRel, Acquire)
                        .unwrap_or_else(|old| old),
                    AmoOp::Add => word.fetch_add(operand, AcqRel),
                    AmoOp::And => word.fetch_and(operand, AcqRel),
                    AmoOp::Or => word.fetch_or(operand, AcqRel),
                    AmoOp::Xor => word.fetch_xor(operand, AcqRel),
                }
            }};
        }
        if self.wide { on!(AtomicU64) } else { on!(AtomicU32).into() }
    }

    pub(crate) fn encode(self) -> (u8, [u64; 2]) {
        ((self.update as u8) << 1 | u8::from(self.wide), [self.operand, self.expected])
    }

    pub(crate) fn decode(code: u8, [operand, expected]: [u64; 2]) -> Option<Self> {
        use AmoOp::{Add, And, CompareSwap, Load, Or, Swap, Xor};
        let update = *[Load, Swap, CompareSwap, Add, And, Or, Xor].get(usize::from(code >> 1))?;
        Some(Self { update, wide: code & 1 == 1, operand, expected })
    }
}
