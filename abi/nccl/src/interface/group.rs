//! `ncclGroupStart` and `ncclGroupEnd`. Nothing starts before the outermost end.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, take};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use allfold_core::{Error, Result, ensure};
use allfold_gpu_coll::{Batch, Call, Transfer, enqueue_group};
use smallvec::SmallVec;

use super::handle::{Handle, InUse};
use super::report::Progress;
use super::task::{self, Task};
use super::types::{SimInfo, Stream, output};

/// What a group holds for one communicator.
pub(crate) struct Entry {
    pub handle: &'static Handle,
    pub calls: SmallVec<[Call; 2]>,
    pub transfers: SmallVec<[Transfer; 8]>,
    streams: SmallVec<[Stream; 2]>,
}

#[derive(Default)]
pub(crate) struct Group {
    depth: usize,
    /// The error of the first call that was refused. If there is one, nothing in the group runs.
    refusal: Option<Error>,
    entries: SmallVec<[Entry; 2]>,
    tasks: Vec<Task>,
    /// The communicators to close. Freeing device memory waits for every kernel, so all aborts of a group
    /// come first.
    closed: Vec<&'static Handle>,
}

// It is never dropped, so that exit handlers can make groups. Between groups it owns no memory.
thread_local!(static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default());
/// How many threads are in a group. While it is 0, a call need not look at thread-local storage.
static OPEN: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(crate) fn is_open() -> bool {
    OPEN.load(Relaxed) != 0 && GROUP.with_borrow(|group| group.depth > 0)
}

/// Returns `outcome` unchanged. If it is an error inside a group, the whole group fails.
#[inline]
pub(crate) fn note<T>(outcome: Result<T>) -> Result<T> {
    if let (Err(cause), true) = (&outcome, outcome.is_err() && is_open()) {
        GROUP.with_borrow_mut(|group| _ = group.refusal.get_or_insert_with(|| cause.clone()));
    }
    outcome
}

/// Adds `stream` to the open group's entry for `handle`, and lets `add` add a call to that entry.
pub(crate) fn queue(handle: &'static Handle, stream: Stream, add: impl FnOnce(&mut Entry)) {
    GROUP.with_borrow_mut(|group| {
        let entries = &mut group.entries;
        let index =
            entries.iter().position(|entry| std::ptr::eq(entry.handle, handle)).unwrap_or_else(|| {
                entries.push(Entry {
                    handle,
                    calls: SmallVec::new(),
                    transfers: SmallVec::new(),
                    streams: SmallVec::new(),
                });
                entries.len() - 1
            });
        if !entries[index].streams.contains(&stream) {
            entries[index].streams.push(stream);
        }
        add(&mut entries[index]);
    });
}

/// Runs `work` for `handle`: now, or at the end of the open group.
pub(crate) fn submit(
    handle: &'static Handle,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<Progress> {
    let task = Task { handle, work: Box::new(work) };
    if !is_open() {
        return task::run(vec![task]);
    }
    GROUP.with_borrow_mut(|group| group.tasks.push(task));
    Ok(Progress::Done)
}

/// Closes `handle`: now, or at the end of the open group.
pub(crate) fn close(handle: &'static Handle) {
    if is_open() { GROUP.with_borrow_mut(|group| group.closed.push(handle)) } else { handle.close() }
}

pub(crate) fn start() {
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            OPEN.fetch_add(1, Relaxed);
        }
        group.depth += 1;
    });
}

/// # Safety
/// The buffers and streams of the group's calls are still valid.
pub(crate) unsafe fn end() -> Result<Progress> {
    // SAFETY: the buffers and streams of the queued calls are still valid, which this function requires.
    end_with(|entries| unsafe { run(entries) })
}

fn end_with(run: impl FnOnce(&[Entry]) -> Result<()>) -> Result<Progress> {
    GROUP.with_borrow_mut(|group| {
        ensure!(group.depth > 0, InvalidUsage, "no group has been started on this thread");
        group.depth -= 1;
        if group.depth > 0 {
            return Ok(Progress::Done);
        }
        OPEN.fetch_sub(1, Relaxed);
        let Group { refusal, entries, tasks, closed, .. } = take(&mut **group);
        let outcome = refusal.map_or_else(|| task::run(tasks), Err);
        let outcome = outcome.and_then(|progress| run(&entries).map(|()| progress));
        closed.into_iter().for_each(Handle::close);
        outcome
    })
}

unsafe fn run(entries: &[Entry]) -> Result<()> {
    entries.iter().try_for_each(|entry| Transfer::check_own(&entry.transfers, entry.handle.rank))?;
    let live: SmallVec<[InUse; 2]> =
        entries.iter().map(|entry| entry.handle.live()).collect::<Result<_>>()?;
    let both = || entries.iter().zip(&live);
    let batches: SmallVec<[Batch<'_>; 2]> = both()
        .filter_map(|(Entry { calls, transfers, streams, .. }, live)| {
            Some(Batch { device: live.device.as_ref()?, calls, transfers, streams })
        })
        .collect();
    // SAFETY: the buffers and streams of the queued calls are still valid, and each entry has a stream.
    unsafe {
        if !batches.is_empty() {
            enqueue_group(&batches)?;
        }
        super::host::run_together(
            both().filter(|(_, live)| live.device.is_none()).map(|(entry, live)| (entry, &live.comm)),
        )
    }
}

/// A rough guide to the microseconds that a group takes: a latency for each call, and its bytes at a
/// speed typical of one node.
fn estimate(entries: &[Entry]) -> f32 {
    let time = |Entry { handle, calls, transfers, .. }: &Entry| {
        let (latency, bytes_per_microsecond) = if handle.gpu.is_some() { (5.0, 200e3) } else { (0.2, 8e3) };
        let moved = |call: &Call| {
            call.signature.piece() * call.signature.pieces(handle.rank, handle.size).iter().sum::<usize>()
        };
        let bytes = calls.iter().map(moved).chain(transfers.iter().map(Transfer::bytes)).sum::<usize>();
        (calls.len() + transfers.len().min(1)) as f32 * latency + bytes as f32 / bytes_per_microsecond
    };
    entries.iter().map(time).fold(0.0, f32::max)
}

exports! {
    fn ncclGroupStart() {
        start();
        Ok(())
    }

    fn ncclGroupEnd() { end() }

    fn ncclGroupSimulateEnd(info: *mut SimInfo) {
        end_with(|entries| {
            let info = output(info)?.assume_init_mut();
            info.check().map(|()| info.microseconds = estimate(entries))
        })
    }
}
