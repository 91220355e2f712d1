//! The symmetric heap, and what is accessible.

use std::ptr::null_mut;

use crate::runtime::{self, on_all_pes, space};
use crate::table::Name;
use crate::teams::TeamHandle;

fn allocate(call: Name, len: usize, alignment: usize, zeroed: bool) -> *mut u8 {
    match (space(call), len) {
        (_, 0) => null_mut(),
        _ => on_all_pes(call, |space| space.allocate(call, len, alignment, zeroed)).unwrap_or_default(),
    }
}

unsafe fn free(call: Name, block: *mut u8) {
    // The destructors of static objects may run after the finalisation that has freed everything.
    let finalised = runtime::live().is_none() && runtime::world().is_some();
    if !block.is_null() && !finalised {
        // SAFETY: the program has finished with the block.
        on_all_pes(call, |space| unsafe { space.free(call, block) });
    }
}

unsafe fn reallocate(call: Name, block: *mut u8, len: usize) -> *mut u8 {
    // SAFETY: the program has finished with the old address.
    unsafe {
        match len {
            _ if block.is_null() => allocate(call, len, 1, false),
            0 => (free(call, block), null_mut()).1,
            _ => on_all_pes(call, |space| space.reallocate(call, block, len)).unwrap_or_default(),
        }
    }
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
