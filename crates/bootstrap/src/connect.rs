//! Connects to a listener: through its Unix socket on the same node, and otherwise through the first of its
//! IP addresses that answers. The attempts overlap, as in Happy Eyeballs (RFC 8305).

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allfold_core::{Context, Error, Result, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags};

use crate::address::{BootstrapAddress, check_version, this_node};
use crate::connection::{Connection, is_cut_off};
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::fork_and_exit::Socket;
use crate::handshake::{GREETING_BYTES, GREETING_PREFIX_BYTES, Hello, greeting_name};
use crate::listener::{SHORTEST_HANDSHAKE_TIME, is_own_user, stream_socket, unix_address};

/// How long an address is tried alone before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// Why there is no connection.
#[derive(Debug)]
pub enum ConnectError {
    /// No address of the peer's node answers, so nothing is known of its process.
    CutOff(Error),
    /// Its node refuses the connection (the kind is then `PeerLost`), or the cause is in this process.
    Other(Error),
}

impl From<Error> for ConnectError {
    fn from(cause: Error) -> Self {
        Self::Other(cause)
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        let (ConnectError::CutOff(cause) | ConnectError::Other(cause)) = failure;
        cause
    }
}

/// Why an attempt has failed.
#[derive(Clone, Copy)]
enum Failure {
    Closed,
    Stranger,
    System(Errno),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Closed => formatter.write_str("the connection was closed"),
            Self::Stranger => formatter.write_str("something else listens there"),
            Self::System(cause) => cause.fmt(formatter),
        }
    }
}

/// A connection whose greeting has not fully arrived.
struct Attempt {
    socket: Socket,
    target: String,
    received: Vec<u8>,
    /// A time before the listener can have accepted it, however long this process was stopped since.
    started: Instant,
}

/// Connects to the rank that `whom` names. `keep_waiting` is called between polls, and an error from it ends
/// the wait.
pub(crate) fn connect_to(
    address: &BootstrapAddress,
    hello: Hello,
    whom: &str,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Connection, ConnectError> {
    let (mut attempts, mut failures) = (Vec::new(), Vec::new());
    let all_addresses = || address.ips.iter().rev().map(|&ip| SocketAddr::new(ip, address.port)).collect();
    let mut untried: Vec<SocketAddr> = all_addresses();
    // A listener with no IP address belongs to a rank of `allfold run`. Such ranks share a machine, but may
    // have different host names.
    if address.node == this_node() || address.ips.is_empty() {
        untried.clear();
        attempts.extend(connect_locally(address, keep_waiting)?);
    }
    let mut last_started = Instant::now();
    loop {
        while let Some(socket_address) =
            untried.pop_if(|_| attempts.is_empty() || last_started.elapsed() > HEAD_START)
        {
            let family = if socket_address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            last_started = Instant::now();
            let started =
                stream_socket(family).and_then(|socket| match net::connect(&socket, &socket_address) {
                    Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                    Err(cause) => Err(cause),
                });
            match started {
                Ok(socket) => attempts.push(Attempt::new(socket, socket_address.to_string(), last_started)),
                // The shortage is this process's, so it must not be taken for the peer's absence.
                Err(cause @ (Errno::MFILE | Errno::NFILE)) if attempts.is_empty() => {
                    Err(cause).context("open a socket")?;
                }
                Err(cause) => failures.push((socket_address.to_string(), Failure::System(cause))),
            }
        }
        if attempts.is_empty() && address.opens_later && !address.ips.is_empty() {
            keep_waiting()?;
            std::thread::sleep(POLL_INTERVAL);
            (untried, failures) = (all_addresses(), Vec::new());
            continue;
        }
        if attempts.is_empty() {
            return Err(explain(whom, &failures));
        }
        poll_timeout(
            &mut attempts
                .iter()
                .map(|attempt| PollFd::new(&attempt.socket, PollFlags::IN))
                .collect::<Vec<_>>(),
            POLL_INTERVAL,
        )?;
        for mut attempt in std::mem::take(&mut attempts) {
            match attempt.read_greeting(address) {
                Ok(None) => attempts.push(attempt),
                Ok(Some(version)) => {
                    check_version(version, whom)?;
                    let Ok(greeting) = attempt.received[..].try_into() else {
                        attempts.push(attempt);
                        continue;
                    };
                    let (response, keystreams) = hello.respond(address, greeting)?;
                    // The send buffer of a new socket is empty, so the whole message is accepted.
                    let _ = net::send(&attempt.socket, &response, SendFlags::NOSIGNAL);
                    if attempt.has_timed_out() {
                        keep_waiting()?;
                        return connect_to(address, hello, whom, keep_waiting);
                    }
                    return Ok(Connection::new(attempt.socket, keystreams));
                }
                Err(failure) => failures.push((attempt.target, failure)),
            }
        }
        keep_waiting()?;
    }
}

/// The error once every address has failed.
fn explain(whom: &str, failures: &[(String, Failure)]) -> ConnectError {
    if failures.is_empty() {
        return error!(PeerLost, "cannot reach {whom}: it is no longer listening").into();
    }
    let details: Vec<String> =
        failures.iter().map(|(target, failure)| format!("{target}: {failure}")).collect();
    let cause = error!(PeerLost, "cannot reach {whom}: {}", details.join("; "));
    let is_silent =
        |(_, failure): &(String, Failure)| matches!(failure, Failure::System(errno) if is_cut_off(*errno));
    if failures.iter().all(is_silent) { ConnectError::CutOff(cause) } else { cause.into() }
}

/// Connects to the Unix socket. `None` means that no process of this user listens there, or will.
fn connect_locally(
    address: &BootstrapAddress,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Option<Attempt>> {
    let mut delay = Duration::from_micros(100);
    loop {
        let (socket, started) =
            (stream_socket(AddressFamily::UNIX).context("open a socket")?, Instant::now());
        match unix_address(address.listener_id)
            .and_then(|socket_address| net::connect(&socket, &socket_address))
        {
            Ok(()) if is_own_user(&socket) => {
                return Ok(Some(Attempt::new(socket, "its Unix socket".into(), started)));
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(Errno::CONNREFUSED) if address.opens_later => {}
            _ => return Ok(None),
        }
        keep_waiting()?;
        std::thread::sleep(delay);
        delay = POLL_INTERVAL.min(delay * 3 / 2);
    }
}

impl Attempt {
    fn new(socket: Socket, target: String, started: Instant) -> Self {
        Self { socket, target, received: Vec::new(), started }
    }

    /// Whether the listener may have closed the connection because our reply was late, for example because
    /// this process was stopped.
    fn has_timed_out(&self) -> bool {
        let next = || net::recv(&self.socket, &mut [0], RecvFlags::PEEK);
        self.started.elapsed() >= SHORTEST_HANDSHAKE_TIME
            && !matches!(next(), Ok((1.., _)) | Err(Errno::AGAIN))
    }

    /// Reads more of the greeting. Returns the listener's protocol version, once that has arrived.
    fn read_greeting(&mut self, address: &BootstrapAddress) -> Result<Option<u16>, Failure> {
        let mut bytes = vec![0; GREETING_BYTES - self.received.len()];
        match net::recv(&self.socket, &mut bytes[..], RecvFlags::empty()) {
            Ok((0, _)) => return Err(Failure::Closed),
            Ok((length, _)) => self.received.extend(&bytes[..length]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause) => return Err(Failure::System(cause)),
        }
        let Some((name, version)) =
            self.received.get(..GREETING_PREFIX_BYTES).and_then(<[u8]>::split_last_chunk)
        else {
            return Ok(None);
        };
        if name != greeting_name(address.listener_id) {
            return Err(Failure::Stranger);
        }
        Ok(Some(u16::from_le_bytes(*version)))
    }
}
