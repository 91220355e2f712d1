//! One-sided calls from the host, on windows.

use std::ffi::{c_int, c_uint, c_void};

use allfold_core::{Result, ensure};
use allfold_gpu_coll::{OneSided, Put, group};

use super::handle::{Comm, Handle};
use super::types::{Stream, natural};
use super::windows::with_own_window;

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
struct WaitDescriptor {
    signals: c_int,
    peer: c_int,
    index: c_int,
    context: c_int,
}

/// Each pair of ranks has one signal in one context, as NCCL has by default.
fn check_signal(index: c_int, context: c_int, flags: c_uint) -> Result<()> {
    ensure!(index == 0, InvalidArgument, "the signal's index is {index}, but must be 0");
    ensure!(context == 0, InvalidArgument, "the context is {context}, but must be 0");
    ensure!(flags == 0, InvalidArgument, "the flags are {flags:#x}, but must be 0");
    Ok(())
}

/// Enqueues the calls that `translate` makes of the arguments.
///
/// # Safety
/// The buffers and the stream must be valid as `nccl.h` requires.
unsafe fn enqueue(
    comm: Comm,
    stream: Stream,
    translate: impl FnOnce(&Handle) -> Result<Vec<OneSided>>,
) -> Result<()> {
    let handle = comm.get().inspect_err(group::fail)?;
    let calls = translate(&handle).inspect_err(group::fail)?;
    // SAFETY: the buffers and the stream stay valid until the calls have run.
    unsafe { handle.comm.one_sided(&calls, stream) }
}

exports! {
    fn ncclPutSignal(
        data: *const c_void, count: usize, code: c_int, peer: c_int, window: u64, offset: usize, index: c_int,
        context: c_int, flags: c_uint, comm: Comm, stream: Stream
    ) {
        enqueue(comm, stream, |handle| {
            check_signal(index, context, flags)?;
            ensure!(handle.comm.gpu().is_some(), Unsupported, "one-sided calls need a GPU");
            let bytes = count.saturating_mul(handle.data_type(code)?.size());
            let put = Put { data: data as u64, bytes, window: with_own_window(handle, window, |it| it.id)?, offset };
            Ok(vec![OneSided::Signal { peer: natural("the peer", peer)?, put: Some(put) }])
        })
    }

    fn ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: Comm, stream: Stream) {
        enqueue(comm, stream, |_| {
            check_signal(index, context, flags)?;
            Ok(vec![OneSided::Signal { peer: natural("the peer", peer)?, put: None }])
        })
    }

    fn ncclWaitSignal(count: c_int, descriptors: *const WaitDescriptor, comm: Comm, stream: Stream) {
        enqueue(comm, stream, |_| {
            let count = natural("the number of descriptors", count)?;
            ensure!(count == 0 || !descriptors.is_null(), InvalidArgument, "the descriptors are null");
            let translate = |position| {
                let WaitDescriptor { signals, peer, index, context } = descriptors.add(position).read();
                check_signal(index, context, 0)?;
                Ok(OneSided::Wait { peer: natural("the peer", peer)?, signals: natural("opCnt", signals)? as u32 })
            };
            (0..count).map(translate).collect()
        })
    }
}
