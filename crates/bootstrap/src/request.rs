//! One request and its reply, over a connection of their own to another process's listener. Afterwards both
//! ends can keep the socket. The transport between nodes connects to its peers this way.

use std::sync::OnceLock;

use allfold_core::{Result, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::{Connection, Stream};
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::handshake::Hello;
use crate::{decode, encode};

/// The token in the hello of such a connection.
pub(crate) const TOKEN: u64 = u64::MAX;
/// How errors name the other end. Only the caller knows which rank that is.
const PEER: &str = "its process";

static HANDLER: OnceLock<fn(Request)> = OnceLock::new();

/// Makes `handler` answer the requests to this process. It runs on the helper thread, so it must not wait for
/// another rank. There is only one handler, so later calls do nothing.
pub fn serve_requests(handler: fn(Request)) {
    HANDLER.get_or_init(|| handler);
}

/// A request that has arrived.
pub struct Request {
    message: Vec<u8>,
    connection: Connection,
}

impl Request {
    /// Passes a request to the handler.
    pub(crate) fn handle(message: Vec<u8>, connection: Connection) {
        if let Some(handler) = HANDLER.get() {
            handler(Self { message, connection });
        }
    }

    /// What the caller has sent, unless it is not a `T`.
    pub fn message<T: DeserializeOwned>(&self) -> Option<T> {
        decode(&self.message).ok()
    }

    /// Sends `reply`, which must fit the send buffer of a new socket.
    pub fn reply(mut self, reply: &impl Serialize) -> Stream {
        self.connection.send(reply);
        self.connection.into_stream()
    }
}

/// A connection on which a request can be made.
pub struct Caller(Connection);

impl Caller {
    /// Connects to the process at `address`. `keep_waiting` is called between polls, and an error from it ends
    /// the wait.
    pub fn connect(address: &BootstrapAddress, keep_waiting: &dyn Fn() -> Result<()>) -> Result<Self> {
        connect_to(&address.with_token(TOKEN), Hello::default(), PEER, keep_waiting).map(Self)
    }

    /// Sends `message`, and returns the reply.
    pub fn ask<T: DeserializeOwned>(
        self,
        message: &impl Serialize,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(T, Stream)> {
        let mut connection = self.0;
        connection.send(&encode(message));
        loop {
            poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL)?;
            connection.flush();
            if let Some(reply) = connection.receive() {
                return Ok((reply, connection.into_stream()));
            }
            if let Some(close_reason) = connection.close_reason() {
                return Err(error!(PeerLost, "{PEER} {close_reason}"));
            }
            keep_waiting()?;
        }
    }
}
