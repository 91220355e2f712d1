//! The symmetric heap, and what is accessible.

use std::ptr::null_mut;

use crate::runtime::{on_all_pes, space};
use crate::state;
use crate::table::Name;
use crate::teams::TeamHandle;

fn allocate(call: Name, len: usize, alignment: usize, zeroed: bool) -> *mut u8 {
    if len == 0 {
        // There is no barrier then, but the call is still an error outside a job.
        space(call);
        return null_mut();
    }
    on_all_pes(call, |space| space.allocate(call, len, alignment, zeroed)).unwrap_or_default()
}

unsafe fn free(call: Name, block: *mut u8) {
    // The destructors of static objects may run after the finalisation that has freed everything.
    let finalised = state::live().is_none() && state::world().is_some();
    if !block.is_null() && !finalised {
        // SAFETY: the program has finished with the block.
        on_all_pes(call, |space| unsafe { space.free(call, block) });
    }
}

unsafe fn reallocate(call: Name, block: *mut u8, len: usize) -> *mut u8 {
    if block.is_null() {
        return allocate(call, len, 1, false);
    }
    if len == 0 {
        // SAFETY: a program that reallocates a block to no bytes has finished with it.
        unsafe { free(call, block) };
        return null_mut();
    }
    // SAFETY: the program has finished with the old address.
    on_all_pes(call, |space| unsafe { space.reallocate(call, block, len) }).unwrap_or_default()
}

export! {
    ["shmem_malloc"] (len: usize) -> *mut u8 = |call| allocate(call, len, 1, false);
    ["shmalloc"] (len: usize) -> *mut u8 = |call| allocate(call, len, 1, false);
    ["shmem_malloc_with_hints"] (len: usize, _hints: i64) -> *mut u8 = |call| allocate(call, len, 1, false);
    ["shmem_calloc"] (count: usize, len: usize) -> *mut u8 = |call| allocate(call, count.saturating_mul(len), 1, true);
    ["shmem_align"] (alignment: usize, len: usize) -> *mut u8 = |call| allocate(call, len, alignment, false);
    ["shmemalign"] (alignment: usize, len: usize) -> *mut u8 = |call| allocate(call, len, alignment, false);
    ["shmem_realloc"] (block: *mut u8, len: usize) -> *mut u8 = |call| reallocate(call, block, len);
    ["shrealloc"] (block: *mut u8, len: usize) -> *mut u8 = |call| reallocate(call, block, len);
    ["shmem_free"] (block: *mut u8) = |call| free(call, block);
    ["shfree"] (block: *mut u8) = |call| free(call, block);
    ["shmem_addr_accessible"] (address: *const u8, pe: i32) -> i32 = |call| space(call).is_accessible(address, pe as usize).into();
    ["shmem_ptr"] (address: *const u8, pe: i32) -> *mut u8 = |call| space(call).pointer(address, pe as usize).unwrap_or_default();
    ["shmem_team_ptr"] (team: TeamHandle, address: *const u8, pe: i32) -> *mut u8 = |call| {
        let rank = team.get(call).and_then(|team| team.members().rank(pe as usize));
        rank.and_then(|rank| space(call).pointer(address, rank)).unwrap_or_default()
    };
}
