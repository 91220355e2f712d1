//! One rank's channels to all others, whichever transport carries each.

use std::sync::Arc;

use allfold_base::Result;
use allfold_boot::{Group, Topology};

use crate::message::LANES;
use crate::shm::Rings;
use crate::{Arrival, Label, Lane, Lending, Net, Node, Target};

/// This rank's end of the two channels that it has with one peer on one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(Way);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// A port of the rings.
    Near(u32),
    /// A rank and a lane.
    Far((usize, usize)),
}

/// Ports that all get the same bytes: some of this node, which share one copy, or one of another.
#[derive(Clone, Debug, Default)]
pub struct Audience {
    near: Vec<u32>,
    far: Option<(usize, usize)>,
}

/// A message to or from a rank of this node that is short enough to be one with its label.
#[derive(Clone, Copy, Debug)]
pub struct Note {
    port: u32,
    len: u32,
}

/// One rank's channels.
pub struct Channels {
    topology: Arc<Topology>,
    rings: Rings,
    net: Option<Arc<Net>>,
}

impl Channels {
    /// Sets up the transports. Every rank of `group` calls this.
    pub fn connect(group: &dyn Group, topology: Arc<Topology>, node: Arc<Node>) -> Result<Self> {
        let net = (topology.node_count() > 1)
            .then(|| Net::connect(group, topology.clone(), node.clone()))
            .transpose()?;
        Ok(Self { topology, rings: Rings::new(node, group)?, net })
    }

    /// The transport between nodes, if there are several. Someone must drive it.
    #[inline]
    pub fn net(&self) -> Option<&Arc<Net>> {
        self.net.as_ref()
    }

    fn far(&self) -> &Net {
        self.net.as_ref().expect("a rank is on another node")
    }

    /// The port for `rank` on `lane`.
    pub fn port(&self, rank: usize, lane: Lane) -> Port {
        let near = |local| Way::Near((local * LANES + lane as usize) as u32);
        Port(self.topology.local_index(rank).map_or(Way::Far((rank, lane as usize)), near))
    }

    /// The audience of `ranks` on `lane`. They are all on this node, or there is only one.
    pub fn audience(&self, ranks: &[usize], lane: Lane) -> Audience {
        let mut audience = Audience::default();
        for &rank in ranks {
            match self.port(rank, lane).0 {
                Way::Near(port) => audience.near.push(port),
                Way::Far(stream) => audience.far = Some(stream),
            }
        }
        assert!(audience.far.is_none() || ranks.len() == 1, "a rank of another node is an audience alone");
        audience
    }

    /// Sends as many of `len` bytes as can go now, and says how many; `None` if no message went.
    ///
    /// Unless all go, a multiple of 32 do. If `lending` allows, they may be read at any time until
    /// [`is_repaid`](Self::is_repaid).
    ///
    /// # Safety
    /// `data` is readable for `len` bytes. If lent, they stay so and unchanged until they are
    /// repaid, or until [`Node::fail`] and [`Net::close`].
    #[inline]
    pub unsafe fn send(
        &mut self,
        to: &Audience,
        label: &Label,
        data: *const u8,
        len: usize,
        lending: Lending,
    ) -> Option<usize> {
        if let Some(stream) = to.far {
            // SAFETY: the caller's contract.
            return unsafe { self.far().send(stream, label, data, len, lending != Lending::Never) };
        }
        let lend = lending == Lending::Gladly && self.rings.prefers_loan(&to.near, len);
        let len = self.rings.room(&to.near, len, lend)?;
        // SAFETY: there is room, and the rest is the caller's contract.
        unsafe { self.rings.send(&to.near, label, data, len, lend) };
        Some(len)
    }

    /// Whether nothing that was lent to `to` will be read any more.
    #[inline]
    pub fn is_repaid(&mut self, to: &Audience) -> bool {
        to.near.iter().all(|&port| self.rings.is_repaid(port))
            && to.far.is_none_or(|stream| self.far().is_repaid(stream))
    }

    /// The ranks of `to` that have yet to repay a loan.
    pub fn debtors(&mut self, to: &Audience) -> Vec<usize> {
        let far = to.far.filter(|&stream| !self.far().is_repaid(stream)).map(|(rank, _)| rank);
        let near = to.near.iter().filter(|&&port| !self.rings.is_repaid(port));
        near.map(|&port| self.topology.local_ranks()[port as usize / LANES]).chain(far).collect()
    }

    /// Whether no message from `port` is waiting.
    pub fn is_empty(&self, port: Port) -> bool {
        match port.0 {
            Way::Near(port) => self.rings.is_empty(port),
            Way::Far(stream) => self.far().is_empty(stream),
        }
    }

    /// Looks at the head of the channel from `port`, expecting `label`.
    ///
    /// # Safety
    /// `target` is writable until it is full, or until [`Net::close`]. Once given, what is left of
    /// it is given again until then.
    #[inline]
    pub unsafe fn receive(&mut self, port: Port, label: &Label, target: Option<Target>) -> Result<Arrival> {
        // SAFETY: the caller's contract.
        unsafe {
            match port.0 {
                Way::Near(port) => self.rings.receive(port, label, target),
                Way::Far(stream) => Ok(self.far().receive(stream, label, target)),
            }
        }
    }

    /// Drops the first `len` of the [`Arrival::Bytes`] that `port` has just shown.
    #[inline]
    pub fn consume(&mut self, port: Port, len: usize) {
        match port.0 {
            Way::Near(port) => self.rings.consume(port, len),
            Way::Far(stream) => self.far().consume(stream, len),
        }
    }

    /// `len` bytes through `port` as a note, if they can be one.
    pub fn note(&self, port: Port, len: usize) -> Option<Note> {
        let Way::Near(port) = port.0 else { return None };
        (len <= self.rings.cell_capacity()).then_some(Note { port, len: len as u32 })
    }

    /// Whether `note` can be sent now.
    #[inline(always)]
    pub fn has_room_for(&mut self, note: Note) -> bool {
        self.rings.has_cell(note.port)
    }

    /// Does what [`send`](Self::send) would.
    ///
    /// # Safety
    /// There is room for it, and `data` is readable for its length.
    #[inline(always)]
    pub unsafe fn write_note(&mut self, note: Note, label: &Label, data: *const u8) {
        // SAFETY: the caller's contract.
        unsafe { self.rings.write_cell(note.port, label, data, note.len as usize) }
    }

    /// Starts to fetch the place where `note` will be.
    #[inline(always)]
    pub fn prefetch_note(&self, note: Note) {
        self.rings.prefetch(note.port);
    }

    /// `None` while its channel is empty. Then its bytes, or `None` if something else has come.
    #[inline(always)]
    pub fn read_note(&self, note: Note, label: &Label) -> Option<Option<*const u8>> {
        self.rings.read_cell(note.port, label, note.len as usize)
    }

    /// Consumes a note that has been read.
    #[inline(always)]
    pub fn drop_note(&mut self, note: Note) {
        self.rings.release(note.port, note.len as usize);
    }

    /// Wakes the peers that have news. Call it after sending or consuming, before waiting.
    #[inline]
    pub fn notify(&mut self) {
        self.rings.notify();
    }

    /// Labels of collectives that other ranks are known to have used, with those ranks.
    pub fn overheard(&self) -> Vec<(usize, Label)> {
        let lanes = [Lane::Up as usize, Lane::Down as usize];
        let heads = |(local, &rank): (usize, &usize)| {
            lanes.map(|lane| Some((rank, self.rings.peek((local * LANES + lane) as u32)?)))
        };
        let near = self.topology.local_ranks().iter().enumerate().flat_map(heads).flatten();
        near.chain(self.net.iter().flat_map(|net| net.overheard(lanes))).collect()
    }
}
