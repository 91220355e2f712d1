//! Initialisation, finalisation, and queries about the PE.

use std::ffi::c_char;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, ApiCallScope};
use allfold_core::{Result, error};
use allfold_shmem::{HeapSize, SymmetricMemory};

use crate::ending::{self, OrEnd};
use crate::state::{self, Runtime, live, world};
use crate::table::Name;
use crate::team_table::Teams;

const THREAD_MULTIPLE: i32 = 3;
const VERSION: [i32; 2] = [1, 6];

/// Runs before the program has started a thread or installed a fork handler.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        allfold_shmem::prepare_statics();
    }
    on_load
};

#[inline(always)]
pub(crate) fn runtime(call: Name) -> &'static Runtime {
    live().unwrap_or_else(|| too_early_or_late(call))
}

#[inline(always)]
pub(crate) fn space(call: Name) -> &'static SymmetricMemory {
    &runtime(call).space
}

/// Runs a collective of all PEs, under the name of the program's call. A failure ends the job.
#[inline(always)]
pub(crate) fn on_all_pes<T>(call: Name, body: impl FnOnce(&SymmetricMemory) -> Result<T>) -> T {
    let space = space(call);
    let _call = raw::api_call(space.world(), call);
    body(space).or_end(call)
}

#[cold]
fn too_early_or_late(call: Name) -> ! {
    let when = if world().is_some() { "after shmem_finalize" } else { "before shmem_init" };
    ending::fail(call, &error!(InvalidUsage, "called {when}"))
}

fn start() -> Result<Runtime> {
    let world = &Communicator::world()?;
    let size = HeapSize::negotiate(world, &["SHMEM_SYMMETRIC_SIZE", "SMA_SYMMETRIC_SIZE"])?;
    let mut space = SymmetricMemory::new(world, size)?;
    // SAFETY: the runtime is made once and kept.
    unsafe { space.share_statics() }?;
    announce(&space);
    ending::watch(world);
    Ok(Runtime { space, teams: Teams::new(world) })
}

/// Prints what the standard variables ask for.
fn announce(space: &SymmetricMemory) {
    let is_set =
        |name| ["SHMEM", "SMA"].iter().any(|prefix| allfold_core::env::is_set(&format!("{prefix}_{name}")));
    let (world, heap, [major, minor]) = (space.world(), space.heap(), VERSION);
    if world.rank() == 0 && (is_set("VERSION") || is_set("INFO")) {
        eprintln!("allfold {}, OpenSHMEM {major}.{minor}", env!("CARGO_PKG_VERSION"));
    }
    if world.rank() == 0 && is_set("INFO") {
        eprintln!(
            "SHMEM_SYMMETRIC_SIZE  bytes in each PE's heap, now {}\n\
             SHMEM_VERSION         if set, prints the version\n\
             SHMEM_INFO            if set, prints this\n\
             SHMEM_DEBUG           if set, prints each PE's host, heap and transports\n\
             ALLFOLD_TIMEOUT       seconds after which a wait for a late PE is an error",
            heap.size()
        );
    }
    if is_set("DEBUG") {
        let (host, transports) =
            (raw::topology(world).host_of(world.rank()), raw::engine(world).transports());
        eprintln!(
            "allfold: PE {} on {host} has its heap at {:p}, and uses {transports}",
            world.rank(),
            heap.own()
        );
    }
}

fn initialise(call: Name) {
    let _call = ApiCallScope::uncounted(call);
    state::initialise(|| start().or_end(call)).space.barrier(call).or_end(call);
}

fn job(call: Name) -> &'static Communicator {
    world().unwrap_or_else(|| too_early_or_late(call))
}

export! {
    ["shmem_init"] () = |call| initialise(call);
    ["start_pes"] (_pes: i32) = |call| if live().is_none() { initialise(call) };
    ["shmem_init_thread"] (_requested: i32, provided: Option<&mut i32>) -> i32 = |call| {
        initialise(call);
        if let Some(provided) = provided {
            *provided = THREAD_MULTIPLE;
        }
        0
    };
    ["shmem_query_thread"] (provided: *mut i32) = |_| provided.write(THREAD_MULTIPLE);
    ["shmem_query_initialized"] (initialised: *mut i32) = |_| initialised.write(live().is_some().into());
    ["shmem_finalize"] () = |call| state::finalise(call).or_end(call);
    ["shmem_global_exit"] (status: i32) -> ! = |_| ending::end_job(status);
    ["shmem_my_pe"] () -> i32 = |call| job(call).rank() as i32;
    ["_my_pe"] () -> i32 = |call| job(call).rank() as i32;
    ["shmem_n_pes"] () -> i32 = |call| job(call).size() as i32;
    ["_num_pes"] () -> i32 = |call| job(call).size() as i32;
    ["shmem_pe_accessible"] (pe: i32) -> i32 = |call| {
        state::initialised().unwrap_or_else(|| too_early_or_late(call)).space.has_same_executable(pe as usize).into()
    };
    ["shmem_info_get_version"] (major: *mut i32, minor: *mut i32) = |_| [*major, *minor] = VERSION;
    ["shmem_info_get_name"] (name: *mut c_char) = |_| _ = libc::strcpy(name, c"allfold".as_ptr());
    ["shmem_pcontrol"] (_level: i32) = |_| ();
}
