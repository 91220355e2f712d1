//! The collectives that move data, on teams and on active sets.

use allfold_coll::raw::{self, Call};
use allfold_core::{DataType, Result};
use allfold_shmem::Team;

use crate::teams::{ActiveSet, TeamHandle};
use crate::transfers::{bytes, strides};

#[inline(never)]
unsafe fn broadcast(team: &Team, to: *mut u8, from: *const u8, len: usize, root: i32) -> Result<()> {
    // SAFETY: the program's buffers have this length.
    unsafe { raw::run(team.communicator()?, Call::broadcast(from, to, len, DataType::U8, root as usize)) }
}

#[inline(never)]
unsafe fn all_gather(team: &Team, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
    // SAFETY: the program's source has this length, and its destination as much for each PE.
    unsafe { raw::run(team.communicator()?, Call::all_gather(from, to, len, DataType::U8)) }
}

/// `$size` is empty for a type.
macro_rules! on_teams {
    ($name:literal, $type:ty) => {
        on_teams!($name, "", $type);
    };
    ($name:literal, $size:literal, $type:ty) => {
        export! {
            ["shmem", $name, "_broadcast", $size] (team: TeamHandle, to: *mut u8, from: *const u8, count: usize, root: i32) -> i32 = |call| {
                team.run(call, size_of::<$type>(), |team| broadcast(team, to, from, bytes::<$type>(count), root))
            };
            ["shmem", $name, "_collect", $size] (team: TeamHandle, to: *mut u8, from: *const u8, count: usize) -> i32 = |call| {
                team.run(call, size_of::<$type>(), |team| team.collect(to, from, bytes::<$type>(count)))
            };
            ["shmem", $name, "_fcollect", $size] (team: TeamHandle, to: *mut u8, from: *const u8, count: usize) -> i32 = |call| {
                team.run(call, size_of::<$type>(), |team| all_gather(team, to, from, bytes::<$type>(count)))
            };
            ["shmem", $name, "_alltoall", $size] (team: TeamHandle, to: *mut u8, from: *const u8, count: usize) -> i32 = |call| {
                team.run(call, size_of::<$type>(), |team| team.all_to_all(to, from, strides::<$type>([1, 1], 1, count)))
            };
            ["shmem", $name, "_alltoalls", $size] (team: TeamHandle, to: *mut u8, from: *const u8, to_step: isize, from_step: isize, count: usize) -> i32 = |call| {
                team.run(call, size_of::<$type>(), |team| team.all_to_all(to, from, strides::<$type>([to_step, from_step], 1, count)))
            };
        }
    };
}

/// The work array, which comes last in C, is left out.
macro_rules! on_active_sets {
    ($size:literal, $type:ty) => {
        export! {
            ["shmem_broadcast", $size] (to: *mut u8, from: *const u8, count: usize, root: i32, start: i32, log_stride: i32, size: i32) = |call| {
                // Unlike a team's, this broadcast leaves the root's destination alone.
                let to = |team: &Team| if team.index() == root as usize { from.cast_mut() } else { to };
                ActiveSet(start, log_stride, size).run(call, size_of::<$type>(), |team| broadcast(team, to(team), from, bytes::<$type>(count), root))
            };
            ["shmem_collect", $size] (to: *mut u8, from: *const u8, count: usize, start: i32, log_stride: i32, size: i32) = |call| {
                ActiveSet(start, log_stride, size).run(call, size_of::<$type>(), |team| team.collect(to, from, bytes::<$type>(count)))
            };
            ["shmem_fcollect", $size] (to: *mut u8, from: *const u8, count: usize, start: i32, log_stride: i32, size: i32) = |call| {
                ActiveSet(start, log_stride, size).run(call, size_of::<$type>(), |team| all_gather(team, to, from, bytes::<$type>(count)))
            };
            ["shmem_alltoall", $size] (to: *mut u8, from: *const u8, count: usize, start: i32, log_stride: i32, size: i32) = |call| {
                ActiveSet(start, log_stride, size).run(call, size_of::<$type>(), |team| team.all_to_all(to, from, strides::<$type>([1, 1], 1, count)))
            };
            ["shmem_alltoalls", $size] (to: *mut u8, from: *const u8, to_step: isize, from_step: isize, count: usize, start: i32, log_stride: i32, size: i32) = |call| {
                ActiveSet(start, log_stride, size).run(call, size_of::<$type>(), |team| team.all_to_all(to, from, strides::<$type>([to_step, from_step], 1, count)))
            };
        }
    };
}

for_types!(on_teams: plain long_double);
on_teams!("", "mem", u8);
on_active_sets!("32", u32);
on_active_sets!("64", u64);
