//! Initialisation and finalisation. A process is in one job at a time.

use std::sync::{LazyLock, PoisonError, RwLock};

use allfold_bootstrap::{OobCollective, all_gather_result};
use allfold_coll::Communicator;
use allfold_coll::raw::{self, ApiCallScope};
use allfold_core::{DeviceChoice, Result, Settings, ensure, error, reword};
use allfold_gpu::{Gpu, Vendor, as_chosen_for_buffers};
use allfold_gpu_shmem::{Config, DeviceMemory, MOST_TEAMS, Operation, State};
use allfold_shmem::{Awaited, HeapSize, Members, SymmetricMemory, Team, check_same};

use crate::rendezvous::{Rendezvous, TIMEOUT};
use crate::teams::{Split, Teams, WORLD};
use crate::{call_name, ending, modules};

/// rocSHMEM's defaults.
const GPU_HEAP_BYTES: usize = 1 << 30;
const TEAMS: u64 = 40;
const HEAP_SIZE: &str = "ROCSHMEM_HEAP_SIZE";

pub(crate) enum Memory {
    Host(Box<SymmetricMemory>),
    Gpu(Box<DeviceMemory>),
}

pub(crate) struct Job {
    pub teams: Teams,
    pub memory: Memory,
    state: State,
    pub world: Communicator,
}

static JOB: RwLock<Option<Job>> = RwLock::new(None);

#[inline]
pub(crate) fn with<T>(work: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
    let job = JOB.read().unwrap_or_else(PoisonError::into_inner);
    let job = job.as_ref().ok_or_else(|| {
        error!(InvalidUsage, "a call came before rocshmem_init, or after rocshmem_finalize")
    })?;
    if let Memory::Gpu(_) = job.memory {
        modules::refresh(&job.state);
    }
    work(job)
}

/// Runs a collective of all PEs on the heap, under the name of the program's call.
pub(crate) fn on_all_pes<T>(work: impl FnOnce(&Memory) -> Result<T>) -> Result<T> {
    with(|job| job.teams.collective(WORLD, 1, |_| ending::on_kernels(|| work(&job.memory))))
}

/// The job's state, valid until the job ends. Outside a job it has the launcher's rank and size, by which
/// programs choose a GPU.
pub(crate) fn state() -> *const State {
    static LAUNCHED: LazyLock<State> = LazyLock::new(|| {
        let first =
            |names: [&str; 4]| names.iter().find_map(|name| allfold_core::env::text(name)?.parse().ok());
        let pe = first(["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"]).unwrap_or(0);
        let pes =
            first(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"]).unwrap_or(1);
        State::new(pe, pes, Members::all(0))
    });
    JOB.read().unwrap_or_else(PoisonError::into_inner).as_ref().map_or(&*LAUNCHED, |job| &job.state)
}

/// `layout` is the version of the program's headers.
pub(crate) fn start(layout: u32, rendezvous: &Rendezvous) -> Result<()> {
    ensure!(
        with(|_| Ok(())).is_err(),
        InvalidUsage,
        "rocSHMEM is running already: call rocshmem_finalize first"
    );
    let _call = ApiCallScope::uncounted(call_name::current());
    // The GPU is chosen first, since the network may load a GPU's runtime too.
    let prepare = || {
        modules::check_layout(layout)?;
        Ok((setting(TIMEOUT, 1..=u32::MAX.into())?, choose_gpu()?))
    };
    let (seconds, gpu) = prepare().inspect_err(|cause| rendezvous.refuse(cause))?;
    let world = &rendezvous.join(seconds)?;
    let (memory, teams) = init_heap(world, gpu).map_err(|cause| raw::oob(world).give_up(cause))?;
    let (state, kernels) = match &memory {
        Memory::Host(_) => (State::new(world.rank(), world.size(), Team::shared(world).members()), None),
        Memory::Gpu(space) => {
            let mps_context = gpu.filter(|&gpu| may_be_under_mps(gpu)).map(|gpu| gpu.context());
            (*space.state(), Some(ending::Kernels { release: space.release(), mps_context }))
        }
    };
    modules::forget();
    *JOB.write().unwrap_or_else(PoisonError::into_inner) =
        Some(Job { teams, memory, state, world: world.clone() });
    ending::watch(world, kernels, || with(Job::check));
    // Copying the state into the modules can wait for kernels, so no PE may start a kernel that waits for us
    // before that.
    with(|job| job.world.barrier())
}

/// `None` for a heap in ordinary memory, which a program that may have device pointers gets only by asking.
fn choose_gpu() -> Result<Option<Gpu>> {
    // nvcc links CUDA's runtime statically, so only the program's kernels show that it has one.
    if modules::any() && Settings::from_env()?.device == DeviceChoice::Auto {
        return Gpu::current().map(Some).map_err(|cause| {
            let advice = "For a heap in host memory, set ALLFOLD_DEVICE=cpu";
            reword(&cause, format!("the program has kernels, but allfold can use no GPU ({cause}). {advice}"))
        });
    }
    as_chosen_for_buffers(Gpu::current)
}

fn may_be_under_mps(gpu: Gpu) -> bool {
    let context = gpu.context();
    context.vendor() == Vendor::Cuda && !context.properties().is_ok_and(|properties| properties.time_sliced)
}

fn init_heap(world: &Communicator, gpu: Option<Gpu>) -> Result<(Memory, Teams)> {
    let teams = setting("ROCSHMEM_MAX_NUM_TEAMS", 1..=MOST_TEAMS as u64 - 2)?.unwrap_or(TEAMS) as usize + 2;
    check_same(
        world,
        ["use of a GPU (1) or of none (0)", "number of teams"],
        [gpu.is_some().into(), teams as i64],
    )?;
    let mut size = HeapSize::negotiate(world, &[HEAP_SIZE])?;
    let Some(gpu) = gpu else {
        return Ok((Memory::Host(Box::new(SymmetricMemory::new(world, size)?)), Teams::new(world, teams)));
    };
    let text = |name| allfold_core::env::text(name).unwrap_or_default().trim().to_ascii_lowercase();
    if all_gather_result(&raw::oob(world), Ok(text(HEAP_SIZE).is_empty()))?
        .into_iter()
        .all(|is_unset| is_unset)
    {
        size.bytes = GPU_HEAP_BYTES;
    }
    let contexts = setting("ROCSHMEM_MAX_NUM_CONTEXTS", 1..=i32::MAX as u64)?.unwrap_or(0) as u32;
    let space = DeviceMemory::new(
        world,
        gpu.context(),
        Config { size, teams, contexts, on_host: Settings::from_env()?.heap_on_host, holds_kernels: true },
    )?;
    if raw::topology(world).node_count() > 1 && gpu.context().loads_lazily() && world.rank() == 0 {
        modules::warn_of_lazy_loading();
    }
    Ok((Memory::Gpu(Box::new(space)), Teams::new(world, teams)))
}

/// A whole number in the variable `name`, if that is set.
fn setting(name: &str, allowed: std::ops::RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(text) = allfold_core::env::text(name) else { return Ok(None) };
    let (number, (least, most)) = (text.trim().parse().ok(), allowed.clone().into_inner());
    let fits = number.is_some_and(|number| allowed.contains(&number));
    ensure!(fits, InvalidArgument, "{name} is {text:?}, but must be a whole number from {least} to {most}");
    Ok(number)
}

pub(crate) fn finish() -> Result<()> {
    with(|job| {
        // A peer's kernel may still need this heap, and so may one of ours need theirs.
        job.gpu().map_or(Ok(()), |space| ending::on_kernels(|| space.await_kernels()))?;
        job.quiet()?;
        // From here on, a PE that has passed the barrier may end as it likes.
        ending::stop_watching();
        let _call = raw::api_call(&job.world, call_name::current());
        raw::engine(&job.world).begin_finalizing();
        job.world.barrier()
    })?;
    let job = JOB.write().unwrap_or_else(PoisonError::into_inner).take();
    drop(job);
    Ok(())
}

impl Job {
    pub(crate) fn gpu(&self) -> Result<&DeviceMemory> {
        match &self.memory {
            Memory::Gpu(space) => Ok(space),
            Memory::Host(_) => {
                Err(error!(Unavailable, "the heap is not on a GPU: there is none, or ALLFOLD_DEVICE is cpu"))
            }
        }
    }

    pub(crate) fn quiet(&self) -> Result<()> {
        match &self.memory {
            Memory::Host(space) => space.quiet(call_name::current()),
            Memory::Gpu(space) => ending::on_kernels(|| space.quiet()),
        }
    }

    /// Fails if the job has.
    pub(crate) fn check(&self) -> Result<()> {
        match &self.memory {
            Memory::Host(_) => raw::health(&self.world).check(),
            Memory::Gpu(space) => space.check(),
        }
    }

    /// Who can change this PE's heap while a thread of its waits.
    pub(crate) fn writers(&self) -> Awaited {
        match &self.memory {
            Memory::Host(_) => Awaited::AnyRank,
            Memory::Gpu(_) => Awaited::Unknown,
        }
    }

    /// Fails if `operation` is a collective of a team that this PE does not have.
    pub(crate) fn check_team(&self, operation: &Operation) -> Result<()> {
        if operation.kind.is_collective() {
            self.teams.get(operation.team)?;
        }
        Ok(())
    }

    /// Splits a team. An `Err` is a failure of the job.
    pub(crate) fn split(&self, parent: u64, arguments: [i64; 3]) -> Result<Split> {
        self.teams.split(parent, arguments, |sync_area| {
            self.gpu().map_or(Ok(()), |space| space.clear_sync_area(sync_area))
        })
    }
}
