//! One rank's engine for one communicator: starting operations, and the loop that waits for them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use allfold_base::{Error, Result, Settings};
use allfold_boot::{Job, Regroup, Topology, agree, at_exit};
use allfold_fabric::{Channels, Lending, Net, Node};

use crate::backoff::Backoff;
use crate::family::Family;
use crate::queue::{Attempt, Pending, Queue, Ticket};
use crate::stall::{Awaited, Inquiry};
use crate::task::Fault;
use crate::trace::Trace;
use crate::{Health, Order, Schedule, busy, mismatch};

/// The sleep of a thread that has other communicators to drive, whose doorbells it cannot hear.
const NAP: Duration = Duration::from_micros(200);
/// The longest sleep of a thread that waits for a plain store, which rings no doorbell.
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Runs a communicator's operations. Any thread may call it.
pub struct Engine {
    queue: Mutex<Queue>,
    health: Arc<Health>,
    topology: Arc<Topology>,
    pub(crate) node: Arc<Node>,
    pub(crate) net: Option<Arc<Net>>,
    pub(crate) timeout: Option<Duration>,
    family: OnceLock<Family>,
    /// Whether it is on the [`busy`] list. Changes only while `queue` is locked.
    listed: AtomicBool,
    /// The process that it belongs to. A forked child has a copy, but is not the rank.
    owner: u32,
}

/// An operation that has been started. Dropping it waits for it.
#[must_use = "dropping a request waits for it"]
pub struct Request {
    /// `None` once it is over.
    pending: Option<(Arc<Engine>, Ticket)>,
    /// Since when tests have seen nothing move.
    stalled: Option<Box<(Instant, Inquiry)>>,
}

impl Engine {
    /// Sets up the transports and the watch on the other ranks. Every rank of `job` calls this.
    pub fn new(job: Job<'_>, settings: &Settings) -> Result<(Arc<Self>, Regroup)> {
        let node = Arc::new(Node::join(&job)?);
        // Others may have finished, and must not wait for this rank when they regroup.
        Self::on_node(job, node.clone(), settings).inspect_err(|_| node.own().depart())
    }

    fn on_node(job: Job<'_>, node: Arc<Node>, settings: &Settings) -> Result<(Arc<Self>, Regroup)> {
        let topology = job.topology.clone();
        let health = Health::new(node.clone(), topology.clone());
        let trace = settings.trace.as_ref().map(|path| Trace::new(path, &topology)).transpose();
        agree(&job, health.as_ref().and(trace.as_ref()).map(drop).map_err(Clone::clone))?;
        let (health, channels) = (health?, Channels::connect(&job, topology.clone(), node.clone())?);
        health.adopt(job.mesh, channels.net())?;
        let engine = Arc::new(Self {
            net: channels.net().cloned(),
            queue: Mutex::new(Queue::new(channels, node.clone(), topology.size(), trace?)),
            health,
            topology,
            node,
            timeout: settings.timeout,
            family: OnceLock::new(),
            listed: AtomicBool::new(false),
            owner: std::process::id(),
        });
        depart_at_exit(&engine);
        Ok((engine, job.regroup))
    }

    /// Says that this engine, which is new, carries out calls on that of `parent`, and shares its aliases.
    pub fn join_family_of(&self, parent: &Self) {
        self.family.get_or_init(|| parent.family().clone()).add(&self.node);
    }

    pub(crate) fn family(&self) -> &Family {
        self.family.get_or_init(|| Family::new(&self.node))
    }

    /// Where the ranks are.
    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Whether the communicator has failed.
    #[inline]
    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// What carries the data, in words.
    pub fn transports(&self) -> String {
        let far = self.net.as_ref().map(|net| format!("UCX ({})", net.transports().join(", ")));
        let shares = far.is_none() || self.topology.node_count() < self.topology.size();
        shares.then(|| "shared memory".to_owned()).into_iter().chain(far).collect::<Vec<_>>().join(" and ")
    }

    /// The transport between nodes, if there are several.
    pub fn net(&self) -> Option<&Arc<Net>> {
        self.net.as_ref()
    }

    /// Whether the nodes are joined by more than TCP.
    pub fn has_rdma(&self) -> bool {
        self.net.as_ref().is_some_and(|net| net.is_rdma())
    }

    /// Drives the network, if there is one, and says whether that may have helped.
    #[inline]
    fn poll_network(&self) -> bool {
        self.net.as_ref().is_some_and(|net| net.poll())
    }

    #[inline]
    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Carries out `order`. `plan` is asked for its schedule unless that is known.
    ///
    /// # Safety
    /// The buffers are as large as the schedule takes them to be, and nothing else writes them, or
    /// reads the output, until the operation is over.
    #[inline]
    pub unsafe fn run(&self, order: &Order, plan: impl FnOnce() -> Schedule) -> Result<()> {
        self.health.check()?;
        let mut queue = self.queue();
        let mut backoff = Backoff::new(self.topology.is_crowded());
        // SAFETY: the caller's contract.
        unsafe {
            let pending = match queue.cut_short(order, || backoff.spin()) {
                Attempt::Finished => return Ok(()),
                Attempt::Begun(pending) => pending,
                Attempt::NotBegun => queue.admit(order, plan, Lending::IfFaster),
            };
            self.see_through(queue, pending, backoff)
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn see_through(
        &self,
        mut queue: MutexGuard<'_, Queue>,
        mut pending: Pending,
        mut backoff: Backoff,
    ) -> Result<()> {
        let mut turns = 0u32;
        // With nothing else to drive, a short wait need not go through the queue.
        while queue.pending.is_empty() {
            // Waking peers takes a fence, which would keep us from their answer until our message is out.
            turns = turns.wrapping_add(1);
            if turns.is_multiple_of(16) {
                queue.channels.notify();
            }
            // SAFETY: the caller's contract.
            match unsafe { queue.advance(&mut pending) } {
                Err(fault) => return Err(self.give_up(&mut queue, fault)),
                Ok(_) if pending.task.is_finished() => {
                    queue.retire(pending);
                    queue.channels.notify();
                    return Ok(());
                }
                Ok(true) => backoff.reset(),
                Ok(false) if self.poll_network() => {}
                Ok(false) if backoff.spin() => {}
                Ok(false) => break,
            }
        }
        let ticket = pending.ticket;
        queue.channels.notify();
        queue.pending.push(pending);
        drop(queue);
        self.wait(ticket, backoff)
    }

    /// Starts `order`, as [`run`](Self::run) does.
    ///
    /// # Safety
    /// As for `run`. The operation is over when the request has said so, or has been dropped.
    pub unsafe fn start(self: &Arc<Self>, order: &Order, plan: impl FnOnce() -> Schedule) -> Result<Request> {
        self.health.check()?;
        let mut queue = self.queue();
        let mut pending = queue.admit(order, plan, Lending::Gladly);
        let ticket = pending.ticket;
        // SAFETY: the caller's contract.
        unsafe { queue.advance(&mut pending) }.map_err(|fault| self.give_up(&mut queue, fault))?;
        queue.channels.notify();
        if queue.is_due(ticket) && pending.task.is_finished() {
            queue.retire(pending);
            return Ok(Request { pending: None, stalled: None });
        }
        queue.pending.push(pending);
        if !self.listed.swap(true, Relaxed) {
            busy::enlist(self);
        }
        Ok(Request { pending: Some((self.clone(), ticket)), stalled: None })
    }

    /// Fails the communicator, lets go of every buffer, and returns the first cause.
    #[cold]
    pub(crate) fn give_up(&self, queue: &mut Queue, fault: Fault) -> Error {
        let cause = match fault {
            Fault::Failed(cause) => self.topology.own_up_to(cause),
            Fault::Foreign(clash) => mismatch::explain(self, queue, &clash),
        };
        self.health.fail(&cause);
        self.net.iter().for_each(|net| net.close());
        queue.pending.clear();
        self.health.check().err().unwrap_or(cause)
    }

    /// Gives every pending operation a turn, and says whether any moved.
    fn pass(&self, queue: &mut Queue) -> Result<bool> {
        let arrived = self.poll_network();
        // What has arrived is still good after a failure, and may be all that is needed.
        let moved = queue.pass().and_then(|moved| Ok(moved || self.health.check().map(|()| false)?));
        let moved = moved.map_err(|fault| self.give_up(queue, fault))?;
        if moved {
            // The operation may be another thread's.
            self.node.own().wake();
        }
        Ok(moved || arrived)
    }

    /// A turn from a thread that waits elsewhere. Says whether more will be needed.
    pub(crate) fn lend_a_hand(&self, moved: &mut bool) -> bool {
        if self.owner != std::process::id() {
            return false;
        }
        let Ok(mut queue) = self.queue.try_lock() else { return true };
        *moved |= self.pass(&mut queue).unwrap_or(true);
        self.listed.store(!queue.pending.is_empty(), Relaxed);
        !queue.pending.is_empty()
    }

    /// Gives everything a turn. Says whether `ticket` is finished, and whether anything of ours moved.
    fn poll(&self, ticket: Ticket) -> Result<(bool, bool)> {
        let mut queue = self.queue();
        let moved = if queue.is_finished(ticket) { Ok(false) } else { self.pass(&mut queue) };
        if queue.is_finished(ticket) {
            return Ok((true, true));
        }
        drop(queue);
        Ok((false, moved? | (self.has_company() && busy::drive(Some(self)))))
    }

    fn has_company(&self) -> bool {
        busy::has_others(self.listed.load(Relaxed))
    }

    /// Fails the communicator if the operation of `ticket`, stalled for `waited`, never will move.
    fn inquire(&self, inquiry: &mut Inquiry, ticket: Ticket, waited: Duration) -> Result<()> {
        if !inquiry.is_due(waited) {
            return Ok(());
        }
        let mut queue = self.queue();
        let verdict = inquiry.about_operation(self, &mut queue, ticket, waited);
        verdict.map_err(|cause| self.give_up(&mut queue, cause.into()))
    }

    fn wait(&self, ticket: Ticket, backoff: Backoff) -> Result<()> {
        self.wait_loop(
            backoff,
            Duration::MAX,
            || self.poll(ticket),
            |inquiry, waited| self.inquire(inquiry, ticket, waited),
        )
    }

    /// Waits until `is_ready`, which may be by a plain store of another rank, and drives all requests
    /// meanwhile. Messages say that this happened in `call`, and that it is up to `awaited`.
    #[inline]
    pub fn wait_until(&self, call: &str, awaited: Awaited, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let mut backoff = Backoff::new(self.topology.is_crowded());
        while !is_ready() {
            if !self.poll_network() && !backoff.spin() {
                return self.wait_long(call, awaited, backoff, &mut is_ready);
            }
        }
        Ok(())
    }

    /// For a caller that polls: gives the network a turn, and the CPU to a rank that may need it.
    #[inline]
    pub fn give_way(&self) -> Result<()> {
        if !self.poll_network() && self.topology.is_crowded() {
            std::thread::yield_now();
        }
        self.health.check()
    }

    #[cold]
    fn wait_long(
        &self,
        call: &str,
        awaited: Awaited,
        backoff: Backoff,
        is_ready: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let poll = || {
            // Other traffic is no reason to think that this wait will end.
            self.poll_network();
            if busy::has_others(false) {
                busy::drive(None);
            }
            let failure = self.health.check();
            if is_ready() { Ok((true, true)) } else { failure.map(|()| (false, false)) }
        };
        let inquire = |inquiry: &mut Inquiry, waited| match inquiry.is_due(waited) {
            true => inquiry.about_wait(self, call, awaited, waited),
            false => Ok(()),
        };
        self.wait_loop(backoff, LONGEST_NAP, poll, inquire)
            .map_err(|cause| self.give_up(&mut self.queue(), cause.into()))
    }

    /// The one wait loop. `poll` says whether the wait is over and whether anything moved, and
    /// `inquire` is told how long nothing has.
    fn wait_loop(
        &self,
        mut backoff: Backoff,
        longest_sleep: Duration,
        mut poll: impl FnMut() -> Result<(bool, bool)>,
        mut inquire: impl FnMut(&mut Inquiry, Duration) -> Result<()>,
    ) -> Result<()> {
        let mut inquiry = Inquiry::default();
        // While set, the poll that follows is the last look before sleeping.
        let mut drowsy = backoff.pause().map(|waited| (waited, self.node.own().listen()));
        loop {
            match (poll()?, drowsy) {
                ((true, _), _) => return Ok(()),
                ((_, true), _) => {
                    backoff.reset();
                    (drowsy, inquiry) = (None, Inquiry::default());
                    continue;
                }
                (_, Some((waited, token))) => {
                    inquire(&mut inquiry, waited)?;
                    self.net.iter().for_each(|net| net.rest());
                    let longest = if self.has_company() { NAP } else { longest_sleep };
                    self.node.own().sleep(token, inquiry.time_left(waited).min(longest));
                }
                (_, None) => {}
            }
            drowsy = backoff.pause().map(|waited| (waited, self.node.own().listen()));
        }
    }

    /// Tells the others that this rank has finished with the communicator.
    fn depart(&self) {
        if self.owner != std::process::id() {
            // Closing a forked child's copy would disturb the parent's connections.
            return std::mem::forget(self.net.clone());
        }
        self.net.iter().for_each(|net| net.leave());
        self.health.depart();
        if let Ok(mut queue) = self.queue.try_lock() {
            self.warn_of_disagreement(&queue);
            queue.trace.iter_mut().for_each(Trace::flush);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.depart();
    }
}

/// A rank that exits without destroying its communicators has left; it has not died.
fn depart_at_exit(engine: &Arc<Engine>) {
    /// With the process whose exit handler knows of them.
    static LIVE: Mutex<(u32, Vec<Weak<Engine>>)> = Mutex::new((0, Vec::new()));
    let mut live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
    if std::mem::replace(&mut live.0, std::process::id()) != std::process::id() {
        at_exit(|| {
            let live = LIVE.lock().unwrap_or_else(PoisonError::into_inner);
            live.1.iter().filter_map(Weak::upgrade).for_each(|engine| engine.depart());
        });
    }
    live.1.retain(|engine| engine.strong_count() > 0);
    live.1.push(Arc::downgrade(engine));
}

impl Request {
    /// Makes some progress, and says whether the operation is over.
    pub fn test(&mut self) -> Result<bool> {
        let Some((engine, ticket)) = &self.pending else { return Ok(true) };
        match engine.poll(*ticket)? {
            (true, _) => (self.pending, self.stalled) = (None, None),
            (_, true) => self.stalled = None,
            _ => {
                let (since, inquiry) =
                    &mut **self.stalled.get_or_insert_with(|| Box::new((Instant::now(), Inquiry::default())));
                engine.inquire(inquiry, *ticket, since.elapsed())?;
            }
        }
        Ok(self.pending.is_none())
    }

    /// Waits until the operation is over.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    /// As [`wait`](Self::wait), for a request that stays where it is.
    pub fn finish(&mut self) -> Result<()> {
        if let Some((engine, ticket)) = &self.pending
            && !engine.poll(*ticket)?.0
        {
            engine.wait(*ticket, Backoff::new(engine.topology.is_crowded()))?;
        }
        (self.pending, self.stalled) = (None, None);
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // A failure stays with the communicator, whose next call reports it.
        let _ = self.finish();
    }
}
