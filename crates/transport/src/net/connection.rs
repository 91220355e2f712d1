//! A worker's connections. They make one ordered stream of messages to each other worker, out of a network that
//! keeps no order. All communicators between two workers share that stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_bootstrap::{BootstrapAddress, Stream};
use allfold_core::{Error, Result, error};
use rustc_hash::FxHashMap;

use super::lookup::{Answer, Resolver};
use super::network::{Network, RemoteKey, Rma, Transfer, WorkerId};
use super::peer::{BufferPool, Fragment};
use super::regions::Regions;
use super::wire::{Header, Kind};
use crate::copy_untorn;

/// The first sequence number. Numbers wrap around, and start near the limit so that every job tests that.
const FIRST: u32 = 1024u32.wrapping_neg();
/// How long an acknowledgement waits for a message that could carry it.
const ACK_DELAY: Duration = Duration::from_millis(50);

/// What a transfer is for.
pub(super) enum InFlight {
    /// An eager send or a put, from this buffer of our own.
    Copied { buffer: Vec<u8> },
    /// A transfer of `context` with the worker `peer`, on memory that is not the worker's own.
    ZeroCopy { context: u64, peer: WorkerId, role: ZeroCopyRole },
    /// A flush of the puts of `context` to `peer`, up to the position `end`.
    Flush { context: u64, peer: WorkerId, end: u64 },
    /// The last flush of a context that has ended, after which these keys are given up.
    LastFlush { context: u64, peer: WorkerId, keys: Vec<RemoteKey> },
}

pub(super) enum ZeroCopyRole {
    /// A rendezvous, in which the peer reads the caller's buffer.
    Send { header: Vec<u8>, stream: usize },
    /// A rendezvous, in which this rank reads the peer's into `buffer`, or else into the posted receive buffer.
    Fetch { buffer: Option<Vec<u8>>, stream: usize },
    /// The network's own put.
    Put,
    /// The network's own get, with this number.
    Get(u64),
    /// It only shows which protocol the network would use.
    Trial,
}

/// The outcome of handing a message to the network.
pub(super) enum Dispatched {
    /// The caller's data is no longer needed.
    Done,
    /// The peer will read it, and the buffer holds the header until then.
    InFlight(Transfer, Vec<u8>),
    /// The connection has ended, so nobody will.
    Dropped,
}

pub(super) struct Connection {
    /// The sequence numbers of the next message to send, and of the first that the peer has not acknowledged.
    pub next_sent: u32,
    first_unacknowledged: u32,
    /// All messages before this number belong to communicators that have ended normally, and must arrive.
    must_deliver_before: Option<u32>,
    next_received: u32,
    /// Messages that have overtaken others, by sequence number.
    out_of_order: FxHashMap<u32, Fragment>,
    owes_ack: bool,
    has_address: bool,
    is_looking_up: bool,
    /// Why the lookup has failed.
    pub failure: Option<Error>,
    sent_fin: bool,
    pub received_fin: bool,
    /// When it broke.
    lost: Option<Instant>,
}

impl Connection {
    fn new() -> Self {
        Self {
            next_sent: FIRST,
            first_unacknowledged: FIRST,
            must_deliver_before: None,
            next_received: FIRST,
            out_of_order: FxHashMap::default(),
            owes_ack: false,
            has_address: false,
            is_looking_up: false,
            failure: None,
            sent_fin: false,
            received_fin: false,
            lost: None,
        }
    }

    /// Whether the message with this header is the next in order. If so, it counts as received.
    pub(super) fn accept_if_next(&mut self, header: &Header) -> bool {
        if header.sequence != self.next_received {
            return false;
        }
        self.next_received = self.next_received.wrapping_add(1);
        self.first_unacknowledged = header.acknowledged;
        self.owes_ack |= header.kind != Kind::Ack;
        self.received_fin |= header.kind == Kind::Fin;
        if self.must_deliver_before.is_some_and(|end| header.acknowledged.wrapping_sub(end) as i32 >= 0) {
            self.must_deliver_before = None;
        }
        true
    }

    /// Keeps a message that has overtaken another.
    pub(super) fn hold_back(&mut self, fragment: Fragment) {
        self.out_of_order.insert(fragment.header.sequence, fragment);
    }

    /// A message that was held back, if its turn has come.
    pub(super) fn next_held_back(&mut self) -> Option<Fragment> {
        if self.out_of_order.is_empty() {
            return None;
        }
        let fragment = self.out_of_order.remove(&self.next_received)?;
        self.accept_if_next(&fragment.header);
        Some(fragment)
    }

    /// Makes closing wait until the messages before the sequence number `end` have arrived.
    pub(super) fn must_deliver(&mut self, end: u32) {
        let unacknowledged = self.next_sent.wrapping_sub(self.first_unacknowledged);
        let age = |end: u32| self.next_sent.wrapping_sub(end);
        if age(end) < unacknowledged && self.must_deliver_before.is_none_or(|other| age(end) < age(other)) {
            self.must_deliver_before = Some(end);
        }
    }

    fn is_open(&self) -> bool {
        !self.sent_fin && self.lost.is_none()
    }
}

/// The connections by their other end, and the messages that are in flight on them.
pub(super) struct Connections {
    /// It is the first field, so that it is dropped before the buffers that it uses. `None` once closed.
    pub network: Option<Box<dyn Network>>,
    pub regions: Regions,
    own: WorkerId,
    pub by_peer: FxHashMap<WorkerId, Connection>,
    pub in_flight: FxHashMap<Transfer, InFlight>,
    pub buffers: BufferPool,
    /// Workers to which a send has just failed.
    pub failed_sends: Vec<WorkerId>,
    /// Whether a connection has ended without a `Fin`.
    pub has_broken: bool,
    /// When the acknowledgements that are owed must be sent.
    pub acks_due: Option<Instant>,
    resolver: Arc<Resolver>,
}

/// The connection to `peer`, which is made on first use.
pub(super) fn connection_to(
    by_peer: &mut FxHashMap<WorkerId, Connection>,
    peer: WorkerId,
) -> &mut Connection {
    by_peer.entry(peer).or_insert_with(Connection::new)
}

/// Starts the clock for acknowledgements, unless it is running.
pub(super) fn schedule_acks(acks_due: &mut Option<Instant>) {
    acks_due.get_or_insert_with(|| Instant::now() + ACK_DELAY);
}

impl Connections {
    pub(super) fn new(own: WorkerId, network: Box<dyn Network>, resolver: Arc<Resolver>) -> Self {
        Self {
            network: Some(network),
            regions: Regions::default(),
            own,
            by_peer: FxHashMap::default(),
            in_flight: FxHashMap::default(),
            buffers: BufferPool::default(),
            failed_sends: Vec::new(),
            has_broken: false,
            acks_due: None,
            resolver,
        }
    }

    fn network(&mut self) -> Result<&mut Box<dyn Network>> {
        self.network.as_mut().ok_or_else(|| error!(PeerLost, "it has left the network"))
    }

    /// Starts to look up the address of `peer` at `listener`, unless that has been done. Messages wait for it.
    pub(super) fn look_up<'a>(
        &mut self,
        peer: WorkerId,
        listener: impl FnOnce() -> &'a BootstrapAddress,
    ) -> Result<()> {
        let connection = connection_to(&mut self.by_peer, peer);
        if connection.has_address || std::mem::replace(&mut connection.is_looking_up, true) {
            return Ok(());
        }
        self.resolver.start(peer, listener().clone()).inspect_err(|_| connection.is_looking_up = false)
    }

    /// Whether a lookup of `peer` is still of any use.
    pub(super) fn needs_address(&self, peer: WorkerId) -> bool {
        let is_needed = |connection: &Connection| !connection.has_address && connection.lost.is_none();
        self.network.is_some() && self.by_peer.get(&peer).is_some_and(is_needed)
    }

    /// The answer to a lookup by `peer`, unless it is to be accepted.
    pub(super) fn refusal_of(&self, peer: WorkerId) -> Option<Answer> {
        let Some(network) = &self.network else { return Some(Answer::Closed) };
        match self.by_peer.get(&peer) {
            Some(Connection { lost: Some(_), failure, .. }) => Some(Answer::Refused(
                failure.clone().unwrap_or_else(|| error!(System, "an earlier connection has broken")),
            )),
            Some(connection)
                if connection.has_address || (connection.is_looking_up && self.own.0 < peer.0) =>
            {
                Some(Answer::Crossed)
            }
            _ => network.check_resources().err().map(Answer::Refused),
        }
    }

    /// Connects to `peer`, after a lookup by either end.
    pub(super) fn connect(&mut self, peer: WorkerId, address: &[u8], stream: Stream) -> Result<()> {
        self.network()?.connect(peer, address, stream)?;
        connection_to(&mut self.by_peer, peer).has_address = true;
        Ok(())
    }

    /// Whether the lookup of `peer` has succeeded. It is an error if it has failed.
    pub(super) fn is_connected(&self, peer: WorkerId) -> Result<bool> {
        match self.by_peer.get(&peer) {
            Some(Connection { failure: Some(cause), .. }) => Err(cause.clone()),
            Some(connection) if connection.lost.is_none() => Ok(connection.has_address),
            _ => Err(error!(PeerLost, "it has left the network")),
        }
    }

    /// The network's own puts and gets, if it has any and is open.
    pub(super) fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.network.as_mut()?.rma()
    }

    /// Whether messages to `peer` can still be sent.
    pub(super) fn is_open(&self, peer: WorkerId) -> bool {
        self.by_peer.get(&peer).is_some_and(Connection::is_open)
    }

    /// Gives up `keys`, and tells `peer` that it may deregister its regions of `context`.
    pub(super) fn release_keys(&mut self, context: u64, peer: WorkerId, keys: Vec<RemoteKey>) {
        if let Some(rma) = self.rma() {
            for key in keys {
                rma.close_key(key);
            }
        }
        if self.is_open(peer) {
            self.send_copy(peer, Header::about(context, Kind::KeyRelease), &[]);
        }
    }

    /// Deregisters the regions that neither their communicator nor any peer still uses.
    pub(super) fn deregister_unused(&mut self) {
        self.regions.remove_unused(self.network.as_mut().and_then(|network| network.rma()));
    }

    /// Whether `peer` has closed, or the connection to it has been broken for `grace`.
    pub(super) fn has_ended(&self, peer: WorkerId, grace: Duration) -> bool {
        self.by_peer.get(&peer).is_some_and(|connection| {
            connection.received_fin || connection.lost.is_some_and(|when| when.elapsed() > grace)
        })
    }

    /// Closes the connection to `peer`, and returns whether that was expected. If so, it is forgotten.
    pub(super) fn close(&mut self, peer: WorkerId) -> bool {
        if let Some(network) = &mut self.network {
            network.disconnect(peer);
        }
        self.regions.remove_holder(peer, None);
        self.deregister_unused();
        let connection = connection_to(&mut self.by_peer, peer);
        if connection.received_fin {
            self.by_peer.remove(&peer);
            return true;
        }
        connection.lost.get_or_insert_with(Instant::now);
        self.has_broken = true;
        connection.sent_fin
    }

    /// Hands a message to the network. Unless it goes by rendezvous, `data` is copied.
    ///
    /// # Safety
    /// `data` is readable for `len` bytes. With `rndv`, it stays so until the transfer is complete.
    pub(super) unsafe fn dispatch(
        &mut self,
        peer: WorkerId,
        mut header: Header,
        data: *const u8,
        len: usize,
        rndv: bool,
    ) -> Dispatched {
        let connection = connection_to(&mut self.by_peer, peer);
        let Some(network) = self.network.as_mut().filter(|_| connection.is_open()) else {
            return Dispatched::Dropped;
        };
        let is_incomplete = network.is_receiving_from(peer);
        (header.worker, header.sequence, header.acknowledged) =
            (self.own.0, connection.next_sent, connection.next_received.wrapping_sub(is_incomplete.into()));
        header.is_rendezvous = rndv.into();
        connection.next_sent = connection.next_sent.wrapping_add(1);
        (connection.owes_ack, connection.sent_fin) = (is_incomplete, header.kind == Kind::Fin);
        let needs_copy = !rndv && !network.capabilities().copies_eager_sends;
        let copied = if needs_copy { len } else { 0 };
        let mut buffer = self.buffers.take(size_of::<Header>() + copied);
        buffer.extend_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: the buffer has room for the copy, and is kept until the transfer is over.
        let started = unsafe {
            let copy = buffer.as_mut_ptr().add(buffer.len());
            copy_untorn(data, copy, copied);
            network.send(peer, &buffer, if needs_copy { copy } else { data }, len, rndv)
        };
        match started {
            Ok(Some(transfer)) if rndv => return Dispatched::InFlight(transfer, buffer),
            Ok(Some(transfer)) => _ = self.in_flight.insert(transfer, InFlight::Copied { buffer }),
            Ok(None) => self.buffers.give(buffer),
            Err(cause) => {
                allfold_core::debug!(target: "allfold", "{cause}");
                connection.lost.get_or_insert_with(Instant::now);
                self.failed_sends.push(peer);
                return Dispatched::Dropped;
            }
        }
        Dispatched::Done
    }

    /// Sends a message with a copy of `bytes`.
    pub(super) fn send_copy(&mut self, peer: WorkerId, header: Header, bytes: &[u8]) {
        // SAFETY: the bytes are copied.
        unsafe { self.dispatch(peer, header, bytes.as_ptr(), bytes.len(), false) };
    }

    fn peers_where(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<WorkerId> {
        self.by_peer.iter().filter(|(_, connection)| wanted(connection)).map(|(&peer, _)| peer).collect()
    }

    /// How long until [`send_due_acks`](Self::send_due_acks) has something to do.
    pub(super) fn time_to_next_ack(&self) -> Option<Duration> {
        self.acks_due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Acknowledges the messages that no reply has. A peer can then close without waiting for this process,
    /// which may have been stopped by then.
    pub(super) fn send_due_acks(&mut self) {
        if self.acks_due.take_if(|due| *due <= Instant::now()).is_some() {
            for peer in self.peers_where(|connection| connection.owes_ack) {
                self.send_copy(peer, Header::bare(Kind::Ack), &[]);
            }
            if self.by_peer.values().any(|connection| connection.owes_ack && connection.is_open()) {
                schedule_acks(&mut self.acks_due);
            }
        }
    }

    /// Whether some message that must be delivered has not been acknowledged.
    pub(super) fn has_undelivered(&self) -> bool {
        self.by_peer.values().any(|connection| {
            connection.must_deliver_before.is_some() && !connection.received_fin && connection.lost.is_none()
        })
    }

    /// Sends a `Fin` on each connection that has had none, and returns whether all have been answered.
    pub(super) fn send_fins(&mut self) -> bool {
        for peer in self.peers_where(Connection::is_open) {
            self.send_copy(peer, Header::bare(Kind::Fin), &[]);
        }
        let is_over = |connection: &Connection| connection.received_fin || connection.lost.is_some();
        self.in_flight.is_empty() && self.by_peer.values().all(is_over)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::network::Body;
    use super::*;

    proptest! {
        #[test]
        fn messages_come_out_in_the_order_in_which_they_were_sent(
            order in Just((0..1100u32).collect::<Vec<_>>()).prop_shuffle(),
        ) {
            let (mut connection, mut delivered) = (Connection::new(), Vec::new());
            for number in order {
                let mut header = Header::bare(Kind::Data);
                header.sequence = FIRST.wrapping_add(number);
                if connection.accept_if_next(&header) {
                    delivered.push(header.sequence);
                    delivered.extend(std::iter::from_fn(|| connection.next_held_back()).map(|held| held.header.sequence));
                } else {
                    connection.hold_back(Fragment::new(header, Body::Bytes(&[]), &mut BufferPool::default()));
                }
            }
            prop_assert!(delivered.into_iter().eq((0..1100).map(|number| FIRST.wrapping_add(number))));
        }
    }
}
