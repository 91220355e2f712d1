//! The bootstrap root: a thread in the process that has made a unique id.
//!
//! With several ids, each root serves one block of consecutive ranks. It collects their addresses and those
//! of their overlay successors, and then sends each rank of its block the addresses that it must connect to.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_core::{Error, ErrorKind, Result, ensure, error, reword};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::address::BootstrapAddress;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::handshake::Hello;
use crate::job::check_place;
use crate::listener::Listener;
use crate::name_ranks;
use crate::overlay::successors;

/// How often the root tells the waiting ranks which ranks are still missing.
pub(crate) const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a root waits for the other ranks before it reports a bad argument or setting.
pub(crate) const HOLD_TIME: Duration = Duration::from_secs(3);
/// How long a root that has failed goes on telling latecomers why.
const LINGER_TIME: Duration = Duration::from_secs(10);

/// Which of a job's roots this is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RootShare {
    pub index: usize,
    pub roots: usize,
}

impl RootShare {
    /// The index of the root that serves `rank`.
    pub(crate) fn root_of(rank: usize, size: usize, roots: usize) -> usize {
        rank * roots.min(size) / size
    }

    /// The ranks that this root serves.
    fn block(self, size: usize) -> Range<usize> {
        let first_of = |index: usize| (index * size).div_ceil(self.roots.clamp(1, size)).min(size);
        first_of(self.index)..first_of(self.index + 1)
    }
}

/// A rank's message to a root: its address, or why it cannot go on.
#[derive(Serialize, Deserialize)]
pub(crate) struct Registration {
    pub share: RootShare,
    pub address: Result<BootstrapAddress>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// The names of the ranks that the root is waiting for.
    Missing(String),
    /// The addresses of the ranks that the receiver must connect to.
    Addresses(BTreeMap<usize, BootstrapAddress>),
    Refused(Error),
}

/// What the first rank to register has said, with which all others must agree.
struct Job {
    first: Hello,
    share: RootShare,
    block: Range<usize>,
    /// The ranks whose addresses are needed, and have not come.
    missing: BTreeSet<usize>,
}

#[derive(Default)]
struct BootstrapRoot {
    job: Option<Job>,
    /// Connections whose registration has not arrived.
    unregistered: Vec<(Hello, Connection)>,
    /// The connections of the block's ranks, which wait for a reply.
    clients: BTreeMap<usize, Connection>,
    addresses: BTreeMap<usize, BootstrapAddress>,
    last_report: Option<Instant>,
}

/// Serves one start-up.
pub(crate) fn run(listener: Arc<Listener>) {
    let mut root = BootstrapRoot::default();
    loop {
        match root.poll(&listener) {
            Ok(false) => {}
            Ok(true) => {
                drop(listener);
                return root.send_addresses();
            }
            Err(cause) => return root.refuse_all(&listener, cause),
        }
    }
}

impl BootstrapRoot {
    /// Waits briefly for news, and returns whether every address that is needed has come.
    fn poll(&mut self, listener: &Listener) -> Result<bool> {
        let mut awaited: Vec<_> =
            self.unregistered.iter().filter_map(|(_, caller)| caller.interest()).collect();
        if awaited.is_empty() {
            self.unregistered.extend(listener.accept(0)?);
        } else {
            poll_timeout(&mut awaited, POLL_INTERVAL)?;
            self.unregistered.extend(listener.take_admitted(0));
        }
        for index in (0..self.unregistered.len()).rev() {
            let (hello, connection) = &mut self.unregistered[index];
            let hello = *hello;
            let Some(registration) = receive_from(hello.rank, connection)? else { continue };
            let is_in_block = self.register(hello, registration)?;
            let (_, connection) = self.unregistered.swap_remove(index);
            if is_in_block {
                self.clients.insert(hello.rank, connection);
            }
        }
        let Some(job) = &self.job else { return Ok(false) };
        if job.missing.is_empty() || self.last_report.is_none_or(|at| at.elapsed() > REPORT_INTERVAL) {
            self.last_report = Some(Instant::now());
            let report = Reply::Missing(name_ranks(job.missing.iter().copied()));
            for (&rank, connection) in &mut self.clients {
                receive_from(rank, connection)?;
                if !job.missing.is_empty() && connection.flush() {
                    connection.send(&report);
                }
            }
        }
        Ok(job.missing.is_empty())
    }

    /// Records a rank's address, and returns whether the rank is of this root's block.
    fn register(&mut self, hello: Hello, (share, address): (RootShare, BootstrapAddress)) -> Result<bool> {
        let Hello { rank, size } = hello;
        check_place(rank, size)?;
        let job = self.job.get_or_insert_with(|| {
            let block = share.block(size);
            raise_descriptor_limit(block.len());
            let missing = block.clone().flat_map(|rank| successors(rank, size).chain([rank])).collect();
            Job { first: hello, share, block, missing }
        });
        let first = job.first.rank;
        ensure!(
            size == job.first.size,
            Mismatch,
            "rank {rank} counts {size} ranks, but rank {first} counts {}",
            job.first.size
        );
        ensure!(
            share == job.share,
            Mismatch,
            "rank {rank} and rank {first} have different lists of unique ids"
        );
        if self.addresses.insert(rank, address).is_some() {
            return Err(error!(InvalidArgument, "two callers both joined as rank {rank}").with_rank(rank));
        }
        job.missing.remove(&rank);
        Ok(job.block.contains(&rank))
    }

    fn send_addresses(self) {
        let Some(job) = self.job else { return };
        for (rank, mut connection) in self.clients {
            let entry = |other| (other, self.addresses[&other].clone());
            connection.send(&Reply::Addresses(successors(rank, job.first.size).map(entry).collect()));
        }
    }

    /// Ranks that connect slightly later are told the cause too, instead of finding the port closed.
    fn refuse_all(self, listener: &Listener, cause: Error) {
        let size = self.unregistered.first().map_or(usize::MAX, |(hello, _)| hello.size);
        let expected = self.job.map_or(size, |job| job.missing.len() + self.clients.len());
        let unregistered = self.unregistered.into_iter().map(|(hello, connection)| (hello.rank, connection));
        let mut callers: Vec<(usize, Connection)> = self.clients.into_iter().chain(unregistered).collect();
        let failed = Instant::now();
        let accept = || {
            let accepted = listener.accept(0).unwrap_or_default();
            accepted.into_iter().map(|(hello, connection)| (hello.rank, connection))
        };

        // The id's maker is likely to exit as soon as it is told, and this thread ends with it. So a mistake
        // of the callers is held back until all have come, and rank 0, the usual maker, is told last.
        if matches!(cause.kind(), ErrorKind::InvalidArgument | ErrorKind::Mismatch) {
            while callers.len() < expected && failed.elapsed() < HOLD_TIME {
                callers.extend(accept());
            }
        }
        callers.sort_by_key(|(rank, _)| Reverse(*rank));
        let refusal = Reply::Refused(cause);
        for (_, connection) in &mut callers {
            connection.send(&refusal);
        }
        while callers.len() < expected && failed.elapsed() < LINGER_TIME {
            for (rank, mut connection) in accept() {
                connection.send(&refusal);
                callers.push((rank, connection));
            }
        }
    }
}

/// The next registration of `rank`, if one has arrived. Fails if the rank has given up or gone.
fn receive_from(rank: usize, connection: &mut Connection) -> Result<Option<(RootShare, BootstrapAddress)>> {
    match (connection.receive(), connection.close_reason()) {
        (Some(Registration { share, address: Ok(address) }), _) => Ok(Some((share, address))),
        (Some(Registration { address: Err(cause), .. }), _) => {
            Err(reword(&cause, format!("rank {rank}: {cause}")).with_rank(rank))
        }
        (None, Some(what)) => Err(error!(PeerLost, "rank {rank} {what} during start-up").with_rank(rank)),
        (None, None) => Ok(None),
    }
}

/// The root holds a socket for each rank of its block, which can exceed the soft limit on open files.
fn raise_descriptor_limit(ranks: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 2 * ranks as u64) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

#[test]
fn the_blocks_divide_the_ranks_evenly_among_the_roots() {
    for (size, roots) in (1..40).flat_map(|size| (1..45).map(move |roots| (size, roots))) {
        let blocks: Vec<Range<usize>> =
            (0..roots).map(|index| RootShare { index, roots }.block(size)).collect();
        assert!(blocks.iter().cloned().flatten().eq(0..size));
        assert!(blocks.iter().all(|block| block.len() <= size.div_ceil(roots)));
        assert!((0..size).all(|rank| blocks[RootShare::root_of(rank, size, roots)].contains(&rank)));
    }
}
