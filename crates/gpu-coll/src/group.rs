//! Enqueues a group: the calls of several communicators, on several streams.

use std::ffi::c_void;

use allfold_core::Result;
use allfold_gpu::RawStream;
use smallvec::SmallVec;

use crate::{Call, GpuComm, Transfer};

/// What a group holds for one communicator.
pub struct Batch<'a> {
    /// The communicator.
    pub device: &'a GpuComm,
    /// They run in this order.
    pub calls: &'a [Call],
    /// They run together, after the calls.
    pub transfers: &'a [Transfer],
    /// Every stream that the calls named, once. The work waits for all of them, and all of them wait for the
    /// work.
    pub streams: &'a [*mut c_void],
}

/// Enqueues every batch, so that none waits for another. This lets one thread drive several ranks.
///
/// # Safety
/// As for [`GpuComm::enqueue`]. Each batch must have a stream.
pub unsafe fn enqueue_group<'a>(batches: &[Batch<'a>]) -> Result<()> {
    batches.iter().flat_map(|batch| batch.calls).try_for_each(Call::check_alignment)?;
    let named = |batch: &Batch<'a>| {
        // SAFETY: each handle is null or a stream of this batch's GPU.
        batch.streams.iter().map(|&handle| unsafe { batch.device.stream(handle) }).collect()
    };
    let named: SmallVec<[SmallVec<[RawStream<'_>; 2]>; 2]> = batches.iter().map(named).collect();
    // On one stream, the second communicator's kernel would wait for the first's, which may be waiting for
    // it.
    let chosen = |(index, batch): (usize, &Batch<'a>)| {
        let taken = named[..index].iter().any(|earlier| earlier[0] == named[index][0]);
        if taken { batch.device.side.raw() } else { named[index][0] }
    };
    let chosen: SmallVec<[RawStream<'_>; 2]> = batches.iter().enumerate().map(chosen).collect();
    let join = |forks: bool| {
        batches.iter().zip(&named).zip(&chosen).try_for_each(|((batch, named), &chosen)| {
            named.iter().filter(|&&stream| stream != chosen).try_for_each(|&stream| {
                let (first, then) = if forks { (stream, chosen) } else { (chosen, stream) };
                first.record(&batch.device.join_event)?;
                then.wait(&batch.device.join_event)
            })
        })
    };
    join(true)?;
    // The ranks' launches are interleaved, so that none fills the driver's queue with kernels that wait for
    // another.
    let turns = batches.iter().map(|batch| batch.calls.len()).max().unwrap_or(0);
    let mut launched = Ok(());
    for turn in 0..=turns {
        for (batch, stream) in batches.iter().zip(&chosen) {
            // SAFETY: the buffers stay valid until the calls have run, and the stream belongs to this GPU.
            let outcome = unsafe {
                match batch.calls.get(turn) {
                    Some(call) => batch.device.enqueue(call, stream.handle()),
                    None if turn < turns || batch.transfers.is_empty() => Ok(()),
                    None => batch.device.exchange(batch.transfers, stream.handle()),
                }
            };
            // After a failure the other calls are still made, so that each has a result or is poisoned.
            launched = launched.and(outcome);
        }
    }
    launched.and(join(false))
}
