//! Fences, barriers and locks.

use crate::ending::OrEnd;
use crate::runtime::{on_all_pes, space};
use crate::teams::{ActiveSet, Context, TeamHandle};

export! {
    ["shmem_fence"] () = |call| space(call).fence();
    ["shmem_ctx_fence"] (_context: Context) = |call| space(call).fence();
    ["shmem_quiet"] () = |call| space(call).quiet(call).or_end(call);
    ["shmem_ctx_quiet"] (_context: Context) = |call| space(call).quiet(call).or_end(call);
    ["shmem_pe_quiet"] (_pes: *const i32, _count: usize) = |call| space(call).quiet(call).or_end(call);
    ["shmem_ctx_pe_quiet"] (_context: Context, _pes: *const i32, _count: usize) = |call| space(call).quiet(call).or_end(call);
    ["shmem_barrier_all"] () = |call| on_all_pes(call, |space| space.barrier(call));
    ["shmem_sync_all"] () = |call| on_all_pes(call, |space| space.world().barrier());
    ["shmem_team_sync"] (team: TeamHandle) -> i32 = |call| team.run(call, 1, |team| team.communicator()?.barrier());
    ["shmem_sync"] (start: i32, log_stride: i32, size: i32, _work: *mut i64) = |call| {
        ActiveSet(start, log_stride, size).run(call, 1, |team| team.communicator()?.barrier());
    };
    ["shmem_barrier"] (start: i32, log_stride: i32, size: i32, _work: *mut i64) = |call| {
        space(call).quiet(call).or_end(call);
        ActiveSet(start, log_stride, size).run(call, 1, |team| team.communicator()?.barrier());
    };
    ["shmem_set_lock"] (lock: *mut u8) = |call| space(call).lock(call, lock).or_end(call);
    ["shmem_test_lock"] (lock: *mut u8) -> i32 = |call| (!space(call).try_lock(call, lock).or_end(call)).into();
    ["shmem_clear_lock"] (lock: *mut u8) = |call| space(call).unlock(call, lock).or_end(call);
}
