//! Puts and gets.
//!
//! Every `unsafe` block here relies on the caller's pointers being what OpenSHMEM requires.

use std::mem::MaybeUninit;

use allfold_core::error;

use allfold_shmem::{AmoOp, Atomic, Completion, Strides};

use crate::ending::{OrEnd, fail};
use crate::runtime::space;
use crate::table::Name;

/// Bytes in `count` elements. Too many are refused later, as not symmetric.
#[inline(always)]
pub(crate) fn bytes<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>())
}

/// Strides and blocks that are given in elements.
#[inline(always)]
pub(crate) fn strides<T>([to, from]: [isize; 2], count: usize, blocks: usize) -> Strides {
    let width = size_of::<T>() as isize;
    Strides { to: to.saturating_mul(width), from: from.saturating_mul(width), len: bytes::<T>(count), blocks }
}

#[inline(never)]
unsafe fn put(to: *mut u8, from: *const u8, len: usize, rank: usize, call: Name, completion: Completion) {
    // SAFETY: OpenSHMEM requires the source to stay readable until the put completes. The target is checked.
    unsafe { space(call).put(call, to, from, len, rank, completion) }.or_end(call);
}

#[inline(never)]
unsafe fn get(to: *mut u8, from: *const u8, len: usize, rank: usize, call: Name, completion: Completion) {
    // SAFETY: OpenSHMEM requires the destination to stay writable until the get completes. The source is
    // checked.
    unsafe { space(call).get(call, to, from, len, rank, completion) }.or_end(call);
}

#[inline(never)]
unsafe fn put_one<T>(to: *mut T, value: T, rank: usize, call: Name) {
    // SAFETY: local completion means that `value` is read before this returns. The target is checked.
    unsafe {
        space(call).put(call, to.cast(), (&raw const value).cast(), size_of::<T>(), rank, Completion::Local)
    }
    .or_end(call);
}

#[inline(never)]
unsafe fn get_one<T>(from: *const T, rank: usize, call: Name) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: local completion means that `value` is written before this returns. The source is checked.
    unsafe {
        space(call)
            .get(call, value.as_mut_ptr().cast(), from.cast(), size_of::<T>(), rank, Completion::Local)
            .or_end(call);
        value.assume_init()
    }
}

#[inline(never)]
unsafe fn put_strided(to: *mut u8, from: *const u8, strides: Strides, rank: usize, call: Name) {
    // SAFETY: OpenSHMEM requires every block of the source to be readable. The target is checked.
    unsafe { space(call).put_strided(call, to, from, strides, rank) }.or_end(call);
}

#[inline(never)]
unsafe fn get_strided(to: *mut u8, from: *const u8, strides: Strides, rank: usize, call: Name) {
    // SAFETY: OpenSHMEM requires every block of the destination to be writable. The source is checked.
    unsafe { space(call).get_strided(call, to, from, strides, rank) }.or_end(call);
}

/// Updates a signal. An atomic is ordered after earlier puts to the same PE, so no fence is needed.
#[inline(never)]
unsafe fn signal(word: *mut u64, value: u64, operator: i32, rank: usize, call: Name, completion: Completion) {
    let Some(&update) = [AmoOp::Swap, AmoOp::Add].get(operator as usize) else {
        fail(call, &error!(InvalidArgument, "{operator} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD"));
    };
    // SAFETY: OpenSHMEM allows a signal word to change at any time.
    unsafe {
        space(call).atomic(call, word.cast(), Atomic::of(update, value, value), None, rank, completion)
    }
    .or_end(call);
}

/// `$size` is empty for a type, and otherwise a number of bits or "mem".
macro_rules! contiguous {
    ($name:literal, $size:literal, $type:ty) => {
        contiguous!($name, $size, $type, "", Local);
        contiguous!($name, $size, $type, "_nbi", None);
    };
    ($name:literal, $size:literal, $type:ty, $nbi:literal, $completion:ident) => {
        export_with_context! {
            [$name, "_put", $size, $nbi] (to: *mut u8, from: *const u8, count: usize) = |call, rank| {
                put(to, from, bytes::<$type>(count), rank, call, Completion::$completion)
            };
            [$name, "_get", $size, $nbi] (to: *mut u8, from: *const u8, count: usize) = |call, rank| {
                get(to, from, bytes::<$type>(count), rank, call, Completion::$completion)
            };
            [$name, "_put", $size, "_signal", $nbi] (to: *mut u8, from: *const u8, count: usize, word: *mut u64, value: u64, operator: i32) = |call, rank| {
                put(to, from, bytes::<$type>(count), rank, call, Completion::$completion);
                signal(word, value, operator, rank, call, Completion::$completion)
            };
        }
    };
}

macro_rules! arrays {
    ($name:literal, $type:ty) => {
        arrays!($name, "", $type);
    };
    ($name:literal, $size:literal, $type:ty) => {
        contiguous!($name, $size, $type);
        arrays!($name, $size, $type, "put", put_strided);
        arrays!($name, $size, $type, "get", get_strided);
    };
    ($name:literal, $size:literal, $type:ty, $verb:literal, $copy:ident) => {
        export_with_context! {
            [$name, "_i", $verb, $size] (to: *mut u8, from: *const u8, to_step: isize, from_step: isize, count: usize) = |call, rank| {
                $copy(to, from, strides::<$type>([to_step, from_step], 1, count), rank, call)
            };
            [$name, "_ib", $verb, $size] (to: *mut u8, from: *const u8, to_step: isize, from_step: isize, count: usize, blocks: usize) = |call, rank| {
                $copy(to, from, strides::<$type>([to_step, from_step], count, blocks), rank, call)
            };
        }
    };
}

macro_rules! elements {
    ($name:literal, $type:ty) => {
        export_with_context! {
            [$name, "_p"] (to: *mut $type, value: $type) = |call, rank| put_one(to, value, rank, call);
            [$name, "_g"] (from: *const $type) -> $type = |call, rank| get_one(from, rank, call);
        }
    };
}

for_types!(arrays: plain long_double);
for_types!(elements: plain);
contiguous!("", "mem", u8);
arrays!("", "8", u8);
arrays!("", "16", u16);
arrays!("", "32", u32);
arrays!("", "64", u64);
arrays!("", "128", u128);

export_with_context! {
    ["_signal_set"] (word: *mut u64, value: u64) = |call, rank| signal(word, value, 0, rank, call, Completion::Local);
    ["_signal_add"] (word: *mut u64, value: u64) = |call, rank| signal(word, value, 1, rank, call, Completion::Local);
}
