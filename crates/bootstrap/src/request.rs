//! One request and its reply, over a connection of their own to another process's listener. Afterwards both
//! ends can keep the socket. The transport between nodes connects to its peers this way.

use std::sync::OnceLock;

use allfold_core::{Result, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::address::BootstrapAddress;
use crate::connect::{ConnectError, connect_to};
use crate::connection::{CUT_OFF, Connection, Stream};
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::handshake::Hello;
use crate::{decode, encode};

/// The token in the hello of such a connection.
pub(crate) const TOKEN: u64 = u64::MAX;
/// How errors name the other end. Only the caller knows which rank that is.
const PEER: &str = "its process";
/// How many connections a request is tried on.
const ATTEMPTS: usize = 4;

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

/// Sends `message` to the process at `address`, and returns the reply.
///
/// `while_connecting` and then `while_asking` are called between polls, and an error from either ends the wait.
///
/// A listener closes a connection whose handshake takes too long, as when this process is stopped during it. So
/// only a refused connection shows that the peer has gone, and a closed one is made again.
pub fn ask<T: DeserializeOwned>(
    address: &BootstrapAddress,
    message: &impl Serialize,
    while_connecting: &dyn Fn() -> Result<()>,
    while_asking: &dyn Fn() -> Result<()>,
) -> Result<(T, Stream), ConnectError> {
    let mut close_reason = "";
    for _ in 0..ATTEMPTS {
        let mut connection =
            connect_to(&address.with_token(TOKEN), Hello::default(), PEER, while_connecting)?;
        connection.send(&encode(message));
        close_reason = loop {
            poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL)?;
            connection.flush();
            if let Some(reply) = connection.receive() {
                return Ok((reply, connection.into_stream()));
            }
            if let Some(close_reason) = connection.close_reason() {
                break close_reason;
            }
            while_asking()?;
        };
        if close_reason == CUT_OFF {
            return Err(ConnectError::CutOff(error!(PeerLost, "{PEER} has stopped answering")));
        }
    }
    Err(error!(PeerLost, "{PEER} {close_reason}").into())
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use allfold_core::sync::lock;
    use rustix::net::{self, AddressFamily, RecvFlags, SendFlags};

    use super::*;
    use crate::handshake::{HELLO_BYTES, greeting};
    use crate::listener::{Listener, listen, unix_address};

    #[test]
    fn a_request_whose_connection_is_closed_before_the_reply_is_made_again() {
        serve_requests(|request| {
            let number: u32 = request.message().unwrap();
            request.reply(&(number + 1));
        });
        let address = BootstrapAddress::random().unwrap();
        let impatient = Mutex::new(Some(
            listen(AddressFamily::UNIX, &unix_address(address.listener_id).unwrap()).unwrap(),
        ));
        let (accepted, listener) = (Mutex::new(None), OnceLock::new());
        // The first listener greets the caller, and closes the connection once the caller has replied.
        let greet = || {
            if let Some(socket) = lock(&impatient).take() {
                let connection = net::accept(&socket).unwrap();
                net::send(&connection, &greeting(address.listener_id).unwrap(), SendFlags::empty()).unwrap();
                *lock(&accepted) = Some(connection);
            }
            Ok(())
        };
        let close = || {
            if let Some(connection) = lock(&accepted).take() {
                net::recv(&connection, &mut [0; HELLO_BYTES], RecvFlags::empty()).unwrap();
                listener.get_or_init(|| Listener::open(address.clone()).unwrap());
            }
            Ok(())
        };
        let (reply, _): (u32, _) = ask(&address, &41u32, &greet, &close).unwrap();
        assert_eq!((reply, listener.get().is_some()), (42, true));
    }
}
