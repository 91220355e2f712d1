//! The control overlay: rank r connects to the ranks r + 1, r + 2, r + 4, … modulo P, as in a dissemination
//! barrier.
//!
//! That takes 2 log P sockets on each rank, and an all-gather takes log P steps (Bruck's algorithm). The
//! graph stays connected when a few ranks die, so a flooded report of failure reaches every survivor.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allfold_core::{Context, Error, ErrorKind, Result, ensure, error, reword};
use serde::{Deserialize, Serialize};

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::listener::{Hello, Listener};
use crate::oob::tag_resource_error;
use crate::topology::UserRanks;
use crate::{Deadline, name_ranks};

/// How long a rank whose start-up has failed keeps accepting connections, to pass on the cause.
const LINGER_TIME: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
enum Message {
    /// The sender's host, for messages about it.
    Host(String),
    /// One step of an all-gather.
    Blocks(Vec<Vec<u8>>),
    Failed(Error),
    /// The sender is about to close the connection, and has not failed.
    Goodbye,
    /// The first rank cannot open a data connection to the second.
    Unreachable(usize, usize),
}

struct Neighbour {
    rank: usize,
    /// Whether this rank opened the connection. An all-gather sends to such neighbours, and receives from the
    /// others.
    is_successor: bool,
    connection: Connection,
    host: Option<String>,
    blocks: VecDeque<Vec<Vec<u8>>>,
    left: bool,
}

#[derive(Default)]
struct State {
    neighbours: Vec<Neighbour>,
    user_ranks: UserRanks,
    /// The first cause. It has been passed on to every neighbour.
    failure: Option<Error>,
    /// For each rank that is reported as unreachable, the first rank to report it. The report has been
    /// forwarded.
    unreachable: BTreeMap<usize, usize>,
}

/// One rank's control connections.
pub struct ControlOverlay {
    rank: usize,
    size: usize,
    state: Mutex<State>,
}

/// The ranks that `rank` connects to.
pub(crate) fn successors(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size).map(move |distance| (rank + distance) % size)
}

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|step| 1 << step)
}

impl ControlOverlay {
    /// Connects to the [`successors`], which are at `addresses`, and accepts the predecessors on `listener`.
    pub(crate) fn connect(
        hello: Hello,
        listener: &Listener,
        addresses: &[BootstrapAddress],
        user_ranks: &UserRanks,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        let state = Mutex::new(State { user_ranks: user_ranks.clone(), ..State::default() });
        let overlay = Self { rank: hello.rank, size: hello.size, state };
        let passing_on = |outcome: Result<()>| outcome.unwrap_or_else(|cause| overlay.give_up(cause));
        std::thread::scope(|scope| {
            let answering = || {
                let mut awaited =
                    distances(hello.size).map(|back| (hello.rank + hello.size - back) % hello.size).collect();
                passing_on(overlay.accept_predecessors(hello, listener, &mut awaited, &|late| {
                    overlay.check().and_then(|()| deadline.check_unconnected(|| late))
                }));
                // Ranks that connect slightly later are told the cause. Otherwise they would report this rank
                // as lost.
                let failed = Instant::now();
                let lingering = |_| {
                    overlay
                        .check()
                        .or_else(|cause| (failed.elapsed() < LINGER_TIME).then_some(()).ok_or(cause))
                };
                let _ = overlay.accept_predecessors(hello, listener, &mut awaited, &lingering);
            };
            passing_on(
                std::thread::Builder::new()
                    .spawn_scoped(scope, answering)
                    .map(drop)
                    .context("start a thread"),
            );
            passing_on(successors(hello.rank, hello.size).zip(addresses).try_for_each(|(rank, address)| {
                let whom = name_ranks([user_ranks.of(rank)]);
                let keep_waiting =
                    || overlay.check().and_then(|()| deadline.check_unconnected(|| whom.clone()));
                match connect_to(address, hello, &whom, &keep_waiting) {
                    Err(cause) if cause.kind() == ErrorKind::PeerLost && cause.rank().is_none() => {
                        Err(reword(&cause, format!("rank {} {cause}", user_ranks.of(hello.rank)))
                            .with_rank(user_ranks.of(rank)))
                    }
                    connection => connection.map(|connection| overlay.add(rank, true, connection)),
                }
            }));
        });
        overlay.check().map(|()| overlay)
    }

    /// Accepts connections from the ranks in `awaited`. `keep_waiting` is given the names of those still
    /// missing.
    fn accept_predecessors(
        &self,
        own: Hello,
        listener: &Listener,
        awaited: &mut Vec<usize>,
        keep_waiting: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        while !awaited.is_empty() {
            let user_ranks = self.state().user_ranks.clone();
            keep_waiting(name_ranks(awaited.iter().map(|&rank| user_ranks.of(rank))))?;
            for (Hello { rank, size, .. }, connection) in listener.accept(own.context_id)? {
                let (own_rank, own_size) = (own.rank, own.size);
                ensure!(
                    size == own_size,
                    Mismatch,
                    "rank {rank} counts {size} ranks, but rank {own_rank} counts {own_size}"
                );
                awaited.retain(|&other| other != rank);
                self.add(rank, false, connection);
            }
        }
        Ok(())
    }

    fn add(&self, rank: usize, is_successor: bool, mut connection: Connection) {
        let mut state = self.state();
        connection.send(&Message::Host(allfold_sys::hostname()));
        if let Some(cause) = &state.failure {
            connection.send(&Message::Failed(cause.clone()));
        }
        state.neighbours.push(Neighbour {
            rank,
            is_successor,
            connection,
            host: None,
            blocks: VecDeque::new(),
            left: false,
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the neighbours' messages, and fails with the first cause that any rank has reported.
    pub fn check(&self) -> Result<()> {
        self.state().receive_all()
    }

    /// Tells every rank of `cause`, unless there was an earlier one.
    pub fn fail(&self, cause: &Error) {
        let mut state = self.state();
        // A cause that has arrived but is still unread came first.
        if state.receive_all().is_ok() {
            state.fail(cause);
        }
    }

    /// Tells `rank` that this rank cannot open a data connection to it.
    pub fn report_unreachable(&self, rank: usize) {
        self.state().report_unreachable(self.rank, rank);
    }

    /// A rank that has reported this one as unreachable.
    pub fn unreachable_for(&self) -> Option<usize> {
        self.state().unreachable.get(&self.rank).copied()
    }

    /// As [`fail`](Self::fail), but a shortage of resources is attributed to this rank.
    fn give_up(&self, cause: Error) {
        let user_rank = self.state().user_ranks.of(self.rank);
        self.fail(&tag_resource_error(cause, user_rank, &allfold_sys::hostname()));
    }

    /// Tells the neighbours that the connections are about to close, and that this is not a failure.
    pub fn say_goodbye(&self) {
        for neighbour in self.state().neighbours.iter_mut() {
            neighbour.connection.send(&Message::Goodbye);
        }
    }

    /// Calls `each` with the index and the socket of every connection.
    pub fn sockets<T>(&self, mut each: impl FnMut(usize, BorrowedFd<'_>) -> T) -> Vec<T> {
        self.state()
            .neighbours
            .iter()
            .enumerate()
            .map(|(index, neighbour)| each(index, neighbour.connection.as_fd()))
            .collect()
    }

    /// Whether more can arrive on the connection with this index.
    pub fn is_open(&self, index: usize) -> bool {
        self.state().neighbours[index].connection.close_reason().is_none()
    }

    /// An IP address of this node on which a connection to another node has succeeded.
    pub(crate) fn working_address(&self) -> Option<IpAddr> {
        self.state().neighbours.iter().find_map(|neighbour| neighbour.connection.local_address())
    }

    /// Bruck's algorithm. `held[i]` comes from the rank `i` places before this one.
    pub(crate) fn all_gather(&self, mine: Vec<u8>, deadline: &Deadline<'_>) -> Result<Vec<Vec<u8>>> {
        let (rank, size) = (self.rank, self.size);
        let mut state = self.state();
        let mut held = vec![mine];
        for distance in distances(size) {
            let count = distance.min(size - distance);
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let blocks = state.exchange(to, held[..count].to_vec(), from, deadline);
            held.extend(blocks.inspect_err(|cause| state.fail(cause))?);
        }
        ensure!(held.len() == size, Mismatch, "ranks disagree on the size of the communicator");
        held.reverse();
        held.rotate_right((rank + 1) % size);
        Ok(held)
    }
}

impl State {
    fn exchange(
        &mut self,
        to: usize,
        blocks: Vec<Vec<u8>>,
        from: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Vec<Vec<u8>>> {
        let find = |rank, is_successor| {
            self.neighbours.iter().position(|other| (other.rank, other.is_successor) == (rank, is_successor))
        };
        let (target, source) = find(to, true)
            .zip(find(from, false))
            .ok_or_else(|| error!(Internal, "the control overlay has a gap"))?;
        self.neighbours[target].connection.send(&Message::Blocks(blocks));
        loop {
            let received = self.receive_all();
            // Blocks that have arrived are used even after a failure, which then belongs to a later call.
            if self.neighbours[target].connection.flush()
                && let Some(blocks) = self.neighbours[source].blocks.pop_front()
            {
                return Ok(blocks);
            }
            received?;
            let has_left = self.neighbours[source].left && self.neighbours[source].blocks.is_empty();
            ensure!(!has_left, PeerLost, "rank {} left during start-up", self.user_ranks.of(from));
            deadline.check(|| name_ranks([self.user_ranks.of(from)]))?;
            poll_timeout(
                &mut self
                    .neighbours
                    .iter()
                    .filter_map(|other| other.connection.interest())
                    .collect::<Vec<_>>(),
                POLL_INTERVAL,
            )?;
        }
    }

    fn receive_all(&mut self) -> Result<()> {
        let (mut told, mut seen, mut reports) = (None, None, Vec::new());
        for neighbour in &mut self.neighbours {
            while let Some(message) = neighbour.connection.receive() {
                match message {
                    Message::Host(host) => neighbour.host = Some(host),
                    Message::Blocks(blocks) => neighbour.blocks.push_back(blocks),
                    Message::Failed(cause) => told = told.or(Some(cause)),
                    Message::Goodbye => neighbour.left = true,
                    Message::Unreachable(by, rank) => reports.push((by, rank)),
                }
            }
            if let Some(close_reason) =
                neighbour.connection.close_reason().filter(|_| !neighbour.left && seen.is_none())
            {
                let host = neighbour.host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
                let user_rank = self.user_ranks.of(neighbour.rank);
                seen = Some(error!(PeerLost, "rank {user_rank}{host} {close_reason}").with_rank(user_rank));
            }
        }
        for (by, rank) in reports {
            self.report_unreachable(by, rank);
        }
        // A neighbour that reported a failure before it disconnected is not the cause.
        if let Some(cause) = told.or(seen) {
            self.fail(&cause);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn report_unreachable(&mut self, by: usize, rank: usize) {
        if let Entry::Vacant(entry) = self.unreachable.entry(rank) {
            entry.insert(by);
            let message = Message::Unreachable(by, rank);
            for neighbour in &mut self.neighbours {
                neighbour.connection.send(&message);
            }
        }
    }

    fn fail(&mut self, cause: &Error) {
        if self.failure.is_none() {
            self.failure = Some(cause.clone());
            let message = Message::Failed(cause.clone());
            for neighbour in &mut self.neighbours {
                neighbour.connection.send(&message);
            }
        }
    }
}
