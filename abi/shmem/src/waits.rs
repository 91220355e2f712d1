//! Waits and tests on a PE's own words.

use std::slice::from_raw_parts;

use allfold_core::error;
use allfold_shmem::{Comparison, Condition, Values};
use bytemuck::Pod;

use crate::ending::{OrEnd, fail};
use crate::runtime::space;
use crate::table::Name;

/// In the order of the `SHMEM_CMP_` constants.
const COMPARISONS: [Comparison; 6] = {
    use Comparison::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NotEqual};
    [Equal, NotEqual, Greater, GreaterOrEqual, Less, LessOrEqual]
};
const NOT_EQUAL: i32 = 1;

/// The variables of one wait or test call, and which of the two it is.
struct WaitSet<'a, T> {
    call: Name,
    waits: bool,
    condition: Condition<'a, T>,
}

/// # Safety
/// `values` is readable for `count` of them, unless that is 0.
unsafe fn each<'a, T>(values: *const T, count: usize) -> Values<'a, T> {
    // SAFETY: the caller guarantees `count` values, and a null pointer is avoided when there are none.
    Values::Each(if count == 0 { &[] } else { unsafe { from_raw_parts(values, count) } })
}

impl<'a, T: Pod + PartialOrd> WaitSet<'a, T> {
    /// # Safety
    /// `mask` is null, or readable for `count` entries.
    #[inline]
    unsafe fn new(
        call: Name,
        waits: bool,
        (words, count, mask): (*const T, usize, *const i32),
        comparison: i32,
        values: Values<'a, T>,
    ) -> Self {
        let Some(&comparison) = COMPARISONS.get(comparison as usize) else {
            fail(call, &error!(InvalidArgument, "{comparison} is not one of the SHMEM_CMP constants"));
        };
        // SAFETY: the mask is not null here, so the caller guarantees `count` entries.
        let mask = (!mask.is_null()).then(|| unsafe { from_raw_parts(mask, count) });
        Self {
            call,
            waits,
            condition: Condition::new(space(call), words, count, mask, comparison, values).or_end(call),
        }
    }

    #[inline(always)]
    fn find<R>(&self, look: impl FnMut() -> Option<R>) -> Option<R> {
        let (call, space) = (self.call, space(self.call));
        if self.waits { space.wait(call, look).map(Some) } else { space.test(look) }.or_end(call)
    }

    #[inline(never)]
    fn all(&self) -> i32 {
        let mut next = 0;
        self.find(|| self.condition.first_unmet(next).map(|unmet| next = unmet).xor(Some(())))
            .is_some()
            .into()
    }

    #[inline(never)]
    fn any(&self) -> usize {
        (!self.condition.is_empty())
            .then(|| self.find(|| self.condition.any_met()))
            .flatten()
            .unwrap_or(usize::MAX)
    }

    /// # Safety
    /// `indices` has room for as many as there are words.
    #[inline(never)]
    unsafe fn some(&self, indices: *mut usize) -> usize {
        let list = || {
            self.condition
                .met()
                .enumerate()
                // SAFETY: at most as many words meet the condition as there are words, and the caller has
                // room for those.
                .map(|(at, index)| unsafe { indices.add(at).write(index) })
                .count()
        };
        (!self.condition.is_empty())
            .then(|| self.find(|| Some(list()).filter(|&count| count > 0)))
            .flatten()
            .unwrap_or(0)
    }
}

#[inline(never)]
fn one<T: Pod + PartialOrd>(word: *const T, comparison: i32, value: T, call: Name, waits: bool) -> Option<T> {
    // SAFETY: there is no mask.
    let set =
        unsafe { WaitSet::new(call, waits, (word, 1, std::ptr::null()), comparison, Values::One(value)) };
    set.find(|| set.condition.holds(0))
}

/// Defines the calls on several variables. In C, `wait_until_all` returns nothing, and our result is ignored.
macro_rules! sets {
    ($name:literal, $type:ty, $verb:literal, $waits:literal, $vector:literal, |$value:ident: $value_type:ty, $count:ident| $values:expr) => {
        export! {
            ["shmem", $name, $verb, "_all", $vector] (words: *const $type, $count: usize, mask: *const i32, comparison: i32, $value: $value_type) -> i32 = |call| {
                WaitSet::new(call, $waits, (words, $count, mask), comparison, $values).all()
            };
            ["shmem", $name, $verb, "_any", $vector] (words: *const $type, $count: usize, mask: *const i32, comparison: i32, $value: $value_type) -> usize = |call| {
                WaitSet::new(call, $waits, (words, $count, mask), comparison, $values).any()
            };
            ["shmem", $name, $verb, "_some", $vector] (words: *const $type, $count: usize, indices: *mut usize, mask: *const i32, comparison: i32, $value: $value_type) -> usize = |call| {
                WaitSet::new(call, $waits, (words, $count, mask), comparison, $values).some(indices)
            };
        }
    };
    ($name:literal, $type:ty, $verb:literal, $waits:literal) => {
        sets!($name, $type, $verb, $waits, "", |value: $type, count| Values::One(value));
        sets!($name, $type, $verb, $waits, "_vector", |values: *const $type, count| each(values, count));
    };
}

macro_rules! waits {
    ($name:literal, $type:ty) => {
        sets!($name, $type, "_wait_until", true);
        sets!($name, $type, "_test", false);
        export! {
            ["shmem", $name, "_wait_until"] (word: *const $type, comparison: i32, value: $type) = |call| _ = one(word, comparison, value, call, true);
            ["shmem", $name, "_test"] (word: *const $type, comparison: i32, value: $type) -> i32 = |call| {
                one(word, comparison, value, call, false).is_some().into()
            };
        }
    };
}

macro_rules! deprecated {
    ($name:literal, $type:ty) => {
        export! {
            ["shmem", $name, "_wait"] (word: *const $type, value: $type) = |call| _ = one(word, NOT_EQUAL, value, call, true);
        }
    };
}

for_types!(waits: atomic short ushort);
for_types!(deprecated: signed short);
deprecated!("", i64);

export! {
    ["shmem_wait_until"] (word: *const i64, comparison: i32, value: i64) = |call| _ = one(word, comparison, value, call, true);
    ["shmem_signal_wait_until"] (word: *const u64, comparison: i32, value: u64) -> u64 = |call| {
        one(word, comparison, value, call, true).unwrap_or(value)
    };
}
