//! One message, in a pipeline of chunks.
//!
//! ```text
//!   sender                          receiver
//!     | <- clear to send, length ---  |
//!     |   copy into a slot            |    for each chunk:
//!     | ---- notice: the slot ------> |
//!     |                               |    on Route::Peer, copy from that slot
//!     | <-------- release ----------- |
//!     | ---------- data ------------> |    on Route::Staged, receive into a slot and copy from that
//! ```
//!
//! A sender takes a slot only once the receive has started, and a receiver only once the chunk is on its way. So
//! every slot becomes free again, whatever the other messages wait for.

use std::collections::VecDeque;
use std::slice::from_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use allfold_coll::{Communicator, raw};
use allfold_core::{Result, ensure};
use allfold_gpu::Event;

use super::slots::{FreeSlots, Links, Route};
use crate::{Direction, Endpoint, HostMessage, Poller};

/// A request, as the thread gets it.
pub(super) struct Submission {
    pub direction: Direction,
    pub peer: usize,
    pub address: u64,
    pub bytes: usize,
    pub is_complete: Arc<AtomicBool>,
}

struct Chunk {
    /// Its place in the buffer, and its length.
    address: u64,
    bytes: usize,
    slot: usize,
    copy: Option<Event>,
    messages: Vec<HostMessage>,
}

pub(super) struct Transfer<'a> {
    pub submission: Submission,
    links: &'a Links,
    route: Route,
    /// The clear-to-send, while it is pending. `is_clear` is set afterwards.
    cts: Option<HostMessage>,
    is_clear: bool,
    /// The receive of the next chunk's notice.
    notice: Option<HostMessage>,
    /// The bytes that chunks have been made for.
    begun: usize,
    /// Chunks that wait for data, for their copy, and for their last messages. Each is in order.
    arriving: VecDeque<Chunk>,
    copying: VecDeque<Chunk>,
    ending: VecDeque<Chunk>,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(links: &'a Links, submission: Submission) -> Self {
        let (arriving, copying, ending) = Default::default();
        let route = links.route(submission.peer);
        Self {
            submission,
            links,
            route,
            cts: None,
            is_clear: false,
            notice: None,
            begun: 0,
            arriving,
            copying,
            ending,
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        let chunks = self.arriving.len() + self.copying.len() + self.ending.len();
        self.is_clear && self.begun == self.submission.bytes && chunks == 0
    }

    /// Returns whether it has made progress.
    pub(super) fn advance(&mut self, free: &mut FreeSlots, poller: &mut Poller) -> Result<bool> {
        if !self.is_clear {
            return self.clear_to_send(poller);
        }
        let free = free.of(self.route, self.submission.direction);
        let mut moved = match self.submission.direction {
            Direction::Send => self.fill_a_slot(free)?,
            Direction::Receive => self.take_a_notice(free, poller)? | self.take_an_arrival(poller)?,
        };
        if let Some(Chunk { copy: Some(copy), .. }) = self.copying.front()
            && copy.query()?
        {
            self.ending.extend(self.copying.pop_front());
            self.follow_the_copy()?;
            moved = true;
        }
        if let Some(chunk) = self.ending.front_mut()
            && poller.poll(&mut chunk.messages)?
        {
            // On Route::Peer the slot is the sender's.
            if self.route == Route::Staged || self.submission.direction == Direction::Send {
                free.push(chunk.slot);
            }
            self.ending.pop_front();
            moved = true;
        }
        Ok(moved)
    }

    /// This rank's end of the messages from sender to receiver.
    fn forward(&self) -> Endpoint<'a> {
        self.endpoint(&self.links.forward, self.submission.direction)
    }

    /// Its end of those from receiver to sender.
    fn backward(&self) -> Endpoint<'a> {
        let sends = self.submission.direction == Direction::Receive;
        self.endpoint(&self.links.backward, if sends { Direction::Send } else { Direction::Receive })
    }

    fn endpoint(&self, comm: &'a Communicator, direction: Direction) -> Endpoint<'a> {
        Endpoint::new(comm, direction, self.submission.peer)
    }

    fn clear_to_send(&mut self, poller: &mut Poller) -> Result<bool> {
        let Submission { peer, bytes, .. } = self.submission;
        let Some(cts) = &mut self.cts else {
            self.cts = Some(self.backward().start_word(bytes as u64)?);
            return Ok(true);
        };
        if !poller.poll(from_mut(cts))? {
            return Ok(false);
        }
        let (expected, topology) = (cts.word(), raw::topology(&self.links.forward));
        let [own, peer] = [topology.rank(), peer].map(|rank| topology.user_rank(rank));
        ensure!(
            expected == bytes as u64,
            Mismatch,
            "rank {own} sends {bytes} bytes where rank {peer} receives {expected}"
        );
        (self.cts, self.is_clear) = (None, true);
        Ok(true)
    }

    fn next_chunk(&mut self, slot: usize) -> Chunk {
        let (offset, bytes) = (self.begun, self.route.slot_bytes().min(self.submission.bytes - self.begun));
        self.begun += bytes;
        Chunk {
            address: self.submission.address + offset as u64,
            bytes,
            slot,
            copy: None,
            messages: Vec::new(),
        }
    }

    /// Starts the copy between the chunk and its slot.
    fn start_copy(&mut self, mut chunk: Chunk) -> Result<()> {
        let (links, Submission { direction, peer, .. }) = (self.links, &self.submission);
        let slot = match (self.route, direction) {
            (Route::Peer, Direction::Send) => links.peer_slot(links.forward.rank(), chunk.slot),
            (Route::Peer, Direction::Receive) => links.peer_slot(*peer, chunk.slot),
            (Route::Staged, _) => links.staging(*peer, chunk.slot, chunk.bytes).for_copy,
        };
        let (to, from) =
            if *direction == Direction::Send { (slot, chunk.address) } else { (chunk.address, slot) };
        // SAFETY: the chunk fits its slot, and its buffer is valid until the request is complete or aborted.
        chunk.copy = Some(unsafe { links.copy(*direction, to, from, chunk.bytes) }?);
        self.copying.push_back(chunk);
        Ok(())
    }

    /// Starts to send or to receive the data in a staging slot.
    fn start_data(&self, slot: usize, bytes: usize) -> Result<HostMessage> {
        let data = self.links.staging(self.submission.peer, slot, bytes).for_message;
        // SAFETY: the slot is not free again before the message is complete.
        unsafe { self.forward().start_borrowed(data, bytes) }
    }

    fn fill_a_slot(&mut self, free: &mut Vec<usize>) -> Result<bool> {
        let Some(slot) = free.pop_if(|_| self.begun < self.submission.bytes) else { return Ok(false) };
        let chunk = self.next_chunk(slot);
        self.start_copy(chunk).map(|()| true)
    }

    fn take_a_notice(&mut self, free: &mut Vec<usize>, poller: &mut Poller) -> Result<bool> {
        if self.begun == self.submission.bytes {
            return Ok(false);
        }
        let Some(notice) = &mut self.notice else {
            self.notice = Some(self.forward().start_word(0)?);
            return Ok(true);
        };
        if !poller.poll(from_mut(notice))? {
            return Ok(false);
        }
        let slot = if self.route == Route::Peer { Some(notice.word() as usize) } else { free.pop() };
        let Some(slot) = slot else { return Ok(false) };
        self.notice = None;
        let mut chunk = self.next_chunk(slot);
        if self.route == Route::Staged {
            chunk.messages.push(self.start_data(slot, chunk.bytes)?);
        }
        self.arriving.push_back(chunk);
        Ok(true)
    }

    fn take_an_arrival(&mut self, poller: &mut Poller) -> Result<bool> {
        let Some(chunk) = self.arriving.front_mut() else { return Ok(false) };
        if !poller.poll(&mut chunk.messages)? {
            return Ok(false);
        }
        let chunk = self.arriving.pop_front().expect("it has just been seen");
        self.start_copy(chunk).map(|()| true)
    }

    /// Starts the messages of the chunk whose copy has just run, which is the last of `ending`.
    fn follow_the_copy(&mut self) -> Result<()> {
        let last = self.ending.len() - 1;
        let Chunk { slot, bytes, .. } = self.ending[last];
        if self.submission.direction == Direction::Send {
            let notice = self.forward().start_word(slot as u64)?;
            self.ending[last].messages.push(notice);
        }
        let message = match (self.route, self.submission.direction) {
            (Route::Peer, _) => self.backward().start_word(0)?,
            (Route::Staged, Direction::Send) => self.start_data(slot, bytes)?,
            (Route::Staged, Direction::Receive) => return Ok(()),
        };
        self.ending[last].messages.push(message);
        Ok(())
    }
}
