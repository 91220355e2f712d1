//! The control plane: the connections over which processes learn of deaths and failures.
//!
//! A process has one, for all of its jobs. It takes over each job's [overlay](crate::overlay) at the
//! end of start-up, and keeps a single connection to each other process. A [`Notice`] is flooded: every
//! process passes it to all of its neighbours, once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use allfold_core::sync::{PerProcess, WeakList, lock};
use allfold_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::address::{digest, random_id};
use crate::connection::Connection;
use crate::event_loop::{Registration, watch_edges};
use crate::overlay::Message;

/// How long a notice is kept for a rank that has yet to reach the call that it is about. That is longer than
/// the others wait for such a rank by default.
const RETENTION: Duration = Duration::from_secs(600);

/// News for every process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Notice {
    /// A connection to the process whose control plane has this id has broken. `what` follows the name of a
    /// rank, as in "rank 3 on node7 died".
    Lost { process: u64, what: String },
    /// The communicator with this context id has failed.
    Failed { context: u64, cause: Error },
    /// A step in the agreement with this id. Notices with the same `key` say the same, so only one of them is
    /// passed on.
    Agreement { id: u64, key: u64, body: Vec<u8> },
}

impl Notice {
    fn key(&self) -> u64 {
        match self {
            Self::Lost { process, .. } => digest(("lost", process)),
            Self::Failed { context, .. } => digest(("failed", context)),
            Self::Agreement { id, key, .. } => digest(("agreement", id, key)),
        }
    }
}

/// Receives notices, on any thread. It must not block.
pub type NoticeCallback = dyn Fn(&Notice) + Send + Sync;

/// The control plane of one process.
pub struct ControlPlane {
    id: u64,
    /// The process that it belongs to. A forked child has a copy, but none of its sockets.
    owner: u32,
    state: Arc<Mutex<State>>,
    subscribers: WeakList<NoticeCallback>,
}

#[derive(Default)]
struct State {
    /// By a number that is unique in this process.
    links: HashMap<u64, Link>,
    links_made: u64,
    /// The notices of the last [`RETENTION`], oldest first, and their keys.
    recent: VecDeque<(Instant, Notice)>,
    seen: HashSet<u64>,
    /// Notices that the subscribers have yet to get, and whether a thread is passing them on.
    undelivered: VecDeque<Notice>,
    is_delivering: bool,
}

struct Link {
    /// It is the first field, so that it is dropped before the socket that it watches.
    _registration: Registration,
    /// The id of the control plane at the other end.
    peer: u64,
    connection: Connection,
}

/// The states of this process's control planes, including one that another thread is just dropping.
fn live_states() -> &'static WeakList<Mutex<State>> {
    static LIVE: PerProcess<OnceLock<WeakList<Mutex<State>>>> = PerProcess::new();
    LIVE.get().get_or_init(WeakList::default)
}

impl ControlPlane {
    /// This process's control plane. It lasts for as long as any job holds it.
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<ControlPlane>>> = PerProcess::new();
        let mut current = lock(CURRENT.get());
        if let Some(plane) = current.upgrade() {
            return Ok(plane);
        }
        let plane = Arc::new(Self {
            id: random_id()?,
            owner: std::process::id(),
            state: Arc::default(),
            subscribers: WeakList::default(),
        });
        live_states().add(&plane.state);
        *current = Arc::downgrade(&plane);
        Ok(plane)
    }

    /// The number by which a [`Notice::Lost`] would name this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Takes over `connections`, each with the id of the control plane at its other end, and the `notices`
    /// that they have carried so far.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        connections: Vec<(u64, Connection)>,
        notices: Vec<Notice>,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        let mut outcome = Ok(());
        for (peer, connection) in connections {
            outcome = outcome.and(self.add_link(&mut state, peer, connection));
        }
        for notice in notices {
            state.flood(notice);
        }
        // Start-up may have read ahead, and no event would announce those messages.
        state.receive_all();
        drop(state);
        self.deliver();
        outcome
    }

    fn add_link(self: &Arc<Self>, state: &mut State, peer: u64, mut connection: Connection) -> Result<()> {
        // Only the end with the lower id closes a duplicate, so that the two never close different ones.
        let is_duplicate = self.id < peer && state.links.values().any(|link| link.peer == peer);
        if peer == self.id || is_duplicate {
            Connection::send_last([&mut connection], &Message::Goodbye);
            return Ok(());
        }
        state.links_made += 1;
        let (key, weak) = (state.links_made, Arc::downgrade(self));
        let on_event = move || {
            if let Some(plane) = weak.upgrade() {
                lock(&plane.state).receive(key);
                plane.deliver();
            }
        };
        let registration = watch_edges(&connection, on_event)
            .inspect_err(|_| Connection::send_last([&mut connection], &Message::Goodbye))?;
        state.links.insert(key, Link { _registration: registration, peer, connection });
        Ok(())
    }

    /// Calls `callback` with every later notice, for as long as it exists.
    pub fn subscribe(&self, callback: &Arc<NoticeCallback>) {
        self.subscribers.add(callback);
    }

    /// Calls `each` with the recent notices, oldest first. It must not use the control plane.
    pub fn for_each_recent(&self, mut each: impl FnMut(&Notice)) {
        for (_, notice) in &lock(&self.state).recent {
            each(notice);
        }
    }

    /// The cause of a recent [`Notice::Failed`] for `context`.
    pub fn failure_of(&self, context: u64) -> Option<Error> {
        let state = lock(&self.state);
        if !state.seen.contains(&digest(("failed", context))) {
            return None;
        }
        state.recent.iter().find_map(|(_, notice)| match notice {
            Notice::Failed { context: failed, cause } if *failed == context => Some(cause.clone()),
            _ => None,
        })
    }

    /// Sends `notice` to every process, this one included, unless an equivalent one has been seen.
    pub fn publish(&self, notice: Notice) {
        lock(&self.state).flood(notice);
        self.deliver();
    }

    /// Handles what has arrived, without waiting for the helper thread to do so.
    pub fn poll(&self) {
        lock(&self.state).receive_all();
        self.deliver();
    }

    /// Calls the subscribers with no lock held, since they publish too. One thread at a time does so, which
    /// keeps the notices in order.
    fn deliver(&self) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.is_delivering, true) {
            return;
        }
        while let Some(notice) = state.undelivered.pop_front() {
            drop(state);
            for callback in self.subscribers.live() {
                callback(&notice);
            }
            state = lock(&self.state);
        }
        state.is_delivering = false;
    }

    /// Closes the connections before the process exits. Dropping the last job is not enough: the helper thread may
    /// hold the control plane at that moment, and the exit would then look like a death.
    pub fn close_at_exit() {
        for state in live_states().live() {
            lock(&state).close();
        }
    }

    /// How many connections it has.
    pub fn connections(&self) -> usize {
        lock(&self.state).links.len()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            lock(&self.state).close();
        }
    }
}

impl State {
    /// Closes the connections, and tells the neighbours that this is no failure.
    fn close(&mut self) {
        // The neighbours may have no other way to get what has arrived.
        self.receive_all();
        Connection::send_last(self.links.values_mut().map(|link| &mut link.connection), &Message::Goodbye);
        self.links.clear();
    }

    fn flood(&mut self, notice: Notice) {
        while let Some((_, expired)) = self.recent.front().filter(|(when, _)| when.elapsed() > RETENTION) {
            self.seen.remove(&expired.key());
            self.recent.pop_front();
        }
        if !self.seen.insert(notice.key()) {
            return;
        }
        let message = Message::Notice(notice.clone());
        for link in self.links.values_mut() {
            link.connection.send(&message);
        }
        self.recent.push_back((Instant::now(), notice.clone()));
        self.undelivered.push_back(notice);
    }

    fn receive_all(&mut self) {
        for key in self.links.keys().copied().collect::<Vec<u64>>() {
            self.receive(key);
        }
    }

    /// Handles all messages of one link, and removes the link if it has ended.
    fn receive(&mut self, key: u64) {
        while let Some(link) = self.links.get_mut(&key) {
            link.connection.flush();
            match (link.connection.receive(), link.connection.close_reason()) {
                (Some(Message::Notice(notice)), _) => self.flood(notice),
                (Some(Message::Goodbye), _) => _ = self.links.remove(&key),
                // The rest belongs to a start-up that has ended here.
                (Some(_), _) => {}
                (None, Some(what)) => {
                    let process = link.peer;
                    self.links.remove(&key);
                    self.flood(Notice::Lost { process, what: what.into() });
                }
                (None, None) => return,
            }
        }
    }
}
