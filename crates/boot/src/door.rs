//! A listener that lets in only those who know its secret.
//!
//! The door speaks first, naming itself, so a caller that reached some other listener never sends
//! the secret. The caller's answer has a fixed size and must come within [`HANDSHAKE_TIME`].

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use allfold_base::{Context, Result};
use if_addrs::Interface;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::card::{Card, MAGIC, VERSION, check_version};
use crate::descriptor::Socket;
use crate::link::Link;
use crate::patience::{SLICE, doze};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The most callers in mid-handshake, and the time that each has when there are that many.
const LOBBY_SIZE: usize = 256;
pub(crate) const SHORTEST_HANDSHAKE_TIME: Duration = Duration::from_secs(1);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a door says first: the magic, its name, and last its version.
pub(crate) fn greeting(door: u64) -> Vec<u8> {
    [&MAGIC[..], &door.to_le_bytes(), &VERSION.to_le_bytes()].concat()
}

/// Who is calling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hello {
    pub rank: usize,
    pub size: usize,
    /// Tells apart the communicators that are formed through one door.
    pub purpose: u64,
}

impl Hello {
    const BYTES: usize = 16 + 4 * 8;

    pub(crate) fn encode(&self, secret: &[u8; 16]) -> Vec<u8> {
        let words = [VERSION.into(), self.rank as u64, self.size as u64, self.purpose];
        [secret, words.map(u64::to_le_bytes).as_flattened()].concat()
    }

    /// `None` without the secret.
    fn decode(bytes: &[u8; Self::BYTES], secret: &[u8; 16]) -> Option<Result<Self>> {
        let (claimed, words) = bytes.split_first_chunk()?;
        let &[version, rank, size, purpose] = words.as_chunks().0 else { return None };
        let [version, rank, size, purpose] = [version, rank, size, purpose].map(u64::from_le_bytes);
        // One wide comparison, whose time does not tell how much was right.
        (u128::from_ne_bytes(*claimed) == u128::from_ne_bytes(*secret)).then(|| {
            check_version(version as u16, format_args!("rank {rank}"))?;
            Ok(Self { rank: rank as usize, size: size as usize, purpose })
        })
    }
}

pub(crate) fn stream_socket(family: AddressFamily) -> Result<Socket, Errno> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None).map(Socket::new)
}

/// An abstract name: it is no file, and vanishes with its process.
pub(crate) fn unix_address(door: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("allfold-{door:016x}").as_bytes())
}

/// Any user may bind or connect to an abstract name, so both ends ask the kernel who it is.
pub(crate) fn is_own_user(unix: &Socket) -> bool {
    sockopt::socket_peercred(unix).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

#[derive(Debug)]
pub(crate) struct Door {
    pub card: Card,
    unix: Socket,
    tcp: Option<Socket>,
    lobby: Mutex<Lobby>,
    /// Callers that have given the secret, for a communicator that this rank has yet to form.
    early: Mutex<Vec<(Hello, Link)>>,
}

/// Callers that have been greeted and have not yet answered in full.
type Lobby = Vec<Caller>;

#[derive(Debug)]
struct Caller {
    socket: Socket,
    since: Instant,
    answer: [u8; Hello::BYTES],
    received: usize,
}

impl Door {
    /// Opens the door that `card` describes, to this node.
    pub(crate) fn local(card: Card) -> Result<Self> {
        let unix = unix_address(card.door).and_then(|address| listen(AddressFamily::UNIX, &address));
        let unix = unix.context("listen on a Unix socket")?;
        Ok(Self { card, unix, tcp: None, lobby: Mutex::default(), early: Mutex::default() })
    }

    /// Opens a new door to all nodes, at the addresses of `interfaces`.
    pub(crate) fn public(interfaces: &[Interface]) -> Result<Self> {
        let mut door = Self::local(Card::random()?)?;
        door.card.addresses = interfaces.iter().map(Interface::ip).collect();
        let tcp = if door.card.addresses.iter().any(|address| address.is_ipv6()) {
            listen(AddressFamily::INET6, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))
        } else {
            listen(AddressFamily::INET, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)))
        };
        let tcp = tcp.context("listen on a TCP port")?;
        door.card.port =
            net::getsockname(&tcp).and_then(SocketAddr::try_from).context("find the port")?.port();
        door.tcp = Some(tcp);
        Ok(door)
    }

    /// Waits a moment, and returns the callers that have given the secret and have this `purpose`.
    pub(crate) fn admit(&self, purpose: u64) -> Result<Vec<(Hello, Link)>> {
        let early = || self.early.lock().unwrap_or_else(PoisonError::into_inner);
        early().retain(|(_, link)| !link.has_hung_up());
        if !early().iter().any(|(hello, _)| hello.purpose == purpose) {
            match self.lobby.try_lock() {
                Ok(mut lobby) => self.hear(&mut lobby).map(|callers| early().extend(callers))?,
                // Another thread is at the door, and lets in our callers too.
                Err(_) => std::thread::sleep(SLICE / 50),
            }
        }
        Ok(early().extract_if(.., |(hello, _)| hello.purpose == purpose).collect())
    }

    fn hear(&self, lobby: &mut Lobby) -> Result<Vec<(Hello, Link)>> {
        let full = lobby.len() >= LOBBY_SIZE;
        let listeners =
            || [Some((&self.unix, true)), self.tcp.as_ref().map(|tcp| (tcp, false))].into_iter().flatten();
        let open = listeners().filter(|_| !full).map(|(listener, _)| listener);
        let sockets = open.chain(lobby.iter().map(|caller| &caller.socket));
        doze(&mut sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect::<Vec<_>>(), SLICE)?;
        for (listener, is_unix) in listeners() {
            self.greet(listener, is_unix, lobby)?;
        }
        let allowed = if full { SHORTEST_HANDSHAKE_TIME } else { HANDSHAKE_TIME };
        let mut admitted = Vec::new();
        for mut caller in std::mem::take(lobby) {
            match net::recv(&caller.socket, &mut caller.answer[caller.received..], RecvFlags::empty()) {
                Ok((length @ 1.., _)) => caller.received += length,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => continue,
            }
            if caller.received == Hello::BYTES {
                let hello = Hello::decode(&caller.answer, &self.card.secret).transpose()?;
                admitted.extend(hello.map(|hello| (hello, Link::new(caller.socket))));
            } else if caller.since.elapsed() < allowed {
                lobby.push(caller);
            }
        }
        Ok(admitted)
    }

    fn greet(&self, listener: impl AsFd, is_unix: bool, lobby: &mut Lobby) -> Result<()> {
        for _ in lobby.len()..LOBBY_SIZE {
            let socket = match net::accept_with(&listener, FLAGS) {
                Ok(descriptor) => Socket::new(descriptor),
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => return Err(cause).context("accept a rank"),
                Err(_) => break,
            };
            if (!is_unix || is_own_user(&socket))
                && net::send(&socket, &greeting(self.card.door), SendFlags::NOSIGNAL).is_ok()
            {
                lobby.push(Caller { socket, since: Instant::now(), answer: [0; Hello::BYTES], received: 0 });
            }
        }
        Ok(())
    }
}

fn listen(family: AddressFamily, address: &impl SocketAddrArg) -> Result<Socket, Errno> {
    let socket = stream_socket(family)?;
    if family == AddressFamily::INET6 {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_caller_that_was_too_slow_calls_again() {
        let door = Door::local(Card::random().unwrap()).unwrap();
        let stopped = std::sync::Once::new();
        // The door greets the caller and gives it up, all during one of the caller's naps.
        let keep_waiting = || {
            stopped.call_once(|| {
                door.greet(&door.unix, true, &mut Lobby::new()).unwrap();
                std::thread::sleep(SHORTEST_HANDSHAKE_TIME);
            });
            door.admit(0).map(drop)
        };
        let hello = Hello { rank: 1, size: 2, purpose: 7 };
        let link = crate::dial::dial(&door.card, hello, "rank 0", &keep_waiting).unwrap();
        assert!(!link.has_hung_up());
        assert_eq!(door.admit(7).unwrap().len(), 1);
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
