//! The way to one peer, and the greeting that opens it.
//!
//! The first message that is long, or that finds the socket full, makes UCX shake hands with the peer.
//! If a part of that handshake is still queued when the peer dies, UCX 1.13 aborts the process. So over
//! TCP the two ranks first each send a greeting that is never queued, and then another that starts the
//! handshake. That finds both ends connected and idle, and goes at once.

use std::collections::VecDeque;

use super::api::Handle;

/// A send, whose memory stays readable until it is over.
pub(super) struct Sending {
    pub header: *const [u8],
    pub data: *const u8,
    pub len: usize,
    pub offer: bool,
}

pub(super) struct Route {
    pub endpoint: Handle,
    /// Whether our greeting has gone, and whether the peer's has come.
    pub greeted: bool,
    pub heard: bool,
    /// Sends that wait for both. The address of each names its transfer, and cannot be a request's.
    pub backlog: VecDeque<Box<Sending>>,
}

impl Route {
    pub(super) fn new(endpoint: Handle) -> Self {
        Self { endpoint, greeted: false, heard: false, backlog: VecDeque::new() }
    }

    pub(super) fn is_open(&self) -> bool {
        self.greeted && self.heard
    }
}
