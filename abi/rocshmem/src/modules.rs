//! The program's translation units, each of which has a copy of the state in its constant memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use allfold_core::sync::lock;
use allfold_core::{Result, ensure};
use allfold_gpu_shmem::{LAYOUT, State};

/// A function of the unit that writes its copy.
pub(crate) type Install = unsafe extern "C" fn(&State);

const LOADING: &str = "CUDA_MODULE_LOADING";

struct Unit {
    install: Install,
    /// Whether its copy is that of the current job.
    is_current: bool,
}

static UNITS: Mutex<Vec<Unit>> = Mutex::new(Vec::new());
static ANY_STALE: AtomicBool = AtomicBool::new(false);

fn units() -> MutexGuard<'static, Vec<Unit>> {
    lock(&UNITS)
}

pub(crate) fn check_layout(layout: u32) -> Result<()> {
    ensure!(
        layout == LAYOUT,
        Mismatch,
        "the program has version {layout} of rocshmem.hpp, but the library {LAYOUT}: compile it again"
    );
    Ok(())
}

/// Whether the launcher's variables suggest several nodes. CUDA's loading mode must be set before the job has
/// formed.
fn may_span_nodes() -> bool {
    let text = |name: &str| allfold_core::env::text(name);
    let pairs = [
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
        ("MPI_LOCALNRANKS", "PMI_SIZE"),
        ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ];
    pairs.iter().any(|(local, all)| text(local).is_some_and(|local| Some(local) != text(all)))
        || text("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes != "1")
        || text("ALLFOLD_TRANSPORT").is_some_and(|choice| choice.trim().eq_ignore_ascii_case("ucx"))
}

/// For a job on several nodes, where it was too late to load eagerly.
pub(crate) fn warn_of_lazy_loading() {
    allfold_core::warn!(
        target: "allfold",
        "set {LOADING}=EAGER: while CUDA loads a kernel behind one that waits for another node, requests are slow or stuck"
    );
}

/// Registers a unit. Its constructor calls this, perhaps before the GPU's runtime knows the unit, so its copy
/// is written later.
pub(crate) fn register(install: Install) {
    if may_span_nodes() && !allfold_core::env::is_set(LOADING) {
        // SAFETY: the program's constructors run before its threads.
        unsafe { std::env::set_var(LOADING, "EAGER") };
    }
    units().push(Unit { install, is_current: false });
    ANY_STALE.store(true, Relaxed);
}

pub(crate) fn unregister(install: Install) {
    units().retain(|unit| !std::ptr::fn_addr_eq(unit.install, install));
}

/// Whether the program has kernels that were compiled with the header.
pub(crate) fn any() -> bool {
    !units().is_empty()
}

/// Marks every copy as stale, since a new job has begun.
pub(crate) fn forget() {
    for unit in units().iter_mut() {
        unit.is_current = false;
    }
    ANY_STALE.store(true, Relaxed);
}

/// Writes `state` to the stale copies.
#[inline]
pub(crate) fn refresh(state: &State) {
    if ANY_STALE.load(Relaxed) {
        let mut units = units();
        ANY_STALE.store(false, Relaxed);
        for Unit { install, is_current } in units.iter_mut().filter(|unit| !unit.is_current) {
            // SAFETY: a unit unregisters before it is unloaded, so its function is still mapped.
            unsafe { install(state) };
            *is_current = true;
        }
    }
}
