//! Start-up from unique ids, as in NCCL. An id is the address of a [bootstrap root](crate::root). Every rank
//! sends its own address to a root, and gets back those of its overlay neighbours.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Instant;

use allfold_core::{Error, Result, Settings, ensure, env, error, reword};

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::event_loop::spawn_without_signals;
use crate::handshake::Hello;
use crate::job::check_place;
use crate::listener::Listener;
use crate::overlay::predecessors;
use crate::root::{self, HOLD_TIME, REPORT_INTERVAL, Registration, Reply, RootShare};
use crate::{Bootstrap, Deadline, LocalEndpoint, interfaces};

const ROOT: &str = "the unique id's maker";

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

impl UniqueId {
    /// Makes an id. This process then listens for ranks, until the communicator has formed or has failed to.
    ///
    /// # Errors
    /// Fails if a setting is invalid, or no socket can be opened.
    pub fn new() -> Result<Self> {
        let ips = interfaces::usable_ips(&Settings::from_env()?)?;
        let listener = Listener::open(BootstrapAddress { ips, ..BootstrapAddress::random()? })?;
        let id = Self(BootstrapAddress::from_bytes(&listener.address.to_bytes())?);
        spawn_without_signals("allfold-id", move || root::run(listener))?;
        Ok(id)
    }

    /// The id that `NCCL_COMM_ID` and `ALLFOLD_SECRET` describe, if the first is set. Every rank can make it, so
    /// it need not be passed on. Rank 0 listens at that address while it joins.
    ///
    /// # Errors
    /// Fails if the address is invalid, or if there is no secret of at least 16 characters.
    pub fn from_env() -> Result<Option<Self>> {
        let resolve = |text: &str| Some(text.to_socket_addrs().ok()?.collect::<Vec<SocketAddr>>());
        let expected = "HOST:PORT, with a host that can be resolved and a port above 0";
        let valid =
            |text: &str| resolve(text).filter(|all| all.first().is_some_and(|first| first.port() != 0));
        let Some(addresses) = env::parse("NCCL_COMM_ID", expected, valid)? else { return Ok(None) };
        let text = env::text("ALLFOLD_SECRET").unwrap_or_default();
        ensure!(
            text.len() >= 16,
            InvalidArgument,
            "ranks that meet by NCCL_COMM_ID need a secret, or anyone could join them: set ALLFOLD_SECRET on all \
             ranks to the same 16 or more random characters, such as the output of `openssl rand -hex 16`"
        );
        let port = addresses[0].port();
        let address = BootstrapAddress {
            secret: *blake3::derive_key("allfold secret", text.as_bytes())
                .first_chunk()
                .expect("a key is longer"),
            listener_id: port.into(),
            token: 0,
            node: 0,
            opens_later: true,
            port,
            ips: addresses.iter().map(SocketAddr::ip).collect(),
        };
        BootstrapAddress::from_bytes(&address.to_bytes()).map(|address| Some(Self(address)))
    }

    /// Starts the root of an id that [`from_env`](Self::from_env) has made.
    fn start_root(&self, settings: &Settings) -> Result<()> {
        // On its own node, a host's name may resolve to a loopback address.
        let mut ips = self.0.ips.clone();
        let is_literal = env::text("NCCL_COMM_ID").is_some_and(|text| text.parse::<SocketAddr>().is_ok());
        if ips.iter().all(|ip| ip.is_loopback()) && !is_literal && settings.refusal.is_none() {
            ips.extend(interfaces::usable_ips(settings)?.into_iter().filter(|ip| !ip.is_loopback()));
        }
        let listener = Listener::open(BootstrapAddress { ips, ..self.0.clone() }).map_err(|cause| {
            reword(&cause, format!("{cause} (rank 0 must run at NCCL_COMM_ID, on a free port)"))
        })?;
        spawn_without_signals("allfold-id", move || root::run(listener))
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
    /// Joins the ranks that hold `ids`. Each id's root serves one block of consecutive ranks.
    pub fn from_ids(
        ids: &[UniqueId],
        rank: usize,
        size: usize,
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Self> {
        check_place(rank, size)?;
        ensure!(!ids.is_empty(), InvalidArgument, "a communicator needs at least one unique id");
        if rank == 0 && ids[0].0.opens_later {
            ids[0].start_root(settings)?;
        }
        let endpoint = LocalEndpoint::new(settings, true).and_then(|endpoint| match endpoint.refusal {
            Some(cause) => Err(cause),
            None => Ok(endpoint),
        });
        let address = endpoint.as_ref().map(|endpoint| endpoint.address().clone()).map_err(Clone::clone);
        let connection = register(ids, Hello { rank, size }, address, deadline);
        let (endpoint, connection) = match (endpoint, connection) {
            (Ok(endpoint), connection) => (endpoint, connection?),
            (Err(cause), Ok(connection)) => {
                await_refusal(connection);
                return Err(cause);
            }
            (Err(cause), Err(_)) => return Err(cause),
        };
        let addresses = await_addresses(connection, rank, deadline)?;
        let address_of = |other| {
            addresses.get(&other).cloned().ok_or_else(|| error!(Internal, "{ROOT} left out rank {other}"))
        };
        endpoint.join(rank, size, address_of, settings, deadline)
    }
}

/// Sends `address` to this rank's root and to those of its predecessors. Returns the connection to its own.
fn register(
    ids: &[UniqueId],
    hello: Hello,
    address: Result<BootstrapAddress>,
    deadline: &Deadline<'_>,
) -> Result<Connection> {
    let (Hello { rank, size }, roots) = (hello, ids.len());
    let send_to = |index: usize| {
        let connection = connect_to(&ids[index].0, hello, ROOT, &|| deadline.check(|| ROOT.into()));
        let mut connection = connection.map_err(Error::from).map_err(|cause| {
            reword(&cause, format!("{cause} (an id serves one communicator, while its maker runs)"))
        })?;
        connection.send(&Registration { share: RootShare { index, roots }, address: address.clone() });
        Ok(connection)
    };
    let own_root = RootShare::root_of(rank, size, roots);
    let mut connection = send_to(own_root)?;
    let mut other_roots: BTreeSet<usize> =
        predecessors(rank, size).map(|other| RootShare::root_of(other, size, roots)).collect();
    other_roots.remove(&own_root);
    if rank == 0 {
        // With more ids than ranks, the roots that serve no rank must be told so, or they would listen for ever.
        other_roots.extend(size..roots);
    }
    for index in other_roots {
        send_to(index).inspect_err(|cause: &Error| give_up(&mut connection, cause))?;
    }
    Ok(connection)
}

/// Tells the root why this rank has stopped waiting.
fn give_up(connection: &mut Connection, cause: &Error) {
    connection.send(&Registration { share: RootShare::default(), address: Err(cause.clone()) });
}

fn await_addresses(
    mut connection: Connection,
    rank: usize,
    deadline: &Deadline<'_>,
) -> Result<BTreeMap<usize, BootstrapAddress>> {
    let mut missing = "the other ranks".to_owned();
    loop {
        match connection.receive() {
            Some(Reply::Addresses(addresses)) => return Ok(addresses),
            Some(Reply::Refused(cause)) => return Err(cause),
            Some(Reply::Missing(ranks)) => missing = ranks,
            None => {
                ensure!(
                    connection.close_reason().is_none(),
                    PeerLost,
                    "{ROOT} ended before all ranks had joined, or refused rank {rank} for having another secret"
                );
                deadline.check(|| missing.clone()).inspect_err(|cause| give_up(&mut connection, cause))?;
                poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL)?;
            }
        }
    }
}

/// For a rank that cannot join: waits briefly until the root has told the other ranks why. The root may be a
/// thread of this process, which is likely to exit next.
fn await_refusal(mut connection: Connection) {
    let sent = Instant::now();
    while sent.elapsed() < HOLD_TIME + 4 * REPORT_INTERVAL && connection.close_reason().is_none() {
        match connection.receive() {
            Some(Reply::Refused(_)) => break,
            Some(_) => {}
            None => _ = poll_timeout(connection.interest().as_mut_slice(), POLL_INTERVAL),
        }
    }
}
