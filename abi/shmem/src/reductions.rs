//! Reductions and scans, on teams and on active sets.

use allfold_coll::raw::{self, Call};
use allfold_core::ReduceOp::{self, And, Max, Min, Or, Product, Sum, Xor};
use allfold_core::reduce::{Operand, Reducer};
use allfold_core::{DataType, Element, Result, ensure};
use allfold_shmem::Prefix::{self, Exclusive, Inclusive, Whole};
use allfold_shmem::Team;

use crate::long_double::{self, LongDouble};
use crate::teams::{ActiveSet, TeamHandle};

trait Reducible {
    /// `None` for `long double`.
    const TYPE: Option<DataType>;
}

impl<T: Element> Reducible for T {
    const TYPE: Option<DataType> = Some(<T as Element>::TYPE);
}

impl Reducible for LongDouble {
    const TYPE: Option<DataType> = None;
}

/// What is reduced, and how.
type Kind = (Option<DataType>, ReduceOp, Prefix);

#[inline(never)]
unsafe fn reduce(
    team: &Team,
    to: *mut u8,
    from: *const u8,
    count: usize,
    (data_type, op, prefix): Kind,
) -> Result<()> {
    if let (Some(data_type), Whole) = (data_type, prefix) {
        // SAFETY: the program's buffers have `count` elements, and are the same or apart.
        return unsafe { raw::run(team.communicator()?, Call::all_reduce(from, to, count, data_type, op)) };
    }
    ensure!(count < 1 << 48, InvalidArgument, "a count of {count} is too large");
    let width = data_type.map_or(size_of::<LongDouble>(), DataType::size);
    let reducer = data_type.and_then(|data_type| Reducer::new(data_type, op, 1));
    let combine = |right: &mut [u8], left: &[u8]| {
        let (count, right) = (right.len() / width, right.as_mut_ptr());
        let operands = [left.as_ptr(), right].map(|data| Operand { data, partial: false });
        // SAFETY: both have `count` elements.
        unsafe {
            match reducer {
                Some(reducer) => reducer.combine(&operands, right, true, count),
                None => long_double::combine(right, left.as_ptr(), count, op as i32),
            }
        }
    };
    let mut data = vec![0; count * width];
    // SAFETY: the program's buffers have `count` elements.
    unsafe {
        from.copy_to(data.as_mut_ptr(), data.len());
        team.scan(&mut data, width, prefix, &combine)?;
        to.copy_from(data.as_ptr(), data.len());
    }
    Ok(())
}

macro_rules! on_teams {
    ($name:literal, $type:ty: $($operation:literal $op:ident $prefix:ident),*) => {
        export! {$(
            ["shmem", $name, $operation] (team: TeamHandle, to: *mut u8, from: *const u8, count: usize) -> i32 = |call| {
                team.run(call, 1, |team| reduce(team, to, from, count, (<$type as Reducible>::TYPE, $op, $prefix)))
            };
        )*}
    };
}

/// The two work arrays, which come last in C, are left out.
macro_rules! on_active_sets {
    ($name:literal, $type:ty: $($operation:literal $op:ident),*) => {
        export! {$(
            ["shmem", $name, $operation, "_to_all"] (to: *mut u8, from: *const u8, count: i32, start: i32, log_stride: i32, size: i32) = |call| {
                let kind = (<$type as Reducible>::TYPE, $op, Whole);
                ActiveSet(start, log_stride, size).run(call, 1, |team| reduce(team, to, from, count as usize, kind))
            };
        )*}
    };
}

macro_rules! sums {
    ($name:literal, $type:ty) => {
        on_teams!($name, $type: "_sum_reduce" Sum Whole, "_prod_reduce" Product Whole, "_sum_inscan" Sum Inclusive, "_sum_exscan" Sum Exclusive);
    };
}

macro_rules! extremes {
    ($name:literal, $type:ty) => {
        on_teams!($name, $type: "_min_reduce" Min Whole, "_max_reduce" Max Whole);
    };
}

macro_rules! masks {
    ($name:literal, $type:ty) => {
        on_teams!($name, $type: "_and_reduce" And Whole, "_or_reduce" Or Whole, "_xor_reduce" Xor Whole);
    };
}

macro_rules! deprecated_sums {
    ($name:literal, $type:ty) => {
        on_active_sets!($name, $type: "_sum" Sum, "_prod" Product);
    };
}

macro_rules! deprecated_extremes {
    ($name:literal, $type:ty) => {
        on_active_sets!($name, $type: "_min" Min, "_max" Max);
    };
}

macro_rules! deprecated_masks {
    ($name:literal, $type:ty) => {
        on_active_sets!($name, $type: "_and" And, "_or" Or, "_xor" Xor);
    };
}

for_types!(sums: plain long_double complex);
for_types!(extremes: plain long_double);
for_types!(masks: bitwise narrow size);
for_types!(deprecated_sums: signed short float long_double complex);
for_types!(deprecated_extremes: signed short float long_double);
for_types!(deprecated_masks: signed short);
