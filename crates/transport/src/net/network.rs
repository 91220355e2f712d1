//! The interface that a network library must implement. UCX, libfabric and TCP do.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use allfold_bootstrap::Stream;
use allfold_core::{Context, Result, error};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A number that no other worker has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct WorkerId(pub u64);

/// Identifies a send, a rendezvous get, or an [`Rma`] operation that is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Transfer(pub usize);

/// A rendezvous request. The data stays with the sender, or in the network, until the receiver fetches it.
#[derive(Clone, Copy, Debug)]
pub(super) struct RndvRequest {
    pub peer: WorkerId,
    pub handle: usize,
}

/// What follows a message's header.
#[derive(Clone, Copy)]
pub(super) enum Body<'a> {
    Bytes(&'a [u8]),
    Rendezvous(RndvRequest, usize),
}

pub(super) enum Event<'a> {
    /// A message has arrived. Messages may arrive in any order.
    Message { header: &'a [u8], body: Body<'a> },
    /// The transfer's memory is no longer in use.
    Completion { transfer: Transfer, succeeded: bool },
    /// The connection to this worker has broken.
    Lost(WorkerId),
    /// As `Lost`, because its node no longer answers.
    CutOff(WorkerId, Errno),
}

/// A network, and how it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum NetworkKind {
    Tcp,
    /// UCX on these RDMA ports alone, so that it opens no TCP port.
    UcxRdma(Vec<String>),
    /// UCX's TCP, on this interface if one is given.
    UcxTcp(Option<String>),
    /// One domain of a libfabric provider.
    Ofi(OfiDomain),
}

/// Names a libfabric domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct OfiDomain {
    /// Such as `cxi` or `verbs;ofi_rxm`.
    pub provider: String,
    /// The adapter or the interface, such as `cxi0`.
    pub name: String,
}

/// What a network can do. Whether it has puts and gets is up to [`Network::rma`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Capabilities {
    pub limits: Limits,
    /// Whether an adapter moves the data, and not the kernel's TCP.
    pub is_rdma: bool,
    /// Whether [`Network::register_cuda`] is worth trying.
    pub knows_cuda: bool,
    /// Whether an eager send never needs the caller's memory after it has returned.
    pub copies_eager_sends: bool,
}

/// When an idle network must be polled again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wakeup {
    /// Events are pending already.
    Now,
    /// When its descriptor is readable.
    OnEvent,
    /// When its descriptor is readable, and at the latest after this time.
    Within(Duration),
}

/// The message sizes at which a network changes protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    /// The longest eager message.
    pub eager: usize,
    /// The most bytes in an eager fragment of a longer one.
    pub fragment: usize,
    /// The shortest message for which rendezvous is faster.
    pub min_rndv: usize,
}

/// The outcome of registering device memory.
pub(super) struct Trial {
    /// An error, with the reason, unless the memory can be sent without the help of the GPU or its driver.
    pub verdict: Result<()>,
    /// The transfer that has shown this, if it is still in flight.
    pub transfer: Option<Transfer>,
}

/// One worker's access to a network. No call blocks.
///
/// Once it has been dropped, it touches no memory that it was given.
pub(super) trait Network: Send {
    /// What other workers need to reach this one.
    fn address(&self) -> Vec<u8>;

    fn capabilities(&self) -> Capabilities;

    /// Its puts and gets, if it has any of its own.
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    /// Fails if this process lacks what another connection takes.
    fn check_resources(&self) -> Result<()> {
        probe_descriptors().context("open a connection")
    }

    /// Starts to connect to `peer`, which does the same. `stream` leads to it, and may be kept. Call it at most
    /// once for each peer.
    fn connect(&mut self, peer: WorkerId, address: &[u8], stream: Stream) -> Result<()>;

    /// Breaks the connection to `peer`, without its help. The next polls report its transfers as failed.
    fn disconnect(&mut self, peer: WorkerId);

    /// Registers `range` as a source and target of rendezvous, and tries sending `piece` bytes of it to `peer`,
    /// to which there is a connection.
    ///
    /// # Safety
    /// The range is CUDA device memory, and stays allocated until it is deregistered.
    unsafe fn register_cuda(
        &mut self,
        _range: Range<usize>,
        _piece: usize,
        _peer: WorkerId,
    ) -> Result<Trial> {
        Err(error!(Unsupported, "this network cannot send device memory"))
    }

    /// Ends a registration that no transfer uses.
    fn deregister_cuda(&mut self, _range: Range<usize>) {}

    /// Sends `len` bytes, eagerly or by rendezvous. `None` means that the send is already complete. If
    /// there is no connection to `peer` yet, the send waits for one.
    ///
    /// # Safety
    /// `header` and `data` stay readable until the transfer is complete.
    unsafe fn send(
        &mut self,
        peer: WorkerId,
        header: &[u8],
        data: *const u8,
        len: usize,
        rndv: bool,
    ) -> Result<Option<Transfer>>;

    /// Fetches the `len` bytes of a rendezvous request. `None` means that they have already arrived.
    ///
    /// # Safety
    /// `to` stays writable until the transfer is complete.
    unsafe fn rndv_get(&mut self, rndv: RndvRequest, to: *mut u8, len: usize) -> Result<Option<Transfer>>;

    /// Tells the sender of a rendezvous request that its data will not be fetched.
    fn rndv_release(&mut self, rndv: RndvRequest);

    /// Ends a get at the next poll, without the peer's help, if the network can.
    fn cancel_get(&mut self, _peer: WorkerId, _transfer: Transfer) {}

    /// Whether the latest message from `peer` is an eager one that has been reported, but has not fully arrived.
    fn is_receiving_from(&self, _peer: WorkerId) -> bool {
        false
    }

    /// Polls once, passes the events to `sink`, and returns whether there was any activity.
    fn progress(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> bool;

    /// Makes [`descriptor`](Self::descriptor) readable at the next event.
    fn arm(&mut self) -> Wakeup;

    /// `None` if the network can only be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}

/// Identifies memory that this worker has registered for its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RegionId(pub usize);

/// Identifies a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RemoteKey(pub usize);

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct RemoteAddress {
    pub key: RemoteKey,
    pub offset: usize,
}

/// Registered host memory, with puts and gets that the target's program takes no part in. They keep no order,
/// among themselves or with messages. In each result, `None` means that the operation is already complete.
pub(super) trait Rma {
    /// Registers `range`, and returns the packed key with which any peer can read and write it.
    ///
    /// # Safety
    /// The range keeps its pages until it is deregistered.
    unsafe fn register(&mut self, range: Range<usize>) -> Result<(RegionId, Vec<u8>)>;

    fn deregister(&mut self, region: RegionId);

    /// Unpacks a key that `peer` has sent.
    fn open_key(&mut self, peer: WorkerId, packed: &[u8]) -> Result<RemoteKey>;

    /// Gives up a key that no transfer uses.
    fn close_key(&mut self, key: RemoteKey);

    /// Writes `len` bytes. The transfer is complete when `from` may be reused.
    ///
    /// # Safety
    /// `from` stays readable until then, and the bytes at `to` lie within their region.
    unsafe fn put(&mut self, to: RemoteAddress, from: *const u8, len: usize) -> Result<Option<Transfer>>;

    /// Reads `len` bytes.
    ///
    /// # Safety
    /// `to` stays writable until the transfer is complete, and the bytes at `from` lie within their region.
    unsafe fn get(&mut self, from: RemoteAddress, to: *mut u8, len: usize) -> Result<Option<Transfer>>;

    /// The transfer is complete when all earlier puts to `peer` are visible there.
    fn flush(&mut self, peer: WorkerId) -> Result<Option<Transfer>>;
}

/// Fails unless this process has the few descriptors that a connection takes.
pub(super) fn probe_descriptors() -> io::Result<()> {
    (0..4).map(|_| File::open("/dev/null")).collect::<io::Result<Vec<File>>>().map(drop)
}
