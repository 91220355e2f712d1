//! Start-up from a unique id, as in NCCL. The id is the address of a bootstrap root: a thread in the process
//! that made it. Every rank sends its own address to the root, and gets back those of its overlay neighbours.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allfold_core::{Error, Result, Settings, ensure, error, reword};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::event_loop::spawn_without_signals;
use crate::job::check_place;
use crate::listener::{Hello, Listener};
use crate::overlay::successors;
use crate::{Bootstrap, Deadline, LocalEndpoint, interfaces, name_ranks};

const ROOT: &str = "the unique id's maker";
/// How often the root tells the waiting ranks which ranks are still missing.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// 128 bytes that let ranks form one communicator, like an `ncclUniqueId`. One rank makes it, and passes it
/// to the others by any means.
///
/// It contains a secret, and anyone who has it can join. It can be used only once.
///
/// ```
/// # use allfold_bootstrap::UniqueId;
/// let id = UniqueId::new()?;
/// let bytes = id.to_bytes(); // Broadcast these, for example with MPI.
/// assert_eq!(UniqueId::from_bytes(&bytes)?, id);
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UniqueId(BootstrapAddress);

#[derive(Serialize, Deserialize)]
enum Reply {
    Missing(String),
    /// The addresses of the ranks that the receiver must connect to.
    Addresses(Vec<(usize, BootstrapAddress)>),
    Refused(Error),
}

impl UniqueId {
    /// Makes an id. This process then listens for ranks, until the communicator has formed or has failed to.
    ///
    /// # Errors
    /// Fails if a setting is invalid, or no socket can be opened.
    pub fn new() -> Result<Self> {
        let listener = Listener::public(&interfaces::usable(&Settings::from_env()?)?)?;
        let id = Self(BootstrapAddress::from_bytes(&listener.address.to_bytes())?);
        spawn_without_signals("allfold-id", move || BootstrapRoot::default().run(listener))?;
        Ok(id)
    }

    /// The id as bytes, to send to the other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The inverse of [`Self::to_bytes`].
    ///
    /// # Errors
    /// Fails if the bytes are not an id, or were made by a release with another protocol version.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        BootstrapAddress::from_bytes(bytes).map(Self)
    }
}

impl<'a> Bootstrap<'a> {
    /// Joins the ranks that hold `id`.
    pub fn from_id(
        id: &UniqueId,
        rank: usize,
        size: usize,
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Self> {
        check_place(rank, size)?;
        let endpoint = LocalEndpoint::new(settings, true).and_then(|endpoint| match endpoint.refusal {
            Some(cause) => Err(cause),
            None => Ok(endpoint),
        });
        let hello = Hello { rank, size, context_id: 0 };
        let connection =
            connect_to(&id.0, hello, ROOT, &|| deadline.check(|| ROOT.into())).map_err(|cause| {
                reword(&cause, format!("{cause} (an id serves one communicator, while its maker runs)"))
            });
        let (endpoint, mut connection) = match (endpoint, connection) {
            (Ok(endpoint), connection) => (endpoint, connection?),
            (Err(cause), Ok(connection)) => return Err(refuse(connection, cause)),
            (Err(cause), Err(_)) => return Err(cause),
        };
        connection.send(&Ok::<_, Error>(endpoint.address()));
        let mut missing = "the other ranks".to_owned();
        let addresses = loop {
            match connection.receive() {
                Some(Reply::Addresses(addresses)) => break BTreeMap::from_iter(addresses),
                Some(Reply::Refused(cause)) => return Err(cause),
                Some(Reply::Missing(ranks)) => missing = ranks,
                None => {
                    ensure!(
                        connection.close_reason().is_none(),
                        PeerLost,
                        "{ROOT} ended or refused rank {rank} before all had joined"
                    );
                    if let Err(cause) = deadline.check(|| missing.clone()) {
                        connection.send(&Err::<BootstrapAddress, _>(&cause));
                        return Err(cause);
                    }
                    poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL)?;
                }
            }
        };
        drop(connection);
        let address_of = |other| {
            addresses.get(&other).cloned().ok_or_else(|| error!(Internal, "{ROOT} left out rank {other}"))
        };
        endpoint.join(rank, size, address_of, settings, deadline)
    }
}

/// Tells the root why this rank cannot join, and waits briefly until the root has told the other ranks. The
/// root may be a thread of this process, which is likely to exit next.
fn refuse(mut connection: Connection, cause: Error) -> Error {
    connection.send(&Err::<BootstrapAddress, _>(&cause));
    let sent = Instant::now();
    while sent.elapsed() < 4 * REPORT_INTERVAL && connection.close_reason().is_none() {
        match connection.receive() {
            Some(Reply::Refused(_)) => break,
            Some(_) => {}
            None => _ = poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL),
        }
    }
    cause
}

struct Client {
    hello: Hello,
    connection: Connection,
    address: Option<BootstrapAddress>,
}

#[derive(Default)]
struct BootstrapRoot {
    clients: BTreeMap<usize, Client>,
    /// Connections that claimed a rank number that was already taken.
    duplicates: Vec<Connection>,
    last_report: Option<Instant>,
}

impl BootstrapRoot {
    fn run(mut self, listener: Listener) {
        let cause = loop {
            match listener.accept(0).and_then(|accepted| self.register_all(accepted)) {
                Ok(false) => {}
                Ok(true) => {
                    drop(listener);
                    return self.send_addresses();
                }
                Err(cause) => break cause,
            }
        };
        // Ranks that connect slightly later are told the cause too, instead of finding the port closed.
        let size = self.clients.values().next().map_or(usize::MAX, |client| client.hello.size);
        let mut connections: Vec<Connection> =
            self.clients.into_values().map(|client| client.connection).chain(self.duplicates).collect();
        let (refusal, failed) = (Reply::Refused(cause), Instant::now());
        for connection in connections.iter_mut() {
            connection.send(&refusal);
        }
        while connections.len() < size && failed.elapsed() < Duration::from_secs(10) {
            for (_, mut connection) in listener.accept(0).unwrap_or_default() {
                connection.send(&refusal);
                connections.push(connection);
            }
        }
    }

    /// Registers the `accepted` connections, and returns whether every rank has sent its address.
    fn register_all(&mut self, accepted: Vec<(Hello, Connection)>) -> Result<bool> {
        let mut verdict = Ok(());
        for (hello, connection) in accepted {
            verdict = verdict.and(self.register(hello, connection));
        }
        verdict?;
        let Some(size) = self.clients.values().next().map(|client| client.hello.size) else {
            return Ok(false);
        };
        let is_report_due = self.last_report.is_none_or(|at| at.elapsed() > REPORT_INTERVAL);
        if is_report_due || self.clients.len() == size {
            self.read_addresses()?;
        }
        if self.clients.len() == size {
            let mut pending: Vec<_> = self
                .clients
                .values()
                .filter(|client| client.address.is_none())
                .filter_map(|client| client.connection.interest())
                .collect();
            if !pending.is_empty() {
                poll_timeout(&mut pending, POLL_INTERVAL)?;
                self.read_addresses()?;
            }
            return Ok(self.clients.values().all(|client| client.address.is_some()));
        }
        if is_report_due {
            self.last_report = Some(Instant::now());
            let missing =
                Reply::Missing(name_ranks((0..size).filter(|rank| !self.clients.contains_key(rank))));
            for client in self.clients.values_mut() {
                if client.connection.flush() {
                    client.connection.send(&missing);
                }
            }
        }
        Ok(false)
    }

    fn register(&mut self, hello: Hello, connection: Connection) -> Result<()> {
        let Hello { rank, size, .. } = hello;
        let first = self.clients.values().next().map_or(hello, |client| client.hello);
        if self.clients.is_empty() {
            raise_descriptor_limit(size);
        } else if self.clients.contains_key(&rank) {
            self.duplicates.push(connection);
            return Err(error!(InvalidArgument, "two callers both joined as rank {rank}").with_rank(rank));
        }
        self.clients.insert(rank, Client { hello, connection, address: None });
        ensure!(
            size == first.size,
            Mismatch,
            "rank {rank} counts {size} ranks, but rank {} counts {}",
            first.rank,
            first.size
        );
        check_place(rank, size)
    }

    fn read_addresses(&mut self) -> Result<()> {
        for (&rank, client) in &mut self.clients {
            let attribute_to = |cause: Error| reword(&cause, format!("rank {rank}: {cause}")).with_rank(rank);
            while let Some(address) = client.connection.receive::<Result<BootstrapAddress>>() {
                client.address = Some(address.map_err(attribute_to)?);
            }
            if let Some(close_reason) = client.connection.close_reason() {
                return Err(error!(PeerLost, "rank {rank} {close_reason} during start-up").with_rank(rank));
            }
        }
        Ok(())
    }

    fn send_addresses(self) {
        let (mut connections, addresses): (Vec<Connection>, Vec<BootstrapAddress>) = self
            .clients
            .into_values()
            .filter_map(|client| Some((client.connection, client.address?)))
            .unzip();
        for (rank, connection) in connections.iter_mut().enumerate() {
            connection.send(&Reply::Addresses(
                successors(rank, addresses.len()).map(|other| (other, addresses[other].clone())).collect(),
            ));
        }
    }
}

/// The root holds a socket for each rank, which can exceed the soft limit on open files.
fn raise_descriptor_limit(ranks: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 2 * ranks as u64) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
