//! Puts and gets by the network's own RMA, and their order against the [active messages](super::rma) that
//! carry all other accesses.
//!
//! The first access to a [region](super::regions) goes as a message, and asks for the region's key. Later ones
//! need nothing of the target's CPU. Atomics are always messages, since an adapter's are not atomic against the
//! CPUs of the target's node.
//!
//! Messages are ordered among themselves, but the network's puts and gets are not ordered at all. So:
//!
//! | Access | Follows | By |
//! |---|---|---|
//! | An atomic | All earlier puts | Waiting for a flush. One that fetches nothing is held, so its call returns |
//! | Any, after a fence | The network's puts before the fence | Waiting for a flush |
//! | Any, after a fence | The messages before the fence | Being a message too, until those have been applied |

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::connection::{InFlight, ZeroCopyRole};
use super::network::{RemoteAddress, RemoteKey, Transfer, WorkerId};
use super::peer::{CREDIT, cost};
use super::regions::{REGION_BYTES, RegionName};
use super::streams::Streams;
use super::wire::{Header, Kind, RMA_REQUESTS};
use crate::{Atomic, MatchTag, RecvBuffer, RmaOp, copy_untorn};

/// The longest put that is copied, and the longest piece of any other put or get.
const MAX_COPY: usize = 256 << 10;
const MAX_PIECE: usize = 4 << 20;
/// The most gets in flight to one peer, and the most atomics that are held for it.
const MAX_PENDING: usize = 256;
/// Up to this length, a put that something must follow is sooner done as a message than with a flush.
const SHORT_PUT: usize = 4 << 10;

/// A point in one rank's accesses to a peer, which [`Net::has_completed`](super::Net::has_completed) compares
/// with what is complete. The default is before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RmaMark {
    /// Gets and fetching atomics that went as messages.
    replies: u64,
    /// The network's own gets.
    gets: u64,
    /// A position in the network's own puts.
    puts: u64,
}

#[derive(Clone, Copy)]
enum Key {
    /// It has been asked for, or refused.
    Absent,
    Open {
        key: RemoteKey,
        len: usize,
    },
}

/// An atomic that fetches nothing, and is sent once the puts before the position `after` are flushed.
struct HeldAtomic {
    after: u64,
    window: u32,
    offset: usize,
    atomic: Atomic,
}

/// The state of one communicator's puts and gets to one peer.
#[derive(Default)]
pub(super) struct HardwareRma {
    keys: FxHashMap<RegionName, Key>,
    /// Positions in the puts, in units of credit: after the last that was started, the last that a flush has
    /// been started for, and the last that is visible at the target.
    started: u64,
    flushing: u64,
    flushed: u64,
    /// How many puts are still reading the caller's buffer.
    zero_copy_puts: usize,
    /// How many gets are complete, counting up to the first that is not. `gets` has the state of all later ones.
    gets_completed: u64,
    gets: VecDeque<bool>,
    held: VecDeque<HeldAtomic>,
    /// How many fences the communicator had made at the last access that went ahead.
    fences: u64,
    /// The position in the stream of RMA messages at that fence, until the target has applied those.
    fenced_messages: Option<u32>,
    /// Whether an access has had to wait for a flush. The program is then likely to do the same again.
    orders_puts: bool,
}

impl HardwareRma {
    pub(super) fn finish_put(&mut self) {
        self.zero_copy_puts -= 1;
    }

    pub(super) fn finish_get(&mut self, number: u64) {
        self.gets[(number - self.gets_completed) as usize] = true;
        while self.gets.front() == Some(&true) {
            self.gets.pop_front();
            self.gets_completed += 1;
        }
    }

    pub(super) fn finish_flush(&mut self, end: u64) {
        self.flushed = self.flushed.max(end);
    }

    fn gets_started(&self) -> u64 {
        self.gets_completed + self.gets.len() as u64
    }

    /// Whether a message that is sent now would follow all earlier puts and atomics.
    fn is_flushed(&self) -> bool {
        self.flushed == self.started && self.held.is_empty()
    }
}

impl Streams<'_> {
    /// Starts as much of `access` as flow control and its order allow. `fences` counts the communicator's fences.
    ///
    /// Returns how many of its bytes that covers, and the mark at which it needs no more polling by its caller.
    ///
    /// # Safety
    /// As for [`Window::start`](crate::Window::start).
    pub(super) unsafe fn access(
        &mut self,
        worker: WorkerId,
        (window, offset): (u32, usize),
        access: RmaOp,
        fences: u64,
    ) -> Option<(usize, RmaMark)> {
        if self.context.is_cancelled {
            return None;
        }
        let mut target = None;
        if self.connections.rma().is_some() {
            if !self.may_start(worker, access, fences) {
                return self.hold(worker, (window, offset), access);
            }
            target = self.hardware_target(worker, (window, offset), access);
        }
        // SAFETY: the caller keeps the local memory valid, and the target's bytes are in its region.
        let len = unsafe {
            match (access, target) {
                (RmaOp::Put { from, zero_copy, .. }, Some((to, len))) => {
                    self.put(worker, to, from, len, zero_copy)
                }
                (RmaOp::Get(to), Some((from, len))) => self.get(worker, from, RecvBuffer { len, ..to }),
                _ => self.send_access(worker, window, offset, access),
            }
        }?;
        let reads = matches!(access, RmaOp::Get(_) | RmaOp::Atomic { old: Some(_), .. });
        Some((len, if reads { RmaMark { puts: 0, ..self.mark(worker) } } else { RmaMark::default() }))
    }

    /// Whether `access` need wait for no earlier put or atomic. If it must, this starts their flush.
    fn may_start(&mut self, worker: WorkerId, access: RmaOp, fences: u64) -> bool {
        let hardware = self.peer(worker).hardware();
        let is_fenced = hardware.fences != fences;
        let follows_all = is_fenced || matches!(access, RmaOp::Atomic { .. });
        // A get of no bytes confirms the messages before it, and so must follow the held ones.
        let confirms = matches!(access, RmaOp::Get(RecvBuffer { len: 0, .. })) && !hardware.held.is_empty();
        if (follows_all || confirms) && !hardware.is_flushed() {
            hardware.orders_puts = true;
            self.start_flush(worker);
            if !self.peer(worker).hardware().is_flushed() {
                return false;
            }
        }
        if is_fenced {
            let peer = self.peer(worker);
            let sent = peer.send_streams[RMA_REQUESTS].sent;
            (peer.hardware().fences, peer.hardware().fenced_messages) = (fences, Some(sent));
        }
        true
    }

    /// Keeps `access` until the earlier puts are flushed, if it is an atomic that fetches nothing.
    fn hold(
        &mut self,
        worker: WorkerId,
        (window, offset): (u32, usize),
        access: RmaOp,
    ) -> Option<(usize, RmaMark)> {
        let hardware = self.peer(worker).hardware();
        match access {
            RmaOp::Atomic { atomic, old: None } if hardware.held.len() < MAX_PENDING => {
                hardware.held.push_back(HeldAtomic { after: hardware.started, window, offset, atomic });
                Some((atomic.width(), RmaMark { puts: hardware.started, ..RmaMark::default() }))
            }
            _ => None,
        }
    }

    /// Sends the held atomics whose puts have been flushed.
    pub(super) fn send_held_atomics(&mut self, worker: WorkerId) {
        while let Some(hardware) = &self.peer(worker).hardware
            && let Some(&HeldAtomic { after, window, offset, atomic }) = hardware.held.front()
            && after <= hardware.flushed
            // SAFETY: the operation has no local memory.
            && unsafe { self.send_access(worker, window, offset, RmaOp::Atomic { atomic, old: None }) }.is_some()
        {
            self.peer(worker).hardware().held.pop_front();
        }
    }

    /// Where the network can carry out `access`, and for how many of its bytes. `None` makes it a message.
    fn hardware_target(
        &mut self,
        worker: WorkerId,
        (window, offset): (u32, usize),
        access: RmaOp,
    ) -> Option<(RemoteAddress, usize)> {
        let is_open = self.connections.is_open(worker);
        let peer = self.peer(worker);
        let (applied, has_left) = (peer.send_streams[RMA_REQUESTS].consumed, peer.has_left);
        let hardware = peer.hardware();
        hardware.fenced_messages.take_if(|end| applied.wrapping_sub(*end) as i32 >= 0);
        let len = match access {
            RmaOp::Put { len, .. } if len <= SHORT_PUT && hardware.orders_puts => return None,
            RmaOp::Put { len: len @ 1.., zero_copy, .. } => {
                len.min(if zero_copy { MAX_PIECE } else { MAX_COPY })
            }
            RmaOp::Get(RecvBuffer { len: len @ 1.., .. }) => len.min(MAX_PIECE),
            _ => return None,
        };
        let (name, offset) = (RegionName::at(window, offset), offset % REGION_BYTES);
        match hardware.keys.get(&name) {
            Some(&Key::Open { key, len: region_len }) if offset < region_len => {
                let is_usable = is_open && !has_left && hardware.fenced_messages.is_none();
                is_usable.then_some((RemoteAddress { key, offset }, len.min(region_len - offset)))
            }
            Some(_) => None,
            None => {
                hardware.keys.insert(name, Key::Absent);
                self.send_about_region(worker, Kind::KeyRequest, name, 0, &[]);
                None
            }
        }
    }

    /// # Safety
    /// `from` is readable, and with `zero_copy` it stays so until the put is locally complete.
    unsafe fn put(
        &mut self,
        worker: WorkerId,
        to: RemoteAddress,
        from: *const u8,
        len: usize,
        zero_copy: bool,
    ) -> Option<usize> {
        let hardware = self.peer(worker).hardware();
        if hardware.started - hardware.flushed >= CREDIT.into() {
            return None;
        }
        hardware.started += u64::from(cost(len, zero_copy));
        let is_flush_due = hardware.started - hardware.flushing >= u64::from(CREDIT / 2);
        let mut copy = (!zero_copy).then(|| self.connections.buffers.take(len));
        // SAFETY: a copy has room for the bytes, and is kept until the transfer is complete.
        let started = unsafe {
            if let Some(copy) = &mut copy {
                copy_untorn(from, copy.as_mut_ptr(), len);
            }
            self.connections.rma()?.put(to, copy.as_ref().map_or(from, Vec::as_ptr), len)
        };
        match (self.check_started(worker, started)?, copy) {
            (Some(transfer), Some(buffer)) => {
                _ = self.connections.in_flight.insert(transfer, InFlight::Copied { buffer })
            }
            (Some(transfer), None) => {
                self.peer(worker).hardware().zero_copy_puts += 1;
                self.track(worker, transfer, ZeroCopyRole::Put);
            }
            (None, Some(buffer)) => self.connections.buffers.give(buffer),
            (None, None) => {}
        }
        if is_flush_due {
            self.start_flush(worker);
        }
        Some(len)
    }

    /// # Safety
    /// `to` stays writable until the get is complete.
    unsafe fn get(&mut self, worker: WorkerId, from: RemoteAddress, to: RecvBuffer) -> Option<usize> {
        if self.peer(worker).hardware().gets.len() >= MAX_PENDING {
            return None;
        }
        // SAFETY: the caller guarantees `to`.
        let started = unsafe { self.connections.rma()?.get(from, to.data, to.len) };
        if let Some(transfer) = self.check_started(worker, started)? {
            let hardware = self.peer(worker).hardware();
            let number = hardware.gets_started();
            hardware.gets.push_back(false);
            self.track(worker, transfer, ZeroCopyRole::Get(number));
        }
        Some(to.len)
    }

    /// The transfer that the network has started, if any. `None` after an error, which ends the connection.
    fn check_started(
        &mut self,
        worker: WorkerId,
        started: allfold_core::Result<Option<Transfer>>,
    ) -> Option<Option<Transfer>> {
        if let Err(cause) = &started {
            allfold_core::debug!(target: "allfold", "{cause}");
            self.connections.failed_sends.push(worker);
        }
        started.ok()
    }

    /// Starts a flush of the network's puts to `worker`, unless one is under way for all of them.
    pub(super) fn start_flush(&mut self, worker: WorkerId) {
        let is_open = self.connections.is_open(worker);
        let hardware = self.peer(worker).hardware.as_mut();
        let Some(hardware) = hardware.filter(|hardware| is_open && hardware.flushing < hardware.started)
        else {
            return;
        };
        let end = hardware.started;
        hardware.flushing = end;
        let Some(started) = self.connections.rma().map(|rma| rma.flush(worker)) else { return };
        match self.check_started(worker, started) {
            Some(Some(transfer)) => {
                let flush = InFlight::Flush { context: self.context.id, peer: worker, end };
                self.connections.in_flight.insert(transfer, flush);
            }
            Some(None) => {
                self.peer(worker).hardware().finish_flush(end);
                self.send_held_atomics(worker);
            }
            None => {}
        }
    }

    /// The mark after all accesses to `worker` so far.
    pub(super) fn mark(&mut self, worker: WorkerId) -> RmaMark {
        let peer = self.peer(worker);
        let (gets, puts) =
            peer.hardware.as_ref().map_or((0, 0), |hardware| (hardware.gets_started(), hardware.started));
        RmaMark { replies: peer.reads_issued(), gets, puts }
    }

    pub(super) fn has_completed(&mut self, worker: WorkerId, mark: RmaMark) -> bool {
        let peer = self.peer(worker);
        let is_past =
            |hardware: &HardwareRma| hardware.gets_completed >= mark.gets && hardware.flushed >= mark.puts;
        peer.reads_completed >= mark.replies && peer.hardware.as_deref().is_none_or(is_past)
    }

    /// Whether no put to `worker` is still reading the caller's buffer.
    pub(super) fn has_read_sources(&mut self, worker: WorkerId) -> bool {
        let peer = self.peer(worker);
        peer.send_streams[RMA_REQUESTS].zero_copy_sends == 0
            && peer.hardware.as_ref().is_none_or(|hardware| hardware.zero_copy_puts == 0)
    }

    /// Starts to flush all puts. Returns the ranks on which RMA may be incomplete, each with whether it takes a
    /// get of no bytes to confirm the messages to it.
    pub(super) fn start_flushes(&mut self) -> Vec<(usize, bool)> {
        let mut unflushed = Vec::new();
        for (&worker, peer) in &self.context.peers {
            let hardware = peer.hardware.as_deref();
            let needs_get = peer.needs_flush || hardware.is_some_and(|hardware| !hardware.held.is_empty());
            let is_busy = |hardware: &HardwareRma| {
                !hardware.is_flushed() || !hardware.gets.is_empty() || hardware.zero_copy_puts > 0
            };
            if needs_get || !peer.outstanding_reads.is_empty() || hardware.is_some_and(is_busy) {
                unflushed.push((worker, peer.rank, needs_get));
            }
        }
        for &(worker, ..) in &unflushed {
            self.start_flush(worker);
        }
        unflushed.into_iter().map(|(_, rank, needs_get)| (rank, needs_get)).collect()
    }

    fn send_about_region(
        &mut self,
        worker: WorkerId,
        kind: Kind,
        name: RegionName,
        len: usize,
        bytes: &[u8],
    ) {
        let mut header = Header::new(kind, 0, MatchTag([name.index as u64, len as u64, 0]));
        header.window = name.window;
        // SAFETY: the bytes are copied.
        unsafe { self.dispatch(worker, header, bytes.as_ptr(), bytes.len(), false) };
    }

    /// Answers the requests of `worker` for keys, and unpacks the keys that it has sent.
    pub(super) fn serve_keys(&mut self, worker: WorkerId) {
        for (header, packed) in std::mem::take(&mut self.peer(worker).key_messages) {
            let [index, len, _] = header.words.0;
            let name = RegionName { window: header.window, index: index as usize };
            if header.kind == Kind::KeyRequest {
                let (len, packed) = self.lend_region(worker, name).unwrap_or_default();
                self.send_about_region(worker, Kind::Key, name, len, &packed);
            } else if len > 0
                && !self.context.is_cancelled
                && let Some(Ok(key)) = self.connections.rma().map(|rma| rma.open_key(worker, &packed))
            {
                self.peer(worker).hardware().keys.insert(name, Key::Open { key, len: len as usize });
            }
        }
    }

    /// The length and the packed key of one of this rank's regions, unless it cannot be registered.
    fn lend_region(&mut self, holder: WorkerId, name: RegionName) -> Option<(usize, Vec<u8>)> {
        let part = self.context.windows.get(name.window as usize).filter(|_| !self.context.is_cancelled)?;
        let rma = self.connections.network.as_mut()?.rma()?;
        match self.connections.regions.lend(rma, (self.context.id, name), part, holder) {
            Ok(region) => Some((region.len, region.packed_key.clone())),
            Err(cause) => {
                allfold_core::info!(
                    "puts and gets to this rank need its CPU: cannot register its memory: {cause}"
                );
                None
            }
        }
    }

    /// Gives up all keys, each once the puts that used it are over. The communicator is cancelled.
    pub(super) fn release_keys(&mut self) {
        for (&worker, peer) in &mut self.context.peers {
            let Some(hardware) = peer.hardware.as_mut().filter(|hardware| !hardware.keys.is_empty()) else {
                continue;
            };
            let open = |(_, key)| if let Key::Open { key, .. } = key { Some(key) } else { None };
            let keys: Vec<RemoteKey> = hardware.keys.drain().filter_map(open).collect();
            let context = self.context.id;
            match self.connections.rma().map(|rma| rma.flush(worker)) {
                Some(Ok(Some(transfer))) => {
                    self.connections
                        .in_flight
                        .insert(transfer, InFlight::LastFlush { context, peer: worker, keys });
                }
                _ => self.connections.release_keys(context, worker, keys),
            }
        }
    }
}
