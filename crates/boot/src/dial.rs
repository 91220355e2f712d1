//! Connects to a door: by its Unix socket on the same node, else by the first address that works.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allfold_base::{Context, Result, error};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags};

use crate::card::{Card, check_version, this_node};
use crate::descriptor::Socket;
use crate::door::{Hello, SHORTEST_HANDSHAKE_TIME, greeting, is_own_user, stream_socket, unix_address};
use crate::link::Link;
use crate::patience::{SLICE, doze};

/// The start that an address has over the next best.
const HEAD_START: Duration = Duration::from_millis(100);

/// A connection that has not yet been greeted in full.
struct Attempt {
    socket: Socket,
    target: String,
    heard: Vec<u8>,
    started: Instant,
}

/// Connects to `whom`. `keep_waiting` is called between naps, and ends the wait with its error.
pub(crate) fn dial(
    card: &Card,
    hello: Hello,
    whom: &str,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<Link> {
    let (mut attempts, mut failures) = (Vec::new(), Vec::new());
    let mut untried = card.addresses.iter().map(|&ip| SocketAddr::new(ip, card.port)).collect::<Vec<_>>();
    untried.reverse();
    // A door with no address is `allfold run`'s, whose ranks may have different host names.
    if card.node == this_node() || card.addresses.is_empty() {
        untried.clear();
        attempts.extend(connect_locally(card, keep_waiting)?);
    }
    let mut last_started = Instant::now();
    loop {
        while let Some(address) =
            untried.pop_if(|_| attempts.is_empty() || last_started.elapsed() > HEAD_START)
        {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let started = stream_socket(family).and_then(|socket| match net::connect(&socket, &address) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(cause) => Err(cause),
            });
            match started {
                Ok(socket) => attempts.push(Attempt::new(socket, address.to_string())),
                Err(cause) => failures.push(format!("{address}: {cause}")),
            }
            last_started = Instant::now();
        }
        if attempts.is_empty() {
            let detail =
                if failures.is_empty() { "it is no longer listening".into() } else { failures.join("; ") };
            return Err(error!(PeerLost, "cannot reach {whom}: {detail}"));
        }
        doze(
            &mut attempts
                .iter()
                .map(|attempt| PollFd::new(&attempt.socket, PollFlags::IN))
                .collect::<Vec<_>>(),
            SLICE,
        )?;
        for mut attempt in std::mem::take(&mut attempts) {
            match attempt.listen(card) {
                Ok(None) => attempts.push(attempt),
                Ok(Some(version)) => {
                    // A new socket has room for this, so it goes whole.
                    let _ = net::send(&attempt.socket, &hello.encode(&card.secret), SendFlags::NOSIGNAL);
                    check_version(version, whom)?;
                    if attempt.has_lapsed() {
                        return keep_waiting().and_then(|()| dial(card, hello, whom, keep_waiting));
                    }
                    return Ok(Link::new(attempt.socket));
                }
                Err(cause) => failures.push(format!("{}: {cause}", attempt.target)),
            }
        }
        keep_waiting()?;
    }
}

/// `None` if nobody of ours listens there, or ever will.
fn connect_locally(card: &Card, keep_waiting: &dyn Fn() -> Result<()>) -> Result<Option<Attempt>> {
    let mut nap = Duration::from_micros(100);
    loop {
        let socket = stream_socket(AddressFamily::UNIX).context("open a socket")?;
        match unix_address(card.door).and_then(|address| net::connect(&socket, &address)) {
            Ok(()) if is_own_user(&socket) => {
                return Ok(Some(Attempt::new(socket, "its Unix socket".into())));
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(Errno::CONNREFUSED) if card.opens_later => {}
            _ => return Ok(None),
        }
        keep_waiting()?;
        std::thread::sleep(nap);
        nap = SLICE.min(nap * 3 / 2);
    }
}

impl Attempt {
    fn new(socket: Socket, target: String) -> Self {
        Self { socket, target, heard: Vec::new(), started: Instant::now() }
    }

    /// Whether the door may have hung up because our answer was late, as when this process was stopped.
    fn has_lapsed(&self) -> bool {
        let next = || net::recv(&self.socket, &mut [0], RecvFlags::PEEK);
        self.started.elapsed() >= SHORTEST_HANDSHAKE_TIME
            && !matches!(next(), Ok((1.., _)) | Err(Errno::AGAIN))
    }

    /// Reads more of the greeting, and returns the door's version once it is whole.
    fn listen(&mut self, card: &Card) -> Result<Option<u16>, String> {
        let expected = greeting(card.door);
        let mut bytes = vec![0; expected.len() - self.heard.len()];
        match net::recv(&self.socket, &mut bytes[..], RecvFlags::empty()) {
            Ok((0, _)) => return Err("the connection was closed".into()),
            Ok((length, _)) => self.heard.extend(&bytes[..length]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause) => return Err(cause.to_string()),
        }
        match self.heard.split_last_chunk() {
            Some((name, version)) if self.heard.len() == expected.len() => {
                let version = Some(u16::from_le_bytes(*version));
                expected
                    .starts_with(name)
                    .then_some(version)
                    .ok_or_else(|| "something else listens there".into())
            }
            _ => Ok(None),
        }
    }
}
