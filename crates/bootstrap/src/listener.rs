//! The bootstrap listener, and its handshake.
//!
//! ```text
//! listener -> caller   greeting: magic, listener id, version
//! caller -> listener   hello:    secret, version, rank, size, context id
//! ```
//!
//! The listener speaks first, so a caller that has reached some other service never sends the secret. The
//! hello has a fixed size, and must arrive within [`HANDSHAKE_TIME`].

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use allfold_core::{Context, Result};
use if_addrs::Interface;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::address::{BootstrapAddress, MAGIC, VERSION, check_version};
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::fork_and_exit::Socket;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The most connections that may be in the handshake at once. At that limit, each gets the shorter time.
const MAX_PENDING: usize = 256;
pub(crate) const SHORTEST_HANDSHAKE_TIME: Duration = Duration::from_secs(1);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The listener's first message.
pub(crate) fn greeting(listener_id: u64) -> Vec<u8> {
    [&MAGIC[..], &listener_id.to_le_bytes(), &VERSION.to_le_bytes()].concat()
}

/// The caller's message, apart from the secret and the version.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hello {
    pub rank: usize,
    pub size: usize,
    /// Distinguishes the communicators that are formed through one listener.
    pub context_id: u64,
}

impl Hello {
    const BYTES: usize = 16 + 4 * 8;

    pub(crate) fn encode(&self, secret: &[u8; 16]) -> Vec<u8> {
        let words = [VERSION.into(), self.rank as u64, self.size as u64, self.context_id];
        [secret, words.map(u64::to_le_bytes).as_flattened()].concat()
    }

    /// Returns `None` if the secret is wrong.
    fn decode(bytes: &[u8; Self::BYTES], secret: &[u8; 16]) -> Option<Result<Self>> {
        let (claimed, words) = bytes.split_first_chunk()?;
        let &[version, rank, size, context_id] = words.as_chunks().0 else { return None };
        let [version, rank, size, context_id] = [version, rank, size, context_id].map(u64::from_le_bytes);
        // A single 128-bit comparison takes the same time however many bytes match.
        (u128::from_ne_bytes(*claimed) == u128::from_ne_bytes(*secret)).then(|| {
            check_version(version as u16, format_args!("rank {rank}"))?;
            Ok(Self { rank: rank as usize, size: size as usize, context_id })
        })
    }
}

pub(crate) fn stream_socket(family: AddressFamily) -> Result<Socket, Errno> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None).map(Socket::new)
}

/// An address in the abstract namespace. It has no file, and disappears with its process.
pub(crate) fn unix_address(listener_id: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("allfold-{listener_id:016x}").as_bytes())
}

/// Any user may bind or connect to an abstract address, so both ends check the peer's credentials.
pub(crate) fn is_own_user(unix: &Socket) -> bool {
    sockopt::socket_peercred(unix).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

#[derive(Debug)]
pub(crate) struct Listener {
    pub address: BootstrapAddress,
    unix: Socket,
    tcp: Option<Socket>,
    pending: Mutex<PendingHandshakes>,
    /// Authenticated connections for a communicator that this rank has not begun to form.
    early: Mutex<Vec<(Hello, Connection)>>,
}

/// Connections that have been greeted, and whose hello has not fully arrived.
type PendingHandshakes = Vec<Incoming>;

#[derive(Debug)]
struct Incoming {
    socket: Socket,
    since: Instant,
    answer: [u8; Hello::BYTES],
    received: usize,
}

impl Listener {
    /// Listens on the Unix socket of `address`.
    pub(crate) fn local(address: BootstrapAddress) -> Result<Self> {
        let unix = unix_address(address.listener_id)
            .and_then(|socket_address| listen(AddressFamily::UNIX, &socket_address));
        let unix = unix.context("listen on a Unix socket")?;
        Ok(Self { address, unix, tcp: None, pending: Mutex::default(), early: Mutex::default() })
    }

    /// Listens at a new address, on a Unix socket and on TCP. The address lists `interfaces`.
    pub(crate) fn public(interfaces: &[Interface]) -> Result<Self> {
        let mut listener = Self::local(BootstrapAddress::random()?)?;
        listener.address.ips = interfaces.iter().map(Interface::ip).collect();
        let tcp = if listener.address.ips.iter().any(|socket_address| socket_address.is_ipv6()) {
            listen(AddressFamily::INET6, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))
        } else {
            listen(AddressFamily::INET, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))
        };
        let tcp = tcp.context("listen on a TCP port")?;
        listener.address.port =
            net::getsockname(&tcp).and_then(SocketAddr::try_from).context("find the port")?.port();
        listener.tcp = Some(tcp);
        Ok(listener)
    }

    /// Polls once, and returns the authenticated connections that have this `context_id`.
    pub(crate) fn accept(&self, context_id: u64) -> Result<Vec<(Hello, Connection)>> {
        let early = || self.early.lock().unwrap_or_else(PoisonError::into_inner);
        early().retain(|(_, connection)| !connection.has_hung_up());
        if !early().iter().any(|(hello, _)| hello.context_id == context_id) {
            match self.pending.try_lock() {
                Ok(mut pending) => {
                    self.poll_handshakes(&mut pending).map(|accepted| early().extend(accepted))?
                }
                // Another thread is accepting, and will put our connections in `early`.
                Err(_) => std::thread::sleep(POLL_INTERVAL / 50),
            }
        }
        Ok(early().extract_if(.., |(hello, _)| hello.context_id == context_id).collect())
    }

    fn poll_handshakes(&self, pending: &mut PendingHandshakes) -> Result<Vec<(Hello, Connection)>> {
        let full = pending.len() >= MAX_PENDING;
        let listening_sockets =
            || [Some((&self.unix, true)), self.tcp.as_ref().map(|tcp| (tcp, false))].into_iter().flatten();
        let open = listening_sockets().filter(|_| !full).map(|(listening_socket, _)| listening_socket);
        let sockets = open.chain(pending.iter().map(|incoming| &incoming.socket));
        poll_timeout(
            &mut sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect::<Vec<_>>(),
            POLL_INTERVAL,
        )?;
        for (listening_socket, is_unix) in listening_sockets() {
            self.accept_and_greet(listening_socket, is_unix, pending)?;
        }
        let allowed = if full { SHORTEST_HANDSHAKE_TIME } else { HANDSHAKE_TIME };
        let mut admitted = Vec::new();
        for mut incoming in std::mem::take(pending) {
            match net::recv(&incoming.socket, &mut incoming.answer[incoming.received..], RecvFlags::empty()) {
                Ok((length @ 1.., _)) => incoming.received += length,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => continue,
            }
            if incoming.received == Hello::BYTES {
                let hello = Hello::decode(&incoming.answer, &self.address.secret).transpose()?;
                admitted.extend(hello.map(|hello| (hello, Connection::new(incoming.socket))));
            } else if incoming.since.elapsed() < allowed {
                pending.push(incoming);
            }
        }
        Ok(admitted)
    }

    fn accept_and_greet(
        &self,
        listening_socket: impl AsFd,
        is_unix: bool,
        pending: &mut PendingHandshakes,
    ) -> Result<()> {
        for _ in pending.len()..MAX_PENDING {
            let socket = match net::accept_with(&listening_socket, FLAGS) {
                Ok(descriptor) => Socket::new(descriptor),
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => return Err(cause).context("accept a rank"),
                Err(_) => break,
            };
            if (!is_unix || is_own_user(&socket))
                && net::send(&socket, &greeting(self.address.listener_id), SendFlags::NOSIGNAL).is_ok()
            {
                pending.push(Incoming {
                    socket,
                    since: Instant::now(),
                    answer: [0; Hello::BYTES],
                    received: 0,
                });
            }
        }
        Ok(())
    }
}

fn listen(family: AddressFamily, socket_address: &impl SocketAddrArg) -> Result<Socket, Errno> {
    let socket = stream_socket(family)?;
    if family == AddressFamily::INET6 {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, socket_address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_caller_that_was_too_slow_calls_again() {
        let listener = Listener::local(BootstrapAddress::random().unwrap()).unwrap();
        let stopped = std::sync::Once::new();
        // The listener greets the caller and closes the connection, all between two of the caller's polls.
        let keep_waiting = || {
            stopped.call_once(|| {
                listener.accept_and_greet(&listener.unix, true, &mut PendingHandshakes::new()).unwrap();
                std::thread::sleep(SHORTEST_HANDSHAKE_TIME);
            });
            listener.accept(0).map(drop)
        };
        let hello = Hello { rank: 1, size: 2, context_id: 7 };
        let connection =
            crate::connect::connect_to(&listener.address, hello, "rank 0", &keep_waiting).unwrap();
        assert!(!connection.has_hung_up());
        assert_eq!(listener.accept(7).unwrap().len(), 1);
    }

    proptest! {
        #[test]
        fn only_the_secret_and_our_version_make_a_hello(
            mut bytes: [u8; Hello::BYTES],
            secret: [u8; 16],
            version in 0..3u8,
        ) {
            prop_assert!(Hello::decode(&bytes, &secret).is_none());
            bytes[..16].copy_from_slice(&secret);
            bytes[16..18].copy_from_slice(&[version, 0]);
            match Hello::decode(&bytes, &secret).unwrap() {
                Ok(_) => prop_assert_eq!(u16::from(version), VERSION),
                Err(cause) => {
                    let names = |version: u16| cause.to_string().contains(&format!("version {version}"));
                    prop_assert!(names(version.into()) && names(VERSION));
                }
            }
        }
    }
}
