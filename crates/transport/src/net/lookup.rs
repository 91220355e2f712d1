//! Looks up a worker's network address when a message is first sent to it. No rank holds those of all others.
//!
//! The request goes to the peer's bootstrap listener, whose helper thread answers. It carries the sender's own
//! address, so one exchange serves both directions.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use allfold_bootstrap::{BootstrapAddress, decode, encode, request, spawn_without_signals};
use allfold_core::sync::lock;
use allfold_core::{Error, ErrorKind, Result, ensure, error};
use serde::{Deserialize, Serialize};

use super::network::WorkerId;
use super::worker::Worker;

/// The most lookups that a worker has in progress. Each takes a thread and a socket.
const MAX_THREADS: usize = 16;
/// A lookup that takes longer makes room for those that are waiting, since its peer may be stopped.
const TIME_SLICE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Request {
    target: WorkerId,
    sender: WorkerId,
    sender_address: Vec<u8>,
}

/// Why a lookup has failed.
pub(super) enum LookupFailure {
    /// The process cannot be reached.
    Gone(Error),
    /// The process has answered that the worker is closed.
    Closed(Error),
    /// This process lacks a resource.
    Here(Error),
    /// The peer's process does.
    There(Error),
}

/// Answers another process's lookup.
pub(super) fn answer(bytes: &[u8]) -> Vec<u8> {
    let reply = decode(bytes).and_then(|request: Request| {
        let worker =
            Worker::find(request.target).ok_or_else(|| error!(PeerLost, "it has left the network"))?;
        worker.with(|protocol| protocol.connections.set_address(request.sender, &request.sender_address))?;
        worker.progress_soon();
        Ok(worker.address.clone())
    });
    encode(&reply)
}

fn exchange(
    worker: &Worker,
    target: WorkerId,
    listener: &BootstrapAddress,
    whom: &str,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<(), LookupFailure> {
    let message = encode(&Request { target, sender: worker.id, sender_address: worker.address.clone() });
    let reply = request(listener, whom, &message, keep_waiting).map_err(|cause| match cause.kind() {
        ErrorKind::PeerLost => LookupFailure::Gone(cause),
        _ => LookupFailure::Here(cause),
    })?;
    let address: Vec<u8> =
        decode::<Result<Vec<u8>>>(&reply).and_then(|reply| reply).map_err(|cause| match cause.kind() {
            ErrorKind::PeerLost => LookupFailure::Closed(cause),
            _ => LookupFailure::There(cause),
        })?;
    worker
        .with(|protocol| protocol.connections.set_address(target, &address))
        .map_err(LookupFailure::Here)?;
    worker.progress_soon();
    Ok(())
}

/// Connects `worker` to `target` on the calling thread, unless it has the address already.
pub(super) fn look_up_now(
    worker: &Worker,
    target: WorkerId,
    listener: &BootstrapAddress,
    whom: &str,
    keep_waiting: &dyn Fn() -> Result<()>,
) -> Result<()> {
    if worker.with(|protocol| protocol.connections.has_address(target)) {
        return Ok(());
    }
    exchange(worker, target, listener, whom, keep_waiting).map_err(|failure| match failure {
        LookupFailure::Gone(cause) | LookupFailure::Here(cause) => cause,
        LookupFailure::Closed(cause) | LookupFailure::There(cause) => {
            allfold_core::reword(&cause, format!("{whom}: {cause}"))
        }
    })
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
            let started = Instant::now();
            let is_wanted = || worker.with(|protocol| protocol.connections.needs_address(target));
            let keep_waiting = || {
                let must_yield = started.elapsed() > TIME_SLICE && !lock(&self.state).waiting.is_empty();
                ensure!(is_wanted() && !must_yield, Aborted, "the lookup was interrupted");
                Ok(())
            };
            match exchange(&worker, target, &listener, "the rank", &keep_waiting) {
                Err(_) if !is_wanted() => {}
                Err(LookupFailure::Here(cause)) if cause.kind() == ErrorKind::Aborted => {
                    lock(&self.state).waiting.push_back((target, listener));
                }
                Err(failure) => worker.with(|protocol| protocol.lookup_failed(target, failure)),
                Ok(()) => {}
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
}
