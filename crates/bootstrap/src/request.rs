//! One request and its reply, over a connection of their own to another process's listener. The transport
//! between nodes looks up a peer's network address this way.

use std::sync::OnceLock;

use allfold_core::{Result, error};

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::listener::Hello;

/// The token in the hello of such a connection.
pub(crate) const TOKEN: u64 = u64::MAX;

/// Turns a request into its reply. It runs on the helper thread, so it must not wait for another rank.
pub type RequestHandler = fn(&[u8]) -> Vec<u8>;

static HANDLER: OnceLock<RequestHandler> = OnceLock::new();

/// Makes `handler` answer the requests to this process. There is only one handler, so later calls do nothing.
pub fn serve_requests(handler: RequestHandler) {
    HANDLER.get_or_init(|| handler);
}

/// Sends `message` to the process at `address`, which `whom` names, and returns the reply. `keep_waiting` is
/// called between polls, and an error from it ends the wait.
pub fn request(
    address: &BootstrapAddress,
    whom: &str,
    message: &[u8],
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Vec<u8>> {
    let mut connection = connect_to(&address.with_token(TOKEN), Hello::default(), whom, keep_waiting)?;
    connection.send(&message);
    loop {
        poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL)?;
        connection.flush();
        if let Some(reply) = connection.receive() {
            return Ok(reply);
        }
        if let Some(close_reason) = connection.close_reason() {
            return Err(error!(PeerLost, "{whom} {close_reason}"));
        }
        keep_waiting()?;
    }
}

/// Replies if the request has arrived. Returns whether the connection can be closed.
pub(crate) fn answer(connection: &mut Connection) -> bool {
    let Some(message) = connection.receive::<Vec<u8>>() else { return connection.close_reason().is_some() };
    if let Some(handler) = HANDLER.get() {
        // A reply is far smaller than the send buffer of a new socket.
        connection.send(&handler(&message));
    }
    true
}
