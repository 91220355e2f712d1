//! What a network library must offer. UCX does; libfabric could.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use allfold_base::{Context, Result};
use allfold_boot::Topology;

/// A send or a fetch that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Transfer(pub usize);

/// Bytes that stay with their sender until they are fetched, straight into place.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer(pub usize);

/// What follows a message's header.
#[derive(Clone, Copy)]
pub(super) enum Body<'a> {
    Bytes(&'a [u8]),
    Offered(Offer, usize),
}

pub(super) enum Event<'a> {
    /// Messages may arrive in any order.
    Message { header: &'a [u8], body: Body<'a> },
    /// The transfer's memory is no longer in use.
    Over { transfer: Transfer, succeeded: bool },
    /// The connection to this rank has broken.
    Lost(usize),
}

/// How a network is best used.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The most bytes to send unasked in one message.
    pub eager: usize,
    /// From this many bytes on, an offer is faster.
    pub shortest_offer: usize,
}

/// One rank's access to a network. It connects to a rank on first use, and nothing blocks.
///
/// Once it has been dropped, it touches no memory that it was given.
pub(super) trait Network: Send {
    /// What the other ranks need to reach this one.
    fn address(&self) -> Vec<u8>;

    /// Takes every rank's address, and names the transports that lead to `sample`.
    fn introduce(&mut self, addresses: Vec<Vec<u8>>, sample: usize) -> Result<Vec<String>>;

    /// Says that all ranks will use it as TCP, before any has sent.
    fn expect_tcp(&mut self);

    /// Whether it can tell CUDA's memory from the host's.
    fn knows_cuda(&self) -> bool;

    /// Lets offers be made from `range` and fetched into it. Fails, with the reason, unless `piece` bytes
    /// of it reach `rank` with no help from the GPU or its driver. Call it at most once.
    ///
    /// # Safety
    /// The range is CUDA's device memory, and stays so until the network has been dropped.
    unsafe fn register(&mut self, range: Range<usize>, piece: usize, rank: usize) -> Result<()>;

    /// Sends or offers `len` bytes. `None` says that this is already over.
    ///
    /// # Safety
    /// `header` and `data` stay readable until the transfer is over.
    unsafe fn send(
        &mut self,
        rank: usize,
        header: &[u8],
        data: *const u8,
        len: usize,
        offer: bool,
    ) -> Result<Option<Transfer>>;

    /// Takes up an offer of `len` bytes. `None` says that they have arrived.
    ///
    /// # Safety
    /// `to` stays writable until the transfer is over.
    unsafe fn fetch(&mut self, offer: Offer, to: *mut u8, len: usize) -> Result<Option<Transfer>>;

    /// Moves what can move, and says whether anything did.
    fn progress(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> bool;

    /// Has [`descriptor`](Self::descriptor) become readable at the next news, unless there is some now.
    fn arm(&mut self) -> bool;

    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// Fails unless this process has the few descriptors that a connection takes.
pub(super) fn probe_descriptors() -> io::Result<()> {
    (0..4).map(|_| File::open("/dev/null")).collect::<io::Result<Vec<File>>>().map(drop)
}

/// Fails if a lack of descriptors here may be what broke the connection to `rank`. Networks do not say so.
pub fn check_descriptors(topology: &Topology, rank: usize) -> Result<()> {
    let action = format_args!("connect to rank {}", topology.alias(rank));
    probe_descriptors().context(action).map_err(|cause| topology.own_up_to(cause))
}
