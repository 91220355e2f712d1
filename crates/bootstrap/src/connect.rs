//! Connects to a listener: through its Unix socket on the same node, and otherwise through the first of its
//! IP addresses that answers. The attempts overlap, as in Happy Eyeballs (RFC 8305).

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allfold_core::{Context, Result, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags};

use crate::address::{BootstrapAddress, check_version, this_node};
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::fork_and_exit::Socket;
use crate::handshake::{GREETING_BYTES, GREETING_PREFIX_BYTES, Hello, greeting_name};
use crate::listener::{SHORTEST_HANDSHAKE_TIME, is_own_user, stream_socket, unix_address};

/// How long an address is tried alone before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(100);

/// A connection whose greeting has not fully arrived.
struct Attempt {
    socket: Socket,
    target: String,
    received: Vec<u8>,
    started: Instant,
}

/// Connects to the rank that `whom` names. `keep_waiting` is called between polls, and an error from it ends
/// the wait.
pub(crate) fn connect_to(
    address: &BootstrapAddress,
    hello: Hello,
    whom: &str,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Connection> {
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
            let started =
                stream_socket(family).and_then(|socket| match net::connect(&socket, &socket_address) {
                    Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                    Err(cause) => Err(cause),
                });
            match started {
                Ok(socket) => attempts.push(Attempt::new(socket, socket_address.to_string())),
                // The shortage is this process's, so it must not be taken for the peer's absence.
                Err(cause @ (Errno::MFILE | Errno::NFILE)) if attempts.is_empty() => {
                    return Err(cause).context("open a socket");
                }
                Err(cause) => failures.push(format!("{socket_address}: {cause}")),
            }
            last_started = Instant::now();
        }
        if attempts.is_empty() && address.opens_later && !address.ips.is_empty() {
            keep_waiting()?;
            std::thread::sleep(POLL_INTERVAL);
            (untried, failures) = (all_addresses(), Vec::new());
            continue;
        }
        if attempts.is_empty() {
            let detail =
                if failures.is_empty() { "it is no longer listening".into() } else { failures.join("; ") };
            return Err(error!(PeerLost, "cannot reach {whom}: {detail}"));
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
                        return keep_waiting().and_then(|()| connect_to(address, hello, whom, keep_waiting));
                    }
                    return Ok(Connection::new(attempt.socket, keystreams));
                }
                Err(cause) => failures.push(format!("{}: {cause}", attempt.target)),
            }
        }
        keep_waiting()?;
    }
}

/// Connects to the Unix socket. `None` means that no process of this user listens there, or will.
fn connect_locally(
    address: &BootstrapAddress,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Option<Attempt>> {
    let mut delay = Duration::from_micros(100);
    loop {
        let socket = stream_socket(AddressFamily::UNIX).context("open a socket")?;
        match unix_address(address.listener_id)
            .and_then(|socket_address| net::connect(&socket, &socket_address))
        {
            Ok(()) if is_own_user(&socket) => {
                return Ok(Some(Attempt::new(socket, "its Unix socket".into())));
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
    fn new(socket: Socket, target: String) -> Self {
        Self { socket, target, received: Vec::new(), started: Instant::now() }
    }

    /// Whether the listener may have closed the connection because our reply was late, for example because
    /// this process was stopped.
    fn has_timed_out(&self) -> bool {
        let next = || net::recv(&self.socket, &mut [0], RecvFlags::PEEK);
        self.started.elapsed() >= SHORTEST_HANDSHAKE_TIME
            && !matches!(next(), Ok((1.., _)) | Err(Errno::AGAIN))
    }

    /// Reads more of the greeting. Returns the listener's protocol version, once that has arrived.
    fn read_greeting(&mut self, address: &BootstrapAddress) -> Result<Option<u16>, String> {
        let mut bytes = vec![0; GREETING_BYTES - self.received.len()];
        match net::recv(&self.socket, &mut bytes[..], RecvFlags::empty()) {
            Ok((0, _)) => return Err("the connection was closed".into()),
            Ok((length, _)) => self.received.extend(&bytes[..length]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause) => return Err(cause.to_string()),
        }
        let Some((name, version)) =
            self.received.get(..GREETING_PREFIX_BYTES).and_then(<[u8]>::split_last_chunk)
        else {
            return Ok(None);
        };
        if name != greeting_name(address.listener_id) {
            return Err("something else listens there".into());
        }
        Ok(Some(u16::from_le_bytes(*version)))
    }
}
