//! Creating and destroying communicators.

use std::ffi::c_int;
use std::io::Write;
use std::sync::Arc;

use allfold_coll::{UniqueId, raw};
use allfold_core::{Result, ensure, error};
use allfold_gpu::Context;
use allfold_gpu_coll::{AsyncComm, AsyncConfig, GpuComm, Progress, group};

use super::handle::Comm;
use super::types::{Id, LateOutput, RawConfig, VERSION, natural, output, read_config, uses_gpu};
use crate::VENDOR;

const SPLIT_NOCOLOR: c_int = -1;
const SHRINK_DEFAULT: c_int = 0;
const SHRINK_ABORT: c_int = 1;
const REVOKE_DEFAULT: c_int = 0;
/// What the ranks of a growing communicator pass as their rank.
const EXISTING_RANK: c_int = -1;

/// Prints the version line that `NCCL_DEBUG` asks for.
fn announce(comm: &Arc<AsyncComm>) -> Result<()> {
    let level = allfold_core::env::text("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase();
    let (rank, size, version) = (comm.rank(), comm.size(), env!("CARGO_PKG_VERSION"));
    if matches!((level.as_str(), rank), ("INFO" | "TRACE", _) | ("VERSION" | "WARN", 0)) {
        let started = comm.started()?;
        let memory = started.device.as_ref().map_or("host memory".into(), GpuComm::describe);
        let transports = allfold_coll::raw::engine(&started.comm).transports();
        let line = format!(
            "NCCL INFO This is allfold {version}, serving NCCL's interface: rank {rank} of {size} on {memory}, \
             over {transports}\n"
        );
        let _ = std::io::stdout().write_all(line.as_bytes());
    }
    Ok(())
}

/// Writes a handle for `comm` to `out`, and has `start` start it. If that fails at once, `out` is null.
fn start_with_handle(
    out: &mut Comm,
    comm: &Arc<AsyncComm>,
    start: impl FnOnce() -> Result<Progress>,
) -> Result<Progress> {
    let handle = Comm::new(comm);
    let progress = start().inspect_err(|_| handle.release())?;
    *out = handle;
    Ok(progress)
}

/// The calling thread's GPU, or `None` if buffers are host memory.
fn current_gpu() -> Result<Option<Context>> {
    if uses_gpu()? { Context::current(VENDOR).map(Some) } else { Ok(None) }
}

/// # Safety
/// `out` must be null or writable, and `config` null or a valid `ncclConfig_t`.
pub(crate) unsafe fn init_rank(
    out: *mut Comm,
    size: c_int,
    ids: &[Id],
    rank: c_int,
    config: *const RawConfig,
) -> Result<Progress> {
    // SAFETY: `out` is null or writable.
    let out = unsafe { output(out) }.inspect_err(group::fail)?.write(Comm::NULL);
    let translate = || {
        // SAFETY: `config` is null or as large as its header says.
        let config = unsafe { read_config(config, AsyncConfig::default()) }?;
        ensure!((0..size).contains(&rank), InvalidArgument, "there is no rank {rank} among {size}");
        ensure!(!ids.is_empty(), InvalidArgument, "there is no unique id");
        let (rank, size) = (rank as usize, size as usize);
        let ids = ids.iter().map(|id| UniqueId::from_bytes(&id.0)).collect::<Result<Vec<_>>>()?;
        let gpu = current_gpu().inspect_err(|cause| raw::refuse_to_join(&ids, rank, size, cause))?;
        Ok((AsyncComm::new(rank, size, config, gpu), ids))
    };
    let (comm, ids) = translate().inspect_err(group::fail)?;
    start_with_handle(out, &comm, || comm.join(ids, announce))
}

/// # Safety
/// `out` has room for `size` communicators, and `devices` is null or has as many numbers.
unsafe fn init_all(out: *mut Comm, size: usize, devices: *const c_int) -> Result<Progress> {
    ensure!(size > 0 && !out.is_null(), InvalidArgument, "there is no room for a communicator");
    let (on_gpu, id) = (uses_gpu()?, UniqueId::new()?);
    let mut comms = Vec::new();
    for rank in 0..size {
        let index = if devices.is_null() {
            rank
        } else {
            // SAFETY: `devices` is not null, so it has `size` numbers.
            natural("a device", unsafe { *devices.add(rank) })?
        };
        let gpu = if on_gpu { Some(Context::primary(VENDOR, index)?) } else { None };
        comms.push(AsyncComm::new(rank, size, AsyncConfig::default(), gpu));
    }
    group::start();
    for (rank, comm) in comms.iter().enumerate() {
        // SAFETY: `out` has room for `size` communicators.
        unsafe { out.add(rank).write(Comm::new(comm)) };
        if let Err(cause) = comm.join(vec![id.clone()], announce) {
            group::fail(&cause);
        }
    }
    group::end()
}

/// `ncclCommGrow` on a rank of the communicator that grows.
///
/// # Safety
/// `out` must be null or writable, and `config` null or a valid `ncclConfig_t`.
unsafe fn grow(
    parent: Comm,
    size: c_int,
    id: Option<&Id>,
    rank: c_int,
    out: *mut Comm,
    config: *const RawConfig,
) -> Result<Progress> {
    // SAFETY: `out` is null or writable.
    let out = unsafe { output(out) }?.write(Comm::NULL);
    let parent = parent.get_open()?.comm.clone();
    ensure!(rank == EXISTING_RANK, InvalidArgument, "an existing rank must pass -1 as its rank, not {rank}");
    // SAFETY: `config` is null or as large as its header says.
    let config = unsafe { read_config(config, parent.config()) }?;
    let id = id.map(|id| UniqueId::from_bytes(&id.0)).transpose()?;
    let comm = AsyncComm::new(parent.rank(), natural("the number of ranks", size)?, config, parent.gpu());
    start_with_handle(out, &comm, || comm.grow_from(parent, id, announce))
}

/// What writes the handle of a split's or a shrink's new communicator, once that has started.
fn publish(out: LateOutput<Comm>) -> impl FnOnce(&Arc<AsyncComm>) -> Result<()> + Send + 'static {
    move |child| {
        announce(child)?;
        out.write(Comm::new(child));
        Ok(())
    }
}

/// # Safety
/// `pointer` is null or points to `count` items that outlive the result.
unsafe fn list<'a, T>(name: &str, pointer: *const T, count: c_int) -> Result<&'a [T]> {
    ensure!(
        count >= 0 && (count == 0 || !pointer.is_null()),
        InvalidArgument,
        "{name} is null, or its length is negative"
    );
    // SAFETY: `pointer` is not null here, so it points to `count` items.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(pointer, count as usize) } })
}

fn shrink_aborts(flags: c_int) -> Result<bool> {
    match flags {
        SHRINK_DEFAULT => Ok(false),
        SHRINK_ABORT => Ok(true),
        _ => Err(error!(InvalidArgument, "{flags} is neither NCCL_SHRINK_DEFAULT nor NCCL_SHRINK_ABORT")),
    }
}

exports! {
    fn ncclGetVersion(out: *mut c_int) {
        output(out)?.write(VERSION);
        Ok(())
    }

    fn ncclGetUniqueId(out: *mut Id) {
        output(out)?.write(Id(UniqueId::from_env()?.map_or_else(UniqueId::new, Ok)?.to_bytes()));
        Ok(())
    }

    fn ncclCommInitRank(out: *mut Comm, size: c_int, id: Id, rank: c_int) {
        init_rank(out, size, &[id], rank, std::ptr::null())
    }

    fn ncclCommInitRankConfig(out: *mut Comm, size: c_int, id: Id, rank: c_int, config: *const RawConfig) {
        init_rank(out, size, &[id], rank, config)
    }

    fn ncclCommInitRankScalable(out: *mut Comm, size: c_int, rank: c_int, count: c_int, ids: *const Id, config: *const RawConfig) {
        init_rank(out, size, list("the list of ids", ids, count)?, rank, config)
    }

    fn ncclCommInitAll(out: *mut Comm, size: c_int, devices: *const c_int) {
        init_all(out, natural("the number of ranks", size)?, devices)
    }

    fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, out: *mut Comm, config: *const RawConfig) {
        let parent = &comm.get()?.comm;
        let (out, config) = (LateOutput::new(out, Comm::NULL)?, read_config(config, parent.config())?);
        let color = (color != SPLIT_NOCOLOR).then_some(color as u32);
        parent.split("ncclCommSplit", color, key.into(), config, publish(out))
    }

    fn ncclCommShrink(comm: Comm, excluded: *const c_int, count: c_int, out: *mut Comm, config: *const RawConfig, flags: c_int) {
        let parent = &comm.get()?.comm;
        let (out, config) = (LateOutput::new(out, Comm::NULL)?, read_config(config, parent.config())?);
        let excluded = list("the list of ranks", excluded, count)?;
        let excluded = excluded.iter().map(|&rank| natural("a rank to exclude", rank)).collect::<Result<_>>()?;
        parent.shrink(excluded, shrink_aborts(flags)?, config, publish(out))
    }

    fn ncclCommGetUniqueId(comm: Comm, out: *mut Id) {
        comm.get_open()?;
        output(out)?.write(Id(UniqueId::new()?.to_bytes()));
        Ok(())
    }

    fn ncclCommGrow(comm: Comm, size: c_int, id: Option<&Id>, rank: c_int, out: *mut Comm, config: *const RawConfig) {
        if comm == Comm::NULL {
            init_rank(out, size, id.copied().as_slice(), rank, config)
        } else {
            grow(comm, size, id, rank, out, config).inspect_err(group::fail)
        }
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) {
        ensure!(flags == REVOKE_DEFAULT, InvalidArgument, "{flags} is not NCCL_REVOKE_DEFAULT");
        if comm == Comm::NULL { Ok(Progress::Done) } else { comm.get()?.comm.revoke() }
    }

    fn ncclCommFinalize(comm: Comm) { comm.get()?.comm.finalize() }

    fn ncclCommDestroy(comm: Comm) {
        if comm == Comm::NULL { Ok(()) } else { comm.get()?.comm.destroy() }
    }

    // A watchdog's abort may come just after another thread has closed the communicator.
    fn ncclCommAbort(comm: Comm) {
        match comm.get() {
            Ok(handle) => handle.comm.abort(),
            Err(_) if comm == Comm::NULL || comm.is_stale() => {}
            Err(cause) => return Err(cause),
        }
        Ok(())
    }
}
