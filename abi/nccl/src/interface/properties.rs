//! Queries about a communicator, and suspending it.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use allfold_core::{Result, ensure, error};
use allfold_gpu::{Context, Vendor, nvml_index};
use allfold_gpu_coll::{GpuComm, Progress};

use super::handle::{Comm, Handle};
use super::report::{IN_PROGRESS, record};
use super::types::{Header, output};

/// `NCCL_SUSPEND_MEM`.
const SUSPEND_MEMORY: c_int = 1;

/// The start of `ncclCommProperties_t`, as of NCCL 2.29.7. Before that it ended ahead of `lsa_teams`.
#[repr(C)]
struct Properties {
    header: Header,
    rank: c_int,
    size: c_int,
    device: c_int,
    nvml_device: c_int,
    /// Whether there is the device-side API, whether there is multicast, and the type of GIN.
    features: [u8; 8],
    /// The groups of ranks that can load and store each other's memory.
    lsa_teams: c_int,
    /// Whether there are one-sided calls, and the type of GIN along rails.
    later_features: [u8; 8],
}

/// # Safety
/// `out` is null, or points to as many bytes as its header says.
unsafe fn query(handle: &Handle, out: *mut Properties) -> Result<()> {
    // SAFETY: every release's struct begins with the header.
    let header = unsafe { output(out.cast::<Header>())?.assume_init_ref() };
    let (has_first, has_later) =
        (header.holds(offset_of!(Properties, lsa_teams)), header.holds(size_of::<Properties>()));
    ensure!(
        has_first,
        InvalidUsage,
        "the ncclCommProperties_t was not made with NCCL_COMM_PROPERTIES_INITIALIZER"
    );
    let lsa_teams = {
        let started = handle.comm.started()?;
        let maps_nodes =
            started.device.as_ref().is_some_and(|gpu| gpu.is_fully_connected() || gpu.maps_windows());
        if maps_nodes { allfold_coll::raw::topology(&started.comm).node_count() } else { handle.comm.size() }
    };
    let has_one_sided_calls =
        handle.comm.started()?.device.as_ref().is_some_and(GpuComm::has_one_sided_calls);
    let device = handle.comm.gpu().map_or(0, Context::index);
    let bus_id =
        handle.comm.gpu().filter(|gpu| gpu.vendor() == Vendor::Cuda).map(Context::bus_id).transpose()?;
    // SAFETY: each field that is written lies within the size that the header gives.
    unsafe {
        (*out).rank = handle.comm.rank() as c_int;
        (*out).size = handle.comm.size() as c_int;
        (*out).device = device as c_int;
        (*out).nvml_device = bus_id.and_then(|id| nvml_index(&id)).unwrap_or(device) as c_int;
        (*out).features = [0; 8];
        if has_later {
            (*out).lsa_teams = lsa_teams as c_int;
            (*out).later_features = [has_one_sided_calls.into(), 0, 0, 0, 0, 0, 0, 0];
        }
    }
    Ok(())
}

/// The value of the `ncclCommMemStat_t` with the number `statistic`.
fn memory_statistic(handle: &Handle, statistic: c_int) -> Result<u64> {
    const SUSPENDABLE: c_int = 0;
    const IS_SUSPENDED: c_int = 1;
    const PERSISTENT: c_int = 2;
    const TOTAL: c_int = 3;
    let held = handle.comm.started()?.device.as_ref().map_or(0, GpuComm::memory_bytes);
    match statistic {
        SUSPENDABLE => Ok(0),
        IS_SUSPENDED => Ok(handle.suspended.load(Relaxed).into()),
        PERSISTENT | TOTAL => Ok((held + handle.descriptors().memory_bytes()) as u64),
        _ => Err(error!(InvalidArgument, "{statistic} is not an ncclCommMemStat_t")),
    }
}

/// The code that `ncclCommGetAsyncError` writes. The call itself fails only for a closed communicator.
fn async_error(handle: &Handle) -> Result<c_int> {
    match handle.comm.status() {
        Ok(Progress::Done) => Ok(0),
        Ok(Progress::InProgress) => Ok(IN_PROGRESS),
        Err(cause) if handle.comm.check_open().is_err() => Err(cause),
        Err(cause) => Ok(record("ncclCommGetAsyncError", &cause)),
    }
}

/// # Safety
/// `out` is null or points to an `int`.
unsafe fn answer(out: *mut c_int, value: c_int) -> Result<()> {
    // SAFETY: `out` is null or points to an `int`.
    unsafe { output(out) }?.write(value);
    Ok(())
}

exports! {
    fn ncclCommCount(comm: Comm, out: *mut c_int) { answer(out, comm.get_open()?.comm.size() as c_int) }
    fn ncclCommUserRank(comm: Comm, out: *mut c_int) { answer(out, comm.get_open()?.comm.rank() as c_int) }
    fn ncclCommGetAsyncError(comm: Comm, out: *mut c_int) { answer(out, async_error(&*comm.get()?)?) }

    fn ncclCommCuDevice(comm: Comm, out: *mut c_int) {
        answer(out, comm.get_open()?.comm.gpu().map_or(0, Context::index) as c_int)
    }

    fn ncclCommQueryProperties(comm: Comm, out: *mut Properties) { query(&*comm.get()?, out) }

    fn ncclCommMemStats(comm: Comm, statistic: c_int, out: *mut u64) {
        output(out)?.write(memory_statistic(&*comm.get()?, statistic)?);
        Ok(())
    }

    // A communicator holds little memory and frees none of it here, so only its state changes.
    fn ncclCommSuspend(comm: Comm, flags: c_int) {
        let handle = comm.get()?;
        handle.comm.started()?;
        let was_suspended = flags & SUSPEND_MEMORY != 0 && handle.suspended.swap(true, Relaxed);
        ensure!(!was_suspended, InvalidUsage, "the communicator is suspended already");
        Ok(())
    }

    fn ncclCommResume(comm: Comm) {
        let handle = comm.get()?;
        handle.comm.started()?;
        ensure!(handle.suspended.swap(false, Relaxed), InvalidUsage, "the communicator is not suspended");
        Ok(())
    }
}
