//! Groups, as between `ncclGroupStart` and `ncclGroupEnd`.
//!
//! While a thread has a group open, its calls on any [`AsyncComm`] are only recorded. Groups nest, and the
//! outermost [`end`] runs what was recorded, in this order:
//!
//! 1. Start-ups, splits and the other jobs that wait for peers, each communicator's on a thread of its own.
//! 2. Puts and signals, collectives, sends and receives, and then waits for signals. No communicator's wait
//!    for another's.
//! 3. The closing of communicators. Freeing device memory waits for every kernel, so every abort of the group
//!    has ended its kernels by then.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::{ManuallyDrop, take};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allfold_core::{Error, Result, ensure};
use smallvec::SmallVec;

use super::host::{self, HostBatch};
use super::jobs::{Job, Progress};
use super::state::{AsyncComm, InUse};
use crate::group_launch::{Batch, enqueue_group};
use crate::{Call, OneSided, Transfer};

/// What a group holds for one communicator.
pub(super) struct Entry {
    comm: Arc<AsyncComm>,
    pub calls: SmallVec<[Call; 2]>,
    pub transfers: SmallVec<[Transfer; 8]>,
    pub one_sided: Vec<OneSided>,
    streams: SmallVec<[*mut c_void; 2]>,
}

struct PendingJob {
    comm: Arc<AsyncComm>,
    job: Job,
}

#[derive(Default)]
struct Group {
    depth: usize,
    /// The error of the first call that was refused. If there is one, nothing in the group runs.
    refusal: Option<Error>,
    jobs: Vec<PendingJob>,
    entries: SmallVec<[Entry; 2]>,
    to_close: Vec<Arc<AsyncComm>>,
}

// It is never dropped, so that exit handlers can make groups. Between groups it owns no memory.
thread_local!(static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default());
/// How many threads are in a group. While it is 0, a call need not look at thread-local storage.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Opens a group on this thread.
pub fn start() {
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            OPEN.fetch_add(1, Relaxed);
        }
        group.depth += 1;
    });
}

/// Ends this thread's innermost group. It fails if there is none, if the group has been [`fail`]ed, or with
/// the first error of what it runs.
pub fn end() -> Result<Progress> {
    end_with(launch)
}

/// As [`end`], but drops the collectives, sends and receives. `report` is given a rough guide to how long
/// they would take.
pub fn end_simulated(report: impl FnOnce(Duration) -> Result<()>) -> Result<Progress> {
    end_with(|entries| report(entries.iter().map(estimate).max().unwrap_or_default()))
}

/// Says that a call has been refused for `cause`. If this thread has a group open, none of it will run.
#[cold]
pub fn fail(cause: &Error) {
    if is_open() {
        GROUP.with_borrow_mut(|group| {
            group.refusal.get_or_insert_with(|| cause.clone());
        });
    }
}

#[inline]
pub(super) fn is_open() -> bool {
    OPEN.load(Relaxed) != 0 && GROUP.with_borrow(|group| group.depth > 0)
}

/// Adds `stream` to the open group's entry for `comm`, and lets `add` add a call to that entry.
pub(super) fn record(comm: &Arc<AsyncComm>, stream: *mut c_void, add: impl FnOnce(&mut Entry)) {
    GROUP.with_borrow_mut(|group| {
        let entries = &mut group.entries;
        let index = entries.iter().position(|entry| Arc::ptr_eq(&entry.comm, comm)).unwrap_or(entries.len());
        if index == entries.len() {
            let (calls, transfers, one_sided, streams) = Default::default();
            entries.push(Entry { comm: comm.clone(), calls, transfers, one_sided, streams });
        }
        let entry = &mut entries[index];
        if !entry.streams.contains(&stream) {
            entry.streams.push(stream);
        }
        add(entry);
    });
}

/// Runs `job` for `comm`: now, or at the end of the open group.
pub(super) fn submit(comm: &Arc<AsyncComm>, job: Job) -> Result<Progress> {
    let pending = PendingJob { comm: comm.clone(), job };
    if !is_open() {
        return run_jobs(vec![pending]);
    }
    GROUP.with_borrow_mut(|group| group.jobs.push(pending));
    Ok(Progress::Done)
}

/// Closes `comm`: now, or at the end of the open group.
pub(super) fn close(comm: &Arc<AsyncComm>) {
    if is_open() {
        GROUP.with_borrow_mut(|group| group.to_close.push(comm.clone()));
    } else {
        comm.close();
    }
}

fn end_with(finish: impl FnOnce(&[Entry]) -> Result<()>) -> Result<Progress> {
    let outermost = GROUP.with_borrow_mut(|group| {
        ensure!(group.depth > 0, InvalidUsage, "no group has been started on this thread");
        group.depth -= 1;
        Ok((group.depth == 0).then(|| take(&mut **group)))
    })?;
    let Some(group) = outermost else { return Ok(Progress::Done) };
    OPEN.fetch_sub(1, Relaxed);
    let outcome = match group.refusal {
        Some(cause) => Err(cause),
        None => run_jobs(group.jobs).and_then(|progress| finish(&group.entries).map(|()| progress)),
    };
    for comm in group.to_close {
        comm.close();
    }
    outcome
}

/// Starts `jobs`, and waits for them if their communicators block.
fn run_jobs(jobs: Vec<PendingJob>) -> Result<Progress> {
    let comms: SmallVec<[Arc<AsyncComm>; 2]> = jobs.iter().map(|pending| pending.comm.clone()).collect();
    let blocking = comms.iter().all(|comm| comm.config().blocking);
    ensure!(
        comms.iter().all(|comm| comm.config().blocking == blocking),
        InvalidUsage,
        "blocking and non-blocking communicators cannot share a group"
    );
    for comm in &comms {
        // An earlier failure must not be reported as theirs. If it was fatal, the communicator's health still
        // reports it.
        comm.jobs.forget_failure();
    }
    for PendingJob { comm, job } in jobs {
        // A thread costs more than a split on host memory. A GPU's jobs keep off the caller's thread, which
        // may be capturing a graph.
        if blocking && comms.len() == 1 && comm.gpu().is_none() {
            comm.jobs.run_here(job);
        } else {
            comm.jobs.run_in_background(job)?;
        }
    }
    if !blocking {
        return Ok(Progress::InProgress);
    }
    for comm in &comms {
        comm.jobs.wait();
    }
    comms.iter().find_map(|comm| comm.jobs.failure()).map_or(Ok(Progress::Done), Err)
}

fn launch(entries: &[Entry]) -> Result<()> {
    let mut guards: SmallVec<[InUse<'_>; 2]> = SmallVec::new();
    for entry in entries {
        Transfer::check_own(&entry.transfers, entry.comm.rank())?;
        guards.push(entry.comm.started()?);
    }
    let mut on_gpus: SmallVec<[Batch<'_>; 2]> = SmallVec::new();
    let mut on_host: SmallVec<[HostBatch<'_>; 2]> = SmallVec::new();
    for (Entry { calls, transfers, one_sided, streams, .. }, started) in entries.iter().zip(&guards) {
        match &started.device {
            Some(device) => on_gpus.push(Batch { device, calls, transfers, one_sided, streams }),
            None => on_host.push(HostBatch { comm: &started.comm, calls, transfers }),
        }
    }
    // SAFETY: whoever recorded a call promised that its buffers and stream last until it has run. Each entry
    // has the stream of its first call.
    unsafe {
        if !on_gpus.is_empty() {
            enqueue_group(&on_gpus)?;
        }
        host::run_together(&on_host)
    }
}

/// A latency for each call, and its bytes at a speed that is typical of one node.
fn estimate(Entry { comm, calls, transfers, .. }: &Entry) -> Duration {
    let (latency, bytes_per_second) = if comm.gpu().is_some() { (5e-6, 200e9) } else { (0.2e-6, 8e9) };
    let moved = |call: &Call| {
        let pieces = call.signature.pieces(comm.rank(), comm.size());
        call.signature.piece() * (pieces.inputs + pieces.outputs)
    };
    let bytes: usize = calls.iter().map(moved).chain(transfers.iter().map(Transfer::bytes)).sum();
    let launches = calls.len() + transfers.len().min(1);
    Duration::from_secs_f64(launches as f64 * latency + bytes as f64 / bytes_per_second)
}
