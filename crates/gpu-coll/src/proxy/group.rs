//! Shares a proxy FIFO among the peers of a group, without head-of-line blocking.
//!
//! A message gets the FIFO only when nothing can hold it up there:
//!
//! | Message | It is ready when |
//! |---|---|
//! | A short send | At once. It is copied out of the slot |
//! | A short receive | It has arrived, in a buffer of its own |
//! | A long receive | Its header has arrived |
//! | A long send | The receiver has given it a FIFO, and has answered its header with a clear-to-send |
//!
//! A message thus holds a FIFO only once its peer is committed to it, so waits cannot form a cycle.

use std::collections::{BTreeMap, VecDeque};

use allfold_core::Result;
use allfold_gpu_runtime::{Direction, Endpoint, HostMessage, Poller};

use super::messages::{Links, WANTS_CTS};
use crate::layout::{END_OF_LIST, PROXY_SLOT_BYTES};

/// What has been done for a message before it was assigned.
pub(super) enum Prepared {
    ShortSend,
    ShortReceive(Vec<u8>),
    /// Its header has been sent or received.
    Long {
        wants_cts: bool,
    },
}

#[derive(Clone, Copy)]
struct Listed {
    /// In the kernel's list.
    index: usize,
    bytes: usize,
}

/// One peer's messages, which keep their order.
#[derive(Default)]
struct PeerQueue {
    transfers: VecDeque<Listed>,
    /// What the first of them waits for, once that has been started.
    awaited: Option<Vec<HostMessage>>,
}

pub(super) struct GroupQueue<'a> {
    links: Links<'a>,
    direction: Direction,
    peers: BTreeMap<usize, PeerQueue>,
    /// The message that has been assigned, until the kernel begins it.
    prepared: Option<Prepared>,
    /// Short sends that have left the FIFO.
    copied_out: Vec<HostMessage>,
}

impl<'a> GroupQueue<'a> {
    pub(super) fn new(links: Links<'a>, direction: Direction) -> Self {
        Self { links, direction, peers: BTreeMap::new(), prepared: None, copied_out: Vec::new() }
    }

    pub(super) fn push(&mut self, index: usize, peer: usize, bytes: usize) {
        self.peers.entry(peer).or_default().transfers.push_back(Listed { index, bytes });
    }

    pub(super) fn take_prepared(&mut self) -> Option<Prepared> {
        self.prepared.take()
    }

    /// The group ends only when `message` is complete, so that copies cannot pile up from group to group.
    pub(super) fn keep(&mut self, message: HostMessage) {
        self.copied_out.push(message);
    }

    /// The index of a transfer that is ready, or `END_OF_LIST` once all are complete. The FIFO must have
    /// finished all messages that it has begun, so that each peer's stay in order.
    pub(super) fn next_assignment(&mut self, poller: &mut Poller) -> Result<Option<usize>> {
        if self.prepared.is_some() {
            return Ok(None);
        }
        if self.peers.is_empty() {
            return Ok(poller.poll(&mut self.copied_out)?.then_some(END_OF_LIST));
        }
        let mut ready = None;
        for (&peer, queue) in &mut self.peers {
            if queue.awaited.is_none() {
                queue.start_first(self.links, self.direction, peer)?;
            }
            if ready.is_none() && poller.poll(queue.awaited.as_deref_mut().unwrap_or_default())? {
                ready = Some(peer);
            }
        }
        ready.map(|peer| self.prepare(peer)).transpose()
    }

    /// Takes the first transfer of `peer`, which is ready, and returns its index.
    fn prepare(&mut self, peer: usize) -> Result<usize> {
        let queue = self.peers.get_mut(&peer).expect("it is ready");
        let Listed { index, bytes } = queue.transfers.pop_front().expect("no queue is empty");
        let arrived = queue.awaited.take().and_then(|mut awaited| awaited.pop());
        if queue.transfers.is_empty() {
            self.peers.remove(&peer);
        }
        let is_short = bytes < PROXY_SLOT_BYTES;
        self.prepared = Some(match arrived.filter(|_| self.direction == Direction::Receive) {
            None if is_short => Prepared::ShortSend,
            None => Prepared::Long { wants_cts: false },
            Some(data) if is_short => Prepared::ShortReceive(data.into_bytes()),
            Some(header) => {
                Prepared::Long { wants_cts: self.links.check_header(header.word(), peer, bytes)? }
            }
        });
        Ok(index)
    }
}

impl PeerQueue {
    /// Starts what the first transfer must wait for.
    fn start_first(&mut self, links: Links<'_>, direction: Direction, peer: usize) -> Result<()> {
        let (bytes, awaited) = (self.transfers[0].bytes, self.awaited.insert(Vec::new()));
        let (endpoint, is_short) = (Endpoint::new(links.data, direction, peer), bytes < PROXY_SLOT_BYTES);
        match direction {
            Direction::Send if is_short => {}
            Direction::Send => {
                awaited.push(endpoint.start_word(bytes as u64 | WANTS_CTS)?);
                awaited.push(Endpoint::new(links.cts, Direction::Receive, peer).start_word(0)?);
            }
            Direction::Receive if is_short => awaited.push(endpoint.start_owned(vec![0; bytes])?),
            Direction::Receive => awaited.push(endpoint.start_word(0)?),
        }
        Ok(())
    }
}
