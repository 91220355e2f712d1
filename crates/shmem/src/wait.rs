//! `shmem_wait_until` and `shmem_test`: conditions on this rank's own symmetric variables.

use std::cell::Cell;
use std::sync::atomic::{Ordering::Acquire, fence};

use allfold_core::Result;
use allfold_engine::{Awaited, copy_untorn};
use bytemuck::Pod;

use crate::SymmetricMemory;

/// The comparison that [`Symmetric::wait_until`](crate::Symmetric::wait_until) waits for. The element is on
/// its left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Comparison {
    /// `==`
    Equal,
    /// `!=`
    NotEqual,
    /// `>`
    Greater,
    /// `>=`
    GreaterOrEqual,
    /// `<`
    Less,
    /// `<=`
    LessOrEqual,
}

/// What words are compared with.
#[derive(Clone, Copy, Debug)]
pub enum Values<'a, T> {
    /// All with the same.
    One(T),
    /// Each with its own.
    Each(&'a [T]),
}

/// A condition on each of some words of this rank.
pub struct Condition<'a, T> {
    words: *const T,
    count: usize,
    /// Words whose entry here is not zero are left out.
    mask: Option<&'a [i32]>,
    comparison: Comparison,
    values: Values<'a, T>,
}

impl<'a, T: Pod + PartialOrd> Condition<'a, T> {
    /// A condition on `count` symmetric words. Those whose entry in `mask` is not zero are ignored.
    #[inline]
    pub fn new(
        memory: &'a SymmetricMemory,
        words: *const T,
        count: usize,
        mask: Option<&'a [i32]>,
        comparison: Comparison,
        values: Values<'a, T>,
    ) -> Result<Self> {
        if count > 0 {
            memory.check(words.cast(), count.saturating_mul(size_of::<T>()))?;
        }
        Ok(Self { words, count, mask, comparison, values })
    }

    #[inline]
    fn counts(&self, index: usize) -> bool {
        self.mask.is_none_or(|mask| mask[index] == 0)
    }

    /// Whether every word is left out.
    pub fn is_empty(&self) -> bool {
        !(0..self.count).any(|index| self.counts(index))
    }

    /// The word at `index`, if it meets the condition now.
    #[inline(always)]
    pub fn holds(&self, index: usize) -> Option<T> {
        assert!(index < self.count);
        let mut word = T::zeroed();
        // SAFETY: `new` has checked that the word is in symmetric memory, which outlives `'a`.
        unsafe { copy_untorn(self.words.add(index).cast(), (&raw mut word).cast(), size_of::<T>()) };
        // Pairs with the Release in `SymmetricMemory::fence` and in `Atomic::apply`.
        fence(Acquire);
        let value = match self.values {
            Values::One(value) => value,
            Values::Each(values) => values[index],
        };
        let met = match self.comparison {
            Comparison::Equal => word == value,
            Comparison::NotEqual => word != value,
            Comparison::Greater => word > value,
            Comparison::GreaterOrEqual => word >= value,
            Comparison::Less => word < value,
            Comparison::LessOrEqual => word <= value,
        };
        met.then_some(word)
    }

    /// The first word from `start` on that does not meet it.
    pub fn first_unmet(&self, start: usize) -> Option<usize> {
        (start..self.count).find(|&index| self.counts(index) && self.holds(index).is_none())
    }

    /// The words that meet it.
    pub fn met(&self) -> impl Iterator<Item = usize> {
        (0..self.count).filter(|&index| self.counts(index) && self.holds(index).is_some())
    }

    /// Any word that meets the condition. The search starts at a random index, so that no word is starved.
    pub fn any_met(&self) -> Option<usize> {
        thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
        STATE.set(STATE.get().wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f));
        let start = (STATE.get() >> 33) as usize % self.count.max(1);
        (start..self.count).chain(0..start).find(|&index| self.counts(index) && self.holds(index).is_some())
    }
}

impl SymmetricMemory {
    /// Waits until `probe` finds something, or the job fails.
    #[inline(always)]
    pub fn wait<T>(&self, call: &str, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
        let mut found = None;
        self.engine.wait_until(call, Awaited::AnyRank, || {
            found = probe();
            found.is_some()
        })?;
        Ok(found.expect("the wait is over"))
    }

    /// Probes once. If nothing is found, it makes progress, because the caller is probably in a polling loop.
    #[inline]
    pub fn test<T>(&self, probe: impl FnOnce() -> Option<T>) -> Result<Option<T>> {
        probe().map_or_else(|| self.engine.progress_or_yield().map(|()| None), |found| Ok(Some(found)))
    }
}
