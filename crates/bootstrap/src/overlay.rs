//! The control overlay: rank r connects to the ranks r + 1, r + 2, r + 4, … modulo P, as in a dissemination
//! barrier.
//!
//! That takes 2 log P sockets on each rank, and an all-gather takes log P steps (Bruck's algorithm). The
//! graph stays connected when a few ranks die, so a flooded report of failure reaches every survivor. After
//! start-up, the connections pass to the process's [`ControlPlane`].

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use allfold_core::sync::lock;
use allfold_core::{Error, ErrorKind, Result, ensure, error, reword};
use serde::{Deserialize, Serialize};

use crate::address::BootstrapAddress;
use crate::connect::connect_to;
use crate::connection::Connection;
use crate::deadline::{POLL_INTERVAL, poll_timeout};
use crate::handshake::Hello;
use crate::oob::tag_resource_error;
use crate::topology::UserRanks;
use crate::{ControlPlane, Deadline, Notice, name_ranks};

/// How long a rank whose start-up has failed keeps accepting connections, to pass on the cause.
const LINGER_TIME: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The sender's host, for messages about it.
    Host(String),
    /// One step of an all-gather.
    Blocks(Vec<Vec<u8>>),
    /// Start-up has failed.
    Failed(Error),
    /// The sender is about to close the connection, and has not failed.
    Goodbye,
    Notice(Notice),
}

struct Neighbour {
    rank: usize,
    /// Whether this rank opened the connection. An all-gather sends to such neighbours, and receives from the
    /// others.
    is_successor: bool,
    connection: Connection,
    host: Option<String>,
    blocks: VecDeque<Vec<Vec<u8>>>,
    /// What it has sent to the control plane, if it has finished start-up before this rank.
    notices: Vec<Notice>,
    left: bool,
}

#[derive(Default)]
struct State {
    neighbours: Vec<Neighbour>,
    user_ranks: UserRanks,
    /// The first cause. It has been passed on to every neighbour.
    failure: Option<Error>,
}

/// Returns the connections that have come for this start-up. If there are none, it waits briefly.
type Accept<'a> = &'a dyn Fn() -> Result<Vec<(Hello, Connection)>>;

/// One rank's control connections during start-up.
pub(crate) struct ControlOverlay {
    rank: usize,
    size: usize,
    state: Mutex<State>,
}

/// The ranks that `rank` connects to.
pub(crate) fn successors(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size).map(move |distance| (rank + distance) % size)
}

/// The ranks that connect to `rank`.
pub fn predecessors(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size).map(move |distance| (rank + size - distance) % size)
}

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|step| 1 << step)
}

impl ControlOverlay {
    /// Connects to the [`successors`], which are at `addresses`, and accepts the [`predecessors`].
    pub(crate) fn connect(
        hello: Hello,
        accept: Accept<'_>,
        addresses: &[BootstrapAddress],
        user_ranks: &UserRanks,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        let state = Mutex::new(State { user_ranks: user_ranks.clone(), ..State::default() });
        let overlay = Self { rank: hello.rank, size: hello.size, state };
        let keep_waiting = |late: String| overlay.check().and_then(|()| deadline.check_unconnected(|| late));
        let mut awaited = predecessors(hello.rank, hello.size).collect();
        let connected = overlay
            .connect_to_successors(hello, addresses, &keep_waiting)
            .and_then(|()| overlay.accept_predecessors(hello, accept, &mut awaited, &keep_waiting));
        if let Err(cause) = connected {
            let user_rank = user_ranks.of(hello.rank);
            overlay.fail(&tag_resource_error(cause, user_rank, &allfold_sys::hostname()));
            // Ranks that connect slightly later are told the cause. Otherwise they would report this rank as
            // lost.
            let failed = Instant::now();
            let linger = |_| if failed.elapsed() < LINGER_TIME { Ok(()) } else { overlay.check() };
            let _ = overlay.accept_predecessors(hello, accept, &mut awaited, &linger);
        }
        overlay.check().map(|()| overlay)
    }

    /// `keep_waiting` is given the name of the rank that has yet to answer.
    fn connect_to_successors(
        &self,
        own: Hello,
        addresses: &[BootstrapAddress],
        keep_waiting: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        let user_ranks = self.state().user_ranks.clone();
        let mut outcome = Ok(());
        // After a failure it still tries the others, which then learn the cause.
        for (rank, address) in successors(own.rank, own.size).zip(addresses) {
            let whom = name_ranks([user_ranks.of(rank)]);
            match connect_to(address, own, &whom, &|| {
                outcome.clone().and_then(|()| keep_waiting(whom.clone()))
            })
            .map_err(Error::from)
            {
                Ok(connection) => self.add(rank, true, connection),
                Err(cause) if cause.kind() == ErrorKind::PeerLost && cause.rank().is_none() => {
                    let message = format!("rank {} {cause}", user_ranks.of(own.rank));
                    outcome = outcome.and(Err(reword(&cause, message).with_rank(user_ranks.of(rank))));
                }
                Err(cause) => outcome = outcome.and(Err(cause)),
            }
        }
        outcome
    }

    /// Accepts connections from the ranks in `awaited`. `keep_waiting` is given the names of those still
    /// missing.
    fn accept_predecessors(
        &self,
        own: Hello,
        accept: Accept<'_>,
        awaited: &mut Vec<usize>,
        keep_waiting: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        while !awaited.is_empty() {
            let user_ranks = self.state().user_ranks.clone();
            keep_waiting(name_ranks(awaited.iter().map(|&rank| user_ranks.of(rank))))?;
            for (Hello { rank, size }, connection) in accept()? {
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
            notices: Vec::new(),
            left: false,
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Reads the neighbours' messages, and fails with the first cause that any rank has reported.
    pub(crate) fn check(&self) -> Result<()> {
        self.state().receive_all()
    }

    /// Tells every rank of `cause`, unless there was an earlier one.
    pub(crate) fn fail(&self, cause: &Error) {
        let mut state = self.state();
        // A cause that has arrived but is still unread came first.
        if state.receive_all().is_ok() {
            state.fail(cause);
        }
    }

    /// Sends `notice` to the neighbours, whose control planes pass it on.
    pub(crate) fn send_notice(&self, notice: Notice) {
        let message = Message::Notice(notice);
        for neighbour in &mut self.state().neighbours {
            neighbour.connection.send(&message);
        }
    }

    /// Gives the connections to `control`. `processes` has the id of each rank's control plane.
    pub(crate) fn hand_over(self, control: &Arc<ControlPlane>, processes: &[u64]) -> Result<()> {
        let (mut connections, mut notices) = (Vec::new(), Vec::new());
        for neighbour in std::mem::take(&mut self.state().neighbours) {
            notices.extend(neighbour.notices);
            if !neighbour.left {
                connections.push((processes[neighbour.rank], neighbour.connection));
            }
        }
        control.adopt(connections, notices)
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

impl Drop for ControlOverlay {
    /// A neighbour that has finished start-up would take a closed connection for the death of this process.
    fn drop(&mut self) {
        let mut state = self.state();
        Connection::send_last(state.neighbours.iter_mut().map(|it| &mut it.connection), &Message::Goodbye);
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
        let (mut told, mut seen) = (None, None);
        for neighbour in &mut self.neighbours {
            while let Some(message) = neighbour.connection.receive() {
                match message {
                    Message::Host(host) => neighbour.host = Some(host),
                    Message::Blocks(blocks) => neighbour.blocks.push_back(blocks),
                    Message::Failed(cause) => told = told.or(Some(cause)),
                    Message::Goodbye => neighbour.left = true,
                    Message::Notice(notice) => neighbour.notices.push(notice),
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
        // A neighbour that reported a failure before it disconnected is not the cause.
        if let Some(cause) = told.or(seen) {
            self.fail(&cause);
        }
        self.failure.clone().map_or(Ok(()), Err)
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
