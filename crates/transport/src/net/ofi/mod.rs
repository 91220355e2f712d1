//! A [`Network`] on libfabric, for Slingshot, EFA and Omni-Path. It uses only sends, receives, reads and writes on
//! one reliable-datagram endpoint, and meets every demand that a provider may make of registered memory.
//!
//! ```text
//! eager          | kind | header | payload |
//! rendezvous     | kind | header | Request |      the receiver reads the payload, and answers with
//!                | kind | the request's number |
//! ```

mod api;
mod buffers;
mod endpoint;
mod operation;
mod providers;
mod rma;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use allfold_bootstrap::Stream;
use allfold_core::{Error, Result, error};
use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};
use rustc_hash::FxHashMap;

use super::network::{
    Body, Capabilities, Event, Limits, Network, OfiDomain, RegionId, RemoteKey, Rma, RndvRequest, Transfer,
    Wakeup, WorkerId,
};
use super::wire::Header;
use crate::copy_untorn;
use api::{FI_ADDR_UNSPEC, FI_REMOTE_READ};
use buffers::Buffers;
use endpoint::{Completion, Endpoint, MemoryRegion, QUEUE_LENGTH, RemoteBuffer};
use operation::{Action, Operation};
pub use providers::ofi_offers;
pub(super) use providers::{choose_rdma, choose_tcp};

const LIMITS: Limits =
    Limits { eager: buffers::MAX_BYTES - 128, fragment: buffers::MAX_BYTES - 128, min_rndv: 32 << 10 };
/// How many receives are posted.
const RECEIVES: usize = 128;
/// How often an idle endpoint is polled: if its descriptor shows events, though cxi's may miss one; and if
/// nothing shows them, or an operation waits for the provider.
const RARE_POLL: Duration = Duration::from_millis(10);
const FREQUENT_POLL: Duration = Duration::from_micros(500);

/// The first byte of a message.
const EAGER: u8 = 0;
const RENDEZVOUS: u8 = 1;
const DONE: u8 = 2;

type Sink<'a> = &'a mut dyn FnMut(Event<'_>);

/// A rendezvous request, as it travels.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    sender: u64,
    number: u64,
    len: u64,
    data: RemoteBuffer,
}

#[derive(Default)]
struct Peer {
    /// Its number in the address vector, once its address is known.
    address: Option<u64>,
    /// The operations that the provider has not taken yet, oldest first.
    backlog: VecDeque<Box<Operation>>,
    /// The buffers of the rendezvous sends that it has yet to read, by transfer.
    offered: FxHashMap<Transfer, MemoryRegion>,
    /// The numbers of the incomplete puts, and the flushes that wait for those with lower numbers.
    puts: BTreeSet<usize>,
    flushes: VecDeque<Transfer>,
    has_failed: bool,
}

pub(super) struct Ofi {
    own: WorkerId,
    is_rdma: bool,
    peers: FxHashMap<WorkerId, Peer>,
    /// The peers that have an address and a backlog.
    blocked: Vec<WorkerId>,
    /// The operations that the provider has, by their address.
    posted: FxHashMap<usize, Box<Operation>>,
    #[allow(clippy::vec_box, reason = "the address of each is its context")]
    unposted_receives: Vec<Box<Operation>>,
    /// The rendezvous requests that have been reported, and are neither fetched nor released.
    requests: FxHashMap<usize, Request>,
    regions: FxHashMap<RegionId, MemoryRegion>,
    remote_regions: FxHashMap<RemoteKey, (WorkerId, RemoteBuffer)>,
    /// Transfers that have failed outside a poll, and peers that have.
    failed: Vec<Transfer>,
    lost: Vec<WorkerId>,
    completions: Vec<Completion>,
    last_number: usize,
    buffers: Buffers,
    /// It comes last, so that all regions are dropped before its domain.
    endpoint: Endpoint,
}

// SAFETY: the domain is in `FI_THREAD_DOMAIN` mode, and `&mut self` serialises the calls.
unsafe impl Send for Ofi {}

impl Ofi {
    /// Opens an endpoint on `domain`, for a job that has `peers` ranks on other nodes.
    pub(super) fn open(own: WorkerId, domain: &OfiDomain, peers: usize) -> Result<Self> {
        let mut ofi = Self {
            own,
            is_rdma: domain.is_rdma(),
            peers: FxHashMap::default(),
            blocked: Vec::new(),
            posted: FxHashMap::default(),
            unposted_receives: Vec::new(),
            requests: FxHashMap::default(),
            regions: FxHashMap::default(),
            remote_regions: FxHashMap::default(),
            failed: Vec::new(),
            lost: Vec::new(),
            completions: Vec::new(),
            last_number: 0,
            buffers: Buffers::default(),
            endpoint: Endpoint::open(domain, peers)?,
        };
        for _ in 0..RECEIVES {
            let buffer = ofi.buffers.take(&mut ofi.endpoint, buffers::MAX_BYTES)?;
            ofi.unposted_receives.push(Operation::new(Action::Receive, own, buffer, None));
        }
        ofi.post_receives()?;
        Ok(ofi)
    }

    /// A number that is greater than all before it.
    fn new_number(&mut self) -> usize {
        self.last_number += 1;
        self.last_number
    }

    fn new_transfer(&mut self) -> Transfer {
        Transfer(self.new_number())
    }

    /// Offers `operation` to the provider, and returns it if that cannot take it now.
    fn try_post(
        &mut self,
        mut operation: Box<Operation>,
        address: u64,
    ) -> Result<Option<Box<Operation>>, (Error, Box<Operation>)> {
        if self.posted.len() >= QUEUE_LENGTH - RECEIVES && !matches!(operation.action, Action::Receive) {
            return Ok(Some(operation));
        }
        // SAFETY: `posted` keeps the operation until it has completed, and its buffer lasts as long.
        match unsafe { operation.post(&mut self.endpoint, address) } {
            Ok(true) => Ok(self.posted.insert((&raw const *operation).addr(), operation)),
            Ok(false) => Ok(Some(operation)),
            Err(cause) => Err((cause, operation)),
        }
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(receive) = self.unposted_receives.pop() {
            if let Some(refused) = self.try_post(receive, FI_ADDR_UNSPEC).map_err(|(cause, _)| cause)? {
                self.unposted_receives.push(refused);
                break;
            }
        }
        Ok(())
    }

    /// Posts `operation`, or puts it in its peer's backlog.
    fn start(&mut self, operation: Box<Operation>) -> Result<()> {
        let peer = operation.peer;
        let state = self.peers.entry(peer).or_default();
        if state.has_failed {
            self.discard(*operation);
            return Err(error!(PeerLost, "the connection to another node has ended"));
        }
        state.backlog.push_back(operation);
        if state.backlog.len() == 1 {
            self.post_backlog(peer);
        }
        Ok(())
    }

    /// Posts as much of a backlog as the provider takes, and returns whether that was anything.
    fn post_backlog(&mut self, peer: WorkerId) -> bool {
        let mut has_posted = false;
        while let Some(Peer { address: Some(address), backlog, .. }) = self.peers.get_mut(&peer)
            && let (address, Some(operation)) = (*address, backlog.pop_front())
        {
            match self.try_post(operation, address) {
                Ok(None) => has_posted = true,
                Ok(Some(refused)) => {
                    self.peers.entry(peer).or_default().backlog.push_front(refused);
                    self.blocked.push(peer);
                    break;
                }
                Err((cause, operation)) => self.fail(*operation, &cause),
            }
        }
        has_posted
    }

    /// Takes back the buffer of an operation that is over.
    fn discard(&mut self, operation: Operation) {
        if operation.owns_buffer {
            self.buffers.give(operation.buffer);
        }
    }

    /// Ends an operation, and with it the connection to its peer.
    #[cold]
    fn fail(&mut self, operation: Operation, cause: &Error) {
        allfold_core::debug!(target: "allfold", "{cause}");
        if let Some(state) = self.peers.get_mut(&operation.peer).filter(|state| !state.has_failed) {
            state.has_failed = true;
            self.lost.push(operation.peer);
        }
        self.failed.extend(operation.transfer);
        self.discard(operation);
    }

    /// Sends `kind`, `prefix` and the `len` bytes at `data` as one message, from a copy.
    ///
    /// # Safety
    /// The bytes at `data` are readable.
    unsafe fn send_copy(
        &mut self,
        peer: WorkerId,
        (kind, prefix): (u8, &[u8]),
        data: *const u8,
        len: usize,
        transfer: Option<Transfer>,
    ) -> Result<()> {
        let buffer = self.buffers.take(&mut self.endpoint, 1 + prefix.len() + len)?;
        // SAFETY: the buffer has room for all three.
        unsafe {
            buffer.data.write(kind);
            buffer.data.add(1).copy_from_nonoverlapping(prefix.as_ptr(), prefix.len());
            copy_untorn(data, buffer.data.add(1 + prefix.len()), len);
        }
        self.start(Operation::new(Action::Send, peer, buffer, transfer))
    }

    /// Tells `peer` that the buffer of its rendezvous `number` is no longer needed.
    fn send_done(&mut self, peer: WorkerId, number: u64) {
        let words = [self.own.0, number];
        // SAFETY: no bytes follow.
        if unsafe { self.send_copy(peer, (DONE, bytes_of(&words)), std::ptr::dangling(), 0, None) }.is_err() {
            self.lost.push(peer);
        }
    }

    /// Reports a message that has arrived. `None` means that it is malformed.
    fn receive(&mut self, message: &[u8], sink: Sink<'_>) -> Option<()> {
        let (&kind, rest) = message.split_first()?;
        if kind == DONE {
            let [peer, number]: [u64; 2] = try_pod_read_unaligned(rest).ok()?;
            let transfer = Transfer(number as usize);
            self.peers.get_mut(&WorkerId(peer))?.offered.remove(&transfer)?;
            sink(Event::Completion { transfer, succeeded: true });
            return Some(());
        }
        let (header, rest) = rest.split_at_checked(size_of::<Header>())?;
        let body = if kind == EAGER {
            Body::Bytes(rest)
        } else {
            let (request, handle): (Request, _) = (try_pod_read_unaligned(rest).ok()?, self.new_number());
            self.requests.insert(handle, request);
            Body::Rendezvous(RndvRequest { peer: WorkerId(request.sender), handle }, request.len as usize)
        };
        sink(Event::Message { header, body });
        Some(())
    }

    fn complete(&mut self, operation: Box<Operation>, outcome: Result<usize>, sink: Sink<'_>) {
        let Operation { action, peer, buffer, transfer, .. } = *operation;
        match (action, outcome) {
            (Action::Receive, outcome) => {
                if let Ok(len) = outcome {
                    // SAFETY: the provider has written that many bytes to the buffer, and has finished with it.
                    self.receive(
                        unsafe { std::slice::from_raw_parts(buffer.data, len.min(buffer.len)) },
                        sink,
                    );
                }
                return self.unposted_receives.push(operation);
            }
            (_, Err(cause)) => return self.fail(*operation, &cause),
            (Action::Read { copy_to, rendezvous, .. }, Ok(_)) => {
                if let Some(to) = copy_to {
                    // SAFETY: the caller keeps `to` writable until the transfer is reported.
                    unsafe { copy_untorn(buffer.data, to, buffer.len) };
                }
                if let Some(number) = rendezvous {
                    self.send_done(peer, number);
                }
            }
            (Action::Send | Action::Write(_), Ok(_)) => {}
        }
        self.discard(*operation);
        let Some(transfer) = transfer else { return };
        sink(Event::Completion { transfer, succeeded: true });
        if let (Action::Write(_), Some(state)) = (action, self.peers.get_mut(&peer)) {
            state.puts.remove(&transfer.0);
            while let Some(&flush) = state.flushes.front()
                && state.puts.first().is_none_or(|&put| put > flush.0)
            {
                state.flushes.pop_front();
                sink(Event::Completion { transfer: flush, succeeded: true });
            }
        }
    }
}

impl Network for Ofi {
    fn address(&self) -> Vec<u8> {
        self.endpoint.address.clone()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { limits: LIMITS, is_rdma: self.is_rdma, knows_cuda: false, copies_eager_sends: true }
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }

    fn connect(&mut self, peer: WorkerId, address: &[u8], _stream: Stream) -> Result<()> {
        self.peers.entry(peer).or_default().address = Some(self.endpoint.insert(address)?);
        self.post_backlog(peer);
        Ok(())
    }

    /// libfabric cannot end the operations to one peer. So those on our own buffers are only reported as
    /// failed, and those on the caller's must end by themselves.
    fn disconnect(&mut self, peer: WorkerId) {
        let Some(mut state) = self.peers.remove(&peer) else { return };
        self.failed.extend(state.flushes.drain(..));
        for operation in state.backlog.drain(..) {
            self.failed.extend(operation.transfer);
            self.discard(*operation);
        }
        for operation in self.posted.values_mut().filter(|operation| operation.peer == peer) {
            if let Action::Read { copy_to, rendezvous, .. } = &mut operation.action {
                (*copy_to, *rendezvous) = (None, None);
            }
            if operation.owns_buffer {
                self.failed.extend(operation.transfer.take());
            }
        }
        // An adapter refuses a read of deregistered memory. But a TCP provider finishes one that it has begun.
        if self.is_rdma || state.has_failed {
            self.failed.extend(state.offered.into_keys());
        } else if !state.offered.is_empty() {
            self.peers.insert(peer, Peer { offered: state.offered, has_failed: true, ..Peer::default() });
        }
    }

    unsafe fn send(
        &mut self,
        peer: WorkerId,
        header: &[u8],
        data: *const u8,
        len: usize,
        rndv: bool,
    ) -> Result<Option<Transfer>> {
        let transfer = self.new_transfer();
        // SAFETY: the caller guarantees `data`, and for a rendezvous keeps it until the region is dropped.
        unsafe {
            if !rndv {
                return self
                    .send_copy(peer, (EAGER, header), data, len, Some(transfer))
                    .map(|()| Some(transfer));
            }
            let region = self.endpoint.register(data, len, FI_REMOTE_READ)?;
            let request = Request {
                sender: self.own.0,
                number: transfer.0 as u64,
                len: len as u64,
                data: region.remote,
            };
            self.send_copy(
                peer,
                (RENDEZVOUS, header),
                (&raw const request).cast(),
                size_of::<Request>(),
                None,
            )?;
            self.peers.entry(peer).or_default().offered.insert(transfer, region);
        }
        Ok(Some(transfer))
    }

    unsafe fn rndv_get(&mut self, rndv: RndvRequest, to: *mut u8, len: usize) -> Result<Option<Transfer>> {
        let request = self
            .requests
            .remove(&rndv.handle)
            .ok_or_else(|| error!(Internal, "a message is fetched twice"))?;
        let read = Action::Read { from: request.data, copy_to: None, rendezvous: Some(request.number) };
        // SAFETY: the caller keeps `to` writable.
        unsafe { self.access(rndv.peer, read, to, len) }.map(Some)
    }

    fn rndv_release(&mut self, rndv: RndvRequest) {
        if let Some(request) =
            self.requests.remove(&rndv.handle).filter(|_| self.peers.contains_key(&rndv.peer))
        {
            self.send_done(rndv.peer, request.number);
        }
    }

    fn progress(&mut self, sink: Sink<'_>) -> bool {
        let mut completions = std::mem::take(&mut self.completions);
        self.endpoint.poll(&mut completions);
        let mut was_active = !completions.is_empty();
        for Completion { context, outcome } in completions.drain(..) {
            if let Some(operation) = self.posted.remove(&context.addr()) {
                self.complete(operation, outcome, sink);
            }
        }
        self.completions = completions;
        if let Err(cause) = self.post_receives() {
            allfold_core::warn!(target: "allfold", "{cause}");
            self.unposted_receives.clear();
            self.lost.extend(self.peers.keys());
        }
        for peer in std::mem::take(&mut self.blocked) {
            was_active |= self.post_backlog(peer);
        }
        was_active |= !self.failed.is_empty() || !self.lost.is_empty();
        for transfer in self.failed.drain(..) {
            sink(Event::Completion { transfer, succeeded: false });
        }
        for peer in self.lost.drain(..) {
            sink(Event::Lost(peer));
        }
        was_active
    }

    fn arm(&mut self) -> Wakeup {
        let has_descriptor = self.endpoint.descriptor().is_some();
        if !self.failed.is_empty() || !self.lost.is_empty() || (has_descriptor && !self.endpoint.try_wait()) {
            return Wakeup::Now;
        }
        Wakeup::Within(if has_descriptor && self.blocked.is_empty() { RARE_POLL } else { FREQUENT_POLL })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.endpoint.descriptor()
    }
}

impl Drop for Ofi {
    /// The endpoint is closed before any buffer is freed, but after the regions that are bound to it.
    fn drop(&mut self) {
        if self.endpoint.binds_regions() {
            self.regions.clear();
            self.peers.clear();
            self.buffers.regions.clear();
            for operation in self.posted.values_mut() {
                operation.region = None;
            }
        }
        self.endpoint.close();
    }
}
