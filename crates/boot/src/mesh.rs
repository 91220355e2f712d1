//! The control connections: each rank calls the ranks 1, 2, 4, … places after it, in a circle.
//!
//! That takes 2 log P sockets a rank, all-gathers in log P steps, and stays connected when ranks
//! die, so news of a failure reaches everyone.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use allfold_base::{Context, Error, ErrorKind, Result, ensure, error, reword};
use serde::{Deserialize, Serialize};

use crate::card::Card;
use crate::dial::dial;
use crate::door::{Door, Hello};
use crate::group::blame_lack;
use crate::link::Link;
use crate::patience::{SLICE, doze};
use crate::topology::Aliases;
use crate::{Patience, name_ranks};

/// How long a rank whose start-up has failed still answers its door.
const LINGERING: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
enum Message {
    /// The sender's host, for messages about it.
    Host(String),
    /// One step of an all-gather.
    Blocks(Vec<Vec<u8>>),
    Failed(Error),
    /// The connection is about to close, and that is no failure.
    Goodbye,
    /// The first rank cannot reach the second for data.
    Unreachable(usize, usize),
}

struct Neighbour {
    rank: usize,
    /// Whether we called it, and so send to it in an all-gather.
    called: bool,
    link: Link,
    host: Option<String>,
    blocks: VecDeque<Vec<Vec<u8>>>,
    left: bool,
}

#[derive(Default)]
struct State {
    neighbours: Vec<Neighbour>,
    aliases: Aliases,
    /// The first cause. It has been passed on to every neighbour.
    failure: Option<Error>,
    /// For each rank that another cannot reach, the first to say so. This has been passed on too.
    unreachable: BTreeMap<usize, usize>,
}

/// One rank's control connections.
pub struct Mesh {
    rank: usize,
    size: usize,
    state: Mutex<State>,
}

/// The ranks that `rank` calls.
pub(crate) fn callees(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size).map(move |distance| (rank + distance) % size)
}

fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|step| 1 << step)
}

impl Mesh {
    /// Calls the ranks of [`callees`], whose cards are `cards`, and answers those that call `door`.
    pub(crate) fn connect(
        hello: Hello,
        door: &Door,
        cards: &[Card],
        aliases: &Aliases,
        patience: &Patience<'_>,
    ) -> Result<Self> {
        let state = Mutex::new(State { aliases: aliases.clone(), ..State::default() });
        let mesh = Self { rank: hello.rank, size: hello.size, state };
        let passing_on = |outcome: Result<()>| outcome.unwrap_or_else(|cause| mesh.give_up(cause));
        std::thread::scope(|scope| {
            let answering = || {
                let mut awaited =
                    distances(hello.size).map(|back| (hello.rank + hello.size - back) % hello.size).collect();
                passing_on(mesh.answer(hello, door, &mut awaited, &|late| {
                    mesh.check().and_then(|()| patience.check_unconnected(|| late))
                }));
                // Callers that are a little later get the cause, and do not blame a closed door.
                let failed = Instant::now();
                let lingering = |_| {
                    mesh.check().or_else(|cause| (failed.elapsed() < LINGERING).then_some(()).ok_or(cause))
                };
                let _ = mesh.answer(hello, door, &mut awaited, &lingering);
            };
            passing_on(
                std::thread::Builder::new()
                    .spawn_scoped(scope, answering)
                    .map(drop)
                    .context("start a thread"),
            );
            passing_on(callees(hello.rank, hello.size).zip(cards).try_for_each(|(rank, card)| {
                let whom = name_ranks([aliases.of(rank)]);
                let keep_waiting = || mesh.check().and_then(|()| patience.check_unconnected(|| whom.clone()));
                match dial(card, hello, &whom, &keep_waiting) {
                    Err(cause) if cause.kind() == ErrorKind::PeerLost && cause.rank().is_none() => {
                        Err(reword(&cause, format!("rank {} {cause}", aliases.of(hello.rank)))
                            .with_rank(aliases.of(rank)))
                    }
                    link => link.map(|link| mesh.add(rank, true, link)),
                }
            }));
        });
        mesh.check().map(|()| mesh)
    }

    /// Lets in the ranks of `awaited`. `keep_waiting` is told who is still missing.
    fn answer(
        &self,
        own: Hello,
        door: &Door,
        awaited: &mut Vec<usize>,
        keep_waiting: &dyn Fn(String) -> Result<()>,
    ) -> Result<()> {
        while !awaited.is_empty() {
            let aliases = self.state().aliases.clone();
            keep_waiting(name_ranks(awaited.iter().map(|&rank| aliases.of(rank))))?;
            for (Hello { rank, size, .. }, link) in door.admit(own.purpose)? {
                let (own_rank, own_size) = (own.rank, own.size);
                ensure!(
                    size == own_size,
                    Mismatch,
                    "rank {rank} counts {size} ranks, but rank {own_rank} counts {own_size}"
                );
                awaited.retain(|&other| other != rank);
                self.add(rank, false, link);
            }
        }
        Ok(())
    }

    fn add(&self, rank: usize, called: bool, mut link: Link) {
        let mut state = self.state();
        link.send(&Message::Host(allfold_host::hostname()));
        if let Some(cause) = &state.failure {
            link.send(&Message::Failed(cause.clone()));
        }
        state.neighbours.push(Neighbour {
            rank,
            called,
            link,
            host: None,
            blocks: VecDeque::new(),
            left: false,
        });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads what the neighbours have said, and fails with the first cause that any rank has had.
    pub fn check(&self) -> Result<()> {
        self.state().listen()
    }

    /// Tells every rank of `cause`, unless there was an earlier one.
    pub fn fail(&self, cause: &Error) {
        let mut state = self.state();
        // A cause that is already waiting to be read came first.
        if state.listen().is_ok() {
            state.fail(cause);
        }
    }

    /// Lets `rank` know that this one cannot reach it for data.
    pub fn report_unreachable(&self, rank: usize) {
        self.state().report_unreachable(self.rank, rank);
    }

    /// A rank that has reported this one as unreachable.
    pub fn unreachable_for(&self) -> Option<usize> {
        self.state().unreachable.get(&self.rank).copied()
    }

    /// As [`fail`](Self::fail), for a cause that may be this rank's own lack of something.
    fn give_up(&self, cause: Error) {
        let alias = self.state().aliases.of(self.rank);
        self.fail(&blame_lack(cause, alias, &allfold_host::hostname()));
    }

    /// Tells the neighbours that the connections will close with nothing wrong.
    pub fn say_goodbye(&self) {
        self.state().neighbours.iter_mut().for_each(|neighbour| neighbour.link.send(&Message::Goodbye));
    }

    /// Calls `each` with the index and the socket of every connection.
    pub fn sockets<T>(&self, mut each: impl FnMut(usize, BorrowedFd<'_>) -> T) -> Vec<T> {
        self.state()
            .neighbours
            .iter()
            .enumerate()
            .map(|(index, neighbour)| each(index, neighbour.link.as_fd()))
            .collect()
    }

    /// Whether more can arrive on the connection with this index.
    pub fn is_open(&self, index: usize) -> bool {
        self.state().neighbours[index].link.fate().is_none()
    }

    /// An address of ours that has proved to work between nodes.
    pub(crate) fn working_address(&self) -> Option<IpAddr> {
        self.state().neighbours.iter().find_map(|neighbour| neighbour.link.local_address())
    }

    /// Bruck's algorithm. `held[i]` comes from the rank `i` places before this one.
    pub(crate) fn all_gather(&self, mine: Vec<u8>, patience: &Patience<'_>) -> Result<Vec<Vec<u8>>> {
        let (rank, size) = (self.rank, self.size);
        let mut state = self.state();
        let mut held = vec![mine];
        for distance in distances(size) {
            let count = distance.min(size - distance);
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let blocks = state.exchange(to, held[..count].to_vec(), from, patience);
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
        patience: &Patience<'_>,
    ) -> Result<Vec<Vec<u8>>> {
        let find = |rank, called| {
            self.neighbours.iter().position(|other| (other.rank, other.called) == (rank, called))
        };
        let (target, source) =
            find(to, true).zip(find(from, false)).ok_or_else(|| error!(Internal, "the mesh has a gap"))?;
        self.neighbours[target].link.send(&Message::Blocks(blocks));
        loop {
            let heard = self.listen();
            // What has arrived counts even after a failure, which then concerns a later call.
            if self.neighbours[target].link.flush()
                && let Some(blocks) = self.neighbours[source].blocks.pop_front()
            {
                return Ok(blocks);
            }
            heard?;
            let gone = self.neighbours[source].left && self.neighbours[source].blocks.is_empty();
            ensure!(!gone, PeerLost, "rank {} left during start-up", self.aliases.of(from));
            patience.check(|| name_ranks([self.aliases.of(from)]))?;
            doze(
                &mut self.neighbours.iter().filter_map(|other| other.link.interest()).collect::<Vec<_>>(),
                SLICE,
            )?;
        }
    }

    fn listen(&mut self) -> Result<()> {
        let (mut told, mut seen, mut reports) = (None, None, Vec::new());
        for neighbour in &mut self.neighbours {
            while let Some(message) = neighbour.link.receive() {
                match message {
                    Message::Host(host) => neighbour.host = Some(host),
                    Message::Blocks(blocks) => neighbour.blocks.push_back(blocks),
                    Message::Failed(cause) => told = told.or(Some(cause)),
                    Message::Goodbye => neighbour.left = true,
                    Message::Unreachable(by, rank) => reports.push((by, rank)),
                }
            }
            if let Some(fate) = neighbour.link.fate().filter(|_| !neighbour.left && seen.is_none()) {
                let host = neighbour.host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
                let alias = self.aliases.of(neighbour.rank);
                seen = Some(error!(PeerLost, "rank {alias}{host} {fate}").with_rank(alias));
            }
        }
        reports.into_iter().for_each(|(by, rank)| self.report_unreachable(by, rank));
        // A neighbour that said why before it went is not itself the cause.
        if let Some(cause) = told.or(seen) {
            self.fail(&cause);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn report_unreachable(&mut self, by: usize, rank: usize) {
        if let Entry::Vacant(entry) = self.unreachable.entry(rank) {
            entry.insert(by);
            let message = Message::Unreachable(by, rank);
            self.neighbours.iter_mut().for_each(|neighbour| neighbour.link.send(&message));
        }
    }

    fn fail(&mut self, cause: &Error) {
        if self.failure.is_none() {
            self.failure = Some(cause.clone());
            let message = Message::Failed(cause.clone());
            self.neighbours.iter_mut().for_each(|neighbour| neighbour.link.send(&message));
        }
    }
}
