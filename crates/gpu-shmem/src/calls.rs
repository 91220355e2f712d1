//! The calls that the host makes on a heap in GPU memory. A kernel does them, unless a copy can.

use std::ffi::c_void;

use allfold_core::sync::lock;
use allfold_core::{Result, ensure};
use allfold_gpu::{Context, RawStream, Stream};
use allfold_gpu_runtime::HostMemory;

use crate::DeviceMemory;
use crate::layout::{Kind, Launch, Operation, Phases};

/// A launch gets a block for each this many bytes, up to a limit.
const BYTES_PER_BLOCK: usize = 64 << 10;
const MOST_BLOCKS: usize = 128;
/// Blocks that wait for the proxy thread must leave it room on the GPU.
const MOST_BLOCKS_WITH_PROXY: usize = 4;
const BOUNCE_BYTES: usize = 1 << 20;

/// The stream and the bounce buffer of one blocking host call.
pub(crate) struct HostCallContext {
    pub stream: Stream,
    /// A copy of the caller's memory, which kernels may be unable to address.
    bounce: HostMemory,
}

impl HostCallContext {
    pub(crate) fn new(context: Context) -> Result<Self> {
        Ok(Self { stream: Stream::high_priority(context)?, bounce: HostMemory::new(context, BOUNCE_BYTES)? })
    }
}

impl DeviceMemory {
    /// Runs `work` with a stream that no other thread is using, and waits for that stream. Fails if the job
    /// has.
    pub(crate) fn with_call_context(&self, work: impl FnOnce(&HostCallContext) -> Result<()>) -> Result<()> {
        let call_contexts = || lock(&self.call_contexts);
        let free = call_contexts().pop();
        let call_context = free.map_or_else(|| HostCallContext::new(self.context), Ok)?;
        let outcome = work(&call_context).and(call_context.stream.synchronize());
        call_contexts().push(call_context);
        self.check().and(outcome)
    }

    /// Waits until the host's accesses, and those that kernels have made so far, have taken effect.
    pub fn quiet(&self) -> Result<()> {
        if !self.has_proxy() {
            return self.check();
        }
        // SAFETY: a quiet names no memory, and the stream is ours.
        self.with_call_context(|call_context| unsafe {
            self.enqueue(&Operation::QUIET, call_context.stream.as_raw())
        })
    }

    /// Carries out `operation`, whatever else the GPU is doing.
    ///
    /// # Safety
    /// Its addresses that need not be symmetric are of valid memory, the host's or the GPU's.
    pub unsafe fn call(&self, operation: &Operation) -> Result<()> {
        if operation.kind == Kind::Quiet {
            return self.quiet();
        }
        // SAFETY: the local addresses are valid until this returns, and by then the stream is idle.
        self.with_call_context(|context| unsafe {
            match operation.kind {
                Kind::Put | Kind::Get => self.transfer(operation, context),
                Kind::PutSignal => {
                    self.transfer(&Operation { kind: Kind::Put, ..*operation }, context)?;
                    self.enqueue(&Operation { bytes: 0, ..*operation }, context.stream.as_raw())
                }
                kind if kind.is_atomic() && operation.signal != 0 => self.fetching_atomic(operation, context),
                _ => self.enqueue(operation, context.stream.as_raw()),
            }
        })
    }

    /// # Safety
    /// `operation.signal` is the address of host memory with room for the word.
    unsafe fn fetching_atomic(&self, operation: &Operation, context: &HostCallContext) -> Result<()> {
        let into_bounce = Operation { signal: context.bounce.address(0), ..*operation };
        // SAFETY: the stream is ours, and kernels can address the bounce buffer.
        unsafe { self.enqueue(&into_bounce, context.stream.as_raw()) }?;
        context.stream.synchronize()?;
        // SAFETY: both places have room for the word, and the kernel that wrote it has ended.
        unsafe { (operation.signal as *mut u8).copy_from(context.bounce.at(0), operation.bytes) };
        Ok(())
    }

    /// A put or a get: one copy if this GPU can address the heap, and otherwise through the bounce buffer.
    ///
    /// # Safety
    /// The local side is valid for `operation.bytes`.
    unsafe fn transfer(&self, operation: &Operation, context: &HostCallContext) -> Result<()> {
        let Operation { kind, pe, dest, source, bytes, .. } = *operation;
        let (stream, puts, bounce) = (context.stream.raw(), kind == Kind::Put, context.bounce.address(0));
        if let Some(there) = self.pointer(if puts { dest } else { source }, bytes, pe as usize) {
            let (to, from) = if puts { (there, source) } else { (dest, there) };
            // SAFETY: the local side is valid, and `pointer` has found the other side in a heap.
            return unsafe { stream.copy_and_wait(to, from, bytes) };
        }
        for done in (0..bytes).step_by(BOUNCE_BYTES) {
            let (dest, source) = (dest + done as u64, source + done as u64);
            let bytes = BOUNCE_BYTES.min(bytes - done);
            // SAFETY: this part lies in the local side and fits the bounce buffer. The kernel checks the
            // symmetric side.
            unsafe {
                if puts {
                    stream.copy_and_wait(bounce, source, bytes)?;
                    self.enqueue(&Operation { dest, source: bounce, bytes, ..*operation }, stream.handle())?;
                } else {
                    self.enqueue(&Operation { dest: bounce, source, bytes, ..*operation }, stream.handle())?;
                    stream.copy_and_wait(dest, bounce, bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Puts `operation` on `stream`. It can be captured.
    ///
    /// # Safety
    /// `stream` is null or of this PE's GPU. The addresses that need not be symmetric are of memory that
    /// kernels can address, until the operation has run.
    pub unsafe fn enqueue(&self, operation: &Operation, stream: *mut c_void) -> Result<()> {
        self.check()?;
        let Operation { kind, dest, source, bytes, .. } = *operation;
        if kind.is_data_collective() && bytes > 0 {
            for address in [dest, source] {
                let known = self.pointer(address, bytes, self.world.rank()).is_some();
                ensure!(
                    known,
                    InvalidArgument,
                    "the {bytes} bytes at {address:#x} are not in the symmetric heap"
                );
            }
        }
        let most = match kind {
            _ if !self.has_proxy() => MOST_BLOCKS,
            // A reduction fetches remote data through the team's one scratch buffer.
            Kind::Reduce | Kind::ReduceScatter => 1,
            _ => MOST_BLOCKS_WITH_PROXY,
        };
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, most) as u32;
        let launch = |operation, blocks, phases| {
            // SAFETY: the stream and the local addresses stay valid until the kernel has run, and it checks
            // the symmetric ones.
            unsafe {
                let stream = RawStream::new(self.context, stream);
                self.kernels.operate.launch(
                    stream,
                    blocks,
                    self.kernels.threads,
                    &Launch { operation, phases },
                )
            }
        };
        if blocks > 1 && kind == Kind::PutSignal {
            launch(Operation { kind: Kind::Put, ..*operation }, blocks, Phases::ALL)?;
            launch(Operation { bytes: 0, ..*operation }, 1, Phases::ALL)
        } else if blocks > 1 && kind.is_data_collective() {
            launch(*operation, 1, Phases::OPENING_BARRIER)?;
            launch(*operation, blocks, Phases::DATA)?;
            launch(*operation, 1, Phases::CLOSING_BARRIER)
        } else {
            launch(*operation, blocks, Phases::ALL)
        }
    }
}
