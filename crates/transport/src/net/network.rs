//! The interface that a network library must implement. UCX is the only implementation so far.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use allfold_bootstrap::Topology;
use allfold_core::{Context, Result};

/// Identifies a send or a rendezvous get that is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Transfer(pub usize);

/// A rendezvous request. The data stays in the sender's buffer until the receiver fetches it.
#[derive(Clone, Copy, Debug)]
pub(super) struct RndvRequest(pub usize);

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
    /// The connection to this rank has broken.
    Lost(usize),
}

/// The message sizes at which a network changes protocol.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The longest eager message.
    pub eager: usize,
    /// The shortest message for which rendezvous is faster.
    pub min_rndv: usize,
}

/// One rank's access to a network. It connects to a rank on first use, and no call blocks.
///
/// Once it has been dropped, it touches no memory that it was given.
pub(super) trait Network: Send {
    /// What the other ranks need to reach this one.
    fn address(&self) -> Vec<u8>;

    /// Takes the addresses of all ranks, and returns the names of the transports that lead to the rank
    /// `sample`.
    fn set_peer_addresses(&mut self, addresses: Vec<Vec<u8>>, sample: usize) -> Result<Vec<String>>;

    /// Declares that some rank has only TCP. All ranks call this before any of them sends.
    fn expect_tcp(&mut self);

    /// Whether it can tell CUDA's memory from the host's.
    fn knows_cuda(&self) -> bool;

    /// Registers `range` as a source and target of rendezvous. Fails, with the reason, unless `piece` bytes
    /// of it can reach `rank` without the help of the GPU or its driver. Call it at most once.
    ///
    /// # Safety
    /// The range is CUDA device memory, and stays allocated until the network has been dropped.
    unsafe fn register(&mut self, range: Range<usize>, piece: usize, rank: usize) -> Result<()>;

    /// Sends `len` bytes, eagerly or by rendezvous. `None` means that the send is already complete.
    ///
    /// # Safety
    /// `header` and `data` stay readable until the transfer is complete.
    unsafe fn send(
        &mut self,
        rank: usize,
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

    /// Polls once, passes the events to `sink`, and returns whether there was any activity.
    fn progress(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> bool;

    /// Makes [`descriptor`](Self::descriptor) readable at the next event. Returns false if events are pending
    /// already.
    fn arm(&mut self) -> bool;

    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// Fails unless this process has the few descriptors that a connection takes.
pub(super) fn probe_descriptors() -> io::Result<()> {
    (0..4).map(|_| File::open("/dev/null")).collect::<io::Result<Vec<File>>>().map(drop)
}

/// Fails if this process is out of descriptors, which may be why the connection to `rank` broke. Network
/// libraries do not report that cause.
pub fn check_descriptors(topology: &Topology, rank: usize) -> Result<()> {
    let action = format_args!("connect to rank {}", topology.user_rank(rank));
    probe_descriptors().context(action).map_err(|cause| topology.local_error(cause))
}
