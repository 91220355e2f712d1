//! Looks up a worker when a message is first sent to it. No rank holds the network addresses of all others.
//!
//! The request goes to the peer's bootstrap listener, whose helper thread answers. It carries the sender's own
//! address, so one exchange serves both directions. Over TCP, its socket then becomes the connection. If two
//! workers look each other up at once, only the request of the one with the lower id is accepted.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allfold_bootstrap::{BootstrapAddress, ConnectError, Request, ask, spawn_without_signals};
use allfold_core::sync::lock;
use allfold_core::{Error, ErrorKind, Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::network::WorkerId;
use super::worker::Worker;

/// The most lookups that a worker has in progress. Each takes a thread and a socket.
const MAX_THREADS: usize = 16;
/// A lookup whose peer has not answered in this time makes room for others, since the peer may be stopped.
const TIME_SLICE: Duration = Duration::from_secs(1);
/// How long a worker whose request has crossed its peer's waits for that one, before it asks again.
const RETRY_TIME: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
struct Question {
    target: WorkerId,
    sender: WorkerId,
    sender_address: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Address(Vec<u8>),
    /// The target has made a request of its own, which goes first.
    Crossed,
    /// The target is closed.
    Closed,
    Refused(Error),
}

/// Why a worker cannot be reached.
pub(super) enum ConnectionFailure {
    /// The process no longer listens.
    Gone(Error),
    /// Its node does not answer.
    CutOff(Error),
    /// The process has answered that the worker is closed.
    Closed,
    /// This process lacks a resource.
    Here(Error),
    /// The peer's process does.
    There(Error),
}

/// Answers another process's lookup.
pub(super) fn answer(request: Request) {
    let Some(question) = request.message::<Question>() else { return };
    let Some(worker) = Worker::find(question.target) else { return drop(request.reply(&Answer::Closed)) };
    worker.with(|protocol| {
        if let Some(refusal) = protocol.connections.refusal_of(question.sender) {
            return drop(request.reply(&refusal));
        }
        let stream = request.reply(&Answer::Address(worker.address.clone()));
        if let Err(cause) = protocol.connections.connect(question.sender, &question.sender_address, stream) {
            protocol.give_up(question.sender, ConnectionFailure::Here(cause));
        }
    });
    worker.progress_soon();
}

/// Runs one worker's lookups in the background. Its threads end when there are none left.
pub(super) struct Resolver {
    worker: Weak<Worker>,
    state: Mutex<ResolverState>,
}

#[derive(Default)]
struct ResolverState {
    waiting: VecDeque<(WorkerId, BootstrapAddress)>,
    threads: usize,
}

impl Resolver {
    pub(super) fn new(worker: Weak<Worker>) -> Arc<Self> {
        Arc::new(Self { worker, state: Mutex::default() })
    }

    /// Starts to look up `target`, whose process listens at `listener`.
    pub(super) fn start(self: &Arc<Self>, target: WorkerId, listener: BootstrapAddress) -> Result<()> {
        let mut state = lock(&self.state);
        if state.threads < MAX_THREADS {
            let resolver = self.clone();
            match spawn_without_signals("allfold-lookup", move || resolver.run()) {
                Ok(()) => state.threads += 1,
                Err(cause) if state.threads == 0 => return Err(cause),
                Err(_) => {}
            }
        }
        state.waiting.push_back((target, listener));
        Ok(())
    }

    fn run(&self) {
        while let Some((target, listener)) = self.next() {
            let Some(worker) = self.worker.upgrade() else { continue };
            let is_wanted = || worker.with(|protocol| protocol.connections.needs_address(target));
            if !is_wanted() {
                continue;
            }
            match self.ask(&worker, target, &listener, &is_wanted) {
                Ok(true) => worker.progress_soon(),
                Ok(false) => lock(&self.state).waiting.push_back((target, listener)),
                Err(failure) => worker.with(|protocol| {
                    if protocol.connections.needs_address(target) {
                        protocol.give_up(target, failure);
                    }
                }),
            }
        }
    }

    /// The next lookup. If there is none, the calling thread must end.
    fn next(&self) -> Option<(WorkerId, BootstrapAddress)> {
        let mut state = lock(&self.state);
        let next = state.waiting.pop_front();
        state.threads -= usize::from(next.is_none());
        next
    }

    /// Asks once, and returns whether that has connected the two workers. If not, it must be tried again.
    fn ask(
        &self,
        worker: &Worker,
        target: WorkerId,
        listener: &BootstrapAddress,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<bool, ConnectionFailure> {
        let started = Instant::now();
        let while_wanted =
            || if is_wanted() { Ok(()) } else { Err(error!(Aborted, "the lookup is not needed")) };
        let until_others_wait = || {
            let must_yield = started.elapsed() > TIME_SLICE && !lock(&self.state).waiting.is_empty();
            ensure!(!must_yield, Aborted, "the lookup makes room for others");
            while_wanted()
        };
        let question = Question { target, sender: worker.id, sender_address: worker.address.clone() };
        // Once it has asked it must take the answer, since the peer may be using the socket by then.
        match ask(listener, &question, &until_others_wait, &while_wanted) {
            Ok((Answer::Address(address), stream)) => {
                let connected =
                    worker.with(|protocol| protocol.connections.connect(target, &address, stream));
                connected.map(|()| true).map_err(ConnectionFailure::Here)
            }
            Ok((Answer::Crossed, _)) => {
                std::thread::sleep(RETRY_TIME);
                Ok(false)
            }
            Ok((Answer::Closed, _)) => Err(ConnectionFailure::Closed),
            Ok((Answer::Refused(cause), _)) => Err(ConnectionFailure::There(cause)),
            Err(ConnectError::CutOff(cause)) => Err(ConnectionFailure::CutOff(cause)),
            Err(ConnectError::Other(cause)) => match cause.kind() {
                ErrorKind::Aborted => Ok(false),
                ErrorKind::PeerLost => Err(ConnectionFailure::Gone(cause)),
                _ => Err(ConnectionFailure::Here(cause)),
            },
        }
    }
}
