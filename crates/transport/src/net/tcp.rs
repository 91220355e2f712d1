//! A [`Network`] on plain TCP. Each connection is the authenticated socket of the [lookup](super::lookup) that
//! made it, so this transport opens no port, and its data takes a path that is known to work.
//!
//! ```text
//! | payload length: u32 | header | payload |
//! ```
//!
//! A send goes from the caller's buffer to the kernel, and only what does not fit is copied. A long payload is
//! announced as a rendezvous request, so that the receiver can read it straight into its buffer. If that is not
//! fetched before the next poll, it is read into memory of our own, since other messages are behind it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use allfold_bootstrap::{Socket, Stream, is_cut_off};
use allfold_core::{Context, Result, error};
use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg, sockopt};
use smallvec::SmallVec;

use super::network::{Body, Capabilities, Event, Limits, Network, RndvRequest, Transfer, Wakeup, WorkerId};
use super::peer::BufferPool;
use super::wire::Header;

const PREFIX_BYTES: usize = 4 + size_of::<Header>();
/// The most that one read takes while it is looking for the next header. A longer payload is announced.
const STAGING_BYTES: usize = 16 << 10;
/// A longer payload ends the connection.
const MAX_PAYLOAD: usize = 4 << 20;
/// With no more connections than this, reading each is faster than asking `epoll` first.
const POLLED_DIRECTLY: usize = 1;
/// After so many polls in a row, those connections leave `epoll`, which slows down each arrival.
const BUSY_POLLS: u64 = 1000;
/// Up to this length, joining a message's pieces is faster than handing the kernel several.
const JOINED_BYTES: usize = 4 << 10;

type Sink<'a> = &'a mut dyn FnMut(Event<'_>);

/// Where a long payload is going.
enum Destination {
    /// It has been announced, and may be fetched before the next poll.
    Undecided,
    /// Into [`Payloads::stored`].
    Stored,
    /// The receiver's buffer.
    Posted(*mut u8),
    Discarded,
}

/// A long payload that has not fully arrived.
struct Incoming {
    request: usize,
    len: usize,
    received: usize,
    destination: Destination,
}

#[derive(Default)]
struct Link {
    /// `None` until the lookup is over.
    socket: Option<Socket>,
    /// Bytes that have been read, and do not yet make a message.
    staged: Vec<u8>,
    incoming: Option<Incoming>,
    /// Bytes that the kernel has not taken, and how many of the first piece it has.
    backlog: VecDeque<Vec<u8>>,
    flushed: usize,
    /// The events for which the socket is in `epoll`, if it is.
    watched: Option<EventFlags>,
    /// The first error of a write. The kernel gives it only once.
    write_error: Option<Errno>,
}

/// The long payloads that have been announced, and are neither fetched nor released.
#[derive(Default)]
struct Payloads {
    /// By request: the bytes that have arrived so far.
    stored: FxHashMap<usize, Vec<u8>>,
    last_request: usize,
    buffers: BufferPool,
}

pub(super) struct Tcp {
    epoll: OwnedFd,
    links: FxHashMap<WorkerId, Link>,
    payloads: Payloads,
    /// The peers whose links need a look at the next poll, whatever `epoll` says.
    unsettled: Vec<WorkerId>,
    /// Gets that have ended outside a poll, and whether they succeeded.
    finished: Vec<(Transfer, bool)>,
    /// For the bytes of discarded payloads, and for joining the pieces of a short message.
    scrap: Vec<u8>,
    polls_since_armed: u64,
}

// SAFETY: the raw pointers are to buffers whose owners allow any thread to use them until completion.
unsafe impl Send for Tcp {}

impl Tcp {
    pub(super) fn open() -> Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC).context("create the network's epoll")?,
            links: FxHashMap::default(),
            payloads: Payloads::default(),
            unsettled: Vec::new(),
            finished: Vec::new(),
            scrap: Vec::with_capacity(STAGING_BYTES),
            polls_since_armed: 0,
        })
    }

    /// Puts back the links that busy polling has taken out of `epoll`.
    fn watch_all(&mut self) -> Result<(), Errno> {
        if self.polls_since_armed >= BUSY_POLLS {
            for (&peer, link) in &mut self.links {
                link.watch(&self.epoll, peer)?;
            }
        }
        self.polls_since_armed = 0;
        Ok(())
    }

    /// Sends and receives what it can on one link, and returns whether that was anything.
    fn serve(&mut self, peer: WorkerId, sink: Sink<'_>) -> bool {
        let Some(link) = self.links.get_mut(&peer).filter(|link| link.socket.is_some()) else { return false };
        let has_sent = link.flush();
        link.watch_for_room(&self.epoll, peer);
        let outcome = link.receive(peer, &mut self.payloads, &mut self.scrap, sink);
        if link
            .incoming
            .as_ref()
            .is_some_and(|incoming| matches!(incoming.destination, Destination::Undecided))
        {
            self.unsettled.push(peer);
        }
        match outcome {
            Ok(has_received) => has_sent || has_received,
            Err(Closed(read_error)) => {
                let timeout = link.write_error.or(read_error).filter(|&cause| is_cut_off(cause));
                self.disconnect(peer);
                sink(timeout.map_or(Event::Lost(peer), |cause| Event::CutOff(peer, cause)));
                true
            }
        }
    }

    /// The link on which the payload of `request` is still arriving.
    fn link_of(links: &mut FxHashMap<WorkerId, Link>, peer: WorkerId, request: usize) -> Option<&mut Link> {
        links
            .get_mut(&peer)
            .filter(|link| link.incoming.as_ref().is_some_and(|incoming| incoming.request == request))
    }
}

/// The peer has closed the connection, or it has broken with this error.
struct Closed(Option<Errno>);

/// Reads into `buffer`, and returns how many bytes there were.
fn read(socket: &Socket, buffer: &mut [MaybeUninit<u8>]) -> Result<usize, Closed> {
    match recv(socket, buffer, RecvFlags::empty()) {
        Ok((_, 0)) => Err(Closed(None)),
        Ok((_, len)) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(cause) => Err(Closed(Some(cause))),
    }
}

/// Reads at most `len` bytes onto the end of `bytes`, which has room for them.
fn read_more(socket: &Socket, bytes: &mut Vec<u8>, len: usize) -> Result<usize, Closed> {
    let len = read(socket, &mut bytes.spare_capacity_mut()[..len])?;
    // SAFETY: the kernel has written that many bytes after the end.
    unsafe { bytes.set_len(bytes.len() + len) };
    Ok(len)
}

impl Link {
    /// Hands the kernel as much of `pieces` as it takes, and returns how much that is. After an error it
    /// takes everything, and reading reports the error once the peer's last messages have been read.
    fn write(socket: Option<&Socket>, first_error: &mut Option<Errno>, pieces: &[IoSlice<'_>]) -> usize {
        let Some(socket) = socket else { return 0 };
        let sent = match pieces {
            [piece] => send(socket, piece, SendFlags::NOSIGNAL),
            _ => sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
        };
        match sent {
            Ok(len) => len,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(cause) => {
                first_error.get_or_insert(cause);
                pieces.iter().map(|piece| piece.len()).sum()
            }
        }
    }

    /// Sends from the backlog, and returns whether the kernel took anything.
    fn flush(&mut self) -> bool {
        let mut has_sent = false;
        while let Some(piece) = self.backlog.front() {
            let (rest, whole) = (IoSlice::new(&piece[self.flushed..]), piece.len());
            let len = Self::write(self.socket.as_ref(), &mut self.write_error, &[rest]);
            has_sent |= len > 0;
            self.flushed += len;
            if self.flushed < whole {
                break;
            }
            self.backlog.pop_front();
            self.flushed = 0;
        }
        has_sent
    }

    /// Asks `epoll` to report input, and also room for output while there is a backlog.
    fn watch(&mut self, epoll: &OwnedFd, peer: WorkerId) -> Result<(), Errno> {
        let flags = if self.backlog.is_empty() { EventFlags::IN } else { EventFlags::IN | EventFlags::OUT };
        let Some(socket) = self.socket.as_ref().filter(|_| self.watched != Some(flags)) else {
            return Ok(());
        };
        match self.watched {
            Some(_) => epoll::modify(epoll, socket, EventData::new_u64(peer.0), flags)?,
            None => epoll::add(epoll, socket, EventData::new_u64(peer.0), flags)?,
        }
        self.watched = Some(flags);
        Ok(())
    }

    /// Follows a change of the backlog, if the link is in `epoll`.
    fn watch_for_room(&mut self, epoll: &OwnedFd, peer: WorkerId) {
        if self.watched.is_some() {
            let _ = self.watch(epoll, peer);
        }
    }

    fn unwatch(&mut self, epoll: &OwnedFd) {
        if self.socket.as_ref().is_some_and(|socket| epoll::delete(epoll, socket).is_ok()) {
            self.watched = None;
        }
    }

    /// Reads once, reports what is complete, and returns whether anything has arrived.
    fn receive(
        &mut self,
        peer: WorkerId,
        payloads: &mut Payloads,
        scrap: &mut Vec<u8>,
        sink: Sink<'_>,
    ) -> Result<bool, Closed> {
        if let Some(incoming) = &mut self.incoming {
            if matches!(incoming.destination, Destination::Undecided) {
                incoming.destination = Destination::Stored;
            }
            let len = self.read_payload(payloads, scrap)?;
            let Some(incoming) = self.incoming.take_if(|incoming| incoming.received == incoming.len) else {
                return Ok(len > 0);
            };
            if matches!(incoming.destination, Destination::Posted(_)) {
                sink(Event::Completion { transfer: Transfer(incoming.request), succeeded: true });
            }
            return Ok(true);
        }
        // The lookup may have read whole messages ahead, and the peer may have closed since.
        if self.parse(peer, payloads, sink)? {
            return Ok(true);
        }
        let (socket, room) =
            (self.socket.as_ref().ok_or(Closed(None))?, STAGING_BYTES + PREFIX_BYTES - self.staged.len());
        self.staged.reserve_exact(room);
        if read_more(socket, &mut self.staged, room)? == 0 {
            return Ok(false);
        }
        self.parse(peer, payloads, sink).map(|_| true)
    }

    /// Reads more of the long payload, and returns how many bytes.
    fn read_payload(&mut self, payloads: &mut Payloads, scrap: &mut Vec<u8>) -> Result<usize, Closed> {
        let (Some(socket), Some(incoming)) = (&self.socket, &mut self.incoming) else { return Ok(0) };
        let left = incoming.len - incoming.received;
        let len = match incoming.destination {
            // SAFETY: the receiver keeps its buffer writable for the whole payload.
            Destination::Posted(to) => read(socket, unsafe {
                std::slice::from_raw_parts_mut(to.add(incoming.received).cast(), left)
            })?,
            Destination::Discarded => {
                read(socket, &mut scrap.spare_capacity_mut()[..left.min(STAGING_BYTES)])?
            }
            _ => read_more(socket, payloads.stored.get_mut(&incoming.request).expect("it is stored"), left)?,
        };
        incoming.received += len;
        Ok(len)
    }

    /// Reports the messages in the staged bytes, and returns whether there were any.
    fn parse(&mut self, peer: WorkerId, payloads: &mut Payloads, sink: Sink<'_>) -> Result<bool, Closed> {
        let mut rest = &self.staged[..];
        while let Some((prefix, after)) = rest.split_first_chunk::<PREFIX_BYTES>() {
            let (len, header) = prefix.split_first_chunk().expect("a prefix starts with the length");
            let len = u32::from_le_bytes(*len) as usize;
            if let Some((payload, after)) = after.split_at_checked(len) {
                sink(Event::Message { header, body: Body::Bytes(payload) });
                rest = after;
                continue;
            }
            if len > MAX_PAYLOAD {
                return Err(Closed(None));
            }
            if len > STAGING_BYTES {
                payloads.last_request += 1;
                let (request, mut start) = (payloads.last_request, payloads.buffers.take(len));
                start.extend_from_slice(after);
                payloads.stored.insert(request, start);
                self.incoming = Some(Incoming {
                    request,
                    len,
                    received: after.len(),
                    destination: Destination::Undecided,
                });
                sink(Event::Message {
                    header,
                    body: Body::Rendezvous(RndvRequest { peer, handle: request }, len),
                });
                rest = &[];
            }
            break;
        }
        let parsed = self.staged.len() - rest.len();
        self.staged.drain(..parsed);
        Ok(parsed > 0)
    }
}

impl Network for Tcp {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn capabilities(&self) -> Capabilities {
        // Longer writes are cheaper, but a long reduction is faster if its fragments stay in the cache.
        let limits = Limits { eager: 1 << 20, fragment: 512 << 10, min_rndv: usize::MAX };
        Capabilities { limits, is_rdma: false, knows_cuda: false, copies_eager_sends: true }
    }

    fn connect(&mut self, peer: WorkerId, _address: &[u8], stream: Stream) -> Result<()> {
        // BBR paces packets by its estimate of the bandwidth, which bursts of collectives leave far too low.
        // Reno is the one algorithm that any process may choose.
        if sockopt::tcp_congestion(&stream.socket).is_ok_and(|name| name.starts_with("bbr")) {
            let _ = sockopt::set_tcp_congestion(&stream.socket, "reno");
        }
        let link = self.links.entry(peer).or_default();
        (link.socket, link.staged) = (Some(stream.socket), stream.read_ahead);
        link.flush();
        self.unsettled.push(peer);
        link.watch(&self.epoll, peer).context("watch a connection")
    }

    fn disconnect(&mut self, peer: WorkerId) {
        let Some(Link { incoming: Some(incoming), .. }) = self.links.remove(&peer) else { return };
        self.payloads.stored.remove(&incoming.request);
        if matches!(incoming.destination, Destination::Posted(_)) {
            self.finished.push((Transfer(incoming.request), false));
        }
    }

    unsafe fn send(
        &mut self,
        peer: WorkerId,
        header: &[u8],
        data: *const u8,
        len: usize,
        _rndv: bool,
    ) -> Result<Option<Transfer>> {
        // SAFETY: the caller guarantees `len` bytes at `data`.
        let payload = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } };
        let (link, length) = (self.links.entry(peer).or_default(), (len as u32).to_le_bytes());
        let pieces = [&length[..], header, payload];
        link.flush();
        let mut write =
            |pieces: &[IoSlice<'_>]| Link::write(link.socket.as_ref(), &mut link.write_error, pieces);
        let mut sent = if !link.backlog.is_empty() {
            0
        } else if len > JOINED_BYTES {
            write(&pieces.map(IoSlice::new))
        } else {
            for piece in pieces {
                self.scrap.extend_from_slice(piece);
            }
            write(&[IoSlice::new(self.scrap.drain(..).as_slice())])
        };
        if sent < PREFIX_BYTES + len {
            let mut rest = Vec::with_capacity(PREFIX_BYTES + len - sent);
            for piece in pieces {
                rest.extend_from_slice(&piece[sent.min(piece.len())..]);
                sent = sent.saturating_sub(piece.len());
            }
            link.backlog.push_back(rest);
        }
        link.watch_for_room(&self.epoll, peer);
        Ok(None)
    }

    unsafe fn rndv_get(&mut self, rndv: RndvRequest, to: *mut u8, _len: usize) -> Result<Option<Transfer>> {
        let lost = || error!(PeerLost, "the connection has ended in the middle of a message");
        let start = self.payloads.stored.remove(&rndv.handle).ok_or_else(lost)?;
        // SAFETY: these are the payload's first bytes, and the caller guarantees room for all of it.
        unsafe { to.copy_from_nonoverlapping(start.as_ptr(), start.len()) };
        self.payloads.buffers.give(start);
        let Some(link) = Self::link_of(&mut self.links, rndv.peer, rndv.handle) else { return Ok(None) };
        if let Some(incoming) = &mut link.incoming {
            incoming.destination = Destination::Posted(to);
        }
        // An error is found again by the next poll.
        let _ = link.read_payload(&mut self.payloads, &mut self.scrap);
        let is_complete = link.incoming.take_if(|incoming| incoming.received == incoming.len).is_some();
        Ok((!is_complete).then_some(Transfer(rndv.handle)))
    }

    fn rndv_release(&mut self, rndv: RndvRequest) {
        self.payloads.stored.remove(&rndv.handle);
        if let Some(Link { incoming: Some(incoming), .. }) =
            Self::link_of(&mut self.links, rndv.peer, rndv.handle)
        {
            incoming.destination = Destination::Discarded;
        }
    }

    fn cancel_get(&mut self, peer: WorkerId, transfer: Transfer) {
        if let Some(Link { incoming: Some(incoming), .. }) = Self::link_of(&mut self.links, peer, transfer.0)
        {
            incoming.destination = Destination::Discarded;
            // The communicator is cancelled, so nothing looks at the bytes.
            self.finished.push((transfer, true));
        }
    }

    fn is_receiving_from(&self, peer: WorkerId) -> bool {
        self.links.get(&peer).is_some_and(|link| link.incoming.is_some())
    }

    fn progress(&mut self, sink: Sink<'_>) -> bool {
        let mut was_active = !self.finished.is_empty();
        for (transfer, succeeded) in self.finished.drain(..) {
            sink(Event::Completion { transfer, succeeded });
        }
        let mut ready: SmallVec<[WorkerId; 32]> = self.unsettled.drain(..).collect();
        if self.links.len() <= POLLED_DIRECTLY || self.watch_all().is_err() {
            self.polls_since_armed += 1;
            if self.polls_since_armed == BUSY_POLLS {
                self.links.values_mut().for_each(|link| link.unwatch(&self.epoll));
            }
            ready = self.links.keys().copied().collect();
        } else if let Ok((events, _)) =
            epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 32], Some(&Timespec::default()))
        {
            let unsettled = ready.len();
            for peer in events.iter().map(|event| WorkerId(event.data.u64())) {
                if !ready[..unsettled].contains(&peer) {
                    ready.push(peer);
                }
            }
        }
        for peer in ready {
            was_active |= self.serve(peer, sink);
        }
        was_active
    }

    fn arm(&mut self) -> Wakeup {
        if !self.finished.is_empty() || !self.unsettled.is_empty() {
            return Wakeup::Now;
        }
        if self.watch_all().is_ok() { Wakeup::OnEvent } else { Wakeup::Within(Duration::from_millis(1)) }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
