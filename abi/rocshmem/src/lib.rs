//! `librocshmem`: what the host's half of `<rocshmem/rocshmem.hpp>` calls. `host.hpp` declares it.
//!
//! The heap is on the calling thread's GPU, and in ordinary memory for a program that has no GPU runtime.

mod call_name;
mod ending;
mod host;
mod job;
mod modules;
mod rendezvous;
mod teams;

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use allfold_coll::{Communicator, UniqueId, raw};
use allfold_gpu_shmem::{Kind, Operation, State};

use ending::{or_end, status_of};
use job::Memory;
use modules::Install;
use rendezvous::{Gather, Rendezvous};
use teams::Split;

/// Defines C functions, whose bodies rely on the header for their pointers. A panic in one aborts.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("allfold_rocshmem_", stringify!($name)))]
            #[allow(unsafe_op_in_unsafe_fn, reason = "the body relies on the header for valid pointers")]
            unsafe extern "C" fn function($($argument: $type),*) $(-> $result)? $body
        };
    )*};
}

exports! {
    fn name_call(name: *const c_char) { call_name::set(name) }

    fn unique_id(id: *mut [u8; 128]) -> c_int {
        call_name::set_fixed(c"rocshmem_get_uniqueid");
        status_of(UniqueId::new().map(|made| id.write(made.to_bytes())))
    }

    fn start(layout: u32, rank: c_int, size: c_int, id: Option<&[u8; 128]>, gather: Option<Gather>, comm: *mut c_void) -> c_int {
        call_name::set_fixed(if id.is_some() { c"rocshmem_init_attr" } else { c"rocshmem_init" });
        status_of(Rendezvous::new(rank, size, id, gather, comm).and_then(|rendezvous| job::start(layout, &rendezvous)))
    }

    fn finalize() {
        call_name::set_fixed(c"rocshmem_finalize");
        or_end(job::finish())
    }

    fn exit(status: c_int) -> ! { ending::end_job(status) }
    fn state() -> *const State { job::state() }

    fn register_module(layout: u32, install: Install) {
        call_name::set_fixed(c"rocSHMEM");
        or_end(modules::check_layout(layout).map(|()| modules::register(install)))
    }

    fn unregister_module(install: Install) { modules::unregister(install) }

    fn install(module: *mut c_void, stream: *mut c_void) -> c_int {
        call_name::set_fixed(c"rocshmem_hipmodule_init");
        status_of(job::with(|job| job.gpu()?.install(module, stream)))
    }

    fn allocate(bytes: usize, alignment: usize, zeroed: bool) -> *mut u8 {
        if bytes == 0 || !alignment.is_power_of_two() {
            return null_mut();
        }
        let block = job::on_all_pes(|memory| match memory {
            Memory::Host(space) => space.allocate(call_name::current(), bytes, alignment, zeroed),
            Memory::Gpu(space) => Ok(space.allocate(bytes, alignment, zeroed)?.map(|address| address as *mut u8)),
        });
        or_end(block).unwrap_or(null_mut())
    }

    fn free(block: *mut u8) {
        if !block.is_null() {
            or_end(job::on_all_pes(|memory| match memory {
                Memory::Host(space) => space.free(call_name::current(), block),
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
        team.write(0);
        match or_end(job::with(|job| job.split(parent, [start, stride, size].map(i64::from)))) {
            Split::Member(handle) => team.write(handle),
            Split::NotAMember => {}
            Split::Refused(cause) => return status_of(Err(cause)),
        }
        status_of(Ok(()))
    }

    fn destroy(team: u64) { or_end(job::with(|job| job.teams.destroy(team))) }

    fn call(operation: &Operation) {
        or_end(job::with(|job| match (&job.memory, operation.kind) {
            // The host's barriers do not use a team's sync area, since kernels may be using it.
            (_, Kind::Sync) => job.teams.collective(operation.team, 1, Communicator::barrier),
            (_, Kind::Barrier) => job.quiet().and_then(|()| job.teams.collective(operation.team, 1, Communicator::barrier)),
            (Memory::Host(space), _) => host::run(space, &job.teams, operation),
            (Memory::Gpu(space), _) => job.check_team(operation).and_then(|()| ending::on_kernels(|| space.call(operation))),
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
        let (engine, writers) = or_end(job::with(|job| Ok((raw::engine(&job.world).clone(), job.writers()))));
        or_end(engine.wait_until(call_name::current(), writers, || ready(argument)))
    }

    fn fence() {
        or_end(job::with(|job| {
            raw::engine(&job.world).fence();
            Ok(())
        }))
    }

    fn progress_or_yield() { or_end(job::with(|job| raw::engine(&job.world).progress_or_yield())) }
}
