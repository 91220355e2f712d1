//! OpenSHMEM's atomic memory operations.

use allfold_shmem::AmoOp::{self, Add, And, CompareSwap, Load, Or, Swap, Xor};
use allfold_shmem::{Atomic, Completion};
use bytemuck::Pod;

use crate::ending::OrEnd;
use crate::runtime::space;
use crate::table::Name;

/// # Safety
/// The program allows the word to change, as OpenSHMEM requires.
#[inline(never)]
pub(crate) unsafe fn apply<T: Pod>(word: *mut T, value: T, rank: usize, call: Name, update: AmoOp) {
    // SAFETY: the caller allows the word to change, and no old value is written.
    unsafe {
        space(call).atomic(call, word.cast(), Atomic::of(update, value, value), None, rank, Completion::None)
    }
    .or_end(call);
}

#[inline(never)]
unsafe fn fetch<T: Pod>(word: *mut T, value: T, expected: T, rank: usize, call: Name, update: AmoOp) -> T {
    let (atomic, mut old) = (Atomic::of(update, value, expected), T::zeroed());
    // SAFETY: the caller allows the word to change, and local completion means that `old` is written before
    // this returns.
    unsafe {
        space(call).atomic(call, word.cast(), atomic, Some((&raw mut old).cast()), rank, Completion::Local)
    }
    .or_end(call);
    old
}

#[inline(never)]
unsafe fn start_fetch<T: Pod>(
    old: *mut T,
    word: *mut T,
    [value, expected]: [T; 2],
    rank: usize,
    call: Name,
    update: AmoOp,
) {
    let atomic = Atomic::of(update, value, expected);
    // SAFETY: the program keeps `old` until its next quiet.
    unsafe { space(call).atomic(call, word.cast(), atomic, Some(old.cast()), rank, Completion::None) }
        .or_end(call);
}

/// Defines an operation that returns the old value, and its non-blocking form.
macro_rules! fetching {
    ($name:literal, $type:ty, $operation:literal ($($argument:ident),*) = $update:ident($value:expr, $expected:expr)) => {
        export_with_context! {
            [$name, "_atomic", $operation] (word: *mut $type $(, $argument: $type)*) -> $type = |call, rank| {
                fetch(word, $value, $expected, rank, call, $update)
            };
            [$name, "_atomic", $operation, "_nbi"] (old: *mut $type, word: *mut $type $(, $argument: $type)*) = |call, rank| {
                start_fetch(old, word, [$value, $expected], rank, call, $update)
            };
        }
    };
}

/// Defines an operation with an operand, in a fetching and a non-fetching form.
macro_rules! updating {
    ($name:literal, $type:ty, $plain:literal, $fetching:literal, $update:ident) => {
        fetching!($name, $type, $fetching (value) = $update(value, value));
        export_with_context! {
            [$name, "_atomic", $plain] (word: *mut $type, value: $type) = |call, rank| apply(word, value, rank, call, $update);
        }
    };
}

macro_rules! extended {
    ($name:literal, $type:ty) => {
        fetching!($name, $type, "_fetch"() = Load(Default::default(), Default::default()));
        updating!($name, $type, "_set", "_swap", Swap);
    };
}

macro_rules! standard {
    ($name:literal, $type:ty) => {
        fetching!($name, $type, "_compare_swap"(expected, value) = CompareSwap(value, expected));
        fetching!($name, $type, "_fetch_inc"() = Add(1, 0));
        updating!($name, $type, "_add", "_fetch_add", Add);
        export_with_context! {
            [$name, "_atomic_inc"] (word: *mut $type) = |call, rank| apply(word, 1, rank, call, Add);
        }
    };
}

macro_rules! bitwise {
    ($name:literal, $type:ty) => {
        updating!($name, $type, "_and", "_fetch_and", And);
        updating!($name, $type, "_or", "_fetch_or", Or);
        updating!($name, $type, "_xor", "_fetch_xor", Xor);
    };
}

macro_rules! deprecated_extended {
    ($name:literal, $type:ty) => {
        export! {
            ["shmem", $name, "_fetch"] (word: *mut $type, pe: i32) -> $type = |call| {
                fetch(word, Default::default(), Default::default(), pe as usize, call, Load)
            };
            ["shmem", $name, "_set"] (word: *mut $type, value: $type, pe: i32) = |call| apply(word, value, pe as usize, call, Swap);
            ["shmem", $name, "_swap"] (word: *mut $type, value: $type, pe: i32) -> $type = |call| fetch(word, value, value, pe as usize, call, Swap);
        }
    };
}

macro_rules! deprecated_standard {
    ($name:literal, $type:ty) => {
        export! {
            ["shmem", $name, "_cswap"] (word: *mut $type, expected: $type, value: $type, pe: i32) -> $type = |call| {
                fetch(word, value, expected, pe as usize, call, CompareSwap)
            };
            ["shmem", $name, "_fadd"] (word: *mut $type, value: $type, pe: i32) -> $type = |call| fetch(word, value, 0, pe as usize, call, Add);
            ["shmem", $name, "_finc"] (word: *mut $type, pe: i32) -> $type = |call| fetch(word, 1, 0, pe as usize, call, Add);
            ["shmem", $name, "_add"] (word: *mut $type, value: $type, pe: i32) = |call| apply(word, value, pe as usize, call, Add);
            ["shmem", $name, "_inc"] (word: *mut $type, pe: i32) = |call| apply(word, 1, pe as usize, call, Add);
        }
    };
}

for_types!(extended: atomic float);
for_types!(standard: atomic);
for_types!(bitwise: bitwise);
for_types!(deprecated_extended: atomic float);
for_types!(deprecated_standard: atomic);

export! {
    ["shmem_swap"] (word: *mut i64, value: i64, pe: i32) -> i64 = |call| fetch(word, value, value, pe as usize, call, Swap);
    ["shmem_signal_fetch"] (word: *mut u64) -> u64 = |call| {
        let own = space(call).world().rank();
        // Programs poll with this call, so it must make progress and notice failures.
        space(call).test(|| None::<()>).or_end(call);
        fetch(word, 0, 0, own, call, Load)
    };
}
