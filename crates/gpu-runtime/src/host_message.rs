//! A proxy thread's sends and receives on the host.
//!
//! Dropping a pending message waits for it. So each is stored in the thread's state as soon as it has started,
//! and is dropped only once it is complete, or after its communicator has been failed.

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call, RecordedCall, Request};
use allfold_core::{DataType, Result, error};

/// Which end of a message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// The sender's.
    Send,
    /// The receiver's.
    Receive,
}

/// One end of the messages between two ranks of a communicator.
#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    /// The communicator.
    pub comm: &'a Communicator,
    /// What this rank does.
    pub direction: Direction,
    /// The other rank.
    pub peer: usize,
    /// The collective that the messages are part of, if any.
    pub within: Option<RecordedCall>,
}

/// A send or a receive that has started.
pub struct HostMessage {
    /// It comes first, to be dropped before its buffer.
    request: Request,
    /// Empty unless the message owns its buffer.
    buffer: Vec<u8>,
}

impl<'a> Endpoint<'a> {
    /// An end of messages that are part of no collective.
    pub fn new(comm: &'a Communicator, direction: Direction, peer: usize) -> Self {
        Self { comm, direction, peer, within: None }
    }

    /// # Safety
    /// The buffer is left to the message until that is complete or has been dropped.
    unsafe fn start(self, data: *mut u8, count: usize, data_type: DataType) -> Result<Request> {
        let call = match self.direction {
            Direction::Send => Call::send(data, count, data_type, self.peer),
            Direction::Receive => Call::recv(data, count, data_type, self.peer),
        };
        // SAFETY: the caller guarantees the buffer.
        unsafe {
            match self.within {
                Some(whole) => raw::start_within(self.comm, whole, call),
                None => raw::start(self.comm, call),
            }
        }
    }

    /// Starts a message in the caller's buffer.
    ///
    /// # Safety
    /// The bytes are left to the message until that is complete or has been dropped.
    pub unsafe fn start_borrowed(self, data: *mut u8, bytes: usize) -> Result<HostMessage> {
        // SAFETY: the caller guarantees the buffer.
        Ok(HostMessage { request: unsafe { self.start(data, bytes, DataType::U8) }?, buffer: Vec::new() })
    }

    fn start_owned_as(self, mut buffer: Vec<u8>, data_type: DataType) -> Result<HostMessage> {
        // SAFETY: the bytes are on the heap, outlive the request, and are read only once that is complete.
        let request = unsafe { self.start(buffer.as_mut_ptr(), buffer.len() / data_type.size(), data_type) }?;
        Ok(HostMessage { request, buffer })
    }

    /// Starts a message in a buffer of its own.
    pub fn start_owned(self, buffer: Vec<u8>) -> Result<HostMessage> {
        self.start_owned_as(buffer, DataType::U8)
    }

    /// Starts a message of one number. It matches no message of bytes.
    pub fn start_word(self, word: u64) -> Result<HostMessage> {
        self.start_owned_as(word.to_ne_bytes().to_vec(), DataType::U64)
    }
}

impl HostMessage {
    /// Makes progress once, and returns whether the message is complete.
    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }

    /// Whether it is complete. This makes no progress.
    pub fn is_complete(&mut self) -> bool {
        self.request.is_complete()
    }

    /// The buffer that it owns. It must be complete.
    pub fn into_bytes(self) -> Vec<u8> {
        self.buffer
    }

    /// The number of a message from [`Endpoint::start_word`]. It must be complete.
    pub fn word(&self) -> u64 {
        bytemuck::pod_read_unaligned(&self.buffer)
    }
}

/// Polls many messages. Testing one makes progress on all, so a pass tests only one. They take turns, since
/// only a test finds out that a message's peer has left or is late.
#[derive(Default)]
pub struct Poller {
    polled: usize,
    turn: usize,
}

impl Poller {
    /// Whether all of `messages` are complete.
    pub fn poll(&mut self, messages: &mut [HostMessage]) -> Result<bool> {
        let mut are_complete = true;
        for HostMessage { request, .. } in messages {
            if !request.is_complete() {
                are_complete &= self.polled == self.turn && request.test()?;
                self.polled += 1;
            }
        }
        Ok(are_complete)
    }

    /// Gives the turn to the next message.
    pub fn end_pass(&mut self) {
        self.turn = (self.turn + 1) % std::mem::take(&mut self.polled).max(1);
    }
}

/// An internal communicator of the same ranks. Collective over `comm`.
pub fn duplicate(comm: &Communicator) -> Result<Communicator> {
    raw::split(comm, Some(0))?.ok_or_else(|| error!(Internal, "a split left out rank {}", comm.rank()))
}
