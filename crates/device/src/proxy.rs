//! The thread at the host's end of `kernels/staged.cu` and of the lanes of `kernels/transfer.cu`.
//!
//! It learns of work only from the kernels' flags, so that a graph's replays need nothing from the
//! thread that launches them. It has a communicator of its own, whose order the caller cannot disturb.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_base::{Context as _, DataType, Result, ensure, error};
use allfold_boot::Group;
use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, Request};
use allfold_gpu::Context;

use crate::board::Board;
use crate::call::{Signature, describe_mismatch};
use crate::depot::{self, Depot};
use crate::layout::{LANE_BYTES, LANES, Lane, Pair, Staging, Status};
use crate::plan::staged_chunk;
use crate::{Alertness, HostMemory, supervise};

/// A chunk that has not gone in this time is waiting for its receiver.
const SOON: Duration = Duration::from_millis(500);

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    /// It gives its communicator back. If it dropped that on a failure, UCX could be unloaded under it
    /// by a thread that exits on seeing the same failure.
    thread: Option<JoinHandle<Communicator>>,
}

struct Shared {
    memory: HostMemory,
    depot: Option<Depot>,
    board: Arc<Board>,
    /// The blocks in each staged launch.
    blocks: usize,
    stops: AtomicBool,
}

impl Proxy {
    pub(crate) fn new(
        comm: Communicator,
        allows_depot: bool,
        context: Context,
        board: Arc<Board>,
        blocks: usize,
    ) -> Result<Self> {
        // The others must hear the cause, and not just that this rank has left `comm`.
        let give_up = |cause| raw::group(&comm).give_up(cause);
        let memory = HostMemory::new(context, size_of::<Staging>()).map_err(give_up)?;
        let depot = Depot::new(&comm, context, allows_depot).map_err(give_up)?;
        let shared = Arc::new(Shared { memory, depot, board, blocks, stops: AtomicBool::new(false) });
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

    /// Whether the lanes empty without long delay. Once the kernels have run, nothing else can be left.
    pub(crate) fn sends_all_soon(&self) -> bool {
        let is_empty = |lane: &Lane| {
            let step = lane.drained.count();
            lane.filled[step as usize % 2].raised(step.wrapping_add(1)).is_none()
        };
        let (start, mut alertness) = (Instant::now(), Alertness::default());
        while !self.shared.staging().lanes[..LANES].iter().all(is_empty) {
            if start.elapsed() > SOON || self.shared.board.check().is_err() {
                return false;
            }
            alertness.rest(false);
        }
        true
    }

    /// The bytes of device memory that it holds.
    pub(crate) fn memory_bytes(&self) -> usize {
        if self.shared.depot.is_some() { depot::BYTES } else { 0 }
    }

    pub(crate) fn depot(&self) -> Option<&Depot> {
        self.shared.depot()
    }
}

impl Drop for Proxy {
    /// The kernels have all run. What they left in lanes is still sent.
    fn drop(&mut self) {
        // Acquired in `Shared::serve`.
        self.shared.stops.store(true, Release);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn depot(&self) -> Option<&Depot> {
        self.depot.as_ref().filter(|depot| depot.in_use)
    }

    fn staging(&self) -> &Staging {
        // SAFETY: the memory has this size, and zeros are a valid `Staging`.
        unsafe { &*self.memory.at(0).cast() }
    }

    fn serve(&self, comm: &Communicator) {
        let staging = self.staging();
        let mut collectives = Collectives::default();
        let mut lanes: Vec<Message> = staging.lanes.iter().map(|_| Message::default()).collect();
        let mut alertness = Alertness::default();
        let mut turn = || -> Result<bool> {
            // Acquires `Proxy::drop`.
            let stops = self.stops.load(Acquire);
            self.board.check()?;
            let mut moved = collectives.advance(comm, staging, self.board.own(), self.blocks)?;
            for (index, (message, lane)) in lanes.iter_mut().zip(&staging.lanes).enumerate() {
                moved |= message.advance(comm, lane, index, self.depot())?;
            }
            if moved {
                self.board.own().ring();
            }
            alertness.rest(moved);
            Ok(stops && !moved && lanes.iter().all(|message| message.request.is_none()))
        };
        // The requests are dropped afterwards, when a failure has already ended their waits.
        supervise("proxy", &[&self.board.health, raw::health(comm)], || {
            while !turn()? {}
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
    /// Chunks finished, ever.
    step: u32,
    calls: u64,
    /// Bytes of each piece that this call has yet to start, and whether `request` compares signatures.
    left: usize,
    compares: bool,
    /// Every rank's signature, and then ours.
    signatures: Vec<Pair>,
}

impl Collectives {
    fn advance(
        &mut self,
        comm: &Communicator,
        staging: &Staging,
        status: &Status,
        blocks: usize,
    ) -> Result<bool> {
        let (rank, size, turn, next) =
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
        let Some(Some(packed)) = staging.filled[turn][..blocks].iter().map(|flag| flag.raised(next)).min()
        else {
            return Ok(false);
        };
        // A block poisons its output only after seeing this word, so an input that holds poison stops here.
        if status.abort.load(Relaxed) != 0 {
            return Ok(false);
        }
        let signature = Signature::unpack(packed);
        let chunk = staged_chunk(signature.kind, size);
        if self.left == 0 {
            self.left = signature.piece();
            // The host's collective sees only a chunk's count, so a longer call compares the whole.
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
            part.on_host(staging.inputs[turn].as_ptr(), staging.outputs[turn].as_ptr())
        };
        // SAFETY: the slots are ours until `done` says otherwise, and `signatures` outlives the request.
        self.request = Some(unsafe { raw::start(comm, call) }?);
        Ok(true)
    }
}

/// The state of one lane. Unless a message fits in less than a slot, its length goes first.
#[derive(Default)]
struct Message {
    request: Option<Request>,
    /// Chunks finished, ever.
    step: u32,
    /// The peer and the length as flags bear them, from the message's first chunk to its last.
    signature: Option<Pair>,
    left: usize,
    /// The length that travels, while it does.
    length: Option<Box<u64>>,
}

impl Message {
    fn advance(
        &mut self,
        comm: &Communicator,
        lane: &Lane,
        index: usize,
        depot: Option<&Depot>,
    ) -> Result<bool> {
        let sends = index < LANES;
        let (turn, next) = (self.step as usize % 2, self.step.wrapping_add(1));
        let fields = |signature: Pair| signature.map(|half| (half >> 16) as usize);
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
                lane.drained.set_count(next);
            } else {
                // Step numbers wrap, so the kernel's request must be spent before it makes the next.
                lane.wanted.raise([0; 2], next);
                lane.filled[turn].raise(signature, next);
            }
            (self.step, self.signature) = (next, self.signature.filter(|_| self.left > 0));
            return Ok(true);
        }
        let ready = match sends {
            true => lane.filled[turn].raised(next),
            false if self.step.wrapping_sub(lane.drained.count()) >= 2 => None,
            false => self.signature.or_else(|| lane.wanted.raised(next)),
        };
        let Some(signature) = ready else { return Ok(false) };
        let [peer, bytes] = fields(signature);
        if self.signature.replace(signature).is_none() {
            self.left = bytes;
            self.length = (bytes >= LANE_BYTES).then(|| Box::new(bytes as u64));
        }
        let (data, count, data_type) = match &mut self.length {
            Some(length) => ((&raw mut **length).cast(), 1, DataType::U64),
            // The lengths have been compared, so both ends find the same chunks whole.
            None => match depot.filter(|depot| self.left >= LANE_BYTES && depot.serves(peer)) {
                Some(depot) => (depot.slot(index, turn) as *mut u8, LANE_BYTES, DataType::U8),
                None => (lane.slots[turn].as_ptr(), self.left.min(LANE_BYTES), DataType::U8),
            },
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
