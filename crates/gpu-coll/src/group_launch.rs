//! Enqueues a group: the calls of several communicators, on several streams.

use std::ffi::c_void;

use allfold_core::Result;
use allfold_gpu::RawStream;
use smallvec::SmallVec;

use crate::{Call, GpuComm, OneSided, Transfer};

/// What a group holds for one communicator.
pub(crate) struct Batch<'a> {
    /// The communicator.
    pub device: &'a GpuComm,
    /// They run in this order.
    pub calls: &'a [Call],
    /// They run together, after the calls.
    pub transfers: &'a [Transfer],
    /// The puts and signals run before all else, and the waits after all else.
    pub one_sided: &'a [OneSided],
    /// Every stream that the calls named, once. The work waits for all of them, and all of them wait for the
    /// work.
    pub streams: &'a [*mut c_void],
}

/// Enqueues every batch, so that none waits for another. This lets one thread drive several ranks.
///
/// # Safety
/// As for [`GpuComm::enqueue`]. Each batch must have a stream.
pub(crate) unsafe fn enqueue_group(batches: &[Batch<'_>]) -> Result<()> {
    for call in batches.iter().flat_map(|batch| batch.calls) {
        call.check_alignment()?;
    }
    let mut launches: SmallVec<[Launch<'_>; 2]> = SmallVec::new();
    for batch in batches {
        // SAFETY: each handle is null or a stream of this batch's GPU.
        let named: Streams<'_> = batch.streams.iter().map(|&it| unsafe { batch.device.stream(it) }).collect();
        // On one stream, the second communicator's kernel would wait for the first's, which may be waiting
        // for it.
        let is_taken = launches.iter().any(|earlier| earlier.named[0] == named[0]);
        let stream = if is_taken { batch.device.side.raw() } else { named[0] };
        launches.push(Launch { batch, stream, named });
    }
    for launch in &launches {
        launch.fork()?;
    }
    // The ranks' launches are interleaved, so that none fills the driver's queue with kernels that wait for
    // another. After a failure the other calls are still made, so that each has a result or is poisoned.
    let mut outcome = Ok(());
    for Launch { batch, stream, .. } in &launches {
        // SAFETY: the buffers stay valid until the puts have run, and the stream belongs to this GPU.
        outcome = outcome.and(unsafe { batch.device.send_signals(batch.one_sided, stream.handle()) });
    }
    let mut left: SmallVec<[&[Call]; 2]> = batches.iter().map(|batch| batch.calls).collect();
    while left.iter().any(|calls| !calls.is_empty()) {
        for (Launch { batch, stream, .. }, calls) in launches.iter().zip(&mut left) {
            if !calls.is_empty() {
                // SAFETY: the buffers stay valid until the calls have run, and the stream belongs to this GPU.
                outcome = outcome.and(unsafe { batch.device.enqueue_next(calls, stream.handle()) });
            }
        }
    }
    for Launch { batch, stream, .. } in launches.iter().filter(|launch| !launch.batch.transfers.is_empty()) {
        // SAFETY: the buffers stay valid until the transfers have run, and the stream belongs to this GPU.
        outcome = outcome.and(unsafe { batch.device.exchange(batch.transfers, stream.handle()) });
    }
    for Launch { batch, stream, .. } in &launches {
        // SAFETY: the stream belongs to this GPU.
        outcome = outcome.and(unsafe { batch.device.wait_for_signals(batch.one_sided, stream.handle()) });
    }
    for launch in &launches {
        outcome = outcome.and(launch.join());
    }
    outcome
}

type Streams<'a> = SmallVec<[RawStream<'a>; 2]>;

/// A batch, and the one stream that its kernels go on.
struct Launch<'a> {
    batch: &'a Batch<'a>,
    stream: RawStream<'a>,
    named: Streams<'a>,
}

impl Launch<'_> {
    /// Makes the kernels wait for every stream that the calls named.
    fn fork(&self) -> Result<()> {
        for &other in self.named.iter().filter(|&&other| other != self.stream) {
            self.order(other, self.stream)?;
        }
        Ok(())
    }

    /// Makes those streams wait for the kernels.
    fn join(&self) -> Result<()> {
        for &other in self.named.iter().filter(|&&other| other != self.stream) {
            self.order(self.stream, other)?;
        }
        Ok(())
    }

    fn order(&self, first: RawStream<'_>, then: RawStream<'_>) -> Result<()> {
        first.record(&self.batch.device.join_event)?;
        then.wait(&self.batch.device.join_event)
    }
}
