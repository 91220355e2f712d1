//! The bootstrap listener. The jobs of a process share one, and the helper thread serves it.
//!
//! A caller must complete the [handshake](crate::handshake) within [`HANDSHAKE_TIME`]. The token in its hello says
//! which of the process's start-ups the connection is for, or that a [request](crate::request) follows.

use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use allfold_core::sync::{PerProcess, WeakList, lock};
use allfold_core::{Context, Error, Result, error};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

use crate::address::{BootstrapAddress, this_node};
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, is_readable};
use crate::event_loop::{Registration, Timer, watch};
use crate::fork_and_exit::Socket;
use crate::handshake::{Admitted, Greeting, HELLO_BYTES, Hello, greeting};
use crate::request::{self, Request};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The most connections that may be in the handshake at once. At that limit, each gets the shorter time.
const MAX_PENDING: usize = 256;
pub(crate) const SHORTEST_HANDSHAKE_TIME: Duration = Duration::from_secs(1);
/// The most IP addresses that a listener uses. No more fit a unique id.
const MAX_IPS: usize = 12;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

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

pub(crate) struct Listener {
    /// It is the first field, so that it is dropped before the descriptor that it watches.
    registration: OnceLock<Registration>,
    pub address: BootstrapAddress,
    /// Has an edge for every event on the sockets and the timer.
    events: OwnedFd,
    unix: Socket,
    /// One for each IP address, all with the same port.
    tcp: Vec<Socket>,
    /// The addresses that it was asked to listen on.
    wanted_ips: Vec<IpAddr>,
    /// Ends handshakes that take too long, and retries after a lack of descriptors.
    timer: Timer,
    state: Mutex<State>,
    has_news: Condvar,
}

#[derive(Default)]
struct State {
    /// Connections that have been greeted, and whose hello has not fully arrived.
    pending: Vec<Incoming>,
    /// Authenticated connections that [`Listener::accept`] has yet to take, with their tokens.
    admitted: Vec<(u64, Hello, Connection)>,
    /// Authenticated connections whose request has not fully arrived.
    requests: Vec<Connection>,
    /// A descriptor that is given up when there is no other, so that a caller can be told of the shortage.
    spare: Option<OwnedFd>,
    /// Why a caller could not be admitted, and when.
    failure: Option<(Instant, Error)>,
}

struct Incoming {
    socket: Socket,
    since: Instant,
    greeting: Greeting,
    hello: [u8; HELLO_BYTES],
    received: usize,
}

impl Listener {
    /// The listener that this process's jobs share. It has a Unix socket, and a TCP port unless `ips` is empty.
    pub(crate) fn shared(ips: Vec<IpAddr>) -> Result<Arc<Self>> {
        static SHARED: PerProcess<Mutex<WeakList<Listener>>> = PerProcess::new();
        let (shared, node) = (lock(SHARED.get()), this_node());
        let fits = |listener: &Arc<Self>| listener.address.node == node && listener.wanted_ips == ips;
        if let Some(listener) = shared.live().into_iter().find(fits) {
            return Ok(listener);
        }
        let listener = Self::open(BootstrapAddress { ips, ..BootstrapAddress::random()? })?;
        shared.add(&listener);
        Ok(listener)
    }

    /// Listens on the Unix socket of `address`. It also listens on each of its IP addresses, and on no other.
    /// Their port is a new one, unless `address` has one.
    pub(crate) fn open(mut address: BootstrapAddress) -> Result<Arc<Self>> {
        let unix = unix_address(address.listener_id)
            .and_then(|socket_address| listen(AddressFamily::UNIX, &socket_address))
            .context("listen on a Unix socket")?;
        let wanted_ips = address.ips.clone();
        let tcp = listen_on_all(&mut address).context("listen on a TCP port")?;
        let listener = Arc::new(Self {
            registration: OnceLock::new(),
            address,
            events: epoll::create(CreateFlags::CLOEXEC).context("create a listener's epoll")?,
            unix,
            tcp,
            wanted_ips,
            timer: Timer::new()?,
            state: Mutex::new(State { spare: spare_descriptor(), ..State::default() }),
            has_news: Condvar::new(),
        });
        listener.add_to_events(&listener.timer)?;
        for socket in listener.tcp.iter().chain([&listener.unix]) {
            listener.add_to_events(socket)?;
        }
        let weak = Arc::downgrade(&listener);
        let registration = watch(&listener.events, move || {
            let Some(listener) = weak.upgrade() else { return false };
            listener.serve();
            true
        })?;
        let _ = listener.registration.set(registration);
        Ok(listener)
    }

    fn add_to_events(&self, descriptor: impl AsFd) -> Result<()> {
        let flags = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        epoll::add(&self.events, descriptor, EventData::new_u64(0), flags).context("watch a socket")
    }

    /// Returns the authenticated connections that have this `token`. If there are none, it waits briefly.
    pub(crate) fn accept(&self, token: u64) -> Result<Vec<(Hello, Connection)>> {
        let is_idle = |state: &mut State| {
            state.failure.take_if(|(when, _)| when.elapsed() > SHORTEST_HANDSHAKE_TIME);
            state.failure.is_none() && state.admitted.iter().all(|(other, ..)| *other != token)
        };
        let waited = self.has_news.wait_timeout_while(lock(&self.state), POLL_INTERVAL, is_idle);
        let (mut state, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Some((_, cause)) = state.failure.take() {
            return Err(cause);
        }
        drop(state);
        Ok(self.take_admitted(token))
    }

    /// As [`accept`](Self::accept), without waiting.
    pub(crate) fn take_admitted(&self, token: u64) -> Vec<(Hello, Connection)> {
        let mut accepted = Vec::new();
        for (_, hello, connection) in lock(&self.state).admitted.extract_if(.., |(other, ..)| *other == token)
        {
            let _ = epoll::delete(&self.events, &connection);
            accepted.push((hello, connection));
        }
        accepted
    }

    /// Does all that can be done without waiting. It runs on the helper thread.
    fn serve(&self) {
        let mut events = [MaybeUninit::uninit(); 64];
        while epoll::wait(&self.events, &mut events, Some(&Timespec::default()))
            .is_ok_and(|(_, unused)| unused.is_empty())
        {}
        self.timer.clear();
        let state = &mut *lock(&self.state);
        // A caller that has given up must not hold a descriptor for ever.
        state.admitted.retain(|(.., connection)| !connection.is_abandoned());
        let mut has_backlog = self.accept_and_greet(&self.unix, true, state);
        for tcp in &self.tcp {
            has_backlog |= self.accept_and_greet(tcp, false, state);
        }
        self.read_hellos(state);
        for mut connection in std::mem::take(&mut state.requests) {
            match connection.receive() {
                Some(message) => {
                    let _ = epoll::delete(&self.events, &connection);
                    Request::handle(message, connection);
                }
                None if connection.close_reason().is_none() => state.requests.push(connection),
                None => {}
            }
        }
        if state.spare.is_none() {
            state.spare = spare_descriptor();
        }
        if has_backlog {
            self.timer.set(POLL_INTERVAL / 10);
        } else if !state.pending.is_empty() || !state.admitted.is_empty() {
            self.timer.set(SHORTEST_HANDSHAKE_TIME);
        }
        self.has_news.notify_all();
    }

    /// Returns whether callers may be left in the kernel's queue.
    fn accept_and_greet(&self, listening_socket: &Socket, is_unix: bool, state: &mut State) -> bool {
        while state.pending.len() < MAX_PENDING {
            let socket = match net::accept_with(listening_socket, FLAGS) {
                Ok(descriptor) => Socket::new(descriptor),
                Err(Errno::AGAIN) => return false,
                // The kernel reports a shortage whether or not anyone is calling.
                Err(Errno::MFILE | Errno::NFILE) if !is_readable(listening_socket) => {
                    return false;
                }
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    let cause = error!(System, "cannot accept a rank: {}", std::io::Error::from(cause));
                    state.failure = Some((Instant::now(), cause));
                    if state.spare.take().is_some() {
                        continue;
                    }
                    return true;
                }
                Err(_) => return true,
            };
            if (!is_unix || is_own_user(&socket))
                && self.add_to_events(&socket).is_ok()
                && let Ok(greeting) = greeting(self.address.listener_id)
                && net::send(&socket, &greeting, SendFlags::NOSIGNAL).is_ok()
            {
                let hello = [0; HELLO_BYTES];
                state.pending.push(Incoming { socket, since: Instant::now(), greeting, hello, received: 0 });
            }
        }
        true
    }

    fn read_hellos(&self, state: &mut State) {
        let is_full = state.pending.len() >= MAX_PENDING;
        let allowed = if is_full { SHORTEST_HANDSHAKE_TIME } else { HANDSHAKE_TIME };
        for mut incoming in std::mem::take(&mut state.pending) {
            match net::recv(&incoming.socket, &mut incoming.hello[incoming.received..], RecvFlags::empty()) {
                Ok((length @ 1.., _)) => incoming.received += length,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => continue,
            }
            if incoming.received < HELLO_BYTES {
                if incoming.since.elapsed() < allowed {
                    state.pending.push(incoming);
                }
                continue;
            }
            match Hello::verify(&incoming.hello, &self.address.secret, &incoming.greeting) {
                Some(Ok(Admitted { hello, token, keystreams })) => {
                    let connection = Connection::new(incoming.socket, keystreams);
                    if token == request::TOKEN {
                        state.requests.push(connection);
                    } else {
                        state.admitted.push((token, hello, connection));
                    }
                }
                Some(Err(cause)) => state.failure = Some((Instant::now(), cause)),
                None => {}
            }
        }
    }
}

/// Listens on those of the IP addresses of `address` that are up, and corrects `address` to match.
fn listen_on_all(address: &mut BootstrapAddress) -> Result<Vec<Socket>, Errno> {
    let (mut sockets, mut bound, mut port) = (Vec::new(), Vec::new(), address.port);
    for &ip in address.ips.iter().take(MAX_IPS) {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = match listen(family, &SocketAddr::new(ip, port)) {
            // An IPv6 address cannot be used until duplicate address detection is over.
            Err(Errno::ADDRNOTAVAIL) => continue,
            // The port that the kernel has chosen is free only on the first address.
            Err(Errno::ADDRINUSE) if address.port == 0 && port != 0 => return listen_on_all(address),
            socket => socket?,
        };
        port = net::getsockname(&socket).and_then(SocketAddr::try_from)?.port();
        sockets.push(socket);
        bound.push(ip);
    }
    if sockets.is_empty() && !address.ips.is_empty() {
        return Err(Errno::ADDRNOTAVAIL);
    }
    (address.ips, address.port) = (bound, port);
    Ok(sockets)
}

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

pub(crate) fn listen(family: AddressFamily, socket_address: &impl SocketAddrArg) -> Result<Socket, Errno> {
    let socket = stream_socket(family)?;
    if family != AddressFamily::UNIX {
        // A fixed port must be usable again at once.
        sockopt::set_socket_reuseaddr(&socket, true)?;
    }
    net::bind(&socket, socket_address)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_that_was_too_slow_calls_again() {
        let address = BootstrapAddress::random().unwrap().with_token(7);
        let impatient = listen(AddressFamily::UNIX, &unix_address(address.listener_id).unwrap()).unwrap();
        let (impatient, listener) = (Mutex::new(Some(impatient)), OnceLock::new());
        // A listener greets the caller and closes the connection, all between two of the caller's polls.
        let keep_waiting = || {
            if let Some(socket) = lock(&impatient).take() {
                net::send(
                    net::accept(&socket).unwrap(),
                    &greeting(address.listener_id).unwrap(),
                    SendFlags::empty(),
                )
                .unwrap();
                drop(socket);
                // A child that another test has forked keeps the socket open until it calls `exec`.
                let open = |_| {
                    Listener::open(address.clone()).inspect_err(|_| std::thread::sleep(POLL_INTERVAL)).ok()
                };
                listener.get_or_init(|| (0..1000).find_map(open).unwrap());
                std::thread::sleep(SHORTEST_HANDSHAKE_TIME);
            }
            Ok(())
        };
        let hello = Hello { rank: 1, size: 2 };
        let _connection = crate::connect::connect_to(&address, hello, "rank 0", &keep_waiting).unwrap();
        assert!((0..1200).any(|_| listener.get().unwrap().accept(7).unwrap().len() == 1));
    }
}
