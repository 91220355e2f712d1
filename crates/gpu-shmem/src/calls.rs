//! The calls that the host makes on a heap in GPU memory. A kernel does them, unless a copy can.

use std::ffi::c_void;
use std::sync::PoisonError;

use allfold_core::{Result, ensure};
use allfold_gpu::{Context, RawStream, Stream};
use allfold_gpu_coll::HostMemory;

use crate::DeviceMemory;
use crate::layout::{Kind, Launch, Operation};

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
        Ok(Self { stream: Stream::urgent(context)?, bounce: HostMemory::new(context, BOUNCE_BYTES)? })
    }
}

impl DeviceMemory<'_> {
    /// Runs `work` with a stream that no other thread is using, and waits for that stream. Fails if the job
    /// has.
    pub(crate) fn with_call_context(&self, work: impl FnOnce(&HostCallContext) -> Result<()>) -> Result<()> {
        let call_contexts = || self.call_contexts.lock().unwrap_or_else(PoisonError::into_inner);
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
        // SAFETY: it names no memory.
        self.with_call_context(|call_context| unsafe {
            self.enqueue(&Operation::QUIET, call_context.stream.as_raw())
        })
    }

    /// Carries out `operation`, whatever else the GPU is doing.
    ///
    /// # Safety
    /// Its addresses that need not be symmetric are of valid memory, the host's or the GPU's.
    pub unsafe fn call(&self, operation: &Operation) -> Result<()> {
        let Operation { kind, bytes, signal, .. } = *operation;
        // SAFETY: the local addresses are valid, and a bounce buffer has room for a word.
        unsafe {
            match kind {
                Kind::Quiet => self.quiet(),
                Kind::Put | Kind::Get => {
                    self.with_call_context(|call_context| self.transfer(operation, call_context))
                }
                Kind::PutSignal => self.with_call_context(|call_context| {
                    self.transfer(&Operation { kind: Kind::Put, ..*operation }, call_context)?;
                    self.enqueue(&Operation { bytes: 0, ..*operation }, call_context.stream.as_raw())
                }),
                _ if kind < Kind::Put && signal != 0 => self.with_call_context(|call_context| {
                    self.enqueue(
                        &Operation { signal: call_context.bounce.address(0), ..*operation },
                        call_context.stream.as_raw(),
                    )?;
                    call_context
                        .stream
                        .synchronize()
                        .map(|()| (signal as *mut u8).copy_from(call_context.bounce.at(0), bytes))
                }),
                _ => self
                    .with_call_context(|call_context| self.enqueue(operation, call_context.stream.as_raw())),
            }
        }
    }

    unsafe fn transfer(&self, operation: &Operation, call_context: &HostCallContext) -> Result<()> {
        let Operation { kind, pe, dest, source, bytes, .. } = *operation;
        let (stream, puts, bounce) =
            (call_context.stream.raw(), kind == Kind::Put, call_context.bounce.address(0));
        // SAFETY: the local side is valid for `bytes`. Either `pointer` or the kernel checks the symmetric
        // side.
        unsafe {
            if let Some(there) = self.pointer(if puts { dest } else { source }, bytes, pe as usize) {
                let (to, from) = if puts { (there, source) } else { (dest, there) };
                return stream.copy_and_wait(to, from, bytes);
            }
            (0..bytes).step_by(BOUNCE_BYTES).try_for_each(|done| {
                let (dest, source, bytes) =
                    (dest + done as u64, source + done as u64, BOUNCE_BYTES.min(bytes - done));
                if puts {
                    stream.copy_and_wait(bounce, source, bytes)?;
                    return self
                        .enqueue(&Operation { dest, source: bounce, bytes, ..*operation }, stream.handle());
                }
                self.enqueue(&Operation { dest: bounce, source, bytes, ..*operation }, stream.handle())?;
                stream.copy_and_wait(dest, bounce, bytes)
            })
        }
    }

    /// Puts `operation` on `stream`. It can be captured.
    ///
    /// # Safety
    /// `stream` is null or of this PE's GPU. The addresses that need not be symmetric are of memory that
    /// kernels can address, until the operation has run.
    pub unsafe fn enqueue(&self, operation: &Operation, stream: *mut c_void) -> Result<()> {
        self.check()?;
        let Operation { kind, dest, source, bytes, .. } = *operation;
        if kind > Kind::Barrier && bytes > 0 {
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
        let launch = |operation, blocks, [begins, works, ends]: [u32; 3]| {
            // SAFETY: the stream and the local addresses stay valid until the kernel has run, and it checks
            // the symmetric ones.
            unsafe {
                let (stream, launch) =
                    (RawStream::new(self.context, stream), Launch { operation, begins, works, ends });
                self.kernels.operate.launch(stream, blocks, self.kernels.threads, &launch)
            }
        };
        match kind {
            Kind::PutSignal if blocks > 1 => {
                launch(Operation { kind: Kind::Put, ..*operation }, blocks, [1; 3])?;
                launch(Operation { bytes: 0, ..*operation }, 1, [1; 3])
            }
            _ if kind > Kind::Barrier && blocks > 1 => [(1, [1, 0, 0]), (blocks, [0, 1, 0]), (1, [0, 0, 1])]
                .into_iter()
                .try_for_each(|(blocks, steps)| launch(*operation, blocks, steps)),
            _ => launch(*operation, blocks, [1; 3]),
        }
    }
}
