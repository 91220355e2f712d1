//! Creating and destroying communicators.

use std::ffi::c_int;
use std::io::Write;

use allfold_coll::{Communicator, UniqueId, raw};
use allfold_core::{Result, ensure};
use allfold_gpu::{Context, as_chosen_for_buffers};
use allfold_gpu_coll::GpuComm;

use super::group;
use super::handle::{Comm, Handle};
use super::report::Progress;
use super::types::{Config, Id, RawConfig, VERSION, natural, output};
use crate::VENDOR;

/// Whether buffers are device memory.
pub(crate) fn uses_gpu() -> Result<bool> {
    Ok(as_chosen_for_buffers(|| Context::count(VENDOR))?.is_some())
}

/// Prints the version line that `NCCL_DEBUG` asks for.
pub(crate) fn announce(handle: &Handle, device: Option<&GpuComm>) {
    let level = allfold_core::env::text("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase();
    if matches!((level.as_str(), handle.rank), ("INFO" | "TRACE", _) | ("VERSION" | "WARN", 0)) {
        let (Handle { rank, size, .. }, version) = (handle, env!("CARGO_PKG_VERSION"));
        let place = device.map_or("host memory".into(), GpuComm::describe);
        let line = format!(
            "NCCL INFO This is allfold {version}, serving NCCL's interface: rank {rank} of {size} on {place}\n"
        );
        let _ = std::io::stdout().write_all(line.as_bytes());
    }
}

fn join(
    ids: Vec<UniqueId>,
    rank: usize,
    size: usize,
    config: Config,
    gpu: Option<Context>,
) -> (Comm, Result<Progress>) {
    let handle = Handle::new(rank, size, config, gpu);
    let started = group::submit(handle, move || {
        handle.start(raw::join_cancellable(&ids[0], rank, size, &handle.closing)?)?;
        // The first id serves any number of ranks. The bootstrap roots of the other ids listen until those
        // are used, so use each once.
        let spare = ids.get(rank).filter(|_| rank > 0);
        spare.iter().for_each(|id| drop(raw::join_cancellable(id, 0, 1, &handle.closing)));
        Ok(())
    });
    (if started.is_ok() { Comm(handle) } else { Comm::NULL }, started)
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
    let checked = || {
        // SAFETY: `out` is null or writable, and `config` is null or as large as its header says.
        let (out, config) = unsafe { (output(out)?.write(Comm::NULL), Config::DEFAULT.or_read(config)?) };
        ensure!((0..size).contains(&rank), InvalidArgument, "there is no rank {rank} among {size}");
        ensure!(!ids.is_empty(), InvalidArgument, "there is no unique id");
        let ids = ids.iter().map(|id| UniqueId::from_bytes(&id.0)).collect::<Result<Vec<_>>>()?;
        let gpu = uses_gpu().and_then(|on_gpu| on_gpu.then(|| Context::current(VENDOR)).transpose());
        let gpu =
            gpu.inspect_err(|cause| raw::refuse_to_join(&ids[0], rank as usize, size as usize, cause))?;
        Ok((out, ids, config, gpu))
    };
    let (out, ids, config, gpu) = group::note(checked())?;
    let started;
    (*out, started) = join(ids, rank as usize, size as usize, config, gpu);
    started
}

/// # Safety
/// `out` has room for `size` communicators, and `devices` is null or has as many numbers.
unsafe fn init_all(out: *mut Comm, size: usize, devices: *const c_int) -> Result<Progress> {
    ensure!(size > 0 && !out.is_null(), InvalidArgument, "there is no room for a communicator");
    let (on_gpu, id) = (uses_gpu()?, UniqueId::new()?);
    let gpu = |rank: usize| {
        // SAFETY: `devices` is not null here, so it has `size` numbers.
        let given = (!devices.is_null()).then(|| unsafe { *devices.add(rank) });
        let index = given.map_or(Ok(rank), |index| natural("a device", index))?;
        on_gpu.then(|| Context::primary(VENDOR, index)).transpose()
    };
    let gpus = (0..size).map(gpu).collect::<Result<Vec<_>>>()?;
    group::start();
    // SAFETY: `out` has room for `size` communicators. This function queues no call with buffers.
    unsafe {
        for (rank, gpu) in gpus.into_iter().enumerate() {
            out.add(rank).write(join(vec![id.clone()], rank, size, Config::DEFAULT, gpu).0);
        }
        group::end()
    }
}

/// Creates a communicator from `parent` with `derive`, starts it, and writes it to `out`.
///
/// # Safety
/// `config` must be null or a valid `ncclConfig_t`, and `out` must stay valid until the work is done.
unsafe fn derive(
    parent: &'static Handle,
    out: *mut Comm,
    config: *const RawConfig,
    derive: impl FnOnce(&Communicator) -> Result<Option<Communicator>> + Send + 'static,
) -> Result<Progress> {
    // SAFETY: `out` is null or writable, and `config` is null or as large as its header says.
    let config = unsafe { output(out).map(|out| out.write(Comm::NULL)).and(parent.config.or_read(config)) }?;
    let out = out as usize;
    group::submit(parent, move || {
        let Some(comm) = derive(&parent.live()?.comm)? else { return Ok(()) };
        let child = Handle::new(comm.rank(), comm.size(), config, parent.gpu);
        child.start(comm)?;
        // SAFETY: `out` is not null, and stays valid until this work is done.
        unsafe { (out as *mut Comm).write_volatile(Comm(child)) };
        Ok(())
    })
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

fn check_exclusions(handle: &Handle, excluded: &[c_int]) -> Result<Vec<usize>> {
    let check = |&rank: &c_int| {
        let size = handle.size;
        ensure!((rank as usize) < size, InvalidArgument, "there is no rank {rank} among {size} to exclude");
        ensure!(
            rank as usize != handle.rank,
            InvalidArgument,
            "rank {rank} is excluded, so it must not call"
        );
        Ok(rank as usize)
    };
    excluded.iter().map(check).collect()
}

exports! {
    fn ncclGetVersion(out: *mut c_int) { output(out).map(|out| _ = out.write(VERSION)) }

    fn ncclGetUniqueId(out: *mut Id) {
        output(out)?.write(Id(UniqueId::new()?.to_bytes()));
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
        // Only -1 is `NCCL_SPLIT_NOCOLOR`.
        let color = (color != -1).then_some(color as u32);
        derive(comm.get()?, out, config, move |parent| {
            let _call = raw::api_call(parent, "ncclCommSplit");
            parent.split(color, key.into())
        })
    }

    fn ncclCommShrink(comm: Comm, excluded: *const c_int, count: c_int, out: *mut Comm, config: *const RawConfig, flags: c_int) {
        let handle = comm.get()?;
        let excluded = check_exclusions(handle, list("the list of ranks", excluded, count)?)?;
        ensure!(matches!(flags, 0 | 1), InvalidArgument, "{flags} is neither NCCL_SHRINK_DEFAULT nor NCCL_SHRINK_ABORT");
        handle.mark_reported();
        if flags == 1 {
            handle.fail();
        }
        derive(handle, out, config, move |parent| raw::shrink_cancellable(parent, &excluded, &handle.closing).map(Some))
    }

    fn ncclCommFinalize(comm: Comm) {
        let handle = comm.get()?;
        group::submit(handle, move || {
            handle.live()?.device.as_ref().map_or(Ok(()), GpuComm::drain)?;
            handle.confirm_last_call()
        })
    }

    fn ncclCommDestroy(comm: Comm) {
        if comm.0.is_null() {
            return Ok(());
        }
        let handle = comm.get()?.open()?;
        let confirmed = handle.confirm_last_call();
        group::close(handle);
        confirmed
    }

    fn ncclCommAbort(comm: Comm) {
        if !comm.0.is_null() {
            comm.get()?.interrupt();
            group::close(comm.get()?);
        }
        Ok(())
    }
}
