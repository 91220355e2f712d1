//! The connection to one peer, and the greetings that open it.
//!
//! UCX runs its wire-up handshake at the first message that is long, or that finds the socket full. If part
//! of that handshake is still queued when the peer dies, UCX 1.13 aborts the process. So both ranks first
//! send a greeting that is never queued, and then a second one that triggers the handshake. Both ends are
//! connected and idle by then, so the handshake is sent at once.
//!
//! Over RDMA the handshake starts with the endpoint, and stays queued if the adapter drops everything. Closing
//! that endpoint would abort the process too. So it is left open until the peer's greeting has arrived, and no
//! caller's memory is handed to it before then.

use std::collections::VecDeque;

use super::api::Handle;

/// A send, whose memory stays readable until it is over.
pub(super) struct PendingSend {
    pub header: *const [u8],
    pub data: *const u8,
    pub len: usize,
    pub rndv: bool,
}

#[derive(Default)]
pub(super) struct Connection {
    /// `None` until the peer's address is known.
    pub endpoint: Option<Handle>,
    /// Whether our greeting has been sent, and whether the peer's has arrived.
    pub greeted: bool,
    pub heard: bool,
    pub is_open: bool,
    /// Sends that wait until it is open. Each is boxed, because its address serves as its
    /// [`Transfer`](super::Transfer).
    pub backlog: VecDeque<Box<PendingSend>>,
}
