//! `librocshmem`: what the host's half of `<rocshmem/rocshmem.hpp>` calls. `host.hpp` declares it.
//!
//! The heap is on the calling thread's GPU, and in ordinary memory where there is none.

mod ending;
mod host;
mod job;
mod modules;
mod teams;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use allfold_coll::{UniqueId, raw};
use allfold_device_shmem::{Kind, Operation, State};

use ending::{or_end, status_of};
use job::{Gather, Memory};
use modules::Install;

/// Defines C functions, whose bodies rely on the header for their pointers. A panic in one aborts.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("allfold_rocshmem_", stringify!($name)))]
            #[allow(unsafe_op_in_unsafe_fn, reason = "the whole body rests on the caller's contract")]
            unsafe extern "C" fn function($($argument: $type),*) $(-> $result)? $body
        };
    )*};
}

exports! {
    fn unique_id(id: *mut [u8; 128]) -> c_int { status_of(UniqueId::new().map(|made| id.write(made.to_bytes()))) }

    fn start(layout: u32, rank: c_int, size: c_int, id: Option<&[u8; 128]>, gather: Option<Gather>, comm: *mut c_void) -> c_int {
        status_of(modules::check_layout(layout).and_then(|()| job::start(|| job::join(rank, size, id, gather, comm))))
    }

    fn finalize() { or_end(job::finish()) }
    fn exit(status: c_int) -> ! { ending::end_job(status) }
    fn state() -> *const State { job::state() }

    fn enlist(layout: u32, install: Install) { or_end(modules::check_layout(layout).map(|()| modules::enlist(install))) }
    fn delist(install: Install) { modules::delist(install) }
    fn install(module: *mut c_void, stream: *mut c_void) -> c_int {
        status_of(job::with(|job| job.gpu()?.install(module, stream)))
    }

    fn allocate(bytes: usize, alignment: usize, zeroed: bool) -> *mut u8 {
        if bytes == 0 || !alignment.is_power_of_two() {
            return null_mut();
        }
        let block = job::with(|job| match &job.memory {
            Memory::Host(space) => space.allocate("rocshmem_malloc", bytes, alignment, zeroed),
            Memory::Gpu(space) => Ok(space.allocate(bytes, alignment, zeroed)?.map(|address| address as *mut u8)),
        });
        or_end(block).unwrap_or(null_mut())
    }

    fn free(block: *mut u8) {
        if !block.is_null() {
            or_end(job::with(|job| match &job.memory {
                Memory::Host(space) => space.free("rocshmem_free", block),
                Memory::Gpu(space) => space.free(block as u64),
            }));
        }
    }

    fn pointer(at: *const u8, pe: c_int) -> *mut u8 {
        let found = job::with(|job| Ok(match &job.memory {
            Memory::Host(space) => space.pointer(at, pe as usize),
            Memory::Gpu(space) => space.pointer(at as u64, 0, pe as usize).map(|address| address as *mut u8),
        }));
        or_end(found).unwrap_or(null_mut())
    }

    fn split(parent: u64, start: c_int, stride: c_int, size: c_int, team: *mut u64) -> c_int {
        let made = or_end(job::with(|job| job.split(parent, [start, stride, size].map(i64::from))));
        team.write(*made.as_ref().unwrap_or(&0));
        status_of(made.map(drop))
    }

    fn destroy(team: u64) { or_end(job::with(|job| job.teams.destroy(team))) }

    fn call(operation: &Operation) {
        or_end(job::with(|job| match (&job.memory, operation.kind) {
            // The host's barriers leave a team's seat to the kernels, which may be using it.
            (_, Kind::Sync) => job.teams.get(operation.team)?.communicator()?.barrier(),
            (_, Kind::Barrier) => job.quiet().and_then(|()| job.teams.get(operation.team)?.communicator()?.barrier()),
            (Memory::Host(space), _) => host::run(space, &job.teams, operation),
            (Memory::Gpu(space), _) => job.check_team(operation).and_then(|()| space.call(operation)),
        }))
    }

    fn enqueue(operation: &Operation, stream: *mut c_void) {
        or_end(job::with(|job| match &job.memory {
            Memory::Host(space) => host::run(space, &job.teams, operation),
            Memory::Gpu(space) => job.check_team(operation).and_then(|()| space.enqueue(operation, stream)),
        }))
    }

    fn wait(ready: unsafe extern "C" fn(*mut c_void) -> bool, argument: *mut c_void) {
        // `ready` calls us, so the job must not stay locked.
        let engine = or_end(job::with(|job| Ok(raw::engine(&job.world).clone())));
        or_end(engine.wait_until("rocshmem_wait_until", allfold_shmem::Awaited::Unknown, || ready(argument)))
    }

    fn give_way() { or_end(job::with(|job| raw::engine(&job.world).give_way())) }
}
