//! One rank's channels to all others, whichever transport carries each.

use std::sync::Arc;

use allfold_base::{Result, ensure};
use allfold_boot::{Group, Topology};

use crate::message::LANES;
use crate::shm::Rings;
use crate::{Arrival, Label, Lane, Node, Target};

/// This rank's end of the two channels that it has with one peer on one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(u32);

/// Ports that all get the same bytes. Those of this node share one copy.
#[derive(Clone, Debug, Default)]
pub struct Audience {
    local: Vec<u32>,
}

/// One rank's channels.
pub struct Channels {
    topology: Arc<Topology>,
    rings: Rings,
}

impl Channels {
    /// Sets up the transports. Every rank of `group` calls this.
    pub fn connect(group: &dyn Group, topology: Arc<Topology>, node: Arc<Node>) -> Result<Self> {
        ensure!(topology.node_count() == 1, Unsupported, "the ranks are on several nodes");
        Ok(Self { topology, rings: Rings::new(node, group)? })
    }

    /// The transports in use, in words.
    pub fn describe(&self) -> String {
        "shared memory".into()
    }

    /// The port for `rank` on `lane`.
    pub fn port(&self, rank: usize, lane: Lane) -> Port {
        Port((rank * LANES + lane as usize) as u32)
    }

    /// The audience of `ranks` on `lane`.
    pub fn audience(&self, ranks: &[usize], lane: Lane) -> Audience {
        Audience { local: ranks.iter().map(|&rank| self.port(rank, lane).0).collect() }
    }

    /// Sends as many of `len` bytes as can go now, and says how many; `None` if no message went.
    ///
    /// Unless all go, a multiple of 32 do. With `may_lend` they may be read at any time until
    /// [`is_repaid`](Self::is_repaid).
    ///
    /// # Safety
    /// `data` is readable for `len` bytes. If lent, they stay so and unchanged until they are
    /// repaid, or until [`Node::fail`].
    #[inline]
    pub unsafe fn send(
        &mut self,
        to: &Audience,
        label: &Label,
        data: *const u8,
        len: usize,
        may_lend: bool,
    ) -> Result<Option<usize>> {
        let lend = may_lend && self.rings.prefers_loan(&to.local, len);
        let Some(len) = self.rings.room(&to.local, len, lend) else { return Ok(None) };
        // SAFETY: there is room, and the rest is the caller's contract.
        unsafe { self.rings.send(&to.local, label, data, len, lend) };
        Ok(Some(len))
    }

    /// Whether nothing that was lent to `to` will be read any more.
    #[inline]
    pub fn is_repaid(&mut self, to: &Audience) -> bool {
        to.local.iter().all(|&port| self.rings.is_repaid(port))
    }

    /// The ranks of `to` that have yet to repay a loan.
    pub fn debtors(&mut self, to: &Audience) -> Vec<usize> {
        let owing = to.local.iter().filter(|&&port| !self.rings.is_repaid(port));
        owing.map(|&port| self.topology.local_ranks()[port as usize / LANES]).collect()
    }

    /// Whether no message from `port` is waiting.
    pub fn is_empty(&self, port: Port) -> bool {
        self.rings.peek(port.0).is_none()
    }

    /// Looks at the head of the channel from `port`, expecting `label`.
    ///
    /// # Safety
    /// `target` is writable. Once given, it is given again until bytes have arrived.
    #[inline]
    pub unsafe fn receive(&mut self, port: Port, label: &Label, target: Option<Target>) -> Result<Arrival> {
        // SAFETY: the caller's contract.
        unsafe { self.rings.receive(port.0, label, target) }
    }

    /// Drops the first `len` of the [`Arrival::Bytes`] that `port` has just shown.
    #[inline]
    pub fn consume(&mut self, port: Port, len: usize) {
        self.rings.consume(port.0, len);
    }

    /// Wakes the peers that have news. Call it after sending or consuming, before waiting.
    #[inline]
    pub fn notify(&mut self) {
        self.rings.notify();
    }

    /// The labels at the heads of the collective lanes, with their senders.
    pub fn overheard(&self) -> Vec<(usize, Label)> {
        let heads = |(local, &rank): (usize, &usize)| {
            [Lane::Up, Lane::Down]
                .map(|lane| Some((rank, self.rings.peek((local * LANES + lane as usize) as u32)?)))
        };
        self.topology.local_ranks().iter().enumerate().flat_map(heads).flatten().collect()
    }
}
