//! Active messages between proxy threads: messages of any length, from any rank, for which the target's program
//! posts no receive. Those of one sender keep their order.

use allfold_coll::{Communicator, raw};
use allfold_core::Result;

use crate::{Direction, Endpoint, HostMessage, Poller};

/// How many buffers of finished messages are kept. Their pages are already faulted in.
const SPARE_BUFFERS: usize = 8;

/// One rank's pending messages. Dropping it waits for them, unless their communicator has failed.
pub struct ActiveMessages<'a> {
    comm: &'a Communicator,
    sends: Vec<HostMessage>,
    /// Each with its sender, oldest first.
    receives: Vec<(usize, HostMessage)>,
    poller: Poller,
    spare: Vec<Vec<u8>>,
}

impl<'a> ActiveMessages<'a> {
    /// Nothing else may send or receive on `comm`.
    pub fn new(comm: &'a Communicator) -> Self {
        Self { comm, sends: Vec::new(), receives: Vec::new(), poller: Poller::default(), spare: Vec::new() }
    }

    /// An empty buffer for a message.
    pub fn take_buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    /// Takes back the buffer of a message that has been read.
    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        if self.spare.len() < SPARE_BUFFERS {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    /// Starts to send `bytes`, which must not be empty. A rank that has left gets nothing.
    pub fn send(&mut self, peer: usize, bytes: Vec<u8>) -> Result<()> {
        if !raw::health(self.comm).has_departed(peer) {
            self.sends.push(Endpoint::new(self.comm, Direction::Send, peer).start_owned(bytes)?);
        }
        Ok(())
    }

    /// How many sends have not finished.
    pub fn pending_sends(&self) -> usize {
        self.sends.len()
    }

    /// Whether no message is partly sent or partly received.
    pub fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }

    /// Makes progress once, and returns the messages that have arrived, each with its sender.
    pub fn poll(&mut self) -> Result<Vec<(usize, Vec<u8>)>> {
        for send in raw::engine(self.comm).probe()? {
            let (peer, mut buffer) = (send.root, self.take_buffer());
            buffer.resize(send.count, 0);
            let endpoint = Endpoint::new(self.comm, Direction::Receive, peer);
            self.receives.push((peer, endpoint.start_owned(buffer)?));
        }
        for message in self.sends.iter_mut().chain(self.receives.iter_mut().map(|(_, message)| message)) {
            self.poller.poll(std::slice::from_mut(message))?;
        }
        self.poller.end_pass();
        let sent: Vec<HostMessage> = self.sends.extract_if(.., HostMessage::is_complete).collect();
        for message in sent {
            self.recycle(message.into_bytes());
        }
        // Another thread's progress can complete messages meanwhile, so none may pass an incomplete one.
        let mut held_back = Vec::new();
        let arrived = self.receives.extract_if(.., |(peer, message)| {
            let is_next = !held_back.contains(peer) && message.is_complete();
            held_back.extend((!is_next).then_some(*peer));
            is_next
        });
        Ok(arrived.map(|(peer, message)| (peer, message.into_bytes())).collect())
    }
}
