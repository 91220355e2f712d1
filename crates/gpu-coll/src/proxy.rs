//! The proxy thread: the host's end of `kernels/staged.cu`, and of the proxy FIFOs of `kernels/transfer.cu`.
//!
//! It learns of work only from the kernels' flags, so that a graph's replays need nothing from the thread
//! that launches them. It has a communicator of its own, so the program's calls cannot disturb the order of
//! its calls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_bootstrap::OobCollective;
use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_core::{Backoff, Context as _, DataType, Result, ensure, error};
use allfold_gpu::Context;

use crate::call::{Signature, describe_mismatch};
use crate::gdr::{self, GdrBuffer};
use crate::layout::{Flag128, PROXY_FIFOS, PROXY_SLOT_BYTES, ProxyFifo, Staging, Status};
use crate::monitor::KernelMonitor;
use crate::plan::staged_chunk;
use crate::{HostMemory, supervise};

/// A chunk that has not been sent in this time is waiting for its receiver.
const SOON: Duration = Duration::from_millis(500);

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    /// The thread returns its communicator. If it dropped that after a failure, another thread that exits on
    /// the same failure could unload UCX under it.
    thread: Option<JoinHandle<Communicator>>,
}

struct Shared {
    memory: HostMemory,
    gdr_buffer: Option<GdrBuffer>,
    monitor: Arc<KernelMonitor>,
    /// The blocks in each staged launch.
    blocks: usize,
    stops: AtomicBool,
}

impl Proxy {
    pub(crate) fn new(
        comm: Communicator,
        allows_gdr: bool,
        context: Context,
        monitor: Arc<KernelMonitor>,
        blocks: usize,
    ) -> Result<Self> {
        // The others must learn the cause, and not just that this rank has left `comm`.
        let give_up = |cause| raw::oob(&comm).give_up(cause);
        let memory = HostMemory::new(context, size_of::<Staging>()).map_err(give_up)?;
        let gdr_buffer = GdrBuffer::new(&comm, context, allows_gdr).map_err(give_up)?;
        let shared = Arc::new(Shared { memory, gdr_buffer, monitor, blocks, stops: AtomicBool::new(false) });
        let served = shared.clone();
        let thread = std::thread::Builder::new().name("allfold-proxy".into()).spawn(move || {
            served.serve(&comm);
            comm
        });
        Ok(Self { shared, thread: Some(thread.context("start a thread")?) })
    }

    /// The [`Staging`], as kernels address it.
    pub(crate) fn address(&self) -> u64 {
        self.shared.memory.address(0)
    }

    /// Whether the sending FIFOs drain within `SOON`. Once the kernels have run, no other work can be left.
    pub(crate) fn sends_all_soon(&self) -> bool {
        let is_empty = |fifo: &ProxyFifo| {
            let step = fifo.drained.count();
            fifo.filled[step as usize % 2].raised(step.wrapping_add(1)).is_none()
        };
        let (start, mut backoff) = (Instant::now(), Backoff::yielding());
        while !self.shared.staging().fifos[..PROXY_FIFOS].iter().all(is_empty) {
            if start.elapsed() > SOON || self.shared.monitor.check().is_err() {
                return false;
            }
            backoff.after_poll(false);
        }
        true
    }

    /// The bytes of device memory that it holds.
    pub(crate) fn memory_bytes(&self) -> usize {
        if self.shared.gdr_buffer.is_some() { gdr::BYTES } else { 0 }
    }

    pub(crate) fn gdr_buffer(&self) -> Option<&GdrBuffer> {
        self.shared.gdr_buffer()
    }
}

impl Drop for Proxy {
    /// The kernels have all run. What they left in the FIFOs is still sent.
    fn drop(&mut self) {
        // Acquired in `Shared::serve`.
        self.shared.stops.store(true, Release);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn gdr_buffer(&self) -> Option<&GdrBuffer> {
        self.gdr_buffer.as_ref().filter(|gdr_buffer| gdr_buffer.in_use)
    }

    fn staging(&self) -> &Staging {
        // SAFETY: the memory has this size, and zeros are a valid `Staging`.
        unsafe { &*self.memory.at(0).cast() }
    }

    fn serve(&self, comm: &Communicator) {
        let staging = self.staging();
        let mut collectives = Collectives::default();
        let mut messages: Vec<Message> = staging.fifos.iter().map(|_| Message::default()).collect();
        let mut backoff = Backoff::yielding();
        let mut poll = || -> Result<bool> {
            // Acquires `Proxy::drop`.
            let stops = self.stops.load(Acquire);
            self.monitor.check()?;
            let mut moved = collectives.advance(comm, staging, self.monitor.own(), self.blocks)?;
            for (index, (message, fifo)) in messages.iter_mut().zip(&staging.fifos).enumerate() {
                moved |= message.advance(comm, fifo, index, self.gdr_buffer())?;
            }
            if moved {
                self.monitor.own().ring_doorbell();
            }
            backoff.after_poll(moved);
            Ok(stops && !moved && messages.iter().all(|message| message.request.is_none()))
        };
        // The requests are dropped afterwards, when a failure has already ended their waits.
        supervise("proxy", &[&self.monitor.health, raw::health(comm)], || {
            while !poll()? {}
            Ok(())
        });
    }
}

/// Whether `request` has just finished.
fn finishes(request: &mut Option<Request>) -> Result<bool> {
    let finished = request.as_mut().map_or(Ok(false), Request::test)?;
    if finished {
        *request = None;
    }
    Ok(finished)
}

/// The state of the staged collectives. The request comes first, to be dropped before what it uses.
#[derive(Default)]
struct Collectives {
    request: Option<Request>,
    /// How many chunks have finished since start-up.
    step: u32,
    calls: u64,
    /// Bytes of each piece that this call has yet to start, and whether `request` compares signatures.
    left: usize,
    compares: bool,
    /// Every rank's signature, and then ours.
    signatures: Vec<Flag128>,
}

impl Collectives {
    fn advance(
        &mut self,
        comm: &Communicator,
        staging: &Staging,
        status: &Status,
        blocks: usize,
    ) -> Result<bool> {
        let (rank, size, parity, next) =
            (comm.rank(), comm.size(), self.step as usize % 2, self.step.wrapping_add(1));
        if self.request.is_some() {
            if !finishes(&mut self.request)? {
                return Ok(false);
            }
            if !std::mem::take(&mut self.compares) {
                self.step = next;
                self.calls += u64::from(self.left == 0);
                staging.done.set_count(next);
                return Ok(true);
            }
            let ours = self.signatures[size];
            if let Some(peer) = self.signatures.iter().position(|&theirs| theirs != ours) {
                let message = describe_mismatch(self.calls, (rank, ours), (peer, self.signatures[peer]));
                return Err(error!(Mismatch, "{message}").with_rank(peer));
            }
        }
        let Some(Some(packed)) = staging.filled[parity][..blocks].iter().map(|flag| flag.raised(next)).min()
        else {
            return Ok(false);
        };
        // A block poisons its output only after seeing this word, so an input that holds poison is never
        // sent.
        if status.abort.load(Relaxed) != 0 {
            return Ok(false);
        }
        let signature = Signature::unpack(packed);
        let chunk = staged_chunk(signature.kind, size);
        if self.left == 0 {
            self.left = signature.piece();
            // The host's collective sees only a chunk's count, so a longer call first compares whole
            // signatures.
            self.compares = self.left > chunk;
        }
        let call = if self.compares {
            self.signatures = vec![packed; size + 1];
            let all = self.signatures.as_mut_ptr();
            Call::all_gather(all.wrapping_add(size).cast(), all.cast(), 2, DataType::U64)
        } else {
            let bytes = self.left.min(chunk);
            self.left -= bytes;
            let part = Signature { count: bytes / signature.data_type.size(), ..signature };
            part.on_host(staging.inputs[parity].as_ptr(), staging.outputs[parity].as_ptr())
        };
        // SAFETY: the slots are ours until `done` says otherwise, and `signatures` outlives the request.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}

/// The state of one proxy FIFO. A message of a slot's size or more is preceded by its length.
#[derive(Default)]
struct Message {
    request: Option<Request>,
    /// How many chunks have finished since start-up.
    step: u32,
    /// The peer and the length as flags carry them, from the message's first chunk to its last.
    signature: Option<Flag128>,
    left: usize,
    /// The buffer of the length message, while that is in flight.
    length: Option<Box<u64>>,
}

impl Message {
    fn advance(
        &mut self,
        comm: &Communicator,
        fifo: &ProxyFifo,
        index: usize,
        gdr_buffer: Option<&GdrBuffer>,
    ) -> Result<bool> {
        let sends = index < PROXY_FIFOS;
        let (parity, next) = (self.step as usize % 2, self.step.wrapping_add(1));
        let fields = |signature: Flag128| signature.map(|half| (half >> 16) as usize);
        if let (Some(_), Some(signature)) = (&self.request, self.signature) {
            if !finishes(&mut self.request)? {
                return Ok(false);
            }
            if let Some(length) = self.length.take() {
                let ([peer, bytes], rank) = (fields(signature), comm.rank());
                ensure!(
                    *length == bytes as u64,
                    Mismatch,
                    "rank {peer} sends {length} bytes where rank {rank} receives {bytes}"
                );
                return Ok(true);
            }
            if sends {
                fifo.drained.set_count(next);
            } else {
                // Step numbers wrap, so the kernel's request must be cleared before it makes the next.
                fifo.wanted.raise([0; 2], next);
                fifo.filled[parity].raise(signature, next);
            }
            (self.step, self.signature) = (next, self.signature.filter(|_| self.left > 0));
            return Ok(true);
        }
        let ready = if sends {
            fifo.filled[parity].raised(next)
        } else if self.step.wrapping_sub(fifo.drained.count()) >= 2 {
            // Both slots are full.
            None
        } else {
            self.signature.or_else(|| fifo.wanted.raised(next))
        };
        let Some(signature) = ready else { return Ok(false) };
        let [peer, bytes] = fields(signature);
        if self.signature.replace(signature).is_none() {
            self.left = bytes;
            self.length = (bytes >= PROXY_SLOT_BYTES).then(|| Box::new(bytes as u64));
        }
        let (data, count, data_type) = match &mut self.length {
            Some(length) => ((&raw mut **length).cast(), 1, DataType::U64),
            // The lengths have been compared, so both ends agree on which chunks are whole.
            None => {
                match gdr_buffer.filter(|gdr_buffer| self.left >= PROXY_SLOT_BYTES && gdr_buffer.serves(peer))
                {
                    Some(gdr_buffer) => {
                        (gdr_buffer.slot(index, parity) as *mut u8, PROXY_SLOT_BYTES, DataType::U8)
                    }
                    None => (fifo.slots[parity].as_ptr(), self.left.min(PROXY_SLOT_BYTES), DataType::U8),
                }
            }
        };
        self.left -= if self.length.is_some() { 0 } else { count };
        let call = if sends {
            Call::send(data, count, data_type, peer)
        } else {
            Call::recv(data, count, data_type, peer)
        };
        // SAFETY: the slot is ours until we raise its flag, and `length` outlives the request.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}
