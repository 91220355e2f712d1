//! An authenticated, non-blocking connection that carries length-prefixed messages. They are encrypted
//! with the keystreams of the [handshake](crate::handshake).

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fork_and_exit::Socket;
use crate::handshake::Keystreams;

/// How long closing waits for the last messages to be transmitted.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// A longer message ends the connection.
const LONGEST_MESSAGE: usize = 1 << 30;
/// TCP keepalive: the idle time, the number of probes, and their interval. A silent node is given up after 15
/// s. Its kernel answers the probes, so a rank that is busy or stopped is not taken for dead.
const KEEPALIVE: (Duration, u32, Duration) = (Duration::from_secs(5), 5, Duration::from_secs(2));
/// Each end's first message starts with this. Only an end that knows the secret can encrypt it.
const PROOF: [u8; 16] = [0; 16];
/// See [`Connection::is_abandoned`].
const UNCLAIMED_TIME: Duration = Duration::from_secs(10);

/// Follows the name of a rank whose node does not answer.
pub const CUT_OFF: &str = "is cut off from the network";

/// Whether a socket's error means that the other node does not answer. Any other comes from that node, or from
/// this one.
pub fn is_cut_off(cause: Errno) -> bool {
    matches!(
        cause,
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::NETUNREACH | Errno::NETDOWN
    )
}

#[derive(Clone, Copy, Debug)]
enum CloseReason {
    EndOfStream,
    Malformed,
    Failed(Errno),
}

/// An authenticated socket that is no longer used for messages.
#[derive(Debug)]
pub struct Stream {
    /// It is non-blocking.
    pub socket: Socket,
    /// The bytes that had been read after the last message.
    pub read_ahead: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Connection {
    socket: Socket,
    keystreams: Box<Keystreams>,
    /// Whether this end has sent its [`PROOF`], and whether it has received the other's.
    has_proved: bool,
    is_proven: bool,
    opened: Instant,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// How much of `outbox` has been sent.
    sent: usize,
    send_error: Option<Errno>,
    /// Set once nothing more can arrive.
    ended: Option<CloseReason>,
}

impl Connection {
    pub(crate) fn new(socket: Socket, keystreams: Keystreams) -> Self {
        let connection = Self {
            socket,
            keystreams: Box::new(keystreams),
            has_proved: false,
            is_proven: false,
            opened: Instant::now(),
            inbox: Vec::new(),
            outbox: Vec::new(),
            sent: 0,
            send_error: None,
            ended: None,
        };
        if connection.local_address().is_some() {
            let (idle, probes, interval) = KEEPALIVE;
            let _ = sockopt::set_tcp_nodelay(&connection, true);
            let _ = sockopt::set_tcp_keepidle(&connection, idle);
            let _ = sockopt::set_tcp_keepcnt(&connection, probes);
            let _ = sockopt::set_tcp_keepintvl(&connection, interval);
            let _ = sockopt::set_socket_keepalive(&connection, true);
        }
        connection
    }

    /// Our end's address, if this is a TCP connection.
    pub(crate) fn local_address(&self) -> Option<IpAddr> {
        Some(SocketAddr::try_from(rustix::net::getsockname(self).ok()?).ok()?.ip().to_canonical())
    }

    /// Queues `message`, and sends what the kernel will take.
    pub(crate) fn send(&mut self, message: &impl Serialize) {
        let mut bytes = crate::encode(message);
        if !std::mem::replace(&mut self.has_proved, true) {
            bytes.splice(..0, PROOF);
        }
        self.keystreams.outgoing.apply(&mut bytes);
        self.outbox.extend((bytes.len() as u32).to_le_bytes());
        self.outbox.extend(bytes);
        self.flush();
    }

    /// Sends more of what is queued. Returns true if everything has been sent, or the connection is broken.
    pub(crate) fn flush(&mut self) -> bool {
        while self.sent < self.outbox.len() {
            match send(&self.socket, &self.outbox[self.sent..], SendFlags::NOSIGNAL) {
                Ok(length) => self.sent += length,
                Err(Errno::AGAIN | Errno::INTR) => return false,
                // The error is reported by `receive`, after any messages that the peer sent before it. The kernel
                // gives it only once.
                Err(cause) => {
                    self.send_error.get_or_insert(cause);
                    break;
                }
            }
        }
        (self.outbox, self.sent) = (Vec::new(), 0);
        true
    }

    /// Whether all messages have left this node, or never will.
    fn has_transmitted_all(&mut self) -> bool {
        let is_flushed = self.flush();
        let mut unsent: libc::c_int = 0;
        // SAFETY: the request writes one `int`. It fails on a Unix socket, which has no queue of its own.
        unsafe { libc::ioctl(self.socket.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut unsent) };
        let mut hangup = [PollFd::new(&self.socket, PollFlags::empty())];
        is_flushed && unsent == 0 || poll(&mut hangup, Some(&Default::default())) == Ok(1)
    }

    /// Sends each of `connections` a last `message`, and waits briefly until all have been transmitted. Closing
    /// a TCP socket that has unread data resets the connection, and discards what it has yet to transmit.
    pub(crate) fn send_last<'a>(
        connections: impl IntoIterator<Item = &'a mut Self>,
        message: &impl Serialize,
    ) {
        let mut connections: Vec<&mut Self> = connections.into_iter().collect();
        for connection in &mut connections {
            connection.send(message);
        }
        let start = Instant::now();
        for connection in connections {
            while !connection.has_transmitted_all() && start.elapsed() < CLOSING_TIME {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// The next message, if all of it has arrived.
    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some((length, body)) = self.inbox.split_first_chunk() {
                let length = u32::from_le_bytes(*length) as usize;
                if length > LONGEST_MESSAGE || body.len() >= length {
                    let message = self.decrypt(length);
                    if message.is_some() {
                        self.inbox = self.inbox.split_off(4 + length);
                    } else {
                        (self.inbox, self.ended) = (Vec::new(), Some(CloseReason::Malformed));
                    }
                    return message;
                }
            }
            if self.ended.is_some() {
                return None;
            }
            let mut buffer = [std::mem::MaybeUninit::uninit(); 16384];
            match recv(&self.socket, &mut buffer, RecvFlags::empty()) {
                Ok((_, 0)) => {
                    self.ended = Some(self.send_error.map_or(CloseReason::EndOfStream, CloseReason::Failed))
                }
                Ok(((bytes, _), _)) => self.inbox.extend_from_slice(bytes),
                Err(Errno::AGAIN | Errno::INTR) => return None,
                Err(cause) => self.ended = Some(CloseReason::Failed(cause)),
            }
        }
    }

    /// Decodes the first message of the inbox, which claims to have `length` bytes.
    fn decrypt<T: DeserializeOwned>(&mut self, length: usize) -> Option<T> {
        let body = self.inbox.get_mut(4..4 + length)?;
        self.keystreams.incoming.apply(body);
        let body = if self.is_proven { body } else { body.strip_prefix(&PROOF)? };
        self.is_proven = true;
        postcard::from_bytes(body).ok()
    }

    /// Ends the exchange of messages. All that were sent must have been flushed.
    pub(crate) fn into_stream(self) -> Stream {
        Stream { socket: self.socket, read_ahead: self.inbox }
    }

    /// What happened to the peer, in words, once [`Self::receive`] has found the connection closed.
    pub(crate) fn close_reason(&self) -> Option<&'static str> {
        self.ended.map(|cause| match cause {
            CloseReason::Failed(cause) if is_cut_off(cause) => CUT_OFF,
            CloseReason::EndOfStream | CloseReason::Failed(_) => "died",
            CloseReason::Malformed => "sent a malformed message",
        })
    }

    /// Whether the peer has closed its end, and nobody has taken the connection for a long time. Until then,
    /// its last messages may still be wanted.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.opened.elapsed() > UNCLAIMED_TIME
            && poll(&mut [PollFd::new(self, PollFlags::RDHUP)], Some(&Default::default())) == Ok(1)
    }

    /// The events to poll for, or `None` if the connection is closed.
    pub(crate) fn interest(&self) -> Option<PollFd<'_>> {
        let writing = if self.outbox.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        self.ended.is_none().then(|| PollFd::new(self, PollFlags::IN | writing))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;

    use super::*;
    use crate::BootstrapAddress;
    use crate::handshake::{CLAIM_BYTES, Hello, greeting, keystreams};

    /// A listener's and a caller's end of a socket pair. The caller believes in `secret`.
    fn pair(address: &BootstrapAddress, secret: [u8; 16]) -> [Connection; 2] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        pair_on([ours.into(), theirs.into()], address, secret)
    }

    fn pair_on(
        [ours, theirs]: [OwnedFd; 2],
        address: &BootstrapAddress,
        secret: [u8; 16],
    ) -> [Connection; 2] {
        let greeting = greeting(address.listener_id).unwrap();
        let (hello, _) = Hello::default().respond(address, &greeting).unwrap();
        let listener =
            Hello::verify(&hello.clone().try_into().unwrap(), &address.secret, &greeting).unwrap().unwrap();
        let [outgoing, incoming] = keystreams(&secret, &greeting, &hello[..CLAIM_BYTES]);
        [(ours, listener.keystreams), (theirs, Keystreams { outgoing, incoming })]
            .map(|(socket, keystreams)| Connection::new(Socket::new(socket), keystreams))
    }

    #[test]
    fn messages_are_hidden_and_a_listener_with_another_secret_is_not_believed() {
        let address = BootstrapAddress::random().unwrap();
        let [mut listener, mut caller] = pair(&address, [1; 16]);
        listener.send(&"a secret");
        let mut wire = [0; 100];
        let (len, _) = recv(&caller, &mut wire, RecvFlags::PEEK).unwrap();
        assert!(len > 8 && !wire.windows(6).any(|window| window == b"secret"));
        assert_eq!((caller.receive::<u8>(), caller.close_reason()), (None, Some("sent a malformed message")));
    }

    #[test]
    fn a_last_message_behind_a_full_window_arrives_although_the_sender_has_unread_data() {
        let (address, port) =
            (BootstrapAddress::random().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let sockets = [TcpStream::connect(port.local_addr().unwrap()).unwrap(), port.accept().unwrap().0];
        sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        let [mut reader, mut leaver] = pair_on(sockets.map(OwnedFd::from), &address, address.secret);
        reader.send(&"never read");
        (0..300).for_each(|_| leaver.send(&"news".repeat(250)));
        let leaving = std::thread::spawn(move || Connection::send_last([&mut leaver], &"goodbye"));
        std::thread::sleep(Duration::from_millis(50));
        let mut last = None;
        while reader.close_reason().is_none() {
            last = reader.receive::<String>().or(last);
        }
        leaving.join().unwrap();
        assert!(last.is_some_and(|message| message == "goodbye"));
    }

    proptest! {
        #[test]
        fn junk_after_a_message_only_ends_the_connection(junk: Vec<u8>) {
            let address = BootstrapAddress::random().unwrap();
            let [mut listener, mut caller] = pair(&address, address.secret);
            caller.send(&"hi");
            send(&caller, &junk, SendFlags::empty()).unwrap();
            drop(caller);
            prop_assert_eq!(listener.receive::<String>(), Some("hi".into()));
            while listener.receive::<String>().is_some() {}
            prop_assert!(listener.close_reason().is_some());
        }
    }
}
