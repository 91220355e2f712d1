//! Starting and finishing. A process is in one job at a time.

use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, PoisonError, RwLock};
use std::time::Duration;

use allfold_base::{Result, Settings, ensure, error, reword};
use allfold_boot::{Group, agree};
use allfold_coll::{Communicator, UniqueId, raw};
use allfold_device_shmem::{DeviceSpace, Kind, MOST_TEAMS, Operation, State, Wishes};
use allfold_gpu::{Gpu, as_chosen};
use allfold_shmem::{HeapSize, Members, Space, Team, insist};

use crate::teams::Teams;
use crate::{ending, modules};

/// rocSHMEM's defaults.
const GPU_HEAP_BYTES: usize = 1 << 30;
const TEAMS: u64 = 40;
const HEAP_SIZE: &str = "ROCSHMEM_HEAP_SIZE";

/// The header's all-gather over an MPI communicator. It gives 0 if it worked.
pub(crate) type Gather = unsafe extern "C" fn(*const u8, *mut u8, c_int, *mut c_void) -> c_int;

pub(crate) enum Memory {
    Host(Box<Space<'static>>),
    Gpu(Box<DeviceSpace<'static>>),
}

/// The fields that borrow `world` come before it, and so are dropped first.
pub(crate) struct Job {
    pub teams: Teams,
    pub memory: Memory,
    state: State,
    pub world: Box<Communicator>,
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

/// Valid until the job ends. Outside a job it has the launcher's numbers, by which programs choose a GPU.
pub(crate) fn state() -> *const State {
    static LAUNCHED: LazyLock<State> = LazyLock::new(|| {
        let first = |names: [&str; 4]| names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        let pe = first(["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"]).unwrap_or(0);
        let pes =
            first(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"]).unwrap_or(1);
        State::new(pe, pes, Members::all(0))
    });
    JOB.read().unwrap_or_else(PoisonError::into_inner).as_ref().map_or(&*LAUNCHED, |job| &job.state)
}

/// By the unique id, or else by the all-gather, or else by the launcher.
///
/// # Safety
/// `gather` can be called with `comm`.
pub(crate) unsafe fn join(
    rank: c_int,
    size: c_int,
    id: Option<&[u8; 128]>,
    gather: Option<Gather>,
    comm: *mut c_void,
) -> Result<Communicator> {
    const TIMEOUT: &str = "ROCSHMEM_BOOTSTRAP_TIMEOUT";
    let is_placed = id.is_some() || gather.is_some();
    ensure!(!is_placed || (0..size).contains(&rank), InvalidArgument, "there is no rank {rank} among {size}");
    let (rank, size) = (rank as usize, size as usize);
    match (id.map(UniqueId::from_bytes).transpose()?, gather, setting(TIMEOUT, 1..=u32::MAX.into())?) {
        (Some(id), _, Some(seconds)) => raw::join_within(&id, rank, size, Duration::from_secs(seconds))
            .map_err(|cause| reword(&cause, cause.to_string().replace("ALLFOLD_TIMEOUT", TIMEOUT))),
        (Some(id), _, None) => Communicator::join(&id, rank, size),
        (None, Some(gather), _) => Communicator::from_all_gather(rank, size, |mine, all| {
            // SAFETY: the caller's contract, and `all` has room for every rank's bytes.
            let code = unsafe { gather(mine.as_ptr(), all.as_mut_ptr(), mine.len() as c_int, comm) };
            ensure!(code == 0, System, "MPI_Allgather failed with code {code}");
            Ok(())
        }),
        (None, None, _) => Communicator::world(),
    }
}

pub(crate) fn start(join: impl FnOnce() -> Result<Communicator>) -> Result<()> {
    ensure!(
        with(|_| Ok(())).is_err(),
        InvalidUsage,
        "rocSHMEM is running already: call rocshmem_finalize first"
    );
    let world = Box::new(join()?);
    // SAFETY: the box is dropped after all that borrows it, here and in `Job`.
    let lent: &'static Communicator = unsafe { &*std::ptr::from_ref(&*world) };
    let (memory, teams) = furnish(lent).map_err(|cause| raw::group(lent).give_up(cause))?;
    let state = match &memory {
        Memory::Host(_) => State::new(lent.rank(), lent.size(), Team::shared(lent).members()),
        Memory::Gpu(space) => *space.state(),
    };
    ending::watch(raw::health(lent));
    modules::forget();
    *JOB.write().unwrap_or_else(PoisonError::into_inner) = Some(Job { teams, memory, state, world });
    // Filling the modules can wait for kernels, so no PE starts one that waits for us before that.
    with(|job| job.world.barrier())
}

fn furnish(world: &'static Communicator) -> Result<(Memory, Teams)> {
    let gpu = as_chosen(Gpu::current)?;
    let teams = setting("ROCSHMEM_MAX_NUM_TEAMS", 1..=MOST_TEAMS as u64 - 2)?.unwrap_or(TEAMS) as usize + 2;
    insist(
        world,
        ["use of a GPU (1) or of none (0)", "number of teams"],
        [gpu.is_some().into(), teams as i64],
    )?;
    let mut size = HeapSize::agree(world, &[HEAP_SIZE])?;
    let Some(gpu) = gpu else {
        return Ok((Memory::Host(Box::new(Space::new(world, size)?)), Teams::new(world, teams)));
    };
    let text = |name| std::env::var(name).unwrap_or_default().trim().to_ascii_lowercase();
    if agree(&raw::group(world), Ok(text(HEAP_SIZE).is_empty()))?.into_iter().all(|is_unset| is_unset) {
        size.bytes = GPU_HEAP_BYTES;
    }
    let contexts = setting("ROCSHMEM_MAX_NUM_CONTEXTS", 1..=i32::MAX as u64)?.unwrap_or(0) as u32;
    let space = DeviceSpace::new(
        world,
        gpu.context(),
        Wishes { size, teams, contexts, on_host: Settings::from_env()?.heap_on_host },
    )?;
    if space.has_proxy() && gpu.context().loads_lazily() && world.rank() == 0 {
        modules::warn_of_lazy_loading();
    }
    Ok((Memory::Gpu(Box::new(space)), Teams::new(world, teams)))
}

/// A whole number in the variable `name`, if that is set.
fn setting(name: &str, allowed: std::ops::RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(text) = std::env::var(name).ok().filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    let (number, (least, most)) = (text.trim().parse().ok(), allowed.clone().into_inner());
    let fits = number.is_some_and(|number| allowed.contains(&number));
    ensure!(fits, InvalidArgument, "{name} is {text:?}, but must be a whole number from {least} to {most}");
    Ok(number)
}

pub(crate) fn finish() -> Result<()> {
    with(|job| {
        // A peer's kernel may still need this heap, and so may one of ours need theirs.
        job.gpu().map_or(Ok(()), DeviceSpace::await_kernels)?;
        job.quiet()?;
        job.world.barrier()
    })?;
    let job = JOB.write().unwrap_or_else(PoisonError::into_inner).take();
    drop(job);
    Ok(())
}

impl Job {
    pub(crate) fn gpu(&self) -> Result<&DeviceSpace<'static>> {
        match &self.memory {
            Memory::Gpu(space) => Ok(space),
            Memory::Host(_) => {
                Err(error!(Unavailable, "the heap is not on a GPU: there is none, or ALLFOLD_DEVICE is cpu"))
            }
        }
    }

    pub(crate) fn quiet(&self) -> Result<()> {
        match &self.memory {
            Memory::Host(space) => space.quiet("rocshmem_quiet"),
            Memory::Gpu(space) => space.quiet(),
        }
    }

    /// Fails if `operation` is a collective of a team that this PE does not have.
    pub(crate) fn check_team(&self, operation: &Operation) -> Result<()> {
        if operation.kind >= Kind::Sync { self.teams.get(operation.team).map(drop) } else { Ok(()) }
    }

    /// The new team's handle, or 0 if this PE is not in it. The inner error leaves the job as it was.
    pub(crate) fn split(&self, parent: u64, arguments: [i64; 3]) -> Result<Result<u64>> {
        self.teams.split(parent, arguments, |seat| self.gpu().map_or(Ok(()), |space| space.clear_seat(seat)))
    }
}
