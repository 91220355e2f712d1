//! The calls that the host makes on a heap in GPU memory. A kernel does them, unless a copy can.

use std::ffi::c_void;
use std::sync::PoisonError;

use allfold_base::{Result, ensure};
use allfold_device::HostMemory;
use allfold_gpu::{Context, RawStream, Stream};

use crate::DeviceSpace;
use crate::layout::{Kind, Launch, Operation};

/// A launch gets a block for each this many bytes, up to a limit.
const BYTES_PER_BLOCK: usize = 64 << 10;
const MOST_BLOCKS: usize = 128;
/// Blocks that wait for the proxy thread must leave it room on the GPU.
const MOST_BLOCKS_WITH_PROXY: usize = 4;
const BOUNCE_BYTES: usize = 1 << 20;

/// What one blocking call needs.
pub(crate) struct Desk {
    pub stream: Stream,
    /// Stands in for the caller's memory, which kernels may be unable to address.
    bounce: HostMemory,
}

impl Desk {
    pub(crate) fn new(context: Context) -> Result<Self> {
        Ok(Self { stream: Stream::urgent(context)?, bounce: HostMemory::new(context, BOUNCE_BYTES)? })
    }
}

impl DeviceSpace<'_> {
    /// Waits for what `work` puts on a stream that no other thread has, and fails if the job has.
    pub(crate) fn at_desk(&self, work: impl FnOnce(&Desk) -> Result<()>) -> Result<()> {
        let desks = || self.desks.lock().unwrap_or_else(PoisonError::into_inner);
        let free = desks().pop();
        let desk = free.map_or_else(|| Desk::new(self.context), Ok)?;
        let outcome = work(&desk).and(desk.stream.synchronize());
        desks().push(desk);
        self.check().and(outcome)
    }

    /// Waits until the host's accesses, and those that kernels have made so far, have taken effect.
    pub fn quiet(&self) -> Result<()> {
        if !self.has_proxy() {
            return self.check();
        }
        // SAFETY: it names no memory.
        self.at_desk(|desk| unsafe { self.enqueue(&Operation::QUIET, desk.stream.as_raw()) })
    }

    /// Carries out `operation`, whatever else the GPU is doing.
    ///
    /// # Safety
    /// Its addresses that need not be symmetric are of valid memory, the host's or the GPU's.
    pub unsafe fn call(&self, operation: &Operation) -> Result<()> {
        let Operation { kind, bytes, signal, .. } = *operation;
        // SAFETY: the caller's contract, and a desk's memory has room for a word.
        unsafe {
            match kind {
                Kind::Quiet => self.quiet(),
                Kind::Put | Kind::Get => self.at_desk(|desk| self.transfer(operation, desk)),
                Kind::PutSignal => self.at_desk(|desk| {
                    self.transfer(&Operation { kind: Kind::Put, ..*operation }, desk)?;
                    self.enqueue(&Operation { bytes: 0, ..*operation }, desk.stream.as_raw())
                }),
                _ if kind < Kind::Put && signal != 0 => self.at_desk(|desk| {
                    self.enqueue(
                        &Operation { signal: desk.bounce.address(0), ..*operation },
                        desk.stream.as_raw(),
                    )?;
                    desk.stream
                        .synchronize()
                        .map(|()| (signal as *mut u8).copy_from(desk.bounce.at(0), bytes))
                }),
                _ => self.at_desk(|desk| self.enqueue(operation, desk.stream.as_raw())),
            }
        }
    }

    unsafe fn transfer(&self, operation: &Operation, desk: &Desk) -> Result<()> {
        let Operation { kind, pe, dest, source, bytes, .. } = *operation;
        let (stream, puts, bounce) = (desk.stream.raw(), kind == Kind::Put, desk.bounce.address(0));
        // SAFETY: the caller's contract. A kernel checks the symmetric side where `pointer` has not.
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
            // What a reduction fetches goes through the team's one scratch memory.
            Kind::Reduce | Kind::ReduceScatter => 1,
            _ => MOST_BLOCKS_WITH_PROXY,
        };
        let blocks = bytes.div_ceil(BYTES_PER_BLOCK).clamp(1, most) as u32;
        let launch = |operation, blocks, [begins, works, ends]: [u32; 3]| {
            // SAFETY: the caller's contract, and the kernel checks the symmetric addresses.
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
