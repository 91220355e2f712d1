//! The process's one runtime, and whether it is between initialisation and finalisation.

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, OnceLock};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_core::sync::lock;
use allfold_shmem::{SymmetricMemory, ending};

use crate::table::Name;
use crate::team_table::Teams;

pub(crate) struct Runtime {
    pub space: SymmetricMemory,
    pub teams: Teams,
}

/// Made by the first initialisation, and kept for any that follow the last finalisation.
static RUNTIME: OnceLock<Runtime> = OnceLock::new();
/// Points to `RUNTIME` between initialisation and finalisation, and is null otherwise.
static LIVE: AtomicPtr<Runtime> = AtomicPtr::new(null_mut());
/// Initialisations that have not been finalised.
static DEPTH: Mutex<usize> = Mutex::new(0);

/// The runtime, between initialisation and finalisation.
#[inline(always)]
pub(crate) fn live() -> Option<&'static Runtime> {
    // SAFETY: it is null or leads to `RUNTIME`. Pairs with the Release in `initialise`.
    unsafe { LIVE.load(Acquire).as_ref() }
}

/// The runtime, from the first initialisation on.
pub(crate) fn initialised() -> Option<&'static Runtime> {
    RUNTIME.get()
}

/// The job, from the first initialisation on.
pub(crate) fn world() -> Option<&'static Communicator> {
    RUNTIME.get().map(|runtime| runtime.space.world())
}

/// Counts one initialisation. The first calls `start`.
pub(crate) fn initialise(start: impl FnOnce() -> Runtime) -> &'static Runtime {
    let mut depth = lock(&DEPTH);
    let runtime = RUNTIME.get_or_init(start);
    // Pairs with the Acquire in `live`.
    LIVE.store(std::ptr::from_ref(runtime).cast_mut(), Release);
    *depth += 1;
    runtime
}

/// Undoes one initialisation. The last frees the heap.
pub(crate) fn finalise(call: Name) -> Result<()> {
    if let Some(runtime) = undo(call, 1)? {
        // SAFETY: all PEs have completed their accesses, and finalising frees the heap.
        unsafe { runtime.space.free_all() };
    }
    Ok(())
}

/// Undoes every initialisation. The heap stays, since exit handlers that are yet to run may read it.
pub(crate) fn finalise_at_exit(call: Name) -> Result<()> {
    undo(call, usize::MAX).map(drop)
}

/// Undoes up to `count` initialisations, and passes a barrier. Returns the runtime if none is left.
fn undo(call: Name, count: usize) -> Result<Option<&'static Runtime>> {
    let Some(runtime) = live().filter(|_| !ending::has_begun()) else { return Ok(None) };
    let mut depth = lock(&DEPTH);
    *depth = depth.saturating_sub(count);
    let is_last = *depth == 0;
    if is_last {
        // Once any PE has passed the barrier, it may exit in any way, and that must not end this PE.
        LIVE.store(null_mut(), Release);
    }
    drop(depth);
    let _call = raw::api_call(runtime.space.world(), call);
    if !is_last {
        runtime.space.barrier(call)?;
        return Ok(None);
    }
    runtime.space.final_barrier(call)?;
    runtime.teams.splits().clear();
    Ok(Some(runtime))
}
